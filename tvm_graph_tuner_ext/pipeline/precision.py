"""bfloat16: where it may be used, and taking it back from the layers that it harms most."""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.backend import load_backend
from ..backends.libraries import write_tuned
from ..backends.toolchain import TargetInfo
from ..codegen.lowering import lower_with_switches
from ..core.errors import TunerError, warn
from ..core.isolation import compile_apart
from ..graph.ops.quantized import QUANTIZE
from ..kernels import space
from ..kernels.families import in_float32
from ..kernels.spec import Cpu
from ..planning.network import Network
from ..verify.apart import outputs_of
from ..verify.inputs import Arrays
from ..verify.reference import Case
from ..verify.verdict import Mismatch, Run, compare_outputs
from .delivery import Delivery, build_library
from .plan import Plan

PRECISIONS = "float32", "bfloat16"


def cpu_for(precision: str, cpu: Cpu, net: Network, info: TargetInfo, notes: list[str]) -> Cpu:
    """The CPU with the instructions that kernels may use. Says why, if bfloat16's are not."""
    if precision == "float32":
        return in_float32(cpu)
    if cpu == in_float32(cpu):
        cause = f"{info} has no bfloat16 instructions"
    elif any(op.node.op == QUANTIZE for op in net.ops):
        cause = "a quantized model rounds only where it says so"
    else:
        return cpu
    notes.append(f"{cause}, so its floats stay in float32")
    warn(notes[-1])
    return in_float32(cpu)


def keep_within_tolerance(job: Delivery, solve: Callable[[Collection[int]], Plan]) -> None:
    """Give the job a plan and a library that hold the tolerance, if bfloat16 is what breaks it.

    `solve` takes the layers that may run in bfloat16.
    """
    fastest = job.plan
    if not fastest.rounded:
        return
    job.find_reference()
    run = partial(outputs_of, job.library, device=job.device)
    if not job.reference.name or not (fault := _fault(job, run)):
        return
    try:
        kept = _least_harmful(job, fault.case)
    except TunerError as error:
        warn(f"the harm that each layer does cannot be measured ({error})")
        kept = []
    while True:
        job.plan = replace(solve(kept), notes=fastest.notes, spent=fastest.spent)
        job.progress(f"Compiling with {len(job.plan.rounded)} layers in bfloat16", None)
        with job.spending("compiling"):
            build_library(job.plan, job.net, job.plan.target_here(), job.library)
        # Other kernels round in other ways, so what held by a little may not hold now.
        if not kept or not _fault(job, run):
            break
        kept = kept[: len(kept) * 2 // 3]
    back, count = len(fastest.rounded) - len(job.plan.rounded), len(fastest.rounded)
    job.plan.notes.append(
        f"{back} of {count} layers went back from bfloat16 to float32: with all of them, {fault}"
    )


def _fault(job: Delivery, run: Run) -> Mismatch | None:
    try:
        with job.spending("checking"):
            compare_outputs(job.plan, run, job.reference)
    except Mismatch as error:
        return error
    return None


def _least_harmful(job: Delivery, case: Case) -> list[int]:
    """As many of the plan's layers in bfloat16 as hold the tolerance, the most harmful last.

    Harm is measured on the `case` that failed. One library serves for every trial, since an input
    turns each layer's rounding on or off.
    """
    plan, backend, info, exact = job.plan, load_backend(), job.plan.target_here(), {}
    for i in plan.rounded:
        workload, kernel = plan.layers[i].workload, plan.layers[i].kernel
        assert workload and kernel
        layouts = kernel.config.in_layout, kernel.config.out_layout
        exact[i] = space.proposals(workload, *layouts, in_float32(plan.cpu))[0]
    library, choice = job.library.with_name("switched.so"), [x.option for x in plan.layers]

    def build() -> None:
        graph = lower_with_switches(job.net, choice, plan.cpu, backend.evaluate, exact)
        write_tuned(graph, info, plan.cpu.threads, library)

    def run(rounded: Collection[int], inputs: Arrays) -> list[np.ndarray]:
        job.progress("Measuring what each layer in bfloat16 does to the outputs", None)
        name = "+".join([*inputs, "switches"])  # longer than any that is taken
        return outputs_of(library, inputs | {name: np.isin(list(exact), list(rounded))}, job.device)

    def breaks(count: int) -> bool:
        return _fault(job, partial(run, ranked[:count])) is not None

    job.progress("Compiling the model in both precisions", None)
    with job.spending("compiling"):
        compile_apart(build)
    with job.spending("checking"):
        right = run([], case.inputs)
        ranked = sorted(exact, key=lambda i: _distance(run([i], case.inputs), right))
    return ranked[: bisect.bisect(range(1, len(ranked)), False, key=breaks)]


def _distance(outputs: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> float:
    """By squares, which are steadier than the largest difference, and add up over layers."""
    total = 0.0
    for ours, theirs in zip(outputs, right):
        finite = np.isfinite(theirs)
        ours, theirs = (x[finite].astype("float64") for x in (ours, theirs))
        total += np.sum((ours - theirs) ** 2) / (np.sum(theirs**2) or 1)
    return total if math.isfinite(total) else math.inf
