"""Applying a table of (pattern, rewrite) to a graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.graph import Graph, Node
from .patterns import Call, Producer, matches

# A rewrite takes the Rewriter, the node and, by name, what the pattern found. It gives the
# value that replaces the node's first result, a list for all of them, or None to decline.
Table = Sequence[tuple[Call, Callable[..., int | list[int] | None]]]


def rewritten(graph: Graph, table: Table) -> Graph:
    """One pass over the data nodes of static shape. The first rewrite that accepts a node wins."""
    ops = {op for pattern, _ in table for op in pattern.ops}
    return Rewriter(graph, table).run() if any(node.op in ops for node in graph.nodes) else graph


class Rewriter:
    """Copies a graph node by node, so patterns see what earlier rewrites made."""

    def __init__(self, source: Graph, table: Table) -> None:
        self.graph, self._source, self._uses = source.emptied(), source, source.use_counts()
        self._producers: dict[int, Node] = {}
        self._places: dict[int, int] = {}
        self.memo: dict[Any, Any] = {}  # for a rewrite whose nodes share some work
        self._rows = defaultdict(list)
        for pattern, rewrite in table:
            for op in pattern.ops:
                self._rows[op].append((pattern, rewrite))

    def run(self) -> Graph:
        renamed: dict[int, int] = {}
        for node in self._source.nodes:
            if not renamed.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple(renamed.get(v, v) for v in node.inputs))
            if self.graph.is_static(node):
                self._note(node)
            values = self._replacements(node) if node.op in self._rows else []
            if not values:
                self.graph.nodes.append(node)
            for old, value in zip(node.outputs, values):
                renamed[old] = value
                self._uses[value] += self._uses[old] - (value in node.inputs)
        self.graph.outputs = [renamed.get(value, value) for value in self._source.outputs]
        return self.graph.pruned()

    def _replacements(self, node: Node) -> list[int]:
        for pattern, rewrite in self._rows[node.op] if self.graph.is_data(node) else ():
            for found in matches(pattern, node.outputs[0], self, {}):
                if (given := rewrite(self, node, **found)) is not None:
                    values = given if isinstance(given, list) else [given]
                    needs_more = any(self._uses[value] for value in node.outputs[len(values) :])
                    return [] if needs_more else values
        return []

    # What patterns ask.

    def producer(self, value: int) -> Producer | None:
        node = self._producers.get(value)
        return Producer(node.op, node.inputs, node) if node else None

    def is_constant(self, value: int) -> bool:
        return not self.graph.values[value].is_data

    def number(self, value: int) -> float | None:
        return self.graph.number(value)

    def is_private(self, value: int) -> bool:
        return self._uses[value] <= 1

    # What rewrites use.

    def place(self, value: int) -> int:
        """Greater for a value that is computed later."""
        return self._places.get(value, -1)

    def readers(self, value: int) -> int:
        return self._uses[value]

    def shape(self, of: int | Node) -> tuple[int, ...]:
        return self.graph.shape(of if isinstance(of, int) else of.outputs[0])

    def dtype(self, value: int) -> str:
        return self.graph.values[value].dtype

    def array(self, value: int) -> np.ndarray | None:
        """A constant that is written in the model, perhaps in another shape."""
        load = self.graph.constants.get(self.unshaped(value))
        return load() if load else None

    def make(self, op: str, *inputs: int, **attrs: Any) -> int:
        return self._track(self.graph.add(op, *inputs, **attrs)[0])

    def remake(self, node: Node, *inputs: int, **changes: object) -> int:
        """`node` again, on other inputs and with some attributes changed."""
        types = [self.graph.values[node.outputs[0]][:2]]
        changed = tuple(dict.fromkeys([*node.changed, *changes]))
        details = dict(origin=node.origin, name=node.name, changed=changed)
        attrs = node.attrs | changes
        return self._track(self.graph.add_node(node.op, inputs, types, attrs, **details)[0])

    def _track(self, value: int) -> int:
        if value in self.graph.nodes[-1].outputs:
            self._note(self.graph.nodes[-1])
        return value

    def _note(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, node))
        self._places.update(dict.fromkeys(node.outputs, len(self._places)))

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        for known in (self.unshaped(value), value):
            if self.shape(known) == tuple(shape):
                return known
        return self.make("reshape", self.unshaped(value), newshape=tuple(shape))

    def cast(self, value: int, dtype: str) -> int:
        return value if self.dtype(value) == dtype else self.make("cast", value, dtype=dtype)

    def unshaped(self, value: int) -> int:
        """What the value was before any reshapes."""
        while (node := self._producers.get(value)) and node.op == "reshape":
            value = node.inputs[0]
        return value

    def scalar(self, number: float, like: int) -> int:
        return self.graph.add_array(np.array(number, self.dtype(like)))

    def along(self, vector: int, axis: int, rank: int) -> int:
        """A vector, shaped to broadcast along one axis of a tensor."""
        size = int(np.prod(self.shape(vector)))
        return self.reshape(vector, (size,) + (1,) * (rank - 1 - axis % rank))
