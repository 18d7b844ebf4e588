"""Replacing the nodes of a copy of an ONNX model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..onnx.functions import graphs_of, nodes_within

_LARGEST_KEPT = 1024  # elements of a weight whose values type inference may need
_FIRST_WITH_WHERE = 9  # opset


def constant_node(name: str, array: np.ndarray) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


class Editor:
    """New nodes go after those made so far, and their tensors' names begin with `prefix`."""

    def __init__(self, model: Any, prefix: str) -> None:
        self._model = model
        self._types: dict[str, int] = {}
        self._names: Iterator[str] = (f"{prefix}/{i}" for i in count())
        self._nodes: list[Any] = []
        opsets = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        self.opset = max(opsets, default=0)
        self.has_where = self.opset >= _FIRST_WITH_WHERE

    def replace_nodes(self, edit: Callable[["Editor", Any], None]) -> None:
        """`edit` is given each node, in subgraphs too, and adds it or what stands in for it."""

        def visit(graph: Any) -> None:
            with self.rewriting(graph) as nodes:
                for node in nodes:
                    for inner in graphs_of(node):
                        visit(inner)
                    edit(self, node)

        self._types = _element_types(self._model)
        visit(self._model.graph)

    @contextmanager
    def rewriting(self, holder: Any) -> Iterator[list[Any]]:
        """Gives the nodes of a graph or a function. Those that are added meanwhile replace them."""
        outer = self._nodes
        self._nodes = []
        yield list(holder.node)
        copies = helper.make_graph(self._nodes, "", [], [])
        del holder.node[:]
        holder.node.extend(copies.node)
        self._nodes = outer

    @contextmanager
    def extending(self, holder: Any) -> Iterator[None]:
        """The nodes that are added meanwhile go after those of a graph."""
        with self.rewriting(holder) as nodes:
            self._nodes += nodes
            yield

    def new_name(self) -> str:
        return next(self._names)

    def type_of(self, tensor: str) -> int:
        """For `replace_nodes`: a tensor's type code, or 0 if unknown, as after a foreign op."""
        return self._types.get(tensor, 0)

    def add(self, node: Any) -> None:
        self._nodes.append(node)

    def add_diverted(self, node: Any, output: int = 0) -> tuple[str, str]:
        """Add the node with a new name for one output. Returns that, and the name now left free."""
        new = self.new_name()
        old = node.output[output]
        node.output[output] = new
        self.add(node)
        return new, old

    def add_copy(self, node: Any, data: str) -> str:
        """The node again on other data, with its first output alone."""
        copy = helper.make_node(node.op_type, [data, *node.input[1:]], [self.new_name()])
        copy.attribute.extend(node.attribute)
        self.add(copy)
        return copy.output[0]

    def op(self, kind: str, *inputs: str, to_name: str = "", **attrs: Any) -> str:
        name = to_name or self.new_name()
        self.add(helper.make_node(kind, inputs, [name], **attrs))
        return name

    def number(self, value: float, code: int = onnx.TensorProto.FLOAT) -> str:
        return self.array(np.array(value, helper.tensor_dtype_to_np_dtype(code)))

    def array(self, array: np.ndarray) -> str:
        name = self.new_name()
        self.add(constant_node(name, array))
        return name


def _element_types(model: Any) -> dict[str, int]:
    """Inferred on a copy in which large weights are inputs, which is much the quicker."""
    graph = model.graph
    inline = (w for w in graph.initializer if not w.external_data)
    small = [w for w in inline if math.prod(w.dims) <= _LARGEST_KEPT]
    kept = {w.name for w in small}
    inputs = [value for value in graph.input if value.name not in kept]
    inputs += [
        helper.make_tensor_value_info(w.name, w.data_type, w.dims)
        for w in graph.initializer
        if w.name not in kept
    ]
    light = helper.make_model(
        helper.make_graph(graph.node, "light", inputs, [], small),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        light = onnx.shape_inference.infer_shapes(light)
    graphs = [light.graph, *(g for node in nodes_within(light.graph) for g in graphs_of(node))]
    values = (value for g in graphs for value in (*g.input, *g.value_info, *g.output))
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {w.name: w.data_type for w in small}
