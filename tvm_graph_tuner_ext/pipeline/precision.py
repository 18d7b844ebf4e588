"""bfloat16: where it may be used, and taking it back from the layers that it harms most."""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.backend import load_backend
from ..backends.libraries import write_tuned
from ..codegen.lowering import lower_with_switches
from ..core.errors import TunerError, warn
from ..core.isolation import compile_apart
from ..graph.ops.quantized import QUANTIZE
from ..kernels.families import in_float32
from ..kernels.spec import Cpu
from ..measure.device import Device
from ..planning.network import Network
from ..verify.inputs import Arrays
from ..verify.outputs import Mismatch, Run, compare_outputs
from ..verify.reference import Case, Outputs
from .job import BuildJob
from .plan import Plan
from .replanning import exact_kernel


def cpu_for(precision: str, device: Device, net: Network) -> tuple[Cpu, list[str]]:
    """The CPU with the instructions that kernels may use, and a note if bfloat16's are not."""
    exact = in_float32(device.cpu)
    if precision == "float32":
        return exact, []
    if device.cpu == exact:
        cause = f"{device.info} has no bfloat16 instructions"
    elif any(op.node.op == QUANTIZE for op in net.ops):
        cause = "a quantized model rounds only where it says so"
    else:
        return device.cpu, []
    note = f"{cause}, so its floats stay in float32"
    warn(note)
    return exact, [note]


def within_tolerance(
    job: BuildJob, fastest: Plan, solve: Callable[[Collection[int]], Plan]
) -> Plan:
    """A plan, and the job's library, that hold the tolerance if bfloat16 is what breaks it.

    `solve` takes the layers that may run in bfloat16.
    """
    if not (fastest.rounded and job.reference and job.best_reference().name):
        return fastest
    run = partial(job.run, job.library)
    if not (fault := _fault(job, fastest, run)):
        return fastest
    try:
        kept = _least_harmful(job, fastest, fault.case)
    except TunerError as error:
        warn(f"the harm that each layer does cannot be measured ({error})")
        kept = []
    while True:
        plan = solve(kept)
        job.progress(f"Compiling with {len(plan.rounded)} layers in bfloat16", None)
        job.compile(plan, job.library)
        # Other kernels round in other ways, so what held by a little may not hold now.
        if not kept or not _fault(job, plan, run):
            break
        kept = kept[: len(kept) * 2 // 3]
    count = len(fastest.rounded)
    back = count - len(plan.rounded)
    note = f"{back} of {count} layers went back from bfloat16 to float32: with all of them, {fault}"
    search = fastest.search and replace(fastest.search, gain=None)  # that was another plan's
    return replace(plan, search=search, model_name=fastest.model_name).noting(*fastest.notes, note)


def _fault(job: BuildJob, plan: Plan, run: Run) -> Mismatch | None:
    try:
        with job.spending("checking"):
            compare_outputs(plan, run, job.best_reference())
    except Mismatch as error:
        return error
    return None


def _least_harmful(job: BuildJob, plan: Plan, case: Case) -> list[int]:
    """As many of the plan's layers in bfloat16 as hold the tolerance, the most harmful last.

    Harm is measured on the `case` that failed. One library serves for every trial, since an input
    turns each layer's rounding on or off.
    """
    exact = {}
    for i in plan.rounded:
        kernel = exact_kernel(plan, plan.layers[i])
        assert kernel is not None
        exact[i] = kernel.config
    library = job.scratch / "switched.so"

    def build() -> None:
        graph = lower_with_switches(job.net, plan.choice, plan.cpu, load_backend().evaluate, exact)
        write_tuned(graph, plan.target_here(), plan.cpu.threads, library)

    def run(rounded: Collection[int], inputs: Arrays) -> Outputs:
        job.progress("Measuring what each layer in bfloat16 does to the outputs", None)
        name = "+".join([*inputs, "switches"])  # longer than any that is taken
        return job.run(library, inputs | {name: np.isin(list(exact), list(rounded))})

    def breaks(count: int) -> bool:
        return _fault(job, plan, partial(run, ranked[:count])) is not None

    job.progress("Compiling the model in both precisions", None)
    with job.spending("compiling"):
        compile_apart(build)
    with job.spending("checking"):
        right = run([], case.inputs)
        ranked = sorted(exact, key=lambda i: _distance(run([i], case.inputs), right))
    return ranked[: bisect.bisect(range(1, len(ranked)), False, key=breaks)]


def _distance(outputs: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> float:
    """The squared error, which is steadier than the largest difference, and adds up over layers."""
    total = 0.0
    for ours, theirs in zip(outputs, right):
        finite = np.isfinite(theirs)
        ours, theirs = (x[finite].astype("float64") for x in (ours, theirs))
        total += np.sum((ours - theirs) ** 2) / (np.sum(theirs**2) or 1)
    return total if math.isfinite(total) else math.inf
