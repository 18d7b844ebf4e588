"""Building a plan's library, choosing between it and the untuned model, and publishing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends.backend import Params, load_backend
from ..backends.libraries import write_tuned, write_untuned
from ..backends.reading import untuned_module
from ..backends.toolchain import TargetInfo
from ..core.errors import TunerError, one_line, warn
from ..core.isolation import compile_apart, compiling_apart
from ..core.scratch import blame_scratch
from ..measure import models
from ..measure.device import Device
from ..measure.jobs import Progress
from ..measure.worker import TrialFailed
from ..planning.network import Network
from ..planning.parts import Check, Conversion, Timing, layers_of
from ..planning.problem import Option
from ..report.text import untuned_time
from ..verify.apart import outputs_of
from ..verify.reference import Reference
from ..verify.untuned import build_untuned_library
from ..verify.verdict import Mismatch, judge
from .plan import Plan
from .retreat import step_back

if TYPE_CHECKING:  # it needs the onnx package
    from ..verify.onnx_model import OnnxModel

_LEAST_TIMING = 1.0  # seconds, for an untuned model that is delivered with no budget


def build_library(plan: Plan, net: Network, info: TargetInfo, path: Path) -> None:
    with (
        compiling_apart([lambda: write_tuned(plan.lower(net), info, plan.cpu.threads, path)]),
        suppress(Exception),
    ):
        import_module("..report.plots", __package__)  # it takes a second, and we wait anyway


def build_untuned(plan: Plan, model: tuple[Any, Params | None], path: Path) -> None:
    compile_apart(lambda: write_untuned(*model, plan.target_here(), plan.cpu.threads, path))


def check_left_undone(info: TargetInfo) -> Check:
    cure = "run `tvm-graph-tuner verify` on one that can"
    return Check(remark=f"this machine cannot run code for {info}; {cure}")


@dataclass
class Delivery:
    """Settles what `library` holds, and leaves in `plan` what describes that.

    It is the tuned model, or that with safer kernels where it was wrong, or else the untuned one.
    Whichever it is has passed the reference.
    """

    plan: Plan
    model: tuple[Any, Params | None]
    net: Network
    library: Path
    reference: Reference
    device: Device
    progress: Progress

    def settle(self, seconds: float | None, peer: "OnnxModel | None" = None) -> None:
        """Raises if none is right. `seconds` are for timing it; with None, a tuned one is not.

        With a `peer`, ONNX Runtime on that model is timed in place of the untuned one.
        """
        expected = bool(seconds is not None or self.reference.model or self.plan.rounded)
        if expected:
            self.find_reference()
        try:
            self.plan.check = self._judge(self.plan, self.library, locate=True)
        except Mismatch as fault:
            if self.plan.untuned:
                raise self._refusal(f"the untuned model is wrong: {fault}") from None
            self.plan.timing = None  # a plan that is built again has the old library's
            if not self._step_back(fault):
                self._replace_wrong(fault, seconds or _LEAST_TIMING, peer)
                return
        assert self.plan.check is not None
        if expected and not self.plan.check.reference:
            warn(f"the model is not checked: {self.plan.check.remark}")
        if seconds is not None:
            with self._timing():
                if peer:
                    self._race_peer(peer, seconds)
                else:
                    self._race(seconds)

    def find_reference(self) -> None:
        """The untuned model serves where there is no other."""
        if self.reference.wants_untuned:
            self.reference = self.reference.or_untuned(self._untuned, self.device)

    def _step_back(self, fault: Mismatch) -> bool:
        """Whether safer kernels for some layers give a library that passes."""
        wrong, trial = self.plan, self.library.with_name("trial.so")

        def passes(plan: Plan, note: str) -> bool:
            self.progress("Stepping back at the layers that may be at fault", None)
            try:
                with self.spending("compiling"):
                    build_library(plan, self.net, plan.target_here(), trial)
                plan.check = self._judge(plan, trial)
            except TunerError as error:
                blame_scratch(error)
                return False
            plan.notes = [*wrong.notes, f"{note}, as the first plan was wrong: {fault}"]
            self.plan = plan
            trial.replace(self.library)
            return True

        step_back(wrong, self.net, passes)
        if self.plan is not wrong:
            warn(self.plan.notes[-1])
        return self.plan is not wrong

    def _replace_wrong(self, fault: Mismatch, seconds: float, peer: "OnnxModel | None") -> None:
        """Deliver the untuned model, and time it, since it may be far slower than was hoped."""
        try:
            self._fall_back(f"the tuned one is wrong: {fault}")
        except TunerError as error:
            blame_scratch(error)
            fate = "is wrong too" if isinstance(error, Mismatch) else f"fails ({error})"
            cause = f"the tuned model is wrong: {fault}; the untuned one {fate}"
            raise self._refusal(cause) from None
        with self._timing():
            if peer:
                self._race_peer(peer, seconds)
            else:
                (untuned,) = self._time([self.library], seconds)
                self.plan.timing = Timing(str(self.device.machine), untuned, None)
        self._announce_untuned()

    def _refusal(self, cause: str) -> TunerError:
        if self.plan.tolerance is not None:
            cure = "allow a larger tolerance"
        elif self.reference.runtime:
            cure = "export the model without that layer"
        else:
            cure = "make sure that the reference computes this model"
        return TunerError(f"{cause}, so nothing is delivered; {cure}")

    @contextmanager
    def _timing(self) -> Iterator[None]:
        try:
            yield
        except TrialFailed as error:
            blame_scratch(error)
            self._remark(f"the model could not be timed ({error})")

    def _time(self, libraries: list[Path], seconds: float) -> list[float]:
        self.progress("Timing the model", seconds)
        with self.spending("measuring"):
            runs = models.run_models(self.device, libraries, self.reference.inputs, seconds)
        return [run.seconds for run in runs]

    def _race_peer(self, peer: "OnnxModel", seconds: float) -> None:
        self.progress("Timing the model beside ONNX Runtime", seconds)
        inputs = self.reference.inputs
        with self.spending("measuring"):
            model = peer.showing(peer.outputs, inputs).SerializeToString()
            ours, theirs, name = models.race_onnx_runtime(
                self.device, self.library, model, peer.folder, inputs, seconds
            )
        if theirs is None:
            self._remark(f"ONNX Runtime cannot run the file ({name}), so it is not timed")
            name = "ONNX Runtime"
        untuned, tuned = (ours, None) if self.plan.untuned else (None, ours)
        self.plan.timing = Timing(str(self.device.machine), untuned, tuned, theirs, name)

    def _race(self, seconds: float) -> None:
        libraries = [self.library]
        try:
            libraries.append(self._untuned())
        except TunerError as error:
            blame_scratch(error)
            warn(f"TVM cannot build the untuned model ({error}), so it is not timed")
        tuned, *others = self._time(libraries, seconds)
        untuned = others[0] if others else None
        self.plan.timing = Timing(str(self.device.machine), untuned, tuned)
        if untuned is not None and untuned < tuned:
            try:
                self._fall_back("it was the faster")
            except TunerError as error:
                blame_scratch(error)
                fate = "is wrong" if isinstance(error, Mismatch) else "fails"
                self._remark(f"the untuned model was the faster, but {fate}: {error}")
            else:
                self._announce_untuned()

    def _remark(self, note: str) -> None:
        self.plan.notes.append(note)
        warn(note)

    def _fall_back(self, reason: str) -> None:
        plan, untuned = self.plan, self.library.with_name("fallback.so")
        self.progress("Compiling the untuned model", None)
        with self.spending("compiling"):
            build_untuned(plan, self.model, untuned)
        plan.check = self._judge(replace(plan, untuned=True), untuned)
        info = plan.target_here()
        transforms = load_backend().untuned_transforms(
            untuned_module(*self.model, info), None, info
        )
        plan.untuned, plan.fallback = True, reason
        plan.layers = layers_of(self.net, [Option()] * len(self.net.ops), {})
        plan.conversions = [Conversion(t, 0.0, "default") for t in transforms]
        untuned.replace(self.library)

    def _announce_untuned(self) -> None:
        """Nothing of the rejected plan's cost or proof holds for it."""
        plan = self.plan
        plan.cost = (plan.timing.untuned if plan.timing else None) or 0.0
        plan.lower_bound, plan.optimal = 0.0, False
        warn(f"the untuned model is delivered{untuned_time(plan)}, as {plan.fallback}")

    def _judge(self, plan: Plan, library: Path, locate: bool = False) -> Check:
        def run(inputs: Any) -> list[np.ndarray]:
            self.progress(f"Checking against {self.reference.name}", None)
            return outputs_of(library, inputs, self.device)

        with self.spending("checking"):
            return judge(plan, run, self.reference, self.device, locate)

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
                build_untuned_library(self.model, self.net.graph, self.plan.target_here(), path)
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
