"""Which tensors are stored, and so which ops share one function."""

import math
from dataclasses import replace

from ...graph.graph import Graph, Node
from ...graph.ops import CONV
from ...graph.ops.dynamic import CACHE_SLIDE, CACHE_UPDATE
from ...graph.ops.movement import slice_places
from ...graph.ops.open_sizes import STRETCH
from ...graph.ops.spec import TensorType
from ...graph.spellings import FOR_LOOPS, spelled_out
from .expressions import ELEMENTWISE_OPS, NUMBER_TYPES
from .joining import joined
from .ops import LAZY, STORED, assigned, elementwise, part_of
from .procedures import PROCEDURES, sort_of
from .source import Function, function_of
from .terms import Lazy, Linear, Store, Term, linear, read

# Its `function` takes the inputs, then the results. Where `may_alias`, the result is the first
# input in every call in which the two have as many elements. If `may_overwrite`, it may lie there.
LOOP = "loop"
_MOST_TERMS = 48
# They read an element several times, or only where it lies within the padding.
_GUARDING = (CONV, "nn.max_pool2d", "nn.avg_pool2d", "nn.pad")


def with_loops(graph: Graph) -> Graph:
    """The graph with a LOOP, or a reshape, in place of each op that loops can run."""
    graph = spelled_out(graph.pruned(), FOR_LOOPS, lambda node: _is_in_table(graph, node))
    return _Fuser(graph.pruned()).run()


def _is_in_table(graph: Graph, node: Node) -> bool:
    if not node.spec or not graph.has_shapes(node):
        return False
    return all(graph.values[value].dtype in NUMBER_TYPES for value in node.inputs + node.outputs)


def _has_loops(graph: Graph, node: Node) -> bool:
    if not _is_in_table(graph, node):
        return False
    if node.op == "nn.pad":
        return node.attrs["pad_mode"] == "constant" and len(node.inputs) == 1
    if node.op == CONV:
        return all(len(graph.shape(value)) == 4 for value in node.inputs + node.outputs)
    if node.op in ("take", "cumsum", "cumprod") and node.attrs["axis"] is None:
        return False
    return node.op in (*ELEMENTWISE_OPS, *LAZY, *STORED, "reshape", "split")


class _Fuser:
    def __init__(self, source: Graph) -> None:
        self.source = source
        self.graph = source.emptied()
        self.uses = source.use_counts()
        self.lazy: dict[int, Lazy] = {}  # the values that are not stored yet
        self.elements: dict[int, Lazy] = {}  # those that are, an element at a time
        self.producers = {value: node for node in source.nodes for value in node.outputs}
        self.readers = {value: node for node in source.nodes for value in node.inputs}  # the last

    def run(self) -> Graph:
        for node in self.source.nodes:
            if _has_loops(self.source, node):
                self._add(node)
                continue
            for value in node.inputs:
                self._store(value)
            if node.op in PROCEDURES:
                self._call(node, PROCEDURES[node.op](self._types(node), node.attrs), node.inputs)
            else:
                self.graph.nodes.append(node)
        for value in self.source.outputs:
            self._store(value)
        self.graph.outputs = self.source.outputs
        return joined(self.graph.pruned(), self.elements)

    def _add(self, node: Node) -> None:
        result = TensorType(*self.graph.static_type(node.outputs[0]))
        if node.op == "argsort" and (function := self._sort(node)):
            self._store(node.inputs[0])
            self._call(node, function, node.inputs)
            return
        if node.op == "take":
            self._store(node.inputs[0])
        inputs = [self._operand(node, value, result) for value in node.inputs]
        if node.op == "take":
            inputs[0] = self._stored(node.inputs[0])
        if node.op in STORED:
            self._write(node, STORED[node.op](node.op, inputs, node.attrs, result))
        elif node.op == "split":
            self._split(node, inputs[0])
        elif node.op == "reshape":
            self._reshape(node, inputs[0])
        else:
            rule = LAZY.get(node.op, elementwise)
            self.lazy[node.outputs[0]] = rule(node.op, inputs, node.attrs, result)

    def _sort(self, node: Node) -> Function | None:
        (value,) = node.outputs
        shape = self.graph.shape(value)
        reader = self.readers.get(value)
        wanted = None
        if self.uses[value] == 1 and reader and reader.op == "strided_slice":
            cut = slice_places(shape, reader.attrs).get(node.attrs["axis"] % len(shape))
            wanted = cut.length if cut and (cut.start, cut.step) == (0, 1) else None
        return sort_of(self._types(node), node.attrs, wanted)

    def _types(self, node: Node) -> list[TensorType]:
        return [TensorType(*self.graph.static_type(v)) for v in node.inputs + node.outputs]

    def _operand(self, reader: Node, value: int, result: TensorType) -> Lazy:
        """It is stored if it would otherwise be computed more than once."""
        if (x := self.lazy.get(value)) and not x.is_view:
            is_spread = reader.op in (*ELEMENTWISE_OPS, "broadcast_to", "take")
            is_spread = is_spread and math.prod(x.shape) != math.prod(result.shape)
            is_long = sum(1 for _ in x.term.walk()) > _MOST_TERMS
            if self.uses[value] > 1 or is_spread or is_long or reader.op in _GUARDING:
                self._store(value)
        if value in self.graph.constants and math.prod(shape := self.graph.shape(value)) == 1:
            number = self.graph.constants[value]().item()
            return Lazy(shape, Term("number", self.graph.values[value].dtype, detail=number))
        return self.lazy.get(value) or self._stored(value)

    def _stored(self, value: int) -> Lazy:
        shape, dtype = self.graph.static_type(value)
        return Lazy(shape, read(value, dtype, linear(*Linear.row_major(shape))))

    def _split(self, node: Node, x: Lazy) -> None:
        axis = node.attrs["axis"] % x.rank
        start = 0
        for value in node.outputs:
            self.lazy[value] = part_of(x, axis, start, self.graph.shape(value))
            start += self.graph.shape(value)[axis]

    def _reshape(self, node: Node, x: Lazy) -> None:
        (value,) = node.outputs
        shape = self.graph.shape(value)
        is_lazy = node.inputs[0] in self.lazy and 0 not in shape
        if is_lazy and (reshaped := x.reshaped(shape)) and math.prod(shape) == math.prod(x.shape):
            self.lazy[value] = reshaped
        else:
            self._store(node.inputs[0])
            self.graph.nodes.append(node)

    def _store(self, value: int) -> None:
        if (x := self.lazy.pop(value, None)) is None:
            return
        node = replace(self.producers[value], outputs=(value,))
        if node.op == STRETCH:  # in most calls it is its operand, which needs no copy
            self._store(node.inputs[0])
            result = TensorType(*self.graph.static_type(value))
            x = LAZY[STRETCH](node.op, [self._stored(node.inputs[0])], node.attrs, result)
        else:
            self.elements[value] = x
        self._write(node, [assigned(x)])

    def _write(self, node: Node, stores: list[Store]) -> None:
        self._call(node, *function_of(stores, self.graph.values[node.outputs[0]].dtype))

    def _call(self, node: Node, function: Function, inputs: tuple[int, ...]) -> None:
        attrs = {
            "function": function,
            "may_alias": node.op == STRETCH,
            "may_overwrite": node.op in (CACHE_UPDATE, CACHE_SLIDE),
        }
        name = node.op.rpartition(".")[2]
        self.graph.nodes.append(Node(LOOP, inputs, node.outputs, attrs, name=name))
