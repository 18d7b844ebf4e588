"""Building a plan's library, choosing between it and the untuned model, and publishing."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .backends.backend import Params, load_backend
from .backends.toolchain import TargetInfo
from .core import publishing
from .core.configs import Config
from .core.errors import TunerError, one_line, warn
from .core.isolation import compiling_apart
from .core.workloads import Workload
from .devices import models
from .devices.device import Device
from .devices.jobs import Progress
from .devices.objects import export_graph
from .devices.worker import TrialFailed
from .graph.graph import Graph
from .plan.parts import Check, Conversion, Timing
from .plan.plan import Plan
from .planning.network import Network
from .report import FILE_NAME as REPORT
from .report import leave_page
from .verification.apart import outputs_of
from .verification.reference import UNTUNED, Reference
from .verification.untuned import build_untuned_library
from .verification.verdict import Mismatch, judge

if TYPE_CHECKING:  # it needs the onnx package
    from .verification.onnx_model import OnnxModel

FILES = "model.so", "plan.json", "kernels.log", REPORT  # the library is there only with the rest


def build_library(plan: Plan, net: Network, info: TargetInfo, path: Path) -> None:
    with compiling_apart([lambda: export_graph(plan.lower(net), info, path)]), suppress(Exception):
        import_module(f"{__package__}.report.plots")  # it takes a second, and we wait anyway


def check_left_undone(info: TargetInfo) -> Check:
    cure = "run `tvm-graph-tuner verify` on one that can"
    return Check(remark=f"this machine cannot run code for {info}; {cure}")


@dataclass
class Delivery:
    """Settles what `library` holds: the tuned model, or the untuned one if that is wrong or slower.

    Whichever it is has passed the reference.
    """

    plan: Plan
    model: tuple[Any, Params | None]
    graph: Graph
    library: Path
    reference: Reference
    device: Device
    progress: Progress

    def settle(self, seconds: float | None, peer: "OnnxModel | None" = None) -> None:
        """Raises if neither is right. `seconds` are for timing the two; None times nothing.

        With a `peer`, ONNX Runtime on that model is timed in place of the untuned one.
        """
        plan = self.plan
        expected = bool(seconds is not None or self.reference.model or plan.rounded)
        if expected:
            self.find_reference()
        try:
            plan.check = self._judge(plan, self.library)
        except Mismatch as fault:
            try:
                self._fall_back(f"the tuned one is wrong: {fault}")
            except TunerError as error:
                fate = "is wrong too" if isinstance(error, Mismatch) else f"fails ({error})"
                raise TunerError(
                    f"the tuned model is wrong: {fault}; the untuned one {fate}, so nothing is "
                    "delivered; export the model without that layer, or check on real inputs"
                ) from None
            return
        if expected and not plan.check.reference:
            warn(f"the model is not checked: {plan.check.remark}")
        if seconds is not None:
            try:
                if peer:
                    self._race_peer(peer, seconds)
                else:
                    self._race(seconds)
            except TrialFailed as error:
                self._remark(f"the model could not be timed ({error})")

    def find_reference(self) -> None:
        """The untuned model serves where there is no other."""
        if self.reference.wants_untuned:
            self.reference = self.reference.or_untuned(self._untuned, self.device)

    def _race_peer(self, peer: "OnnxModel", seconds: float) -> None:
        self.progress("Timing the model beside ONNX Runtime", seconds)
        inputs = self.reference.inputs
        with self.spending("measuring"):
            model = peer.showing(peer.outputs, inputs).SerializeToString()
            tuned, theirs, name = models.race_onnx_runtime(
                self.device, self.library, model, peer.folder, inputs, seconds
            )
        if theirs is None:
            self._remark(f"ONNX Runtime cannot run the file ({name}), so it is not timed")
            name = "ONNX Runtime"
        self.plan.timing = Timing(str(self.device.machine), None, tuned, theirs, name)

    def _race(self, seconds: float) -> None:
        plan, libraries = self.plan, [self.library]
        try:
            libraries.append(self._untuned())
        except TunerError as error:
            warn(f"TVM cannot build the untuned model ({error}), so it is not timed")
        self.progress("Timing the model", seconds)
        with self.spending("measuring"):
            runs = models.run_models(self.device, libraries, self.reference.inputs, seconds)
        tuned, untuned = runs[0].seconds, runs[1].seconds if runs[1:] else None
        plan.timing = Timing(str(self.device.machine), untuned, tuned)
        if untuned is not None and untuned < tuned:
            try:
                self._fall_back("it was the faster")
            except Mismatch as fault:
                self._remark(f"the untuned model was the faster, but is wrong: {fault}")

    def _remark(self, note: str) -> None:
        self.plan.notes.append(note)
        warn(note)

    def _fall_back(self, reason: str) -> None:
        plan, untuned = self.plan, self._untuned()
        if self.reference.name == UNTUNED:
            plan.check = Check(remark=f"{self.reference.remark}; {UNTUNED} was the only reference")
        else:
            plan.check = self._judge(replace(plan, untuned=True), untuned)
        transforms = load_backend().untuned_transforms(*self.model, plan.target_here())
        plan.untuned, plan.fallback = True, reason
        plan.conversions = [Conversion(t, 0.0, "default") for t in transforms]
        untuned.replace(self.library)
        warn(f"the untuned model is delivered, as {reason}")

    def _judge(self, plan: Plan, library: Path) -> Check:
        def run(inputs: Any) -> list[np.ndarray]:
            self.progress(f"Checking against {self.reference.name}", None)
            return outputs_of(library, inputs, self.device)

        with self.spending("checking"):
            return judge(plan, run, self.reference, self.device, locate=not plan.untuned)

    def _untuned(self) -> Path:
        if isinstance(built := self._untuned_build, str):
            raise TunerError(built)
        return built

    @cached_property
    def _untuned_build(self) -> Path | str:
        """The library, or why there is none."""
        self.progress("Compiling the untuned model", None)
        path = self.library.with_name("untuned.so")
        try:
            with self.spending("compiling"):
                build_untuned_library(self.model, self.graph, self.plan.target_here(), path)
        except Exception as error:
            return one_line(error)
        return path

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        started, spent = time.monotonic(), self.plan.spent
        try:
            yield
        finally:
            spent[activity] = spent.get(activity, 0.0) + time.monotonic() - started


def publish(
    plan: Plan, library: Path, log: Iterable[tuple[Workload, Config, float]] | Path, folder: Path
) -> None:
    """`log` is the entries of kernels.log, or an earlier one to keep."""
    info = plan.target_here()
    plan.instructions = info.arch, *info.flags.split()
    with publishing.publishing(folder, FILES) as stage:
        shutil.move(library, stage / "model.so")
        plan.save(stage / "plan.json")
        if not isinstance(log, Path):
            load_backend().write_records(stage / "kernels.log", log, info)
        elif log.is_file():
            shutil.copyfile(log, stage / "kernels.log")
        leave_page(plan, stage)
