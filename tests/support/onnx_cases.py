"""Tiny valid ONNX models that importers tend to get wrong. Most put the op between two convs."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CASES = {}


def case(builder):
    CASES[builder.__name__] = builder
    return builder


class Net:
    """Collects the nodes and seeded weights of one model, whose first input is `x`."""

    def __init__(self, opset=13, shape=(1, 8, 8, 8)):
        self.opset = opset
        self.inputs = {"x": shape}
        self.nodes = []
        self.tensors = []
        self.rng = np.random.default_rng(0)

    def const(self, value, dtype="float32"):
        name = f"c{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values):
        return self.const(values, "int64")

    def weight(self, *shape):
        return self.const(self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))

    def op(self, kind, *inputs, outputs=1, **attrs):
        names = [f"n{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attrs))
        return names[0] if outputs == 1 else names

    def conv(self, x="x", k=1, **attrs):
        return self.op("Conv", x, self.weight(8, 8, k, k), kernel_shape=[k, k], **attrs)

    def finish(self, *outputs, functions=()):
        info = helper.make_tensor_value_info
        inputs = [info(name, TensorProto.FLOAT, shape) for name, shape in self.inputs.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(f.domain, 1) for f in functions]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)
        return onnx.shape_inference.infer_shapes(model)


def between(opset, build, size=8):
    n = Net(opset, (1, 8, size, size))
    return n.finish(n.conv(build(n, n.conv())))


def resize(scale, size=8, opset=13, **attrs):
    def build(n, x):
        return n.op("Resize", x, "", n.const([1, 1, scale, scale]), **attrs)

    return between(opset, build, size)


@case
def clip_min_only():
    return between(13, lambda n, x: n.op("Clip", x, n.const(0)))


@case
def resize_linear_fraction():
    return resize(2.5, 3, mode="linear")


@case
def resize_antialias():
    return resize(0.5, opset=18, mode="linear", antialias=1)


@case
def maxpool_ceil_overhang():
    n = Net(13, (1, 8, 7, 7))
    x = n.op("MaxPool", n.conv(), kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    return n.finish(n.op("GlobalAveragePool", x))


@case
def deconv_output_shape():
    n = Net(13, (1, 8, 4, 4))
    attrs = dict(kernel_shape=[4, 4], strides=[2, 2], output_shape=[8, 8])
    x = n.op("ConvTranspose", n.conv(), n.weight(8, 8, 4, 4), **attrs)
    return n.finish(n.op("GlobalAveragePool", n.op("Relu", x)))


@case
def gelu_tanh():
    return between(20, lambda n, x: n.op("Gelu", x, approximate="tanh"))


@case
def softplus_large():
    return between(13, lambda n, x: n.op("Softplus", n.op("Mul", x, n.const(100))))


@case
def local_function():
    body = [helper.make_node("Neg", ["a"], ["b"])]
    opsets = [helper.make_opsetid("", 13)]
    function = helper.make_function("mine", "Relu", ["a"], ["b"], body, opsets)
    n = Net()
    return n.finish(n.op("Relu", n.conv(), domain="mine"), functions=[function])


@case
def add_lower_rank_input():
    n = Net(13, (1, 8, 6, 6))
    n.inputs["z"] = (8, 6, 6)
    return n.finish(n.op("Add", n.conv(), "z"))


@case
def qlinear_conv():
    n = Net(13, (1, 16, 8, 8))
    grid = n.const(1 / 64), n.const(128, "uint8")
    w = n.const(n.rng.integers(-4, 4, (16, 16, 3, 3)), "int8"), n.const(1 / 32), n.const(0, "int8")
    x = n.op(
        "QLinearConv", n.op("QuantizeLinear", "x", *grid), *grid, *w, *grid, kernel_shape=[3, 3]
    )
    return n.finish(n.op("DequantizeLinear", x, *grid))


@case
def conv_same_upper():
    return between(13, lambda n, x: n.conv(x, k=3, strides=[2, 2], auto_pad="SAME_UPPER"))


@case
def avgpool_ceil_overhang():
    attrs = dict(kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    return between(13, lambda n, x: n.op("AveragePool", x, **attrs), 7)


@case
def constant_value_ints():
    return between(13, lambda n, x: n.op("Reshape", x, n.op("Constant", value_ints=[1, 8, 4, 16])))


@case
def scalar_constant_of_shape():
    one = numpy_helper.from_array(np.ones(1, "float32"))
    return between(17, lambda n, x: n.op("Add", x, n.op("ConstantOfShape", n.ints(), value=one)))


@case
def resize_opset11_sizes():
    return between(
        11, lambda n, x: n.op("Resize", x, n.const([]), n.const([]), n.ints(1, 8, 16, 16))
    )


@case
def split_uneven():
    def build(n, x):
        return n.op("Concat", *n.op("Split", x, outputs=3, axis=1, num_outputs=3)[::-1], axis=1)

    return between(18, build)


@case
def group_norm():
    return between(
        21, lambda n, x: n.op("GroupNormalization", x, n.weight(8), n.weight(8), num_groups=2)
    )


@case
def attention():
    n = Net(23)
    return n.finish(n.op("Attention", "x", "x", "x"))


@case
def lstm():
    n = Net(20, (3, 1, 4))
    return n.finish(n.op("LSTM", "x", n.weight(1, 16, 4), n.weight(1, 16, 4), hidden_size=4))


@case
def matmul_integer():
    n = Net(20, (1, 4, 8))
    x, scale, zero = n.op("DynamicQuantizeLinear", "x", outputs=3)
    w = n.const(n.rng.integers(-60, 60, (8, 8)), "int8")
    x = n.op("MatMulInteger", x, w, zero, n.const(0, "int8"))
    return n.finish(n.op("Mul", n.op("Cast", x, to=TensorProto.FLOAT), scale))
