"""A model as a flat dataflow graph, in terms of neither IR.

A backend reads a module into a Graph, and writes a Graph back into a module. Tuples, bindings
and calls are gone by then: nodes take and give flat lists of values, in topological order.
Ops and attributes carry Relay's names. A branch is the node "if", whose inputs are the condition,
the results of the true side, then those of the false side.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import TunerError
from ..core.layouts import Shape

MAX_NODES = 1_000_000

# The shape is None for anything but a tensor of static shape.
Type = tuple[Shape | None, str]


class Value(NamedTuple):
    shape: Shape | None
    dtype: str
    is_data: bool  # it depends on a graph input; anything else is known at compile time


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: dict[str, Any]  # plain data, and all that tells two nodes of one op apart
    origin: Any = None  # what the backend read it from; None when the tuner made it
    name: str = ""
    changed: tuple[str, ...] = ()  # the attributes that no longer are the origin's
    pointwise: bool = False  # the IR declares the op element-wise


@dataclass
class Graph:
    origin: Any = None  # what the backend needs to restore the module around the nodes
    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    # Loaded on demand, so that planning never copies a weight.
    constants: dict[int, Callable[[], np.ndarray]] = field(default_factory=dict)
    _seen: dict[tuple[Any, ...], tuple[int, ...]] = field(default_factory=dict, repr=False)

    def add_input(self, name: str, type_: Type) -> int:
        while name in self.inputs:
            name += "'"
        self.inputs[name] = self._add_value(type_, is_data=True)
        return self.inputs[name]

    def add_constant(self, type_: Type, load: Callable[[], np.ndarray]) -> int:
        value = self._add_value(type_, is_data=False)
        self.constants[value] = load
        return value

    def add_array(self, array: np.ndarray) -> int:
        return self.add_constant((array.shape, str(array.dtype)), lambda: array)

    def add_node(
        self,
        op: str,
        inputs: Sequence[int],
        types: Sequence[Type],
        attrs: dict[str, Any] | None = None,
        *,
        opaque: bool = False,
        **details: Any,
    ) -> tuple[int, ...]:
        """Append a node and return its outputs, or those of an earlier node that does the same.

        An `opaque` node is not described by its op and attributes: it is never merged or folded.
        """
        attrs = attrs or {}
        key = (op, tuple(inputs), tuple(types), repr(attrs))
        if not opaque and key in self._seen:
            return self._seen[key]
        if len(self.nodes) >= MAX_NODES:
            raise TunerError(f"the model has over {MAX_NODES:,} operators; tune it in parts")
        is_data = (
            opaque
            or op == "if"
            or any(self.values[value].is_data for value in inputs)
            or any(shape is None for shape, _ in types)
        )
        outputs = tuple(self._add_value(type_, is_data) for type_ in types)
        self.nodes.append(Node(op, tuple(inputs), outputs, attrs, **details))
        if not opaque:
            self._seen[key] = outputs
        return outputs

    def _add_value(self, type_: Type, is_data: bool) -> int:
        self.values.append(Value(*type_, is_data))
        return len(self.values) - 1

    def shape(self, value: int) -> Shape:
        shape = self.values[value].shape
        assert shape is not None
        return shape

    def input_types(self) -> dict[str, Type]:
        return {name: self.values[value][:2] for name, value in self.inputs.items()}

    def is_data(self, node: Node) -> bool:
        return any(self.values[value].is_data for value in node.outputs)

    def use_counts(self) -> Counter[int]:
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def emptied(self) -> "Graph":
        """A graph with the same values and no nodes, for a rewrite to fill."""
        values, constants = list(self.values), dict(self.constants)
        return replace(self, values=values, constants=constants, nodes=[], outputs=[], _seen={})

    def pruned(self) -> "Graph":
        """The graph without the nodes that no output needs."""
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=nodes[::-1], _seen={})

    def fingerprint(self) -> str:
        """A digest of the data path. Names and the values of constants do not enter it."""
        digest, numbers = hashlib.sha256(), dict[int, int]()

        def describe(values: Sequence[int]) -> list[Any]:
            return [
                (self.values[v].shape, self.values[v].dtype)
                + ((numbers.setdefault(v, len(numbers)),) if self.values[v].is_data else ())
                for v in values
            ]

        for node in filter(self.is_data, self.nodes):
            row = node.op, sorted(node.attrs.items()), describe(node.inputs + node.outputs)
            digest.update(repr(row).encode())
        digest.update(repr(describe(self.outputs)).encode())
        return digest.hexdigest()
