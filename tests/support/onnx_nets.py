"""Tiny ONNX models, the same for both TVMs."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, weights=(), batch=1, opset=13):
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (batch, 8, 12, 12))
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [image], [output], list(weights))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path)
    return str(path)


def conv_net(path, widths=(16, 16), batch=1, seed=0):
    rng = np.random.default_rng(seed)
    nodes = []
    weights = []
    x = "image"
    for i, (a, b) in enumerate(zip((8, *widths), widths)):
        weight = rng.normal(0, (9 * a) ** -0.5, (b, a, 3, 3)).astype("float32")
        weights.append(numpy_helper.from_array(weight, f"w{i}"))
        nodes.append(helper.make_node("Conv", [x, f"w{i}"], [f"c{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{i}"], [x := f"r{i}"]))
    return save(path, nodes, weights, batch)


def reference(model, inputs):
    """ONNX Runtime's outputs."""
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


def from_text(text, opset=18, **weights):
    """A model in ONNX's text form. Weights that are Python floats become float32."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype == "float64" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def saved(folder, text, opset=18, **weights):
    onnx.save(from_text(text, opset, **weights), path := folder / "net.onnx")
    return path
