"""The stage that times a library beside its baseline."""

from dataclasses import replace
from pathlib import Path

from ..core.errors import TunerError, warn
from ..core.scratch import blame_scratch
from ..graph.sizes import usual_point
from ..measure import models
from ..measure.models import ModelRun
from ..measure.worker import TrialFailed
from ..planning.parts import Timing
from ..verify.outputs import Mismatch
from .checking import fallen_back
from .job import BuildJob
from .plan import Plan
from .repricing import as_traced


def timed(job: BuildJob, plan: Plan, seconds: float, beside_peer: bool) -> Plan:
    """The plan with its timing. The baseline is ONNX Runtime, or else the untuned model.

    The untuned model takes the library's place if it is the faster, and right.
    """
    try:
        if beside_peer:
            plan = _beside_onnx_runtime(job, plan, seconds)
        elif not plan.untuned:
            plan = _beside_untuned(job, plan, seconds)
        else:
            (untuned,) = _runs(job, [job.library], seconds)
            plan = replace(plan, timing=Timing(str(job.device.machine), untuned.seconds, None))
    except TrialFailed as error:
        blame_scratch(error)
        return _remarked(plan, f"the model could not be timed ({error})")
    return replace(
        plan, timing=plan.timing and replace(plan.timing, sizes=usual_point(plan.inputs))
    )


def _runs(job: BuildJob, libraries: list[Path], seconds: float) -> list[ModelRun]:
    """Open sizes get their usual values, which are the only ones that TVM's own build takes."""
    job.progress("Timing the model", seconds)
    with job.spending("measuring"):
        return models.run_models(job.device, libraries, job.usual_inputs[0], seconds)


def _priced_by(job: BuildJob, plan: Plan, run: ModelRun) -> Plan:
    return as_traced(plan, job.net, run.calls) if run.calls and not plan.untuned else plan


def _beside_onnx_runtime(job: BuildJob, plan: Plan, seconds: float) -> Plan:
    assert job.reference and job.reference.model
    file = job.reference.model
    inputs = job.usual_inputs[0]
    job.progress("Timing the model beside ONNX Runtime", seconds)
    with job.spending("measuring"):
        model = file.showing(file.outputs, inputs).SerializeToString()
        ours, theirs, name = models.race_onnx_runtime(
            job.device, job.library, model, file.folder, inputs, seconds
        )
    if theirs is None:
        plan = _remarked(plan, f"ONNX Runtime cannot run the file ({name}), so it is not timed")
        name = "ONNX Runtime"
    timing = Timing(
        str(job.device.machine),
        untuned=ours.seconds if plan.untuned else None,
        tuned=None if plan.untuned else ours.seconds,
        reference=theirs,
        reference_name=name,
    )
    return replace(_priced_by(job, plan, ours), timing=timing)


def _beside_untuned(job: BuildJob, plan: Plan, seconds: float) -> Plan:
    libraries = [job.library]
    try:
        if not plan.needs_program:
            libraries.append(job.tvms_library())
    except TunerError as error:
        blame_scratch(error)
        warn(f"TVM cannot build the untuned model ({error}), so it is not timed")
    ours, *others = _runs(job, libraries, seconds)
    tuned = ours.seconds
    untuned = others[0].seconds if others else None
    plan = replace(
        _priced_by(job, plan, ours), timing=Timing(str(job.device.machine), untuned, tuned)
    )
    if untuned is None or tuned <= untuned or plan.usual:  # that one has fixed sizes
        return plan
    try:
        return fallen_back(job, plan, "it was the faster")
    except TunerError as error:
        blame_scratch(error)
        fate = "is wrong" if isinstance(error, Mismatch) else "fails"
        return _remarked(plan, f"the untuned model was the faster, but {fate}: {error}")


def _remarked(plan: Plan, note: str) -> Plan:
    warn(note)
    return plan.noting(note)
