"""Applying a table of (pattern, rewrite) to a graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.builder import GraphBuilder, Tensor
from ..graph.graph import Graph, Node
from ..graph.layouts import Shape
from ..graph.sizes import Undecided
from .patterns import Call, Found, Producer, matches

# A rewrite takes the Rewriter, the Operation and, by name, what the pattern found. It gives the
# tensor that replaces the first result, a list for all of them, or None to decline.
Table = Sequence[tuple[Call, Callable[..., Tensor | list[Tensor] | None]]]


def rewritten(graph: Graph, table: Table) -> Graph:
    """One pass over the data nodes that have shapes. The first rewrite that accepts a node wins."""
    ops = {op for pattern, _ in table for op in pattern.ops}
    return Rewriter(graph, table).run() if any(node.op in ops for node in graph.nodes) else graph


class Operation:
    """A node as a rewrite sees it, with tensors for its values."""

    def __init__(self, builder: GraphBuilder, node: Node) -> None:
        self.node = node
        self.op = node.op
        self.attrs = node.attrs
        self.name = node.name
        self.spec = node.spec
        self.inputs = tuple(map(builder.tensor, node.inputs))
        self.outputs = tuple(map(builder.tensor, node.outputs))
        self.result = self.outputs[0]
        self.shape = self.result.shape


class Rewriter(GraphBuilder):
    """Copies a graph node by node, so patterns see what earlier rewrites made.

    It has one Tensor for each value, so tensors are equal when their values are. It computes no
    constant, so no weight is touched.
    """

    def __init__(self, source: Graph, table: Table) -> None:
        super().__init__(source.emptied())
        self.memo: dict[Any, Any] = {}  # for a rewrite whose nodes share some work
        self.original = source
        self._uses = source.use_counts()
        self._tensors: dict[int, Tensor] = {}
        self._producers: dict[int, Node] = {}
        self._operations: dict[int, Operation] = {}  # by first result
        self._positions: dict[int, int] = {}
        self._rows = defaultdict(list)
        for pattern, rewrite in table:
            for op in pattern.ops:
                self._rows[op].append((pattern, rewrite))

    def run(self) -> Graph:
        renamed: dict[int, int] = {}
        for node in self.original.nodes:
            if not renamed.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple(renamed.get(v, v) for v in node.inputs))
            values = []
            if self.graph.has_shapes(node):
                self._note(node)
                values = self._replacements(node)
            if not values:
                self.graph.nodes.append(node)
            for old, value in zip(node.outputs, values):
                renamed[old] = value
                self._uses[value] += self._uses[old] - (value in node.inputs)
        self.graph.outputs = [renamed.get(value, value) for value in self.original.outputs]
        return self.graph.pruned()

    def _replacements(self, node: Node) -> list[int]:
        if node.op not in self._rows or not self.graph.is_data(node):
            return []
        operation = self._operation(node)
        for pattern, rewrite in self._rows[node.op]:
            for found in matches(pattern, operation.result, self, {}):
                if (given := self._tried(rewrite, operation, found)) is not None:
                    tensors = given if isinstance(given, list) else [given]
                    needs_more = any(self._uses[value] for value in node.outputs[len(tensors) :])
                    return [] if needs_more else [x.value for x in tensors]
        return []

    def _tried(
        self, rewrite: Callable[..., Any], operation: Operation, found: Found
    ) -> Tensor | list[Tensor] | None:
        """A rewrite also declines by asking what only the value of an open size could tell."""
        try:
            return rewrite(self, operation, **found)
        except Undecided:
            return None

    def _note(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, node))
        self._positions.update(dict.fromkeys(node.outputs, len(self._positions)))

    def _operation(self, node: Node) -> Operation:
        if node.outputs[0] not in self._operations:
            self._operations[node.outputs[0]] = Operation(self, node)
        return self._operations[node.outputs[0]]

    # Building.

    def tensor(self, value: int) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = super().tensor(value)
        return self._tensors[value]

    def constant(self, array: Any, dtype: str | None = None) -> Tensor:
        return self.tensor(self.graph.add_array(np.asarray(array, dtype)))

    def apply(self, op: str, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        results = super().apply(op, *inputs, **attrs)
        self._note_if_new(results[0].value)
        return results

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape != self.unshaped(x).shape:
            return x
        return super().reshape(self.unshaped(x), shape)

    def remake(self, operation: Operation, *inputs: Tensor, **changes: object) -> Tensor:
        """The operation again, on other inputs and with some attributes changed."""
        node = operation.node
        (value,) = self.graph.add_node(
            node.op,
            [x.value for x in inputs],
            [(operation.shape, operation.result.dtype)],
            node.attrs | changes,
            origin=node.origin,
            name=node.name,
            changed=tuple(dict.fromkeys([*node.changed, *changes])),
        )
        self._note_if_new(value)
        return self.tensor(value)

    def _note_if_new(self, value: int) -> None:
        if value in self.graph.nodes[-1].outputs:
            self._note(self.graph.nodes[-1])

    # What patterns and rewrites ask.

    def source(self, x: Tensor) -> Operation | None:
        """The operation that gives the tensor."""
        node = self._producers.get(x.value)
        return self._operation(node) if node else None

    def producer(self, x: Tensor) -> Producer | None:
        source = self.source(x)
        return Producer(source.op, source.inputs, source) if source else None

    def is_constant(self, x: Tensor) -> bool:
        return x.is_constant

    def number(self, x: Tensor) -> float | None:
        return self.graph.number(x.value)

    def is_private(self, x: Tensor) -> bool:
        return self.readers(x) <= 1

    def readers(self, x: Tensor) -> int:
        return self._uses[x.value]

    def position(self, x: Tensor) -> int:
        """It is greater for a tensor that is computed later."""
        return self._positions.get(x.value, -1)

    def array(self, x: Tensor) -> np.ndarray | None:
        """A constant that is written in the model, perhaps in another shape."""
        load = self.graph.constants.get(self.unshaped(x).value)
        return load() if load else None

    def unshaped(self, x: Tensor) -> Tensor:
        """What the tensor was before any reshapes that are known to keep its size."""
        value = x.value
        while (node := self._producers.get(value)) and node.op == "reshape":
            if self.tensor(node.inputs[0]).size != x.size:
                break
            value = node.inputs[0]
        return self.tensor(value)
