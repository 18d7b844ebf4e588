"""The stage that times a library beside its baseline."""

from dataclasses import replace
from pathlib import Path

from ..core.errors import TunerError, warn
from ..core.scratch import blame_scratch
from ..graph.sizes import usual, usual_point
from ..measure import models
from ..measure.worker import TrialFailed
from ..planning.parts import Timing
from ..verify.inputs import Arrays
from ..verify.verdict import Mismatch
from .checking import fallen_back
from .job import BuildJob
from .plan import Plan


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
            (untuned,) = _times(job, [job.library], seconds)
            plan = replace(plan, timing=Timing(str(job.device.machine), untuned, None))
    except TrialFailed as error:
        blame_scratch(error)
        return _remarked(plan, f"the model could not be timed ({error})")
    return replace(
        plan, timing=plan.timing and replace(plan.timing, sizes=usual_point(plan.inputs))
    )


def _inputs(job: BuildJob) -> Arrays:
    """Open sizes get their usual values, which are the only ones that TVM's own build takes."""
    assert job.reference is not None
    shapes = {name: usual(shape) for name, (shape, _) in job.net.graph.input_types().items()}
    sets = [job.reference.inputs, *job.reference.sets.values()]
    return next(x for x in sets if all(s is None or x[n].shape == s for n, s in shapes.items()))


def _times(job: BuildJob, libraries: list[Path], seconds: float) -> list[float]:
    job.progress("Timing the model", seconds)
    with job.spending("measuring"):
        runs = models.run_models(job.device, libraries, _inputs(job), seconds)
    return [run.seconds for run in runs]


def _beside_onnx_runtime(job: BuildJob, plan: Plan, seconds: float) -> Plan:
    assert job.reference and job.reference.model
    file = job.reference.model
    inputs = _inputs(job)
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
        untuned=ours if plan.untuned else None,
        tuned=None if plan.untuned else ours,
        reference=theirs,
        reference_name=name,
    )
    return replace(plan, timing=timing)


def _beside_untuned(job: BuildJob, plan: Plan, seconds: float) -> Plan:
    libraries = [job.library]
    try:
        if not plan.needs_program:
            libraries.append(job.tvms_library())
    except TunerError as error:
        blame_scratch(error)
        warn(f"TVM cannot build the untuned model ({error}), so it is not timed")
    tuned, *others = _times(job, libraries, seconds)
    untuned = others[0] if others else None
    plan = replace(plan, timing=Timing(str(job.device.machine), untuned, tuned))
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
