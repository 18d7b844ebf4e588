"""What a family of kernels states about itself."""

import statistics
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..graph.epilogues import TENSORS
from ..graph.layouts import PLAIN, Shape, fits, is_layout, physical_shape
from ..graph.sizes import is_open
from ..graph.workloads import MATRIX, Weighted, Workload, number_types
from .emit.builder import MOST_ELEMENTS, Array, Builder
from .emit.tensors import Output, Planes, View, as_image, view_of
from .estimates import Work
from .packing import Packing
from .provider import ArrayType, Provider
from .spec import Config, Cpu, Kernel

FLOAT32 = ("float32", "float32", "float32")
Knobs = dict[str, int]
Kind = TypeVar("Kind", bound=Workload)  # of the workloads that a family's methods see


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
# This knob is 1 or absent, so that other CPUs' configs and older plans need not name it.
_NEON = "neon"


def has_neon(cpu: Cpu) -> bool:
    """Whether it is AArch64, the only target with 32 registers of 4 floats."""
    return (cpu.lanes, cpu.registers) == (4, 32)


def in_neon_form(config: Config) -> bool:
    """Whether the code is shaped for AArch64. It is right on any CPU."""
    return _NEON in dict(config.knobs)


class Channels(NamedTuple):
    """Where a kernel writes, in an output that it may share with others."""

    first: int
    total: int


class Family(Provider, Generic[Kind]):
    """Kernels that share a generator, and differ in their knobs.

    The methods that a family overrides see a matrix as an image of one line. Their reasons for
    refusing follow the family's name in a sentence, as in "takes no groups".
    """

    ops: tuple[str, ...]
    dtypes: tuple[tuple[str, ...], ...]  # each has the types of data, weight and output
    knobs: Mapping[str, Knob]  # "lanes" is among them
    open_knobs: Mapping[str, Knob] = {}  # that a config also has where its pixels are open
    takes_open_sizes = True
    has_neon_form = False  # whether `emit` heeds `in_neon_form`

    def shape_refusal(self, w: Kind) -> str | None:
        """Why no config runs this form of one of its operators."""
        return None

    def config_refusal(self, w: Kind, config: Config) -> str | None:
        """Why these layouts and knobs, each valid alone, do not go together."""
        return None

    @abstractmethod
    def propose(self, w: Kind, in_layout: str, out_layout: str, cpu: Cpu) -> Iterable[Knobs]:
        """Knobs worth timing, but for `lanes`. Any that turn out not to be valid are dropped."""

    @abstractmethod
    def work(self, w: Kind, config: Config, cpu: Cpu) -> Work:
        """An estimate of the cycles, and of the pieces that threads share. No size is open."""

    def variety(self, config: Config) -> Hashable:
        """What the first few proposals should differ in."""
        return None

    def suits(self, config: Config, cpu: Cpu) -> bool:
        """Whether a valid neighbour is worth a trial on this CPU."""
        return True

    def effect(self, w: Kind, config: Config) -> Hashable:
        """Equal for configs whose knobs come to the same code, once cut down to the workload."""
        return config

    def weight_shape(self, w: Kind, config: Config) -> Shape:
        assert isinstance(w, Weighted)
        return w.weight_shape

    def weight_type(self, workload: Workload) -> str:
        return workload.dtypes[1]

    def pack(self, w: Kind, config: Config, weight: np.ndarray) -> np.ndarray:
        """The weight as `emit` reads it."""
        return weight

    def packing(self, workload: Weighted, config: Config) -> Packing:
        """By default it is what the three methods above state, and no other config shares it."""
        return _OwnPacking(self, as_image(workload), config)

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        found = [(array_shape(workload.shape, config.in_layout), workload.dtypes[0])]
        if isinstance(workload, Weighted):
            packing = self.packing(workload, config)
            found.append((packing.shape, packing.dtype))
            if workload.has_zero_point:
                found.append(((1,), "int32"))
        return found

    def emit(
        self, b: Builder, w: Kind, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        """Write the code. `weight` is the second operand, if there is one."""
        raise NotImplementedError(f"{self.name} must override `emit`, or else `write`")

    def write(
        self, b: Builder, kernel: Kernel, arguments: Sequence[Array], out: Array, channels: Channels
    ) -> None:
        """`emit`, on bare arrays."""
        task, config = kernel
        w = as_image(kernel.task.workload)
        count = len(self.operands(task.workload, config))
        shape = w.out_shape
        data = arguments[0]
        weight = arguments[1] if count > 1 else Array(None)
        extras: list[Array | Planes | View] = []
        for kind, array in zip(task.epilogue_arguments, arguments[count:]):
            tensor = view_of(b, array, shape, config.out_layout)
            extras.append(
                tensor if kind in TENSORS else Planes(array) if kind == "plane" else array
            )
        whole = view_of(b, out, (shape[0], channels.total, *shape[2:]), config.out_layout)
        output = Output(b, whole, channels.first, w.channels, task.epilogue, extras)
        view = view_of(b, data, w.shape, config.in_layout)
        if isinstance(w, Weighted) and w.has_zero_point:
            view = replace(view, zero=b.load(arguments[2], 0))
        self.emit(b, w, config, view, weight, output)

    def proposals(
        self, workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
    ) -> Iterable[Config]:
        if not self.runs_on(cpu) or self.refusal(workload):
            return
        if self.layout_fault(workload, in_layout, out_layout):
            return
        for knobs in self.propose(as_image(workload), in_layout, out_layout, cpu):
            pairs = ("lanes", cpu.lanes), *knobs.items()
            config = self.for_cpu(Config(self.name, in_layout, out_layout, pairs), cpu)
            if not self.knob_fault(workload, config):
                yield config

    def fault(self, workload: Workload, config: Config) -> str | None:
        reason = (
            self.refusal(workload)
            or self.layout_fault(workload, config.in_layout, config.out_layout)
            or self.knob_fault(workload, config)
        )
        return reason and f"{self.name} {reason}"

    def estimate(self, workload: Workload, config: Config, cpu: Cpu) -> float:
        return statistics.fmean(
            self.work(as_image(fixed), config, cpu).seconds(cpu.threads)
            for fixed in workload.at_usual_points
        )

    def for_cpu(self, config: Config, cpu: Cpu) -> Config:
        """The config in the form that suits the CPU."""
        if not (self.has_neon_form and has_neon(cpu)):
            return config
        return replace(config, knobs=tuple({**dict(config.knobs), _NEON: 1}.items()))

    def refusal(self, workload: Workload) -> str | None:
        """Why no config can run a sound workload, if none can."""
        if workload.op not in self.ops:
            return f"runs {', '.join(self.ops)}, not {workload.op}"
        if workload.symbols and not self.takes_open_sizes:
            return "takes no open sizes"
        if reason := self.shape_refusal(as_image(workload)):
            return reason
        if workload.dtypes not in self.dtypes:
            taken = " or ".join(map(number_types, self.dtypes))
            return f"takes {taken}, not {workload.number_types}"
        if workload.at_usual_points[0].largest_tensor > MOST_ELEMENTS:
            return f"takes tensors of {MOST_ELEMENTS} elements at most"
        return None

    def layout_fault(self, workload: Workload, in_layout: str, out_layout: str) -> str | None:
        sides = (workload.shape, in_layout), (workload.out_shape, out_layout)
        for shape, layout in sides:
            if not (layout == MATRIX if len(shape) < 4 else _takes(shape, layout)):
                return f"cannot hold shape {shape} in layout {layout}"
        return None

    def knobs_of(self, workload: Workload) -> Mapping[str, Knob]:
        has_open_rows = workload.symbols and is_open(as_image(workload).out_shape[2:])
        return {**self.knobs, **self.open_knobs} if has_open_rows else self.knobs

    def knob_fault(self, workload: Workload, config: Config) -> str | None:
        """Why the knobs are wrong, if they are. The workload and the layouts are right."""
        values = dict(config.knobs)
        neon = values.pop(_NEON, 1) if self.has_neon_form else 1
        if type(neon) is not int or neon != 1:
            return f"needs {_NEON} to be 1, or left out"
        knobs = self.knobs_of(workload)
        if values.keys() != knobs.keys():
            return f"needs the knobs {', '.join(knobs)}"
        for name, (most, _, least) in knobs.items():
            if type(values[name]) is not int or not least <= values[name] <= most:
                return f"needs {name} to be a whole number from {least} to {most}"
        if values["lanes"].bit_count() != 1:
            return "needs lanes to be a power of two"
        if self.dot and values["lanes"] not in self.dot.widths:
            return f"needs lanes to be one of {self.dot.widths}"
        return self.config_refusal(as_image(workload), config)


@dataclass(frozen=True)
class _OwnPacking(Packing):
    family: Family[Any]
    workload: Workload
    config: Config

    @property
    def shape(self) -> Shape:
        return self.family.weight_shape(self.workload, self.config)

    @property
    def dtype(self) -> str:
        return self.family.weight_type(self.workload)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        assert isinstance(self.workload, Weighted)
        weight = weight.reshape(self.workload.weight_shape)
        return self.family.pack(self.workload, self.config, weight)


class LayoutKeeper(Family[Kind]):
    """Its output is in its input's layout, and each thread takes one chunk."""

    dtypes: tuple[tuple[str, ...], ...] = (FLOAT32,)
    knobs: Mapping[str, Knob] = dict(lanes=LANES, chunks=CHUNKS)

    def config_refusal(self, w: Kind, config: Config) -> str | None:
        return None if config.in_layout == config.out_layout else "keeps its input's layout"

    def propose(self, w: Kind, in_layout: str, out_layout: str, cpu: Cpu) -> Iterable[Knobs]:
        return [{"chunks": cpu.threads} if "chunks" in self.knobs else {}]


class BareFamily(LayoutKeeper[Kind]):
    """It has no layouts and no epilogue, so it writes on bare arrays."""

    @abstractmethod
    def compute(self, b: Builder, w: Kind, config: Config, arrays: Sequence[Array]) -> None:
        """`arrays` hold the operands, then the result."""

    def write(
        self, b: Builder, kernel: Kernel, arguments: Sequence[Array], out: Array, channels: Channels
    ) -> None:
        self.compute(b, as_image(kernel.task.workload), kernel.config, [*arguments, out])


def of_one_type(dtypes: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    return tuple((dtype,) * 3 for dtype in dtypes)


def array_shape(shape: Shape, layout: str) -> Shape:
    return shape if layout == MATRIX else physical_shape(shape, layout)


def _takes(shape: Shape, layout: str) -> bool:
    known = layout == "NHWC" or (is_layout(layout) and layout.startswith(PLAIN))
    return known and fits(shape, layout)
