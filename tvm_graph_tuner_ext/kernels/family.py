"""What a family of kernels states about itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.layouts import PLAIN, Shape, fits, is_layout, physical_shape
from ..graph.workloads import MATRIX, TENSORS, Workload, number_types
from .emit.builder import MOST_ELEMENTS, Array, Builder
from .emit.dots import Dot
from .emit.tensors import Output, Planes, View, as_image, view_of
from .estimates import Work
from .spec import Config, Cpu, Kernel

FLOAT32 = ("float32", "float32", "float32")
Knobs = dict[str, int]


def one_off(value: int, cpu: Cpu) -> list[int]:
    return [value + 1, value - 1]


def doubling(value: int, cpu: Cpu) -> list[int]:
    return [value * 2, value // 2]


class Knob(NamedTuple):
    most: int
    near: Callable[[int, Cpu], list[int]] = one_off  # the values that a search tries next
    least: int = 1


LANES = Knob(16, lambda value, cpu: [])
CHUNKS = Knob(1 << 16, doubling)
PIXELS = Knob(32)
_NEON = (
    "neon"  # a knob that is 1 or absent, so other CPUs' configs and older plans need not name it
)


def has_neon(cpu: Cpu) -> bool:
    """Whether it is AArch64, the only target with 32 registers of 4 floats."""
    return (cpu.lanes, cpu.registers) == (4, 32)


def in_neon_form(config: Config) -> bool:
    """Whether the code is shaped for AArch64. It is right on any CPU."""
    return _NEON in dict(config.knobs)


class Family(ABC):
    """Kernels that share a generator, and differ in their knobs.

    The methods that a family overrides see a matrix as an image of one line. Their reasons for
    refusing follow the family's name in a sentence, as in "takes no groups".
    """

    name: str  # in plans and stores, so it never changes; only TVM's templates have a dot
    ops: tuple[str, ...]
    dtypes: tuple[tuple[str, ...], ...]  # each of data, weight and output
    # By instruction set. One goes up whenever a config's code or packed weight changes there,
    # which voids those stored timings. Where the speed is as it was, a tuple lists the earlier
    # versions first, and their timings stay in use.
    versions: Mapping[str, int | tuple[int, ...]]
    knobs: Mapping[str, Knob]  # "lanes" among them
    # Whether its results are less exact than plain sums. Then the user can turn it off.
    rounds_more = False
    has_neon_form = False  # whether `emit` heeds `in_neon_form`
    dot: Dot | None = None  # the instruction that it multiplies with, unless that is float32's

    def runs_on(self, cpu: Cpu) -> bool:
        return not self.dot or self.dot.anywhere or self.dot.name in cpu.dots

    def shape_refusal(self, w: Workload) -> str | None:
        """Why no config runs this form of one of its operators."""
        return None

    def config_refusal(self, w: Workload, config: Config) -> str | None:
        """Why these layouts and knobs, each valid alone, do not go together."""
        return None

    @abstractmethod
    def propose(self, w: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> Iterable[Knobs]:
        """Knobs worth timing, but for `lanes`. Any that turn out not to be valid are dropped."""

    @abstractmethod
    def work(self, w: Workload, config: Config, cpu: Cpu) -> Work:
        """The estimate."""

    def variety(self, config: Config) -> Hashable:
        """What the first few proposals should differ in."""
        return None

    def suits(self, config: Config, cpu: Cpu) -> bool:
        """Whether a valid neighbour is worth a trial on this CPU."""
        return True

    def effect(self, w: Workload, config: Config) -> Hashable:
        """Equal for configs whose knobs come to the same code, once cut down to the workload."""
        return config

    def weight_shape(self, w: Workload, config: Config) -> Shape:
        return w.weight_shape

    def weight_type(self, workload: Workload) -> str:
        return workload.dtypes[1]

    def pack(self, w: Workload, config: Config, weight: np.ndarray) -> np.ndarray:
        """The weight as `emit` reads it."""
        return weight.reshape(w.weight_shape)

    def operands(self, workload: Workload, config: Config) -> list[tuple[Shape, str]]:
        """The shape and number type of each argument before the epilogue's."""
        found = [(array_shape(workload.shape, config.in_layout), workload.dtypes[0])]
        if workload.has_weight:
            found += [(self.weight_shape(as_image(workload), config), self.weight_type(workload))]
        return found + [((1,), "int32")] * workload.has_zero_point

    def usual_operands(self, workload: Workload, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """By their places, those to be timed on where their values change the time."""
        return {}

    def emit(
        self, b: Builder, w: Workload, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        """Write the code. `weight` is the second operand, if there is one."""
        raise NotImplementedError(f"{self.name} must override `emit`, or else `write`")

    def write(
        self, b: Builder, kernel: Kernel, arguments: Sequence[Array], out: Array, channels: range
    ) -> None:
        """`emit`, on bare arrays. `channels` go from the kernel's first to the end of `out`."""
        (task, config), w = kernel, as_image(kernel.task.workload)
        count, shape = len(self.operands(task.workload, config)), w.out_shape
        data, weight, *_ = *arguments[:count], Array(None)
        extras: list[Array | Planes | View] = []
        for kind, array in zip(task.epilogue_arguments, arguments[count:]):
            tensor = view_of(b, array, shape, config.out_layout)
            extras.append(
                tensor if kind in TENSORS else Planes(array) if kind == "plane" else array
            )
        whole = view_of(b, out, (shape[0], channels.stop, *shape[2:]), config.out_layout)
        output = Output(b, whole, channels.start, w.channels, task.epilogue, extras)
        view = view_of(b, data, w.shape, config.in_layout)
        if w.has_zero_point:
            view = replace(view, zero=b.load(arguments[2], 0))
        self.emit(b, w, config, view, weight, output)

    def for_cpu(self, config: Config, cpu: Cpu) -> Config:
        """The config in the form that suits the CPU."""
        if not (self.has_neon_form and has_neon(cpu)):
            return config
        return replace(config, knobs=tuple({**dict(config.knobs), _NEON: 1}.items()))

    def refusal(self, workload: Workload) -> str | None:
        """Why no config can run a sound workload, if none can."""
        if workload.op not in self.ops:
            return f"runs {', '.join(self.ops)}, not {workload.op}"
        if reason := self.shape_refusal(as_image(workload)):
            return reason
        if workload.dtypes not in self.dtypes:
            taken = " or ".join(map(number_types, self.dtypes))
            return f"takes {taken}, not {workload.number_types}"
        weight = workload.weight_shape if workload.has_weight else ()
        held = [(view.size,) for view in workload.views]
        if max(map(math.prod, (workload.shape, weight, workload.out_shape, *held))) > MOST_ELEMENTS:
            return f"takes tensors of {MOST_ELEMENTS} elements at most"
        return None

    def layout_fault(self, workload: Workload, in_layout: str, out_layout: str) -> str | None:
        sides = (workload.shape, in_layout), (workload.out_shape, out_layout)
        for shape, layout in sides:
            if not (layout == MATRIX if len(shape) < 4 else _takes(shape, layout)):
                return f"cannot hold shape {shape} in layout {layout}"
        return None

    def knob_fault(self, workload: Workload, config: Config) -> str | None:
        """For a workload and layouts that have passed their checks."""
        values = dict(config.knobs)
        neon = values.pop(_NEON, 1) if self.has_neon_form else 1
        if type(neon) is not int or neon != 1:
            return f"needs {_NEON} to be 1, or left out"
        if values.keys() != self.knobs.keys():
            return f"needs the knobs {', '.join(self.knobs)}"
        for name, (most, _, least) in self.knobs.items():
            if type(values[name]) is not int or not least <= values[name] <= most:
                return f"needs {name} to be a whole number from {least} to {most}"
        if values["lanes"].bit_count() != 1:
            return "needs lanes to be a power of two"
        if self.dot and values["lanes"] not in self.dot.widths:
            return f"needs lanes to be one of {self.dot.widths}"
        return self.config_refusal(as_image(workload), config)


class LayoutKeeper(Family):
    """Its output is in its input's layout, and each thread takes one chunk."""

    dtypes: tuple[tuple[str, ...], ...] = (FLOAT32,)
    knobs: Mapping[str, Knob] = dict(lanes=LANES, chunks=CHUNKS)

    def config_refusal(self, w: Workload, config: Config) -> str | None:
        return None if config.in_layout == config.out_layout else "keeps its input's layout"

    def propose(self, w: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> Iterable[Knobs]:
        return [{"chunks": cpu.threads} if "chunks" in self.knobs else {}]


class BareFamily(LayoutKeeper):
    """It has no layouts and no epilogue, so it writes on bare arrays."""

    @abstractmethod
    def compute(self, b: Builder, w: Workload, config: Config, arrays: Sequence[Array]) -> None:
        """`arrays` hold the operands, then the result."""

    def write(
        self, b: Builder, kernel: Kernel, arguments: Sequence[Array], out: Array, channels: range
    ) -> None:
        self.compute(b, kernel.task.workload, kernel.config, [*arguments, out])


def of_one_type(dtypes: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    return tuple((dtype,) * 3 for dtype in dtypes)


def array_shape(shape: Shape, layout: str) -> Shape:
    return shape if layout == MATRIX else physical_shape(shape, layout)


def _takes(shape: Shape, layout: str) -> bool:
    known = layout == "NHWC" or (is_layout(layout) and layout.startswith(PLAIN))
    return known and fits(shape, layout)
