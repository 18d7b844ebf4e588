"""The built-in models: standard architectures with seeded, untrained weights.

They have the form that exporters give in inference mode, with batch norm folded into the convs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_CLASSES = 1000


class _Net:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.weights: list[Any] = []
        self.channels = {"input": 3}

    def op(self, kind: str, *inputs: str, **attrs: Any) -> str:
        name = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attrs))
        self.channels[name] = self.channels[inputs[0]]
        return name

    def constant(self, value: Any) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def layer(self, kind: str, x: str, shape: tuple[int, ...], **attrs: Any) -> str:
        # This spread keeps activations near unit size, however deep the network.
        weight = self.rng.standard_normal(shape, np.float32) * np.prod(shape[1:]) ** -0.5
        bias = self.rng.normal(0, 0.05, shape[0])
        y = self.op(kind, x, self.constant(weight), self.constant(bias), **attrs)
        self.channels[y] = shape[0]
        return y

    def conv(self, x: str, channels: int, size: int, stride: int = 1, groups: int = 1) -> str:
        shape = (channels, self.channels[x] // groups, size, size)
        window = dict(kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        return self.layer("Conv", x, shape, group=groups, **window)

    def classifier(self, x: str, name: str) -> Any:
        x = self.op("Flatten", self.op("GlobalAveragePool", x))
        logits = self.layer("Gemm", x, (_CLASSES, self.channels[x]), transB=1)
        image = helper.make_tensor_value_info("input", TensorProto.FLOAT, (1, 3, 224, 224))
        output = helper.make_tensor_value_info(logits, TensorProto.FLOAT, (1, _CLASSES))
        graph = helper.make_graph(self.nodes, name, [image], [output], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def _resnet_18() -> Any:
    net = _Net()
    x = net.op("Relu", net.conv("input", 64, 7, stride=2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // net.channels[x]
        y = net.conv(net.op("Relu", net.conv(x, channels, 3, stride)), channels, 3)
        shortcut = x if stride == 1 else net.conv(x, channels, 1, stride)
        x = net.op("Relu", net.op("Add", y, shortcut))
    return net.classifier(x, "resnet-18")


def _mobilenet_v2() -> Any:
    net = _Net()
    bounds = net.constant(0), net.constant(6)

    def relu6(x: str) -> str:
        return net.op("Clip", x, *bounds)

    x = relu6(net.conv("input", 32, 3, stride=2))
    stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1))
    for stage, (channels, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            y = relu6(net.conv(x, 6 * net.channels[x], 1)) if stage else x
            wide = net.channels[y]
            y = relu6(net.conv(y, wide, 3, 1 if block else stride, groups=wide))
            y = net.conv(y, channels, 1)
            x = net.op("Add", x, y) if block else y
    return net.classifier(relu6(net.conv(x, 1280, 1)), "mobilenet-v2")


NETWORKS: dict[str, Callable[[], Any]] = {"resnet-18": _resnet_18, "mobilenet-v2": _mobilenet_v2}
