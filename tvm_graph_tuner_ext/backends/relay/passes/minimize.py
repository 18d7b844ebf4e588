"""MinimizeLayoutTransforms: the planner's read, problem, solve and rewrite, with no tuned ops."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relay

from ....codegen.lowering import lower
from ....core.errors import TunerError
from ....graph.graph import Graph
from ....graph.layouts import PLAIN, Transform
from ....planning.network import Network
from ....planning.problem import LayoutProblem, Option, conversions, default_options
from ....solvers import NotACut, solve
from ..inference import infer
from ..read import read
from ..rewrite import evaluate, write
from ..trees import leaves
from ..walk import Dag, Functions, dag_of, is_sealed
from .regions import Region, Regions, written_transforms

Weigh = Callable[[list[Transform]], Sequence[float]]

_WEIGHTS: dict[str, Weigh] = {
    "bytes": lambda transforms: [transform.nbytes for transform in transforms],
    "counts": lambda transforms: [1] * len(transforms),
}
_NOISE = 1e-9  # of a region's cost: a smaller saving is rounding


def weigher(weights: Any) -> Weigh:
    if hasattr(weights, "predict"):
        return weights.predict
    name = "counts" if weights == "count" else weights
    if not isinstance(name, str) or name not in _WEIGHTS:
        raise TunerError(f"unknown weights {weights!r}; use 'bytes', 'counts' or a CostModel")
    return _WEIGHTS[name]


def minimize_layout_transforms(program: Functions, weigh: Weigh) -> Functions:
    """First within each function as it is written, then through its calls and bindings."""
    names = [name for name in program.callees_first() if name in program.functions]
    linked = [name for name in names if _has_links(program.dags[name])]
    placed = {name: _placed(program.dags[name], weigh) for name in names}
    if changed := {name: function for name, function in placed.items() if function is not None}:
        program = Functions(infer(program.with_functions(changed)))
    for name in linked:
        inlined = _inlined(program, name)
        if inlined is not None and (function := _placed(dag_of(inlined), weigh)) is not None:
            program = Functions(infer(program.with_functions({name: function})))
    return program


def _has_links(dag: Dag) -> bool:
    return any(
        isinstance(node, relay.Let | relay.Call) and not isinstance(parts[0], tvm.ir.Op)
        for node, parts in dag.items()
    )


def _inlined(program: Functions, name: relay.GlobalVar) -> relay.Function | None:
    """The function as plain data flow, if the reader can follow it and it holds a transform."""
    function = program.functions[name]
    reached = program.callees_first([name])
    if is_sealed(function) or function.type_params:
        return None
    if not any(written_transforms(program.dags.get(callee, {})) for callee in reached):
        return None
    others = {callee: program.mod[callee] for callee in reached}
    if name.name_hint != "main":
        others[relay.GlobalVar("main")] = function
    try:
        graph = read(tvm.IRModule(others, program.mod.type_definitions))
    except (TunerError, tvm.TVMError):  # its shapes are dynamic, or it calls main
        return None
    # What is written back whole would bring its own copy of the values that it reads.
    if any(node.origin and node.origin.variables is not None for node in graph.nodes):
        return None
    return write(graph)["main"]


def _placed(dag: Dag, weigh: Weigh) -> relay.Function | None:
    """The function with its regions at their cheapest, or None if they all are already."""
    regions = Regions(dag)
    if not regions.all:
        return None
    net = Network(read(regions.as_function()))
    region_of = _regions_of_values(net.graph, regions.all)
    written = [
        (value, net.transform(value, net.layouts[value], net.layouts[node.outputs[0]]))
        for node in filter(net.graph.is_data, net.graph.nodes)
        if node.outputs[0] not in net.producers
        for value in node.inputs
    ]
    problem = LayoutProblem(net, _options(net, region_of), {})
    transforms = list(dict.fromkeys([*problem.transforms, *net.dissolved]))
    prices = dict(zip(transforms, map(float, weigh(transforms))))
    choice = _solve(problem, prices)

    before = defaultdict[Any, float](float)
    after = defaultdict[Any, float](float)
    for costs, runs in ((before, written), (after, conversions(net, choice))):
        for value, transform in runs:
            costs[region_of.get(value)] += prices[transform]
    # The reader has merged the transforms that were written twice, which is a saving too.
    relayouts = (n for n in net.graph.nodes if n.op in ("layout_transform", "transpose"))
    distinct = Counter(region_of.get(node.outputs[0]) for node in relayouts)
    cheaper = {
        region
        for region in regions.all
        if after[region] < before[region] * (1 - _NOISE)
        or (after[region] <= before[region] and distinct[region] < len(region.transforms))
    }
    if not cheaper:
        return None
    return regions.replaced(cheaper, write(lower(net, choice, None, evaluate, fold=False))["main"])


def _regions_of_values(graph: Graph, regions: list[Region]) -> dict[int, Region]:
    owners = [region for region in regions for _ in region.inputs]
    found = {
        value: region
        for (_, tree), region in zip(graph.origin.variables, owners)
        for value in leaves(tree)
    }
    for node in graph.nodes:
        if region := next((found[value] for value in node.inputs if value in found), None):
            found.update(dict.fromkeys(node.outputs, region))
    return found


def _options(net: Network, region_of: dict[int, Region]) -> list[list[Option]]:
    """Each op chooses among the layouts that its own region is written in."""
    layouts = defaultdict[Any, set](lambda: {None})
    for value, layout in net.layouts.items():
        layouts[region_of.get(value)].add(layout)
    return [
        [option for option in row if option.layout in layouts[region_of.get(op.node.outputs[0])]]
        for op, row in zip(net.ops, default_options(net, {}))
    ]


def _solve(problem: LayoutProblem, prices: dict[Transform, float]) -> list[Option]:
    numbers = problem.encode(prices)
    # Of equally cheap placements, take the one that moves the fewest ops.
    nudge = min(filter(None, prices.values()), default=1) * 1e-6 / (len(problem.options) + 1)
    anchor = numbers.add_variable([0.0])
    for i, row in enumerate(problem.options):
        if len(row) > 1:
            numbers.add_edge(anchor, i, [[0.0] + [nudge] * (len(row) - 1)])
    try:
        solution = solve(numbers, "mincut")
    except NotACut:  # more than two layouts
        solution = solve(numbers, "auto")
    choice = [row[k] for row, k in zip(problem.options, solution.choice)]
    _sink(problem, choice)
    return choice


def _sink(problem: LayoutProblem, choice: list[Option]) -> None:
    """After a moved op, put a transform as late as is free, so that it splits no fusion."""
    net = problem.net
    for i, (op, row) in enumerate(zip(net.ops, problem.options)):
        values = [use.value for use in op.uses if use.written]
        if len(row) != 2 or len(values) != 1 or len(op.node.outputs) != 1:
            continue
        source = net.producers.get(values[0])
        moved = source is not None and choice[source] == row[1] != problem.options[source][0]
        if moved and net.consumers[values[0]] == [i]:
            ends = {net.transform(v, PLAIN, PLAIN) for v in (values[0], *op.node.outputs)}
            choice[i] = row[1] if len(ends) == 1 else choice[i]
