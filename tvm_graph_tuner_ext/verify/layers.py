"""Comparing a model's layers one by one, in a build that shows them and has the plan's kernels."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import load_backend, target_of
from ..backends.libraries import write_tuned, write_untuned
from ..backends.origins import OnnxGraph
from ..backends.reading import fallback, needs_module, read_as_planned
from ..codegen.lowering import lower
from ..core.compilers import find_compiler
from ..core.errors import TunerError
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..measure.device import Device
from ..onnx.number_types import PLAIN
from ..onnx.reader import read
from ..planning.network import Network
from ..planning.plan import PlanRecord
from ..planning.problem import LayoutProblem, Option
from .apart import apart, outputs_of
from .comparison import compare, is_on_grid
from .inputs import Arrays
from .onnx_model import OnnxModel, cut_name
from .outputs import number_type_of
from .reference import Case, Outputs, Reference
from .shaking import rounds_inside


class Layers(NamedTuple):
    compared: int = 0  # tensors
    error: float = 0.0  # the largest of those that are not quantized
    quantized: int = 0  # tensors that were compared in steps
    steps: int = 0  # the most that one of them is off by
    fault: str = ""  # of the first layer that differs


def compare_layers(
    plan: PlanRecord,
    reference: Reference,
    cases: Sequence[Case],
    device: Device | None,
    cuts: Collection[str],
    every: bool = False,
) -> Layers:
    """Compare `every` tensor, or only the `cuts` and the outputs. Raises TunerError.

    Whatever reads a tensor in `cuts` gets the reference's, so that roundings do not add up.
    """
    model = reference.model
    assert model
    find_compiler(target_of(plan))
    few = {*cuts, *model.outputs}
    runs = _tensors_in(reference, cases, [name for name in model.layers if every or name in few])
    cuts = [name for name in runs[0] if name in cuts]
    sets = [
        case.inputs | {cut_name(name): theirs[name] for name in cuts}
        for case, theirs in zip(cases, runs)
    ]
    number_type = number_type_of(plan, model.number_types - {"quantized"})
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "layers.so")
        apart(lambda: _build(plan, _graph_showing(plan, model, runs[0], sets[0], cuts), library))
        for case, inputs, theirs in zip(cases, sets, runs):
            ours = outputs_of(library, inputs, device)
            found.append(_compare_tensors(plan, model, case, ours, theirs, number_type))
    return max(found, key=lambda layers: (bool(layers.fault), layers.steps, layers.error))


def _tensors_in(reference: Reference, cases: Sequence[Case], names: list[str]) -> list[Arrays]:
    """The reference's values in each case, of those tensors that a library can give in all."""
    model = reference.model
    assert model and reference.runtime
    sets = [case.inputs for case in cases]
    runs = reference.runtime(model.showing(names, *sets), model.folder, sets).outputs

    def is_plain(x: Any) -> bool:
        return isinstance(x, np.ndarray) and bool(x.size) and str(x.dtype) in PLAIN

    if not all(runs):
        raise TunerError("the reference takes too long")
    names = [name for name in names if all(is_plain(run[name]) for run in runs)]
    return [{name: run[name] for name in names} for run in runs]


def _compare_tensors(
    plan: PlanRecord,
    model: OnnxModel,
    case: Case,
    outputs: Outputs,
    theirs: Arrays,
    number_type: str,
) -> Layers:
    quantized = set(model.quantized)
    found = Layers(len(theirs))
    for (name, wanted), ours in zip(theirs.items(), outputs, strict=True):
        if name in quantized and is_on_grid(wanted) and ours.shape == wanted.shape:
            steps = int(np.abs(ours.astype("int64") - wanted).max())
            # A step of 16 bits is finer than floats are held to.
            finest = plan.tolerances["float32"] * np.abs(wanted.astype("int64")).max()
            allowed = int(max(plan.tolerances["quantized_steps"], finest))
            found = found._replace(quantized=found.quantized + 1, steps=max(found.steps, steps))
            fault = (
                f"is off by {steps} steps, where {allowed} is allowed" if steps > allowed else ""
            )
        elif name in quantized and rounds_inside(model.layers[name]):
            found = found._replace(quantized=found.quantized + 1)
            fault = compare(ours, wanted, plan.tolerances, "quantized").fault
        else:
            ranking = case.rankings.get(name)
            difference = compare(ours, wanted, plan.tolerances, number_type, ranking)
            found = found._replace(error=max(found.error, difference.error))
            fault = difference.fault
        if fault:
            fault = f"the first layer that differs is {model.label(name)}, which {fault}"
            return found._replace(fault=fault)
    return found


def _graph_showing(
    plan: PlanRecord, model: OnnxModel, outputs: Iterable[str], inputs: Arrays, cuts: list[str]
) -> Graph:
    """Its sizes are open where the plan's are, so that it takes the plan's kernels."""

    is_written_out = not (plan.needs_program or plan.has_narrow_weights)

    def graph_of(proto: Any, shapes: Mapping[str, Shape]) -> Graph:
        return read(proto, shapes, model.folder, str(model.path), fallback(is_written_out))

    shapes = {name: x.shape for name, x in inputs.items()}
    if plan.chosen_usual or plan.needs_program:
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
