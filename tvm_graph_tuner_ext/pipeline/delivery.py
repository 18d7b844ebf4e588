"""From a compiled library to the one that is delivered: the stages of `tune` and `build` alike."""

from dataclasses import replace

from ..core.errors import warn
from ..planning.parts import Check
from ..report.text import untuned_time
from .checking import checked
from .job import BuildJob
from .plan import Plan
from .racing import timed

_LEAST_TIMING = 1.0  # seconds, for an untuned model that is delivered with no budget


def delivered(job: BuildJob, plan: Plan, seconds: float = 0.0, beside_peer: bool = False) -> Plan:
    """The plan of the library that the job ends with. Raises TunerError if none is right.

    The job's library must be the plan's. It is timed for `seconds`, if there are any.
    """
    if job.reference is None:
        cause = f"this machine cannot run code for {job.device.info}"
        check = Check(remark=f"{cause}; run `tvm-graph-tuner verify` on one that can")
        return replace(plan, check=check)
    if plan.untuned and not job.reference.name:  # it would be compared with itself
        warn(f"the model is not checked: {job.reference.remark}")
        return replace(plan, check=Check(remark=job.reference.remark))

    is_check_due = bool(seconds or job.reference.model or plan.rounded)
    if is_check_due:
        job.best_reference()
    was_tuned = not plan.untuned
    plan = checked(job, plan)
    if is_check_due and plan.check and not plan.check.reference:
        warn(f"the model is not checked: {plan.check.remark}")

    if was_tuned and plan.untuned:  # it may be far slower than was hoped
        seconds = seconds or _LEAST_TIMING
    if seconds:
        plan = timed(job, plan, seconds, beside_peer)
    if was_tuned and plan.untuned:
        plan = replace(plan, cost=(plan.timing and plan.timing.untuned) or 0.0)
        warn(f"the untuned model is delivered{untuned_time(plan)}, as {plan.fallback}")
    return plan
