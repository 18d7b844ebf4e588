"""Quantized ONNX models, built layer by layer in the forms that quantizers write."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Grid(NamedTuple):
    """A tensor of bytes, and the names of its scale and its zero point."""

    data: str
    scale: str
    zero: str


class QuantizedNet:
    """`weights` is "symmetric" (int8, per channel), "shifted" (uint8 about 128) or "any"."""

    def __init__(self, shape, dtype="uint8", weights="symmetric", seed=0):
        self.shape = shape
        self.dtype = dtype
        self.weights = weights
        self.rng = np.random.default_rng(seed)
        self.nodes = []
        self.constants = []

    def constant(self, array, dtype="float32"):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def op(self, kind, *inputs, outputs=1, **attrs):
        names = [f"{kind}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attrs))
        return names if outputs > 1 else names[0]

    def grid(self):
        zero = self.rng.integers(100, 150) + np.iinfo(self.dtype).min
        return self.constant(self.rng.uniform(0.03, 0.05)), self.constant(zero, self.dtype)

    def quantize(self, x, like=None):
        grid = like[1:] if like else self.grid()
        return Grid(self.op("QuantizeLinear", x, *grid), *grid)

    def real(self, x, **attrs):
        return self.op("DequantizeLinear", *x, **attrs)

    def weight(self, shape, axis=0, fan=None):
        """Its grid runs along the axis."""
        scale = 1 / 74 / np.sqrt(fan or np.prod(shape) / shape[axis])
        if self.weights == "symmetric":
            scale = scale * self.rng.uniform(1, 2, shape[axis])
            zero = [0] * shape[axis]
            dtype = "int8"
        else:
            zero = 128 if self.weights == "shifted" else 121
            dtype = "uint8"
        data = self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        return Grid(self.constant(data, dtype), self.constant(scale), self.constant(zero, dtype))

    def layer(self, kind, x, shape, axis=0, **attrs):
        """A conv or a product of dequantized tensors, before any rounding."""
        weight = self.real(self.weight(shape, axis), axis=axis)
        bias = [self.constant(self.rng.normal(0, 0.2, shape[axis]))] * (kind != "MatMul")
        return self.op(kind, self.real(x), weight, *bias, **attrs)

    def conv(self, x, inputs, outputs, size=3, group=1, **attrs):
        shape = outputs, inputs // group, size, size
        return self.layer("Conv", x, shape, pads=[size // 2] * 4, group=group, **attrs)

    def model(self, *outputs):
        data = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        results = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in outputs]
        graph = helper.make_graph(self.nodes, "net", [data], results, self.constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def cnn(**kinds):
    n = QuantizedNet((1, 3, 40, 40), **kinds)
    x = n.quantize(n.op("Relu", n.conv(n.quantize("x"), 3, 16)))
    x = n.quantize(n.op("MaxPool", n.real(x), kernel_shape=[2, 2], strides=[2, 2]), like=x)
    y = n.quantize(n.conv(x, 16, 16, group=16))
    x = n.quantize(n.op("Add", n.real(x), n.real(y)))
    y = n.quantize(n.conv(x, 16, 16, 1))
    x = n.quantize(n.op("Concat", n.real(y), n.real(x), axis=1))
    x = n.quantize(n.op("Flatten", n.op("GlobalAveragePool", n.real(x))))
    return n.model(n.real(n.quantize(n.layer("Gemm", x, (10, 32), transB=1))), n.real(y))


def operators(**kinds):
    n = QuantizedNet((1, 16, 18, 18), **kinds)
    ours = {"domain": "com.microsoft"}

    def op(kind, *inputs, after=(), **attrs):
        grid = n.grid()
        return Grid(
            n.op(kind, *(name for x in inputs for name in x), *grid, *after, **attrs), *grid
        )

    x = n.quantize("x")
    bias = n.constant(n.rng.integers(-999, 999, 16), "int32")
    y = op("QLinearConv", x, n.weight((16, 16, 3, 3)), after=[bias], pads=[1] * 4)
    x = op("QLinearAveragePool", op("QLinearAdd", x, y, **ours), kernel_shape=[3, 3], **ours)
    x = x._replace(data=n.op("Reshape", x.data, n.constant([16, 256], "int64")))
    return n.model(n.real(op("QLinearMatMul", x, n.weight((256, 24), 1))))


def dynamic(**kinds):
    n = QuantizedNet((2, 40, 64), **kinds)
    data, scale, zero = n.op("DynamicQuantizeLinear", "x", outputs=3)
    weight = n.weight((64, 48), 1)
    sums = n.op("MatMulInteger", data, weight.data, zero, weight.zero)
    y = n.op("Mul", n.op("Cast", sums, to=TensorProto.FLOAT), n.op("Mul", scale, weight.scale))
    return n.model(n.op("Add", y, n.constant(n.rng.normal(size=48))))


def tokens(**kinds):
    n = QuantizedNet((2, 64, 32), **kinds)
    x = n.quantize("x")
    y = n.quantize(n.layer("MatMul", x, (32, 32), 1))
    keys = n.op("Transpose", n.real(x), perm=[0, 2, 1])
    scores = n.op("Mul", n.op("MatMul", n.real(y), keys), n.constant(0.2))
    return n.model(n.real(n.quantize(scores)))
