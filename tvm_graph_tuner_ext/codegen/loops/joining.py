"""Element-wise loops over one shape become one loop with several results, as an LSTM's gates do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...graph.branches import Branch, nodes_by_branch
from ...graph.graph import Graph, Node
from ...graph.layouts import Shape
from ...graph.sizes import usual
from .expressions import IN_VECTORS
from .ops import assigned
from .source import function_of
from .terms import Lazy, Linear, Local, Term

_SHORTEST_ROW = 8  # apart, a loop over shorter ones may run on from row to row
_MOST_JOINED = 8  # more would not find registers for their pointers


def joined(graph: Graph, elements: Mapping[int, Lazy]) -> Graph:
    """`elements` tells how each result of an element-wise loop is computed."""
    return _Joiner(graph, elements).run()


class _Joiner:
    def __init__(self, graph: Graph, elements: Mapping[int, Lazy]) -> None:
        self.graph = graph
        self.elements = elements
        self.uses = graph.use_counts()
        self.nodes: list[Node] = []
        # The loops that may still take in another. None reads a result of a different group.
        self.waiting: dict[tuple[Branch, Shape], list[Node]] = {}

    def run(self) -> Graph:
        members = nodes_by_branch(self.graph)
        branches = {i: branch for branch, places in members.items() for i in places}
        for i, node in enumerate(self.graph.nodes):
            self._add(node, branches[i])
        for key in list(self.waiting):
            self._finish(key)
        return replace(self.graph, nodes=self.nodes)

    def _add(self, node: Node, branch: Branch) -> None:
        x = self.elements.get(node.outputs[0])
        own = (branch, x.shape) if x and _runs_in_vectors(x) else None
        is_light = x is not None or node.op == "reshape"  # no loop moves past a kernel or a block
        for key, group in list(self.waiting.items()):
            results = {member.outputs[0] for member in group}
            if x and key == own:
                may_wait = len(group) < _MOST_JOINED and _reads_in_place(x, results)
            else:
                may_wait = is_light and results.isdisjoint(node.inputs)
            if not may_wait:
                self._finish(key)
        if own:
            self.waiting.setdefault(own, []).append(node)
        else:
            self.nodes.append(node)

    def _finish(self, key: tuple[Branch, Shape]) -> None:
        group = self.waiting.pop(key)
        self.nodes.append(self._as_one(group) if len(group) > 1 else group[0])

    def _as_one(self, group: Sequence[Node]) -> Node:
        """A result that only the group reads is not stored."""
        values = [node.outputs[0] for node in group]
        inner_reads = [value for node in group for value in node.inputs]
        stored = [value for value in values if self.uses[value] > inner_reads.count(value)]
        *earlier, last = (
            Local(_with_locals(self.elements[value].term, values), value in stored)
            for value in values
        )
        store = assigned(self.elements[values[-1]]._replace(term=last.term))
        function, inputs = function_of([store._replace(earlier=tuple(earlier))], "float32")
        attrs = group[-1].attrs | {"function": function}
        return replace(group[-1], inputs=inputs, outputs=tuple(stored), attrs=attrs)


def _runs_in_vectors(x: Lazy) -> bool:
    """A loop that does not would hold back those that it joined."""
    if x.term.dtype != "float32" or not x.rank or usual(x.shape[-1]) < _SHORTEST_ROW:
        return False
    return _is_in_vectors(x.term)


def _is_in_vectors(term: Term) -> bool:
    if _is_same_along_row(term):
        return True
    if term.op == "read":
        return term.dtype == "float32" and _is_consecutive(term.operands[0])
    return term.op in IN_VECTORS and all(map(_is_in_vectors, term.operands))


def _is_same_along_row(term: Term) -> bool:
    return not any(part.detail.strides[-1] for part in term.walk() if part.op == "linear")


def _is_consecutive(place: Term) -> bool:
    if place.op == "add":  # a row that an index chooses
        return _is_consecutive(place.operands[0]) and _is_same_along_row(place.operands[1])
    return place.op == "linear" and place.detail.strides[-1] == 1


def _reads_in_place(x: Lazy, values: set[int]) -> bool:
    """Whether each element reads those values only at its own place."""

    def steps(function: Linear) -> list[int]:
        return [stride for stride, size in zip(function.strides, x.shape) if size != 1]

    own = steps(Linear.row_major(x.shape))
    reads = (term for term in x.term.walk() if term.op == "read" and term.detail in values)
    places = (term.operands[0] for term in reads)
    return all(p.op == "linear" and not p.detail.offset and steps(p.detail) == own for p in places)


def _with_locals(term: Term, values: Sequence[int]) -> Term:
    if term.op == "read" and term.detail in values:
        return Term("local", term.dtype, detail=values.index(term.detail))
    return term._replace(operands=tuple(_with_locals(each, values) for each in term.operands))
