"""Real network structures as runnable ONNX files, with no download.

The onnx package ships nine public models whose weights are replaced by
ConstantOfShape nodes. This fills the weights with seeded values that keep
activations finite, and drops a final Softmax, which would hide wrong logits.

    python zoo.py OUT_DIR resnet50 squeezenet inception_v1
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def _weight(rng, shape, consumer, port):
    if len(shape) > 1 and consumer in ("Conv", "Gemm", "MatMul", "Reshape"):
        fan_in = np.prod(shape[1:]) if consumer == "Conv" else shape[-1]
        return rng.normal(0, fan_in**-0.5, shape)
    is_scale = (consumer, port) in {("BatchNormalization", 1), ("BatchNormalization", 4)}
    if is_scale or consumer == "Mul":
        return rng.uniform(0.8, 1.2, shape)
    return rng.normal(0, 0.05, shape)


def load(name):
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph = model.graph
    rng = np.random.default_rng(0)
    constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
    user = {value: (node, port) for node in graph.node for port, value in enumerate(node.input)}
    for node in [n for n in graph.node if n.op_type == "ConstantOfShape"]:
        consumer, port = user[node.output[0]]
        while consumer.op_type == "Unsqueeze":
            consumer, port = user[consumer.output[0]]
        shape = tuple(constants.pop(node.input[0]))
        constants[node.output[0]] = _weight(rng, shape, consumer.op_type, port).astype("float32")
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        del graph.node[-1].attribute[:]
    used = {value for node in graph.node for value in node.input}
    inputs = [i for i in graph.input if i.name in used and i.name not in constants]
    del graph.input[:], graph.initializer[:]
    graph.input.extend(inputs)
    graph.initializer.extend(
        numpy_helper.from_array(v, k) for k, v in constants.items() if k in used
    )
    model.ir_version = max(model.ir_version, 4)
    return model


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for model_name in sys.argv[2:]:
        onnx.save(load(model_name), out / f"{model_name}.onnx")
