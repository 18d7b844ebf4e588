"""The main job: read, search, price, solve, and check."""

import logging
import math
import shutil
import tempfile
import time
from collections.abc import Collection
from numbers import Real
from pathlib import Path
from typing import Any

from . import delivery
from .backends.backend import Params, load_backend
from .backends.toolchain import TargetInfo, find_compiler, load_toolchain
from .core.configs import Cpu
from .core.errors import TunerError, warn
from .core.files import PathLike, replacing
from .core.hardware import resolve_threads
from .devices.transforms import TransformTimer
from .devices.worker import Worker
from .graph.roles import OPT_OUT_OP
from .plan.plan import Plan, read_network
from .planning.network import Network
from .planning.problem import LayoutProblem, Option
from .report import leave_page
from .search.pricing import Pricer, TransformCost
from .search.refine import refine
from .search.search import Candidates, Progress, Search
from .solvers import METHODS

logger = logging.getLogger(__name__)


def tune(
    mod: Any,
    params: Params | None = None,
    target: Any = None,
    records: Any = None,
    budget: float = 300,
    transform_cost: TransformCost = None,
    solver: str = "auto",
    opt_out_ops: Collection[Any] = OPT_OUT_OP,
    *,
    threads: int | None = None,
    winograd: bool = True,
    output: PathLike | None = None,
    progress: Progress | None = None,
) -> Plan:
    """Choose every kernel and place every layout transform of a Relay or Relax module.

    Args:
        mod: An IRModule, or a Relay Function. It and `params` are left unchanged.
        params: Values for main's parameters, by name. The other parameters are the inputs.
        target: A TVM target in any form. None is this CPU with its vector instructions.
        records: An autotvm log: a path, (MeasureInput, MeasureResult) pairs, or several of them.
        budget: Seconds of measuring, stored trials included. 0 compiles and measures nothing.
        transform_cost: A CostModel, or a function from a Transform to seconds.
        solver: "auto", "dp", "pbqp" or "milp".
        opt_out_ops: The ops to look through.
        threads: Those that the model will run on. None is TVM_NUM_THREADS, else all cores.
        winograd: Whether Winograd convs, which round a little differently, may be chosen.
        output: A folder for model.so, plan.json, kernels.log and report.html.
        progress: Called with a message and the seconds left (or None), as the work goes on.
    """
    info = cpu_target(target)
    cpu = Cpu(info.lanes, info.registers, resolve_threads(threads))
    budget = _usable_budget(budget, info)
    if solver not in METHODS:
        raise TunerError(f"unknown solver {solver!r}; use one of {', '.join(METHODS)}")
    if budget or output is not None:
        find_compiler(info)  # fail now, not after the search
    folder = None if output is None else _writable(Path(output))
    progress = progress or (lambda message, _: logger.debug("%s", message))

    progress("Reading the model", None)
    backend = load_backend()
    net, notes = read_network(mod, params, opt_out_ops)
    workloads = {op.workload for op in net.ops if op.workload and op.workload.has_weight}
    logged = {} if records is None else backend.read_records(records, info, workloads)
    with Worker(cpu.threads) as worker, tempfile.TemporaryDirectory() as scratch:
        # A model that the caller gives is not second-guessed by the store, unless we measure.
        measures = budget or (transform_cost is None and info.native)
        timer = TransformTimer(info, cpu.threads, worker) if measures else None
        pricer = Pricer(transform_cost, info, cpu.threads, timer)
        search = Search(net, logged, info, cpu, worker, winograd)
        started = time.monotonic()
        checking = _checking_seconds(budget, search)
        deadline = started + budget - checking
        if budget:
            # Room for the last trials to end, and for the transforms.
            margin = max(0.04 * budget, min(0.1 * budget, 2))
            _search(search, net, pricer, deadline - margin, deadline, progress)
            progress("Measuring transforms", deadline - time.monotonic())
        candidates = search.candidates()
        solved, prices = refine(LayoutProblem.of(net, candidates), pricer, deadline, solver)
        plan = Plan.of(net, solved, candidates, prices, info.text, cpu)
        plan.notes = notes + _remarks(net, plan, warn_of_gaps=records is not None)

        library = Path(scratch, "model.so")
        if budget or folder:
            plan.spent["measuring"] = time.monotonic() - started if budget else 0.0
            progress("Compiling the tuned model", None)
            started = time.monotonic()
            delivery.build_library(plan, net, info, library)
            plan.spent["compiling"] = time.monotonic() - started
        if budget:
            seconds = min(max(0.7 * (budget - plan.spent["measuring"]), 0.3 * checking), 4)
            delivery.check(plan, (mod, params), net.graph, library, worker, seconds, progress)
        if folder:
            with replacing(folder / "model.so") as path:
                shutil.move(library, path)
            plan.save(folder / "plan.json")
            backend.write_records(folder / "kernels.log", search.log_entries(), info)
            leave_page(plan, folder)
    for note in plan.notes:
        logger.info("%s", note)
    return plan


def _search(
    search: Search, net: Network, pricer: Pricer, deadline: float, cutoff: float, progress: Progress
) -> None:
    def choose(candidates: Candidates) -> list[Option]:
        problem = LayoutProblem.of(net, candidates)
        return refine(problem, pricer, deadline=0, time_limit=2)[0].choice

    search.run(deadline, cutoff, choose, progress)


def _checking_seconds(budget: float, search: Search) -> float:
    """The part of the budget kept for the final check."""
    if not budget:
        return 0.0
    runs = 30 + 2 * load_backend().untuned_slowdown
    return min(0.25 * budget, 2 + runs * sum(study.seconds() for study in search.studies))


def cpu_target(target: Any) -> TargetInfo:
    info = load_toolchain().target(target)
    if info.kind != "llvm":
        raise TunerError(
            f"kernels cannot be tuned for {info.kind}; tune supports llvm targets (x86 and ARM "
            "CPUs), and `tvm-graph-tuner profile` measures transforms on CUDA"
        )
    return info


def _usable_budget(budget: Any, info: TargetInfo) -> float:
    if (
        isinstance(budget, bool)
        or not isinstance(budget, Real)
        or not 0 <= float(budget) < math.inf
    ):
        raise TunerError(f"the budget is {budget!r}; give seconds, zero or more")
    if budget and not info.native:
        warn(f"this machine cannot run code for {info}, so nothing is measured; tune on the device")
        return 0.0
    return float(budget)


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TunerError(
            f"cannot write to {folder}: {error.strerror}; choose another folder"
        ) from error
    return folder


def _remarks(net: Network, plan: Plan, warn_of_gaps: bool) -> list[str]:
    notes = []
    if net.dissolved:
        notes.append(
            f"MinimizeLayoutTransforms: {len(net.dissolved)} written transforms dissolved, "
            f"{len(plan.conversions)} placed"
        )
    layers = [x for x in plan.layers if x.workload and x.workload.has_weight]
    if not layers:
        notes.append("nothing to tune: the model has no conv2d or dense with constant weights")
    elif unpacked := sum(x.op == "nn.conv2d" and not x.workload for x in plan.layers):
        notes.append(f"{unpacked} conv2d left untuned, as with weights that are not in params")
    untimed = {str(x.workload): x for x in layers if not x.kernel or x.kernel.source == "default"}
    if untimed:
        notes.append(f"workloads with no timing, which run a default schedule: {len(untimed)}")
        if warn_of_gaps:
            warn(
                f"no record for {'; '.join(untimed)}: a default schedule serves; tune with a budget"
            )
    return notes
