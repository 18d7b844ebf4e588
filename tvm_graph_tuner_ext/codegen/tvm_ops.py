"""The ops that have no kernel of ours. TVM compiles them all as one graph, so that it can fuse."""

from dataclasses import replace
from pathlib import Path

from ..core.targets import TargetInfo
from ..graph.graph import Graph, Node
from ..graph.ops.dynamic import PROGRAM_ONLY
from .checks import CHECK
from .compiler import Compiler, NeedsExecutor
from .loops import LOOP

_OUR_OPS = ("kernel", "if", CHECK, LOOP, *PROGRAM_ONLY)


def with_compiled_ops(
    compiler: Compiler, graph: Graph, info: TargetInfo, folder: Path, tuned: bool
) -> tuple[Graph, list[Path]]:
    """The graph with calls of TVM's functions in place of those ops, and their object files."""
    ours, theirs = _divided(graph)
    if not theirs:
        return graph, []
    for node in filter(graph.is_open, theirs):
        raise NeedsExecutor(f"only TVM runs {node.op} with open sizes")
    part = _part(graph, ours, theirs)
    compiled = compiler.compile_ops(part, info, folder, tuned)
    merged = replace(graph.emptied(), nodes=ours, outputs=graph.outputs)
    results = merged.splice(compiled.graph, part.inputs)
    for result, value in zip(results, part.outputs, strict=True):
        merged.nodes.append(Node("reshape", (result,), (value,), {}))
    # A fused function has one last op, which all its others feed, so this finds no cycle.
    return merged.in_depth_first_order(), compiled.objects


def _divided(graph: Graph) -> tuple[list[Node], list[Node]]:
    """A reshape costs a Program nothing, but one that follows an op of TVM's may fuse with it."""
    ours: list[Node] = []
    theirs: list[Node] = []
    made_by_tvm: set[int] = set()
    is_dynamic = graph.is_dynamic
    for node in graph.nodes:
        is_alias = node.op == "reshape" and node.inputs[0] not in made_by_tvm
        is_alias = is_alias and node.inputs[0] not in graph.constants
        if node.op in _OUR_OPS or is_alias or (node.op == "reshape" and is_dynamic):
            ours.append(node)
        else:
            theirs.append(node)
            made_by_tvm.update(node.outputs)
    return ours, theirs


def _part(graph: Graph, ours: list[Node], theirs: list[Node]) -> Graph:
    """TVM's ops as a graph, with the same numbers for its values."""
    made = {value for node in theirs for value in node.outputs}
    read = dict.fromkeys(value for node in theirs for value in node.inputs if value not in made)
    # A table may be most of the weights, and TVM would only copy it.
    tables = {node.inputs[0] for node in theirs if node.op == "take"}
    inputs = [value for value in read if value not in graph.constants or value in tables]
    wanted = dict.fromkeys([*(value for node in ours for value in node.inputs), *graph.outputs])
    return replace(
        graph.emptied(),
        nodes=theirs,
        inputs={f"v{value}": value for value in inputs},
        outputs=[value for value in wanted if value in made],
        output_names=(),
    )
