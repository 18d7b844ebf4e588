"""TVM's ONNX importer, given the forms of ops that it reads correctly."""

from collections.abc import Mapping
from typing import Any

from onnx import helper, numpy_helper
from tvm import relay

from ...core.layouts import Shape
from .context import offline, pass_context


def import_model(model: Any, shapes: Mapping[str, Shape]) -> Any:
    _axes_as_attributes(model.graph, {})
    with offline(), pass_context():
        return relay.frontend.from_onnx(model, dict(shapes), freeze_params=True)[0]


def _axes_as_attributes(graph: Any, outer: Mapping[str, Any]) -> None:
    """New opsets give a reduction its axes as an input, of which TVM reads one or none."""
    constants = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _axes_as_attributes(attribute.g, constants)
            elif node.op_type == "Constant":
                constants[node.output[0]] = helper.get_attribute_value(attribute)
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        if node.op_type.startswith("Reduce") and any(node.input[1:]):
            if (axes := constants.get(node.input[1])) is None:
                raise ValueError(f"the axes of a {node.op_type} are not a constant")
            axes = axes if isinstance(axes, list) else numpy_helper.to_array(axes).ravel().tolist()
            del node.input[1:]
            if axes:
                node.attribute.append(helper.make_attribute("axes", axes))
