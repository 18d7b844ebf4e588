"""An ONNX model as a check sees it: its number types, its layers, and copies that show them."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from ..core.files import PathLike
from ..onnx.external import array_of
from ..onnx.files import inputs_of, open_onnx, tensors_within
from ..onnx.functions import nodes_within, outer_names
from ..onnx.number_types import PLAIN, carried_as, numpy_type, type_name
from ..onnx.old_opsets import upgraded
from .draws import fix_draws
from .shaking import is_inexact, rounds_inside

_KEEP_INDICES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_HOLD_TENSORS = AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR, AttributeProto.GRAPH


class OnnxModel:
    def __init__(self, model: PathLike, inputs: Collection[str] = ()) -> None:
        """Those of the `inputs` that have default values are inputs here too, and not weights."""
        proto, self.folder = open_onnx(model)
        self.path = model
        self.proto = upgraded(proto)
        self.inputs = list(inputs_of(proto, inputs))
        self.outputs = [value.name for value in proto.graph.output]
        ends = [x for x in proto.graph.input if x.name in self.inputs] + list(proto.graph.output)
        codes = {x.name: x.type.tensor_type.elem_type for x in ends}
        # The inputs and outputs whose types numpy lacks, and which are carried in wider ones.
        self._narrow = {
            n: code for n, code in codes.items() if code and type_name(code) not in PLAIN
        }

    def rounded(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs, with only values that the file's types hold."""
        types = {name: numpy_type(type_name(code)) for name, code in self._narrow.items()}
        return {
            n: x.astype(types[n]).astype(x.dtype) if n in types else x for n, x in inputs.items()
        }

    @cached_property
    def layers(self) -> dict[str, Any]:
        """The node that gives each tensor that depends on the inputs, in the order they run."""
        found = dict.fromkeys(self.inputs)
        for node in self.proto.graph.node:
            if any(name in found for name in (*node.input, *outer_names(node))):
                found.update(dict.fromkeys(filter(None, node.output), node))
        return {name: node for name, node in found.items() if node}

    def digest(self) -> str:
        """A digest of its nodes and weights, however they are stored or described."""
        digest = hashlib.sha256()
        graph = self.proto.graph
        digest.update(repr([(x.domain, x.version) for x in self.proto.opset_import]).encode())
        digest.update(repr([x.name for x in (*graph.input, *graph.output)]).encode())
        for node in self._nodes():
            plain = (a for a in node.attribute if a.type not in _HOLD_TENSORS)
            attributes = sorted(attribute.SerializeToString() for attribute in plain)
            row = node.domain, node.op_type, list(node.input), list(node.output), attributes
            digest.update(repr(row).encode())
        for tensor in tensors_within(self.proto):
            digest.update(repr((tensor.name, tensor.data_type, list(tensor.dims))).encode())
            if tensor.data_type != onnx.TensorProto.STRING:
                digest.update(array_of(tensor, self.folder).tobytes())
        return digest.hexdigest()

    def label(self, tensor: str) -> str:
        node = self.layers[tensor]
        return f"{node.name or node.output[0]!r} ({node.op_type})"

    @cached_property
    def quantized(self) -> list[str]:
        """The results of the layers that round those, or an operand, to a grid."""
        return [name for name, node in self.layers.items() if _quantizes(node)]

    @property
    def inexact(self) -> list[str]:
        """The operands and results of the layers that two right runtimes may round differently."""
        nodes = filter(is_inexact, self.layers.values())
        names = {name for node in nodes for name in (*node.input, *node.output)}
        return [name for name in self.layers if name in names]

    @property
    def number_types(self) -> set[str]:
        graph = self.proto.graph
        codes = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        codes |= {tensor.data_type for tensor in tensors_within(self.proto)}
        codes |= {_attribute(node, "to", 0) for node in self._nodes() if node.op_type == "Cast"}
        names = set(map(type_name, codes))
        # At the top, one that does not depend on the inputs only makes a weight.
        nested = sum(map(_quantizes, self._nodes())) > sum(map(_quantizes, graph.node))
        return names | {"quantized"} if self.quantized or nested else names

    def rankings(self) -> dict[str, tuple[str, int]]:
        """For each output that holds the places of the best scores: those scores, and the axis."""
        found = {}
        for output in self.outputs:
            name = output
            while (node := self.layers.get(name)) and node.op_type in _KEEP_INDICES:
                name = node.input[0]
            if node and node.op_type in ("ArgMax", "ArgMin"):
                found[output] = node.input[0], _attribute(node, "axis", 0)
            elif node and node.op_type == "TopK" and name == node.output[1]:
                found[output] = node.input[0], _attribute(node, "axis", -1)
        return found

    def tested_values(self) -> list[tuple[str, int]]:
        """Each input that the model compares with a whole number, as a rate that picks a branch."""
        nodes = self.proto.graph.node
        constants = {w.name: w for w in self.proto.graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
        found = []
        for node in (node for node in nodes if node.op_type == "Equal"):
            for name, other in (node.input, node.input[::-1]):
                while (source := self.layers.get(name)) and source.op_type in _KEEP_INDICES:
                    name = source.input[0]
                if name in self.inputs and other in constants and constants[other].data_type:
                    number = array_of(constants[other], self.folder)
                    if number.size == 1 and number.dtype.kind in "iu":
                        found.append((name, number.item()))
        return list(dict.fromkeys(found))

    def showing(
        self,
        outputs: Iterable[str],
        inputs: Mapping[str, np.ndarray],
        *others: Mapping[str, np.ndarray],
        cuts: Iterable[str] = (),
    ) -> Any:
        """A copy with these outputs, that takes arrays like `inputs` and like the `others`.

        Its random ops give what the library's do in a check.
        Whatever reads a tensor in `cuts` reads the input `cut_name(tensor)` instead.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        fix_draws(model)
        graph = model.graph
        renamed = {name: cut_name(name) for name in cuts}
        narrow = {name: f"narrow_{name}" for name in self._narrow}
        for node in graph.node:
            node.input[:] = [renamed.get(name) or narrow.get(name, name) for name in node.input]
            node.output[:] = [narrow.get(name, name) for name in node.output]
        for name, code in self._narrow.items():
            if name in self.inputs:
                graph.node.insert(0, helper.make_node("Cast", [name], [narrow[name]], to=code))
            else:
                wide = helper.np_dtype_to_tensor_dtype(np.dtype(carried_as(type_name(code))))
                graph.node.append(helper.make_node("Cast", [narrow[name]], [name], to=wide))
        _drop_defaults(graph, inputs)
        # The shapes that the file states may not hold for these inputs.
        del graph.value_info[:], graph.input[:], graph.output[:]
        for name, x in inputs.items():
            axes = zip(x.shape, *(arrays[name].shape for arrays in others))
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        model.ir_version = max(model.ir_version, 4)  # from which weights need not be inputs
        return model

    def _nodes(self) -> Iterator[Any]:
        for holder in (self.proto.graph, *self.proto.functions):
            yield from nodes_within(holder)


def cut_name(tensor: str) -> str:
    return f"reference_{tensor}"


def _drop_defaults(graph: Any, inputs: Collection[str]) -> None:
    dense = graph.initializer, [weight.name for weight in graph.initializer]
    sparse = graph.sparse_initializer, [weight.values.name for weight in graph.sparse_initializer]
    for weights, names in (dense, sparse):
        for place in reversed(range(len(names))):
            if names[place] in inputs:
                del weights[place]


def _quantizes(node: Any) -> bool:
    op = node.op_type
    gives_grid = op in ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm") or op.startswith(
        "QLinear"
    )
    return gives_grid or rounds_inside(node)


def _attribute(node: Any, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
