"""The main job: read, search, price, solve, and check."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.backend import Params, load_backend
from ..backends.reading import load_model, read_model, read_network
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core import arguments
from ..core.compilers import find_compiler
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..core.scratch import scratch_folder
from ..graph.layouts import Shape
from ..graph.roles import OPT_OUT_OP
from ..graph.workloads import Workload
from ..kernels.families import refusals
from ..measure.choice import open_device
from ..measure.device import Device
from ..measure.jobs import Progress
from ..onnx.files import open_onnx
from ..planning.network import Network
from ..planning.parts import Check
from ..planning.problem import LayoutProblem, Option
from ..search.pricing import Pricer, TransformCost, checked_cost
from ..search.refine import refine
from ..search.search import Candidates, Search
from ..solvers import METHODS, Infeasible, SolverError
from ..verify.inputs import Arrays, checked, read_inputs, shapes_of
from ..verify.reference import model_of, of_module
from . import delivery, folders
from .countdown import Countdown, checking_seconds, compiling_seconds
from .plan import Plan
from .precision import PRECISIONS, cpu_for, keep_within_tolerance

logger = logging.getLogger(__name__)
BASELINES = "untuned", "onnxruntime"


def tune(
    mod: Any,
    params: Params | None = None,
    target: Any = None,
    records: Any = None,
    budget: float = 60,
    transform_cost: TransformCost = None,
    solver: str = "auto",
    opt_out_ops: Collection[Any] = OPT_OUT_OP,
    *,
    threads: int | None = None,
    winograd: bool = True,
    output: PathLike | None = None,
    progress: Progress | None = None,
    device: str | None = None,
    input_shapes: Mapping[str, Shape] | None = None,
    inputs: Mapping[str, Any] | PathLike | None = None,
    reference: Callable[[dict[str, Any]], Any] | None = None,
    baseline: str = "untuned",
    precision: str = "float32",
    tolerance: float | None = None,
) -> Plan:
    """Choose every kernel and place every layout transform of a model.

    Args:
        mod: An ONNX file, a built-in name, an IRModule or a Relay Function. It and `params` are
            left unchanged.
        params: Values for main's parameters, by name. The other parameters are the inputs.
        target: A TVM target in any form. None is the device's CPU with its vector instructions.
        records: An autotvm log: a path, (MeasureInput, MeasureResult) pairs, or several of them.
        budget: Seconds of measuring, stored trials included. 0 compiles and measures nothing.
        transform_cost: A CostModel, or a function from a Transform to seconds.
        solver: "auto", "dp", "pbqp" or "milp".
        opt_out_ops: The ops to look through.
        threads: Those that the model will run on. None is TVM_NUM_THREADS, else the big cores.
        winograd: Whether Winograd convs may be chosen where no later op blows their rounding up.
        output: A folder for model.so, its model.py and model.h, plan.json, report.html and, on
            Relay, kernels.log.
        progress: Called with a message and about how many seconds the job has left (or None).
        device: "HOST:PORT/KEY", to measure on the boards that an RPC tracker lists under that key.
        input_shapes: For an ONNX file, the shapes of its dynamic inputs, by name.
        inputs: Arrays by name, or an .npz file, to check the library on. They fix dynamic shapes.
        reference: A function from a dict of inputs to the right outputs, in place of ONNX Runtime.
        baseline: What the library is timed beside: "untuned", or "onnxruntime", which is quicker.
        precision: "bfloat16" lets convs, products and attention round their operands to it.
        tolerance: The largest error allowed, as a share of an output's scale. Layers go back to
            float32 until it holds. None is the number type's: 0.05 for bfloat16.
    """
    cpu_target(target)
    budget = arguments.seconds("budget", budget)
    _check_arguments(mod, params, records, transform_cost, solver)
    opt_out_ops = arguments.op_names("opt_out_ops", opt_out_ops)
    winograd = arguments.flag("winograd", winograd)
    folder = None if output is None else arguments.path("output", output)
    if progress is None:
        progress = lambda message, _: logger.debug("%s", message)  # noqa: E731
    arguments.function("progress", progress, "a function of a message and the seconds left")
    progress = Countdown(progress)
    if reference is not None:
        arguments.function("reference", reference, "a function from a dict of inputs to outputs")
    beside_peer = arguments.one_of("baseline", baseline, BASELINES) == "onnxruntime"
    if beside_peer and device is not None:
        raise TunerError("ONNX Runtime cannot be timed on a board; use the baseline untuned")
    arguments.one_of("precision", precision, PRECISIONS)
    tolerance = None if tolerance is None else arguments.share("tolerance", tolerance)
    given = read_inputs(inputs)
    shapes = arguments.by_name("input_shapes", input_shapes, "a dict from input names to shapes")
    if shapes and not isinstance(mod, str | os.PathLike):
        raise TunerError("input_shapes is for an ONNX file, and mod is a module; leave it out")

    if device is not None:
        progress("Connecting to the boards", None)
    with open_device(device, target, threads) as hardware, ExitStack() as stack:
        info = hardware.info
        if budget and not hardware.runs_target:
            warn(
                f"this machine cannot run code for {info}, so nothing is measured; tune on the "
                "device, or through --tracker"
            )
            budget = 0.0
        builds = bool(budget or folder or reference or tolerance)
        if builds:
            find_compiler(info)  # fail now, not after the search
            scratch = stack.enter_context(scratch_folder(hardware.runs_target and not device))
        if folder:
            folders.prepare(folder)

        if budget:
            hardware.launch()
        progress("Reading the model", None)
        if isinstance(mod, str | os.PathLike):
            mod = _load(mod, shapes, given, params)
        net, notes = read_network(mod, params, opt_out_ops)
        cpu = cpu_for(precision, hardware.cpu, net, info, notes)
        expected = None
        if builds and hardware.runs_target:  # before the search, as it may be refused
            progress("Running the reference", None)
            expected = of_module(mod, net.graph, given, reference)
            if beside_peer and not expected.model:
                raise TunerError(
                    "the baseline onnxruntime needs an ONNX file, or its module as load_model "
                    "gave it; give one, or use the baseline untuned"
                )
        elif given is not None:
            checked(given, net.graph.input_types(), {})
        workloads = {op.workload for op in net.ops if op.workload and op.workload.has_weight}
        logged = {} if records is None else load_backend().read_records(records, info, workloads)
        # A model that the caller gives is not second-guessed by the store, unless we measure.
        timer = hardware if budget or (transform_cost is None and hardware.runs_target) else None
        pricer = Pricer(transform_cost, info, cpu.threads, timer, hardware.board)
        search = Search(net, logged, hardware, cpu, winograd)
        started = time.monotonic()
        timing = _timing_seconds(budget, search, beside_peer)
        deadline = started + budget - timing
        # Room for the last trials to end, and for the transforms.
        margin = max(0.04 * budget, min(0.1 * budget, 1.5))
        is_repeat = bool(budget) and search.has_had(budget - timing - margin)
        compiling = compiling_seconds(net) * builds
        verifying = checking_seconds(net, bool(budget) and not beside_peer) * builds
        progress.expect(0, compiling + verifying + timing)
        if is_repeat:
            search.take_last_timings()
        elif budget:
            with _solving(solver):
                _search(search, net, pricer, deadline - margin, deadline, progress)
        if budget:
            progress("Measuring transforms", min(deadline - time.monotonic(), margin))

        def solve(in_bfloat16: Collection[int] | None = None) -> Plan:
            problem = LayoutProblem.of(net, search.candidates(in_bfloat16), cpu)
            with _solving(solver):
                solved, prices = refine(problem, pricer, deadline, solver)
            plan = Plan.of(net, solved, problem.fastest, prices, info.text, cpu)
            return replace(plan, tolerance=tolerance)

        plan = solve()
        plan.notes = notes + _remarks(net, plan, warn_of_gaps=records is not None)
        plan.notes += _refusals(net) + _outdated(search, hardware)
        plan.notes += hardware.machine.assumptions if budget else []

        if builds:
            library = Path(scratch, "model.so")
            plan.spent["measuring"] = time.monotonic() - started if budget else 0.0
            progress.expect(compiling, verifying + timing)
            progress("Compiling the tuned model", None)
            started = time.monotonic()
            delivery.build_library(plan, net, info, library)
            plan.spent["compiling"] = time.monotonic() - started
        if expected:
            left = budget - plan.spent["measuring"]
            seconds = (
                min(max(0.95 * left, 0.3 * timing), 1 if is_repeat else max(timing, 4))
                if budget
                else None
            )
            progress.expect(verifying + (seconds or 0), 0)
            parts = plan, (mod, params), net, library, expected, hardware, progress
            job = delivery.Delivery(*parts)
            keep_within_tolerance(job, solve)
            job.settle(seconds, expected.model if beside_peer else None)
            plan = job.plan
        elif builds:
            plan.check = delivery.check_left_undone(info)
        else:
            plan.check = Check(remark="no library was built")
        if plan.rounded and not (plan.check and plan.check.reference):
            warn("the error of the layers in bfloat16 is not measured, so nothing bounds it")
        if folder:
            file = expected.model if expected else model_of(mod, net.graph)[0]
            folders.publish(plan, library, file, search.log_entries(), folder)
    for note in plan.notes:
        logger.info("%s", note)
    return plan


def _load(
    model: PathLike, shapes: Mapping[str, Shape], given: Arrays | None, params: Params | None
) -> Any:
    """Only a module can have `params` in place of some of its inputs."""
    if given is not None:
        shapes = shapes_of(given, open_onnx(model).proto) | dict(shapes)
    return load_model(model, shapes)[0] if params else read_model(model, shapes)


def _check_arguments(mod: Any, params: Any, records: Any, transform_cost: Any, solver: Any) -> None:
    # Modules and functions of either IR have attrs.
    if not isinstance(mod, str | os.PathLike) and not hasattr(mod, "attrs"):
        raise TunerError(
            f"mod: expected a {load_toolchain().name.capitalize()} IRModule or Function, not "
            f"{type(mod).__name__}; give one, or the path of an ONNX file"
        )
    arguments.params(params)
    arguments.records("records", records)
    checked_cost("transform_cost", transform_cost)
    arguments.one_of("solver", solver, METHODS)


class InfeasiblePlan(TunerError, Infeasible):
    """Every plan needs a transform that is forbidden."""


@contextmanager
def _solving(solver: str) -> Iterator[None]:
    try:
        yield
    except Infeasible as error:
        raise InfeasiblePlan(
            "the problem is infeasible: every plan needs a transform that transform_cost prices "
            "at inf; allow more of them"
        ) from error
    except SolverError as error:
        cause = f"solver {solver!r} cannot plan this model ({error})"
        raise TunerError(f'{cause}; use "auto"') from error


def _search(
    search: Search, net: Network, pricer: Pricer, deadline: float, cutoff: float, progress: Progress
) -> None:
    def choose(candidates: Candidates) -> list[Option]:
        problem, now = LayoutProblem.of(net, candidates, search.cpu), time.monotonic()
        pricer.calibrate(problem.transforms, now + 0.05 * (deadline - now))
        return refine(problem, pricer, deadline=0, time_limit=2)[0].choice

    search.run(deadline, cutoff, choose, progress)


def _timing_seconds(budget: float, search: Search, beside_peer: bool) -> float:
    """The part of the budget kept for the final timing."""
    if not budget:
        return 0.0
    runs = 30 + (20 if beside_peer else 2 * load_backend().untuned_slowdown)
    return min(0.25 * budget, 2 + runs * sum(study.seconds() for study in search.studies))


def cpu_target(target: Any) -> TargetInfo:
    info = load_toolchain().target(target)
    if info.kind != "llvm":
        raise TunerError(
            f"kernels cannot be tuned for {info.kind}; tune supports llvm targets (x86 and ARM "
            "CPUs), and `tvm-graph-tuner profile` measures transforms on CUDA"
        )
    return info


def _refusals(net: Network) -> list[str]:
    """A note for each reason that our kernels give for leaving a workload to TVM."""
    refused: dict[str, list[Workload]] = {}
    for workload in dict.fromkeys(op.workload for op in net.ops if op.workload):
        for reason in refusals(workload):
            refused.setdefault(reason, []).append(workload)
    return [
        f"no kernel of ours runs {first}{f' or {len(rest)} more' if rest else ''}: {reason}"
        for reason, (first, *rest) in refused.items()
    ]


def _outdated(search: Search, device: Device) -> list[str]:
    """A note on the stored timings that a change to a kernel has put out of use."""
    count = sum(device.store.outdated[study.task] for study in search.studies)
    return [f"stored timings of kernels whose code has changed, so unused: {count}"] * bool(count)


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
