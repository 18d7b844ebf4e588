"""A model as a flat dataflow graph, in terms of neither IR.

A backend reads a module into a Graph, and writes any Graph as a module. Tuples, bindings
and calls are gone by then: nodes take and give flat lists of values, in topological order.
Their ops are in the op table, or else keep what they were read from. A branch is the node "if",
whose inputs are the condition, the results of the true side, then those of the false side.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import TunerError, suggest
from .layouts import Shape
from .ops import OPS
from .ops.dynamic import PROGRAM_ONLY
from .ops.quantized import WIDEN
from .ops.spec import REQUIRED, OpSpec, TensorType
from .sizes import Requirement, Symbol, is_open, substituted, symbols_in

MAX_NODES = 1_000_000
# The attribute in which a module's entry function lists its outputs' names, as JSON.
OUTPUT_NAMES = "graph_tuner.outputs"
FROM_HALVES = "graph_tuner.from_halves"  # names the cast of a weight that is to stay in float16

# The shape is None for anything but a tensor whose sizes follow from those of the inputs.
Type = tuple[Shape | None, str]


class TooManyOperators(TunerError):
    pass


def check_size(operators: int) -> None:
    if operators > MAX_NODES:
        raise TooManyOperators(f"the model has over {MAX_NODES:,} operators; tune it in parts")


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

    @property
    def spec(self) -> OpSpec | None:
        """The table's op, unless the node is something else or something more."""
        spec = OPS.get(self.op)
        return spec if spec and spec.describes(self.attrs) else None

    @property
    def defines(self) -> tuple[int, ...]:
        """The open sizes that get their values here."""
        return self.attrs.get("defines", ())

    @property
    def emitter(self) -> OpSpec | None:
        """The op that writes the node; None where its origin does."""
        return self.spec if self.origin is None or self.changed else None


@dataclass
class Graph:
    origin: Any = None  # what a backend needs to restore the module that it read, if any
    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    output_names: tuple[str, ...] = ()  # if the model gives any
    # Loaded on demand, so that planning never copies a weight.
    constants: dict[int, Callable[[], np.ndarray]] = field(default_factory=dict)
    constant_names: dict[int, str] = field(default_factory=dict)
    # What the open sizes must meet, in the order of the ops that need it.
    requirements: list[Requirement] = field(default_factory=list)
    has_halves: bool = False  # whether the file held some of its float32 constants as float16
    _seen: dict[tuple[Any, ...], tuple[int, ...]] = field(default_factory=dict, repr=False)
    _scalars: dict[tuple[str, bytes], int] = field(default_factory=dict, repr=False)
    _numbers: dict[int, float] = field(default_factory=dict, repr=False)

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
        """Equal scalars are one value, so that like ops merge."""
        type_ = array.shape, str(array.dtype)
        if array.ndim:
            return self.add_constant(type_, lambda: array)
        if (key := (type_[1], array.tobytes())) not in self._scalars:
            self._scalars[key] = self.add_constant(type_, lambda: array)
            self._numbers[self._scalars[key]] = float(array)
        return self._scalars[key]

    def number(self, value: int) -> float | None:
        """The value of a scalar that is written in the model."""
        return self._numbers.get(value)

    def add(self, op: str, *inputs: int, name: str = "", **attrs: Any) -> tuple[int, ...]:
        """Append an op of the table, and return its outputs."""
        spec = OPS.get(op)
        if spec is None or spec.shape is None:
            raise TunerError(f"the op table cannot make {op!r}{suggest(op, OPS)}")
        attrs = {**spec.attrs, **attrs}
        if not spec.describes(attrs) or any(value is REQUIRED for value in attrs.values()):
            raise TunerError(f"the attributes of {op} are {', '.join(spec.attrs) or 'none'}")
        try:
            types = spec.shape([TensorType(*self.static_type(value)) for value in inputs], attrs)
        except (ValueError, IndexError) as error:
            raise TunerError(f"{op} does not suit its inputs: {error}") from error
        results = types if isinstance(types, list) else [types]
        return self.add_node(op, inputs, results, attrs, name=name)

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
        check_size(len(self.nodes) + 1)
        is_data = (
            opaque
            or op == "if"
            or op in PROGRAM_ONLY
            or any(self.values[value].is_data for value in inputs)
            or any(shape is None for shape, _ in types)
            or is_open(attrs)
        )
        outputs = tuple(self._add_value(type_, is_data) for type_ in types)
        self.nodes.append(Node(op, tuple(inputs), outputs, attrs, **details))
        if not opaque:
            self._seen[key] = outputs
        return outputs

    @property
    def has_narrow_weights(self) -> bool:
        return self.has_halves or any(node.op == WIDEN for node in self.nodes)

    def narrow_weights(self) -> dict[int, Node]:
        """The constants that are widened from fewer bits, each with the node that does it."""
        nodes = (node for node in self.nodes if node.op == WIDEN or node.name == FROM_HALVES)
        return {node.outputs[0]: node for node in nodes if not self.is_data(node)}

    def forget(self, nodes: Sequence[Node]) -> None:
        """No later node is merged with one of these."""
        results = {node.outputs for node in nodes}
        self._seen = {key: outputs for key, outputs in self._seen.items() if outputs not in results}

    def splice(self, other: "Graph", inputs: Mapping[str, int]) -> list[int]:
        """Append another graph, whose inputs are given by name, and return its outputs."""
        placed = {value: inputs[name] for name, value in other.inputs.items()}
        for value, load in other.constants.items():
            placed[value] = self.add_constant(other.values[value][:2], load)
        for node in other.nodes:
            sources = tuple(placed[value] for value in node.inputs)
            outputs = tuple(self._add_value(other.values[v][:2], True) for v in node.outputs)
            self.nodes.append(replace(node, inputs=sources, outputs=outputs))
            placed.update(zip(node.outputs, outputs))
        return [placed[value] for value in other.outputs]

    def _add_value(self, type_: Type, is_data: bool) -> int:
        self.values.append(Value(*type_, is_data))
        return len(self.values) - 1

    def shape(self, value: int) -> Shape:
        shape = self.values[value].shape
        assert shape is not None
        return shape

    def static_type(self, value: int) -> tuple[Shape, str]:
        return self.shape(value), self.values[value].dtype

    def has_shapes(self, node: Node) -> bool:
        return all(self.values[value].shape is not None for value in node.inputs + node.outputs)

    @property
    def symbols(self) -> list[Symbol]:
        """The open sizes that the caller chooses. Each is some axis of an input."""
        return symbols_in(self.input_types())

    @property
    def measured(self) -> list[Symbol]:
        """The open sizes that its nodes define."""
        return symbols_in([node.defines for node in self.nodes])

    @property
    def needs_program(self) -> bool:
        """Whether it has an op that no TVM module can hold."""
        return any(node.op in PROGRAM_ONLY for node in self.nodes)

    @property
    def is_dynamic(self) -> bool:
        """Whether plain loops run the ops that have no kernel. Otherwise TVM compiles those."""
        return bool(self.symbols) or self.needs_program

    def dependencies(self) -> Callable[[Node], tuple[int, ...]]:
        """For a node: its inputs, then a result of each node that defines one of its sizes."""
        definers = {
            s.name: node.outputs[0] for node in self.nodes for s in symbols_in(node.defines)
        }

        def of(node: Node) -> tuple[int, ...]:
            attrs = [value for name, value in node.attrs.items() if name != "needs"]
            symbols = symbols_in([attrs, [self.values[value].shape for value in node.outputs]])
            sources = (definers.get(symbol.name, node.outputs[0]) for symbol in symbols)
            return *node.inputs, *(value for value in sources if value != node.outputs[0])

        return of if definers else attrgetter("inputs")

    def is_open(self, node: Node) -> bool:
        shapes = [self.values[value].shape for value in node.inputs + node.outputs]
        return is_open(shapes) or is_open(node.attrs)

    def with_symbols(self, value_of: Callable[[Symbol], int]) -> "Graph":
        """The graph with numbers, or other symbols, in place of its own."""
        graph = self.emptied()
        graph.values = substituted(self.values, value_of)
        graph.nodes = [replace(n, attrs=substituted(n.attrs, value_of)) for n in self.nodes]
        graph.outputs = self.outputs
        graph.requirements = [r for r in substituted(self.requirements, value_of) if r.gap]
        return graph

    def input_types(self) -> dict[str, Type]:
        return {name: self.values[value][:2] for name, value in self.inputs.items()}

    def is_data(self, node: Node) -> bool:
        return any(self.values[value].is_data for value in node.outputs)

    def use_counts(self) -> Counter[int]:
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def emptied(self) -> "Graph":
        """A graph with the same values and no nodes, for a rewrite to fill."""
        shared = ("values", "constants", "requirements", "_scalars", "_numbers")
        copies = {name: getattr(self, name).copy() for name in shared}
        return replace(self, **copies, nodes=[], outputs=[], _seen={})

    def pruned(self) -> "Graph":
        """The graph without the nodes that no output needs."""
        live = set(self.outputs)
        dependencies = self.dependencies()
        nodes = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(dependencies(node))
                nodes.append(node)
        return replace(self, nodes=nodes[::-1], _seen={})

    def in_depth_first_order(self) -> "Graph":
        """The nodes in an order that depends on the data flow alone."""
        producers = {value: node for node in self.nodes for value in node.outputs}
        if any(self.values[value].shape is None for value in producers):
            return self  # a symbolic size is defined before its use, with no edge between the two
        dependencies = self.dependencies()
        nodes: list[Node] = []
        stack: list[int | Node] = [*reversed(self.outputs)]
        while stack:
            if isinstance(item := stack.pop(), Node):
                nodes.append(item)
            elif node := producers.get(item):
                for value in node.outputs:
                    del producers[value]
                stack += [node, *reversed(dependencies(node))]
        return replace(self, nodes=nodes)

    def fingerprint(self) -> str:
        """A digest of the data path. Names and the values of constants do not enter it."""
        digest = hashlib.sha256()
        numbers = dict[int, int]()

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
