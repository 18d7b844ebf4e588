"""The stage that leaves a library which has passed its reference, or raises.

It is the tuned model, or that with safer kernels where it was wrong, or else the untuned one.
"""

from dataclasses import replace
from pathlib import Path

from ..backends.backend import load_backend
from ..backends.reading import untuned_module
from ..core.errors import TunerError, warn
from ..core.scratch import blame_scratch
from ..planning.parts import Conversion, layers_of
from ..planning.problem import Option
from ..verify.inputs import Arrays
from ..verify.outputs import Mismatch
from ..verify.reference import Outputs
from ..verify.verdict import judge
from .job import BuildJob
from .plan import Plan
from .retreat import step_back


def checked(job: BuildJob, plan: Plan) -> Plan:
    """The plan of the job's library once that is right, with its check."""
    try:
        return _judged(job, plan, job.library, locate=True)
    except Mismatch as error:
        fault = error
    if plan.untuned:
        raise _refusal(job, plan, f"the untuned model is wrong: {fault}")
    plan = replace(plan, timing=None)  # a plan that is built again has the old library's
    if safer := _stepped_back(job, plan, fault):
        return safer
    try:
        return fallen_back(job, plan, f"the tuned one is wrong: {fault}")
    except TunerError as error:
        blame_scratch(error)
        fate = "is wrong too" if isinstance(error, Mismatch) else f"fails ({error})"
        cause = f"the tuned model is wrong: {fault}; the untuned one {fate}"
        raise _refusal(job, plan, cause) from None


def fallen_back(job: BuildJob, plan: Plan, reason: str) -> Plan:
    """Put the untuned model in the library's place. Raises TunerError unless that is right."""
    library = job.scratch / "fallback.so"
    plan = replace(plan, untuned=True, fallback=reason)
    job.progress("Compiling the untuned model", None)
    job.compile(plan, library)
    plan = _judged(job, plan, library)
    info = plan.target_here()
    transforms = []
    if not plan.is_dynamic:  # TVM compiles no op of such a model
        transforms = load_backend().untuned_transforms(untuned_module(*job.model, info), None, info)
    library.replace(job.library)
    # Nothing of the rejected plan's cost or proof holds for it.
    return replace(
        plan,
        layers=layers_of(job.net, [Option()] * len(job.net.ops), {}),
        conversions=tuple(Conversion(transform, 0.0, "default") for transform in transforms),
        cost=0.0,
        lower_bound=0.0,
        optimal=False,
        search=None,
    )


def _stepped_back(job: BuildJob, wrong: Plan, fault: Mismatch) -> Plan | None:
    """The plan with safer kernels for the fewest layers whose library passes, if there is one."""
    trial = job.scratch / "trial.so"
    passed = []

    def passes(plan: Plan, note: str) -> bool:
        job.progress("Stepping back at the layers that may be at fault", None)
        try:
            job.compile(plan, trial)
            plan = _judged(job, plan, trial)
        except TunerError as error:
            blame_scratch(error)
            return False
        passed.append(plan.noting(f"{note}, as the first plan was wrong: {fault}"))
        trial.replace(job.library)
        return True

    step_back(wrong, job.net, passes)
    if not passed:
        return None
    warn(passed[-1].notes[-1])
    return passed[-1]


def _judged(job: BuildJob, plan: Plan, library: Path, locate: bool = False) -> Plan:
    """The plan with its check. Raises Mismatch."""
    reference = job.reference
    assert reference is not None

    def run(inputs: Arrays) -> Outputs:
        job.progress(f"Checking against {reference.name}", None)
        return job.run(library, inputs)

    with job.spending("checking"):
        check = judge(plan, run, reference, job.device, locate)
    return replace(plan, check=check)


def _refusal(job: BuildJob, plan: Plan, cause: str) -> TunerError:
    if plan.tolerance is not None:
        cure = "allow a larger tolerance"
    elif job.reference and job.reference.runtime:
        cure = "export the model without that layer"
    else:
        cure = "make sure that the reference computes this model"
    return TunerError(f"{cause}, so nothing is delivered; {cure}")
