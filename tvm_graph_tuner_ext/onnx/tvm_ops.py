"""Rare ops, and whatever follows a shape that depends on the data, go through TVM's converter."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..core.errors import TunerError
from ..graph.builder import Tensor
from .draft import Draft, Unsupported
from .functions import type_of

RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
# By domain. Each TVM has some of them.
LEFT_TO_TVM = {
    "": f"""{RANDOM} Compress MaxRoiPool NonMaxSuppression NonZero Unique
        ATen Affine AllClassNMS FC ParametricSoftplus Scale ScaledTanh SpatialBN""",
    "org.pytorch.aten": "ATen",
    "ai.onnx.ml": "LinearRegressor",
    "ai.onnx.preview.training": "Adagrad Adam Momentum",
}

_INDEXING = "Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"


def takes(domain: str, op: str) -> bool:
    return op in LEFT_TO_TVM.get(domain, "").split()


class Deferred(NamedTuple):
    """A result of the tail."""

    name: str


class Tail:
    """The nodes that have no static shapes. TVM converts them together, at the end."""

    def __init__(self, draft: Draft, opsets: Mapping[str, int]) -> None:
        self._draft = draft
        self._opsets = opsets
        self._nodes: list[Any] = []
        self._given: dict[str, Tensor] = {}  # what they read from the rest of the model
        self.starts: list[str] = []  # the nodes at which the tail begins

    def add(
        self,
        node: Any,
        label: str,
        inputs: Sequence[Any],
        captured: Mapping[str, Any],
        reason: Unsupported,
    ) -> list[Any]:
        """The node's results. They are tensors if their shapes turn out to be static."""
        group = [
            helper.make_node("Identity", [self._name(x)], [name]) for name, x in captured.items()
        ]
        node.input[:] = [self._name(x) for x in inputs]
        if node.op_type in _INDEXING and not (
            isinstance(inputs[1], Tensor) and inputs[1].is_constant
        ):
            group += self._wrapping(node, *inputs[:2])
        node.output[:] = [
            name and f"tail_{len(self._nodes)}_{i}" for i, name in enumerate(node.output)
        ]
        names = list(filter(None, node.output))
        results: dict[str, Any] = {name: Deferred(name) for name in names}
        if not any(isinstance(x, Deferred) for x in [*inputs, *captured.values()]):
            if values := self._convert([*group, node], names, reason, if_static=True):
                results = dict(zip(names, map(self._draft.tensor, values)))
                return [results.get(name) for name in node.output]
            self.starts.append(label)
        self._nodes += [*group, node]
        return [results.get(name) for name in node.output]

    def finish(self, results: Sequence[Tensor | Deferred]) -> list[int]:
        """The model's outputs, as values of the graph."""
        names = list(dict.fromkeys(x.name for x in results if isinstance(x, Deferred)))
        needed = set(names)
        nodes = []
        for node in reversed(self._nodes):
            if node.op_type == "Identity" or needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        reason = Unsupported("its shapes depend on the data", "cut the model before that node")
        values = dict(zip(names, self._convert(nodes[::-1], names, reason) if names else ()))
        return [values[x.name] if isinstance(x, Deferred) else x.value for x in results]

    def _wrapping(self, node: Any, data: Any, indices: Any) -> list[Any]:
        """Nodes that bring an op's indices within its tensor, which TVM's converters do not."""
        nodes = list[Any]()
        numbers = {attribute.name: attribute.i for attribute in node.attribute}

        def constant(value: Any) -> str:
            return self._name(self._draft.constant(value, "int64"))

        def add(op: str, *inputs: str, **attrs: Any) -> str:
            name = f"tail_{len(self._nodes)}_index_{len(nodes)}"
            nodes.append(helper.make_node(op, inputs, [name], **attrs))
            return name

        axes: Any = numbers.get("axis", 0)
        if node.op_type.endswith("ND"):
            if not isinstance(indices, Tensor):
                return []  # how many axes they index is not known
            axes = numbers.get("batch_dims", 0) + np.arange(indices.shape[-1])
        if isinstance(data, Tensor):
            sizes = constant(np.maximum(data.shape, 1)[axes])
        else:
            shape = add("Cast", add("Shape", node.input[0]), to=onnx.TensorProto.INT64)
            sizes = add("Max", add("Gather", shape, constant(axes)), constant(1))
        node.input[1] = add("Mod", add("Cast", node.input[1], to=onnx.TensorProto.INT64), sizes)
        return nodes

    def _name(self, x: Any) -> str:
        if x is None or isinstance(x, Deferred):
            return x.name if x else ""
        if not isinstance(x, Tensor):
            raise Unsupported("it takes a sequence whose use depends on the data")
        self._given[name := f"given_{len(self._given)}"] = x
        return name

    def _convert(
        self, nodes: list[Any], outputs: list[str], reason: Unsupported, if_static: bool = False
    ) -> list[int]:
        """The outputs as values of the graph. With `if_static`, none if a shape is not."""
        used = {name: self._given[name] for n in nodes for name in n.input if name in self._given}
        data = {name: x for name, x in used.items() if not x.is_constant}
        graph = helper.make_graph(
            nodes,
            "rest",
            [helper.make_value_info(name, type_of(x)) for name, x in data.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [
                numpy_helper.from_array(x.known(), name)
                for name, x in used.items()
                if name not in data
            ],
        )
        opsets = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        try:
            part = self._draft.fallback.convert(
                helper.make_model(graph, opset_imports=opsets), if_static
            )
        except TunerError as error:
            cause = str(error).partition("(")[2].rpartition(")")[0] or str(error)
            raise Unsupported(
                f"{reason}, and TVM's converter fails ({cause})", reason.cure
            ) from error
        if part is None:
            return []
        return self._draft.graph.splice(part, {name: x.value for name, x in data.items()})
