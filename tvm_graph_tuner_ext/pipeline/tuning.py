"""The main job, stage by stage: read, choose, compile, check, time and publish."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.backend import Params
from ..backends.reading import read_network
from ..core.compilers import find_compiler
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..core.scratch import scratch_folder
from ..graph.roles import OPT_OUT_OP
from ..measure.choice import open_device
from ..measure.device import Device
from ..measure.jobs import Progress
from ..onnx.files import GivenShape
from ..planning.network import Network
from ..planning.parts import Check
from ..search.pricing import TransformCost
from ..verify.inputs import checked
from ..verify.reference import Reference, of_module
from . import folders
from .choosing import Chooser
from .countdown import Countdown, checking_seconds, compiling_seconds
from .delivery import delivered
from .gpu import tuned_for_gpu
from .job import BuildJob
from .notes import plan_notes, refusal_notes, store_notes
from .plan import Plan
from .precision import cpu_for, within_tolerance
from .request import Request
from .searching import searched

logger = logging.getLogger(__name__)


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
    input_shapes: Mapping[str, GivenShape] | None = None,
    usual: Mapping[str, int | Sequence[int]] | None = None,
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
            For CUDA, the kernels are those in `records`, and no library is built.
        records: An autotvm log: a path, (MeasureInput, MeasureResult) pairs, or several of them.
        budget: The most seconds of measuring. The search ends sooner if it has little to gain.
        transform_cost: A CostModel, or a function from a Transform to seconds.
        solver: "auto", "dp", "pbqp" or "milp".
        opt_out_ops: The ops to look through.
        threads: Those that the model will run on. None is TVM_NUM_THREADS, else the big cores.
        winograd: Whether Winograd convs may be chosen where no later op blows their rounding up.
        output: A folder for model.so, its model.py and model.h, plan.json, report.html and, on
            Relay, kernels.log.
        progress: Called with a message and about how many seconds the job has left (or None).
        device: "HOST:PORT/KEY", to measure on the boards that an RPC tracker lists under that key.
        input_shapes: Shapes that fix the open sizes of an ONNX file's inputs. None leaves one open.
        usual: The values to tune each open size for, by its name. It stays open, whatever
            `input_shapes` and `inputs` have for it.
        inputs: Arrays by name, or an .npz file, to check the library on. They fix open sizes.
        reference: A function from a dict of inputs to the right outputs, in place of ONNX Runtime.
        baseline: What the library is timed beside: "untuned", or "onnxruntime", which is quicker.
        precision: "bfloat16" lets convs, products and attention round their operands to it.
            "float16" lets float32 convs run on a GPU's tensor cores.
        tolerance: The largest error allowed, as a share of an output's scale. Layers go back to
            float32 until it holds. None is the number type's: 0.05 for bfloat16.
    """
    request = Request(**locals()).checked()  # so far, the locals are just the arguments
    countdown = Countdown(request.report)
    if device is not None:
        countdown("Connecting to the boards", None)
    with open_device(device, target, threads) as hardware, ExitStack() as cleanup:
        if hardware.info.kind == "cuda":
            return _logged(tuned_for_gpu(request, hardware, countdown))
        if request.budget and not hardware.runs_target:
            warn(
                f"this machine cannot run code for {hardware.info}, so nothing is measured; tune "
                "on the device, or through --tracker"
            )
            request = replace(request, budget=0.0)
        # Whatever would stop the delivery stops the job now, and not after the search.
        scratch = None
        if request.builds:
            find_compiler(hardware.info)
            runs_here = hardware.runs_target and not device
            scratch = Path(cleanup.enter_context(scratch_folder(runs_here)))
        if request.output:
            folders.prepare(request.output)
        return _logged(_tuned(request, hardware, countdown, scratch))


def _logged(plan: Plan) -> Plan:
    for note in plan.notes:
        logger.info("%s", note)
    return plan


def _tuned(request: Request, device: Device, progress: Countdown, scratch: Path | None) -> Plan:
    """With no scratch folder, nothing is built."""
    if request.budget:
        device.launch()
    progress("Reading the model", None)
    mod = request.read_model()
    net, notes = read_network(mod, request.params, request.opt_out_ops, usual=request.usual)
    cpu, precision_notes = cpu_for(request.precision, device, net)
    reference = _reference_of(request, mod, net, device, progress)

    if net.graph.needs_program and reference and reference.model and device.board is None:
        request = replace(request, baseline="onnxruntime")  # TVM has no build of its own
    chooser = Chooser(request, net, device, cpu)
    plan = chooser.predicted() if request.budget else chooser.solve()

    def with_notes(plan: Plan) -> Plan:
        return replace(plan, model_name=_name_of(request, reference)).noting(
            *notes,
            *precision_notes,
            *plan_notes(net, plan, warn_of_gaps=request.records is not None),
            *refusal_notes(net),
            *store_notes(chooser.search, device),
            *(device.machine.assumptions if request.budget else ()),
        )

    if scratch is None:
        _warn_of_unbounded(plan)
        return replace(with_notes(plan), check=Check(remark="no library was built"))

    job = BuildJob((mod, request.params), net, device, progress, scratch, reference)
    job.spent["measuring"] = 0.0
    compiling = compiling_seconds(net)
    checking = checking_seconds(net, bool(request.budget) and not request.beside_peer)
    timing = chooser.timing_seconds()
    progress.expect(compiling, checking + request.budget)
    if request.budget:
        progress("Compiling the predicted plan", None)
        progress.expect(compiling, checking + timing)
        plan = searched(job, chooser, plan, request.budget - timing)
        timing = chooser.timing_seconds(job.spent["measuring"])
    else:
        progress("Compiling the tuned model", None)
        job.compile(plan, job.library)
    progress.expect(checking + timing, 0)
    plan = within_tolerance(job, with_notes(plan), chooser.solve)
    plan = delivered(job, plan, timing, request.beside_peer)
    plan = replace(plan, spent=job.spent)
    _warn_of_unbounded(plan)
    if request.output:
        plan = folders.published(job, plan, chooser.search.log_entries(), request.output)
    return plan


def _reference_of(
    request: Request, mod: Any, net: Network, device: Device, progress: Progress
) -> Reference | None:
    """It is run before the search, since it may refuse the model or the inputs."""
    if not (request.builds and device.runs_target):
        if request.inputs is not None:
            checked(request.inputs, net.graph.input_types(), {})
        return None
    progress("Running the reference", None)
    reference = of_module(mod, net.graph, request.inputs, request.reference)
    if request.beside_peer and not reference.model:
        raise TunerError(
            "the baseline onnxruntime needs an ONNX file, or its module as load_model gave it; "
            "give one, or use the baseline untuned"
        )
    return reference


def _name_of(request: Request, reference: Reference | None) -> str:
    if request.is_file:
        return Path(request.mod).name
    return Path(reference.model.path).name if reference and reference.model else ""


def _warn_of_unbounded(plan: Plan) -> None:
    if plan.rounded and not (plan.check and plan.check.reference):
        warn("the error of the layers in bfloat16 is not measured, so nothing bounds it")
