"""What the stages of `tune` and `build` share. Each stage takes a Plan, and gives another."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from ..backends.backend import Params
from ..backends.libraries import write_tuned, write_untuned
from ..core.errors import TunerError, one_line
from ..core.isolation import compile_apart, compiling_apart
from ..graph.indices import index_ranges
from ..graph.sizes import at, usual, usual_point, usual_points
from ..measure.device import Device
from ..measure.jobs import Progress
from ..planning.network import Network
from ..verify import made_up
from ..verify.apart import outputs_of
from ..verify.inputs import Arrays
from ..verify.reference import Outputs, Reference
from ..verify.untuned import build_untuned_library
from .plan import Plan


@dataclass
class BuildJob:
    """A model on its way to a library, on one device."""

    model: tuple[Any, Params | None]  # the module, or the ONNX graph, and its params
    net: Network
    device: Device
    progress: Progress
    scratch: Path
    reference: Reference | None  # None where the device cannot run the target's code
    spent: dict[str, float] = field(default_factory=dict)  # seconds, by activity

    @property
    def library(self) -> Path:
        """The library of the plan that the latest stage gave."""
        return self.scratch / "model.so"

    @cached_property
    def usual_inputs(self) -> list[Arrays]:
        """Inputs to time it on: at the middle usual values of its open sizes, then at the ends."""
        assert self.reference is not None
        types = self.net.graph.input_types()
        shapes = {name: usual(shape) for name, (shape, _) in types.items()}
        sets = [self.reference.inputs, *self.reference.sets.values()]
        middle = next(
            x for x in sets if all(s is None or x[n].shape == s for n, s in shapes.items())
        )
        points = usual_points(types)
        ends = (point for point in (points[0], points[-1]) if point != usual_point(types))
        ranges = index_ranges(self.net.graph)
        return [middle, *(made_up.one_set(at(types, point), ranges) for point in ends)]

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.spent[activity] = self.spent.get(activity, 0.0) + time.monotonic() - started

    def compile(self, plan: Plan, path: Path) -> None:
        info = plan.target_here()
        threads = plan.cpu.threads
        with self.spending("compiling"):
            if plan.untuned:
                compile_apart(lambda: write_untuned(*self.model, info, threads, path))
                return
            with (
                compiling_apart([lambda: write_tuned(plan.lower(self.net), info, threads, path)]),
                suppress(Exception),
            ):
                import_module(
                    "..report.plots", __package__
                )  # it takes a second, and we wait anyway

    def run(self, library: Path, inputs: Arrays) -> Outputs:
        return outputs_of(library, inputs, self.device)

    def best_reference(self) -> Reference:
        """TVM's own build becomes the reference where there is no other."""
        assert self.reference is not None
        if not self.reference.name:
            self.reference = self.reference.or_untuned(self.tvms_library, self.device)
        return self.reference

    def tvms_library(self) -> Path:
        """What TVM builds without this package. Raises TunerError."""
        if isinstance(built := self._tvms_build, str):
            raise TunerError(built)
        return built

    @cached_property
    def _tvms_build(self) -> Path | str:
        """The library, or why there is none."""
        self.progress("Compiling the untuned model", None)
        path = self.scratch / "untuned.so"
        try:
            with self.spending("compiling"):
                build_untuned_library(self.model, self.net.graph, self.device.info, path)
        except Exception as error:
            return one_line(error)
        return path
