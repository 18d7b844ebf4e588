"""The stock helpers that ask how the nodes of `expr2graph` depend on each other."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from tvm import relay

from ....core.arguments import op_names
from ....core.walks import post_order
from ....graph.roles import OPT_OUT_OP
from .errors import stock_helper

Entry = dict[str, Any]
Edges = dict[int, list[int]]

_BOUNDARY_OPS = {
    "nn.batch_flatten",
    "reshape",
    "strided_slice",
    "transpose",
    "vision.multibox_prior",
    "vision.multibox_transform_loc",
    "vision.non_max_suppression",
    "where",
}


@stock_helper
def has_multiple_inputs(
    node_list: list[Entry],
    node_idx: int,
    input_names: Collection[str],
    opt_out_op: Collection[Any] = OPT_OUT_OP,
) -> bool:
    """Whether more than one of a node's inputs is an operator's result or a graph input.

    The result of an op in `opt_out_op` counts only when it depends on a graph input.
    """
    return _join_test(node_list, input_names, opt_out_op)(node_idx)


@stock_helper
def is_boundary_node(node_entry: Entry, input_names: Collection[str]) -> bool:
    """Whether a node is a graph input, or one of the ops that the stock tuner stops at."""
    return _op_name(node_entry) in _BOUNDARY_OPS or node_entry.get("name") in input_names


@stock_helper
def is_skipped_node(node_entry: Entry) -> bool:
    """Whether a node is a tuple, whose fields count as the inputs of its consumer."""
    return isinstance(node_entry["node"], relay.Tuple)


@stock_helper
def get_direct_ancestor(
    node_list: list[Entry],
    visited_dict: Edges,
    target_ops: Collection[Any],
    node_idx: int,
    input_names: Collection[str],
    opt_out_op: Collection[Any] = OPT_OUT_OP,
) -> list[int]:
    """The nearest target ops, joins and boundaries above a node. Fills `visited_dict`."""
    is_join = _join_test(node_list, input_names, opt_out_op)
    targets = op_names("target_ops", target_ops)
    return _ancestors(node_list, visited_dict, targets, node_idx, input_names, is_join)


@stock_helper
def get_in_nodes(
    node_list: list[Entry],
    target_ops: Collection[Any],
    input_names: Collection[str],
    opt_out_op: Collection[Any] = OPT_OUT_OP,
) -> Edges:
    """The direct ancestors of each target op, and of each join that a target op leads to."""
    targets = op_names("target_ops", target_ops)
    is_join = _join_test(node_list, input_names, opt_out_op)
    visited: Edges = {}
    found: Edges = {}
    computed_early = set()  # from parameters alone
    for index, node in enumerate(node_list):
        if is_boundary_node(node, input_names) or is_skipped_node(node):
            continue
        above = _ancestors(node_list, visited, targets, index, input_names, is_join)
        above = [i for i in above if i not in computed_early]
        is_target = _op_name(node) in targets
        if not (is_target or is_join(index)):
            continue
        if not above:
            computed_early.add(index)
        if kept := above if is_target else [i for i in above if i in found]:
            found[index] = kept
    return found


@stock_helper
def get_out_nodes(in_node_dict: Edges) -> Edges:
    """The reverse of `get_in_nodes`: each node's nearest consumers."""
    consumers: Edges = {index: [] for index in in_node_dict}
    for index, producers in in_node_dict.items():
        for producer in producers:
            consumers.setdefault(producer, []).append(index)
    return consumers


def _op_name(node: Entry) -> str | None:
    return getattr(node["op"], "name", None)


def _inputs(node: Entry) -> list[int]:
    return [edge[0] for edge in node["inputs"]]


def _join_test(
    nodes: list[Entry], input_names: Collection[str], opt_out_op: Collection[Any]
) -> Callable[[int], bool]:
    listed = op_names("opt_out_op", opt_out_op or ())

    @cache
    def data() -> set[int]:
        found: set[int] = set()
        for index, node in enumerate(nodes):  # inputs come before their consumers
            if node.get("name") in input_names or not found.isdisjoint(_inputs(node)):
                found.add(index)
        return found

    def counts(index: int) -> bool:
        if _op_name(nodes[index]) in listed:
            return index in data()
        return nodes[index]["op"] is not None or nodes[index].get("name") in input_names

    return lambda index: sum(map(counts, _inputs(nodes[index]))) > 1


def _ancestors(
    nodes: list[Entry],
    visited: Edges,
    targets: list[str],
    start: int,
    input_names: Collection[str],
    is_join: Callable[[int], bool],
) -> list[int]:
    if start not in visited and is_boundary_node(nodes[start], input_names):
        return [start]

    def stops(index: int) -> bool:
        node = nodes[index]
        return _op_name(node) in targets or is_join(index) or is_boundary_node(node, input_names)

    def unvisited(index: int) -> list[int]:
        return [i for i in _inputs(nodes[index]) if i not in visited and not stops(i)]

    for index in post_order([] if start in visited else [start], unvisited):
        above = visited[index] = []
        for i in _inputs(nodes[index]):
            above += [i] if stops(i) else [far for far in visited[i] if far not in above]
    return visited[start]
