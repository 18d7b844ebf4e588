"""Comparing a model's layers one by one, in a build that shows them and has the plan's kernels."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import load_backend, target_of
from ..backends.libraries import write_tuned, write_untuned
from ..backends.origins import OnnxGraph
from ..backends.reading import fallback, needs_module, read_as_planned
from ..codegen.lowering import lower
from ..core.compilers import find_compiler
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..measure.device import Device
from ..onnx.number_types import PLAIN
from ..onnx.reader import read
from ..planning.network import Network
from ..planning.plan import PlanRecord
from ..planning.problem import LayoutProblem, Option
from .apart import apart, outputs_of
from .comparison import coarsest, compare, is_on_grid
from .inputs import Arrays
from .onnx_model import OnnxModel, cut_name
from .reference import Case, Reference
from .shaking import rounds_inside


class Layers(NamedTuple):
    quantized: int  # tensors that were compared in steps
    steps: int  # the most that one of them is off by
    fault: str  # of the first layer that differs


def compare_layers(
    plan: PlanRecord, reference: Reference, case: Case, device: Device | None, every: bool
) -> Layers:
    """Compare `every` tensor, or only the quantized ones and the outputs. Raises TunerError.

    Whatever reads a quantized tensor gets the reference's, so that roundings do not add up.
    """
    model = reference.model
    runtime = reference.runtime
    inputs = case.inputs
    assert model and runtime
    find_compiler(target_of(plan))
    few = {*model.quantized, *model.outputs}
    names = [name for name in model.layers if every or name in few]
    (tensors,) = runtime(model.showing(names, inputs), model.folder, [inputs]).outputs
    theirs = {
        name: x
        for name, x in tensors.items()
        if isinstance(x, np.ndarray) and x.size and str(x.dtype) in PLAIN
    }
    cuts = [name for name in model.quantized if name in theirs]
    inputs = inputs | {cut_name(name): theirs[name] for name in cuts}
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "layers.so")
        apart(lambda: _build(plan, _graph_showing(plan, model, theirs, inputs, cuts), library))
        outputs = outputs_of(library, inputs, device)

    number_types = model.number_types - {"quantized"}
    number_type = coarsest(number_types | {"bfloat16"} if plan.rounded else number_types)
    after_rounding = [name for name in cuts if rounds_inside(model.layers[name])]
    counted = 0
    most = 0
    for (name, wanted), ours in zip(theirs.items(), outputs, strict=True):
        ranking = case.rankings.get(name)
        if name in cuts and is_on_grid(wanted) and ours.shape == wanted.shape:
            steps = int(np.abs(ours.astype("int64") - wanted).max())
            # A step of 16 bits is finer than floats are held to.
            finest = plan.tolerances["float32"] * np.abs(wanted.astype("int64")).max()
            allowed = int(max(plan.tolerances["quantized_steps"], finest))
            counted = counted + 1
            most = max(most, steps)
            fault = (
                f"is off by {steps} steps, where {allowed} is allowed" if steps > allowed else ""
            )
        else:
            counted += name in after_rounding
            kind = "quantized" if name in after_rounding else number_type
            fault = compare(ours, wanted, plan.tolerances, kind, ranking).fault
        if fault:
            fault = f"the first layer that differs is {model.label(name)}, which {fault}"
            return Layers(counted, most, fault)
    return Layers(counted, most, "")


def _graph_showing(
    plan: PlanRecord, model: OnnxModel, outputs: Iterable[str], inputs: Arrays, cuts: list[str]
) -> Graph:
    """Its sizes are open where the plan's are, so that it takes the plan's kernels."""

    is_written_out = not (plan.needs_program or plan.has_narrow_weights)

    def graph_of(proto: Any, shapes: Mapping[str, Shape]) -> Graph:
        return read(proto, shapes, model.folder, str(model.path), fallback(is_written_out))

    shapes = {name: x.shape for name, x in inputs.items()}
    if plan.chosen_usual:
        own = {name: shape or () for name, (shape, _) in plan.inputs.items()}
        shapes |= own
        if cuts:
            uncut = graph_of(model.showing(cuts, {name: inputs[name] for name in own}), own)
            shapes |= dict(zip(map(cut_name, cuts), map(uncut.shape, uncut.outputs)))
    return graph_of(model.showing(outputs, inputs, cuts=cuts), shapes)


def _build(plan: PlanRecord, graph: Graph, path: Path) -> None:
    backend = load_backend()
    info = target_of(plan)
    module = backend.write(graph, info) if needs_module(graph) else OnnxGraph(graph, "")
    if plan.untuned:
        write_untuned(module, None, info, plan.cpu.threads, path)
    else:
        net = read_as_planned(module, None, plan)
        lowered = lower(net, list(_choice(plan, net)), plan.cpu, backend.evaluate)
        write_tuned(lowered, info, plan.cpu.threads, path)


def _choice(plan: PlanRecord, net: Network) -> Iterable[Option]:
    """Like layers take the plan's kernels in turn, with the fewest transforms between them."""
    kernels = defaultdict(list)
    candidates = {}
    for layer in plan.layers:
        if layer.workload:
            kernels[layer.workload].append(layer.kernel)
    for i, op in enumerate(net.ops):
        row = kernels[op.workload] if op.workload else []
        if row and (kernel := row.pop(0) if row[1:] else row[0]):
            candidates[i] = [kernel]
    problem = LayoutProblem.of(net, candidates)
    return problem.solve({t: t.elements * 1e-9 for t in problem.transforms}).choice
