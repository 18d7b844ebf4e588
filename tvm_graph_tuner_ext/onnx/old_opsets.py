"""Models of opsets 1 to 6, brought to opset 7. onnx's own converter fails on many of their ops."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ..core.errors import TunerError

_OLDEST_OPSET = 7
_HINTS = "broadcast", "consumed_inputs", "output_sequence"  # what they allow, opset 7 always does


def upgraded(model: Any) -> Any:
    """The model, which is changed in place if it is old."""
    standard = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not model.opset_import:  # from before there were opsets
        standard = [model.opset_import.add(version=1)]
    if all(entry.version >= _OLDEST_OPSET for entry in standard):
        return model
    for entry in standard:
        entry.version = _OLDEST_OPSET
    axes = {node.output[0]: axis for node in model.graph.node if (axis := _axis(node)) is not None}
    _replace_nodes(model, [new for node in model.graph.node for new in _respelled(node)])
    if axes:
        ranks = _ranks(model, axes)
        _replace_nodes(model, [new for x in model.graph.node for new in _aligned(x, axes, ranks)])
    return model


def _replace_nodes(model: Any, nodes: list[Any]) -> None:
    graph = helper.make_graph(nodes, "", [], [])
    del model.graph.node[:]
    model.graph.node.extend(graph.node)


def _axis(node: Any) -> int | None:
    """Where the second operand's axes begin among the first's, unless they end together."""
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    return 1 if node.op_type == "PRelu" else numbers.get("axis") if "broadcast" in numbers else None


def _respelled(node: Any) -> Iterator[Any]:
    op = node.op_type
    inputs = list(node.input)
    attrs = {a.name: helper.get_attribute_value(a) for a in node.attribute if a.name not in _HINTS}
    if _axis(node) is not None:
        attrs.pop("axis", None)
    if attrs.get("is_test"):
        del attrs["is_test"]
    if "paddings" in attrs:
        attrs["pads"] = attrs.pop("paddings")
    if "height_scale" in attrs:
        attrs["scales"] = [1.0, 1.0, attrs.pop("height_scale"), attrs.pop("width_scale", 1.0)]
    if op == "Cast" and isinstance(attrs.get("to"), bytes):
        attrs["to"] = dict(onnx.TensorProto.DataType.items()).get(attrs["to"].decode(), 0)
    if op == "Concat":
        attrs.setdefault("axis", 1)
    if op == "Reshape" and "shape" in attrs:
        inputs.append(f"{node.output[0]}/shape")
        shape = numpy_helper.from_array(np.array(attrs.pop("shape"), "int64"))
        yield helper.make_node("Constant", [], inputs[-1:], value=shape)
    kept = {name: value for name, value in attrs.items() if value != []}
    yield helper.make_node(op, inputs, node.output, node.name, domain=node.domain, **kept)


def _ranks(model: Any, axes: Mapping[str, int]) -> dict[str, int]:
    """Such an op's result has its first operand's shape, so inference may pass it by."""
    sketch = onnx.ModelProto()
    sketch.CopyFrom(model)
    for node in (node for node in sketch.graph.node if node.output[0] in axes):
        node.op_type = "Identity"
        del node.input[1:]
    sketch.ir_version = max(sketch.ir_version, 4)  # from which weights need not be inputs
    graph = shape_inference.infer_shapes(sketch).graph
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    ranks = {name: len(type_.shape.dim) for name, type_ in types.items() if type_.HasField("shape")}
    return ranks | {weight.name: len(weight.dims) for weight in graph.initializer}


def _aligned(node: Any, axes: Mapping[str, int], ranks: Mapping[str, int]) -> Iterator[Any]:
    if (name := node.output[0]) in axes:
        if not all(operand in ranks for operand in node.input):
            raise TunerError(
                f"the ranks of the inputs of {node.op_type} {node.name or name!r} are not known; "
                f"export the model with opset {_OLDEST_OPSET} or later"
            )
        first = ranks[node.input[0]]
        second = ranks[node.input[1]]
        if added := list(range(second, first - axes[name] % max(first, 1))):
            yield helper.make_node("Unsqueeze", [node.input[1]], [f"{name}/operand"], axes=added)
            node.input[1] = f"{name}/operand"
    yield node
