"""Which sides of a model's branches ONNX Runtime took, told by its profile of the nodes it ran."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import helper

from ..onnx.functions import graphs_of, outer_names

_SIDES = {"then_branch": "true", "else_branch": "false"}
_OF_SHAPES = "Shape", "Size"


def mark_sides(model: Any) -> dict[str, str]:
    """Put a named node in each side that the inputs' values choose. Returns labels by name."""
    labels: dict[str, str] = {}
    for node in list(_data_branches(model.graph, set())):
        for side in node.attribute:
            mark = f"graph_tuner_side_{len(labels)}_"
            labels[mark] = f"the {_SIDES[side.name]} side of {node.name or node.output[0]!r} (If)"
            result = side.g.output[0]
            side.g.node.append(helper.make_node("Identity", [result.name], [mark], name=mark))
            result.name = mark
    return labels


def sides_not_taken(labels: dict[str, str], profile: str) -> list[str]:
    ran = Path(profile).read_bytes()
    return [label for mark, label in labels.items() if mark.encode() not in ran]


def _data_branches(graph: Any, data: set[str]) -> Iterator[Any]:
    """`data` are the values around the graph that depend on more than the inputs' shapes."""
    data = data | {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type == "If" and node.input[0] in data:
            yield node
        for inner in graphs_of(node):
            yield from _data_branches(inner, data)
        if node.op_type not in _OF_SHAPES and data & {*node.input, *outer_names(node)}:
            data.update(filter(None, node.output))
