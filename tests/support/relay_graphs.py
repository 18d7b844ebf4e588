"""Tiny Relay graphs with the structures that real models contain.

Each builder returns (type-inferred tvm.IRModule, {name: numpy array}) and is deterministic.
The graph inputs are the parameters of main that are not in that dict: see input_shapes().
Conv weights are named w0, w1, ... in order of creation and all hold different values.
"""

import numpy as np
import tvm

try:
    from tvm import relay
except ImportError:  # today's TVM builds the same graphs in Relax
    from . import relax_dialect as relay

GRAPHS = {}
NEEDS_VM = {"global_call", "if_else"}  # the graph executor cannot run calls or control flow


def graph(builder):
    """Register a builder in GRAPHS."""
    GRAPHS[builder.__name__] = builder
    return builder


def input_shapes(mod, params):
    """The `input_shapes` argument of a graph tuner."""
    inputs = [v for v in mod["main"].params if v.name_hint not in params]
    return {v.name_hint: tuple(int(d) for d in v.checked_type.shape) for v in inputs}


def random_inputs(mod, params, seed=1):
    """Seeded values for the graph inputs."""
    rng = np.random.RandomState(seed)
    values = {}
    for var in mod["main"].params:
        if var.name_hint not in params:
            shape = [int(d) for d in var.checked_type.shape]
            dtype = var.checked_type.dtype
            value = rng.uniform(-1, 1, shape) if "float" in dtype else rng.randint(0, 8, shape)
            values[var.name_hint] = np.asarray(value, dtype)
    return values


def data(channels=16, size=8, name="data", dtype="float32"):
    return relay.var(name, shape=(1, channels, size, size), dtype=dtype)


class Net:
    """Collects the seeded parameters of one graph."""

    def __init__(self):
        self.rng = np.random.RandomState(0)
        self.params = {}

    def param(self, shape, prefix="p", low=0.5, high=1.5, dtype="float32"):
        name = f"{prefix}{sum(n.startswith(prefix) for n in self.params)}"
        self.params[name] = self.rng.uniform(low, high, shape).astype(dtype)
        return relay.var(name, shape=shape, dtype=dtype)

    def weight(self, *shape):
        bound = np.sqrt(3 / np.prod(shape[1:]))  # keeps activations near unit size
        return self.param(shape, "w", -bound, bound)

    def conv(self, x, cin, cout, k=3, groups=1, stride=1, weight=None):
        if weight is None:
            weight = self.weight(cout, cin // groups, k, k)
        attrs = dict(strides=(stride, stride), padding=(k // 2, k // 2), kernel_size=(k, k))
        return relay.nn.conv2d(x, weight, channels=cout, groups=groups, **attrs)

    def block(self, x, cin, cout, **kwargs):
        return relay.nn.relu(self.conv(x, cin, cout, **kwargs))

    def finish(self, out, mod=None):
        mod = tvm.IRModule() if mod is None else mod
        mod["main"] = relay.Function(relay.analysis.free_vars(out), out)
        return relay.transform.InferType()(mod), self.params


# ---- Plain topologies


@graph
def single():
    """One conv and nothing else."""
    n = Net()
    return n.finish(n.conv(data(), 16, 16))


@graph
def chain():
    """Four convs in a line, with a max pool in the middle."""
    n = Net()
    x = n.block(n.block(data(8, 16), 8, 16), 16, 32)
    x = relay.nn.max_pool2d(x, (2, 2), (2, 2))
    return n.finish(n.conv(n.block(x, 32, 24), 24, 8, k=1))


@graph
def residual():
    """A ResNet identity block, then a strided block with a projection shortcut."""
    n = Net()
    x = n.block(data(8, 16), 8, 16)
    x = relay.nn.relu(n.conv(n.block(x, 16, 8), 8, 16) + x)
    y = n.conv(n.block(x, 16, 24, stride=2), 24, 32) + n.conv(x, 16, 32, k=1, stride=2)
    return n.finish(n.conv(y, 32, 8, k=1))


@graph
def diamond():
    """One conv feeds two, whose sum feeds a fourth."""
    n = Net()
    x = n.block(data(8), 8, 16)
    return n.finish(n.conv(n.conv(x, 16, 32) + n.conv(x, 16, 32, k=1), 32, 8))


@graph
def fan_out():
    """One producer with six consumer convs, all of them graph outputs."""
    n = Net()
    x = n.block(data(8), 8, 16)
    return n.finish(relay.Tuple([n.conv(x, 16, c) for c in (8, 12, 16, 20, 24, 32)]))


# ---- Concatenation


@graph
def inception():
    """Four branches (1x1, 3x3, 5x5, pool) of unequal width, concatenated."""
    n = Net()
    x = n.block(data(8), 8, 16)
    pool = relay.nn.max_pool2d(x, (3, 3), padding=(1, 1))
    branches = [n.block(x, 16, 16, k=1), n.block(n.block(x, 16, 12, k=1), 12, 16)]
    branches += [n.block(x, 16, 8, k=5), n.block(pool, 16, 8, k=1)]
    return n.finish(n.conv(relay.concatenate(branches, 1), 48, 16, k=1))


@graph
def dense_concat():
    """DenseNet growth 8 -> 20 -> 30 channels: few block sizes divide every part."""
    n = Net()
    x = n.block(data(16), 16, 8)
    x = relay.concatenate([x, n.block(x, 8, 12)], 1)
    x = relay.concatenate([x, n.block(x, 20, 10)], 1)
    return n.finish(n.conv(x, 30, 16, k=1))


@graph
def ssd_heads():
    """Ten stages with two heads each: 20 convs end in transpose + flatten + concat."""
    n = Net()
    x = data(8)
    scores = []
    boxes = []
    for _ in range(10):
        x = n.block(x, 8, 8)
        for heads, channels in ((scores, 12), (boxes, 16)):
            head = relay.transpose(n.conv(x, 8, channels), (0, 2, 3, 1))
            heads.append(relay.nn.batch_flatten(head))
    return n.finish(relay.Tuple([relay.concatenate(scores, 1), relay.concatenate(boxes, 1)]))


# ---- Other kinds of conv


@graph
def depthwise():
    """MobileNet block: pointwise, depthwise, pointwise."""
    n = Net()
    x = n.block(n.block(data(), 16, 32, k=1), 32, 32, groups=32)
    return n.finish(n.conv(x, 32, 16, k=1))


@graph
def grouped():
    """ResNeXt block: a conv with four groups between two pointwise convs."""
    n = Net()
    x = n.block(n.block(data(), 16, 32, k=1), 32, 32, groups=4)
    return n.finish(n.conv(x, 32, 16, k=1))


@graph
def transposed():
    """A conv2d_transpose between two convs."""
    n = Net()
    x = n.block(data(8), 8, 16)
    x = relay.nn.conv2d_transpose(x, n.weight(16, 8, 2, 2), (2, 2), channels=8, kernel_size=(2, 2))
    return n.finish(n.conv(x, 8, 16))


@graph
def int8():
    """Two uint8 x int8 -> int32 convs with a shift-and-clip requantisation between them."""
    n = Net()

    def conv(x, cin, cout):
        weight = n.param((cout, cin, 3, 3), "w", -8, 8, "int8")
        attrs = dict(padding=(1, 1), kernel_size=(3, 3), out_dtype="int32")
        return relay.nn.conv2d(x, weight, channels=cout, **attrs)

    x = relay.right_shift(conv(data(dtype="uint8"), 16, 32), relay.const(4))
    return n.finish(conv(relay.cast(relay.clip(x, 0, 127), "uint8"), 32, 16))


# ---- Operators between convs


@graph
def channel_shuffle():
    """ShuffleNet's reshape / transpose / reshape between two convs."""
    n = Net()
    x = relay.reshape(n.block(data(8), 8, 16), (1, 2, 8, 8, 8))
    x = relay.reshape(relay.transpose(x, (0, 2, 1, 3, 4)), (1, 16, 8, 8))
    return n.finish(n.conv(x, 16, 32))


@graph
def dense_head():
    """Two convs, then global pool, flatten, dense and softmax."""
    n = Net()
    x = relay.nn.global_avg_pool2d(n.block(n.block(data(8), 8, 16), 16, 32))
    x = relay.nn.dense(relay.nn.batch_flatten(x), n.param((10, 32), low=-1, high=1))
    return n.finish(relay.nn.softmax(x))


@graph
def dense_gate():
    """A dense layer that gates the features, so that a dense comes before a conv."""
    n = Net()
    x = n.block(data(8), 8, 16)
    gate = relay.nn.batch_flatten(relay.nn.global_avg_pool2d(x))
    gate = relay.sigmoid(relay.nn.dense(gate, n.param((16, 16), low=-1, high=1)))
    return n.finish(n.conv(x * relay.reshape(gate, (1, 16, 1, 1)), 16, 8))


@graph
def batch_norm():
    """Unfolded batch_norm after each conv; the last feeds a conv with no relu between."""
    n = Net()

    def norm(x, channels):
        return relay.nn.batch_norm(x, *[n.param((channels,)) for _ in range(4)])[0]

    x = relay.nn.relu(norm(n.conv(data(8), 8, 16), 16))
    return n.finish(n.conv(norm(n.conv(x, 16, 32), 32), 32, 8))


@graph
def expanded_bias():
    """Bias added as add(conv, expand_dims(parameter)), as importers write it."""
    n = Net()
    x = data(8)
    for cin, cout in ((8, 16), (16, 32), (32, 8)):
        x = n.conv(x, cin, cout) + relay.expand_dims(n.param((cout,)), 1, 2)
    return n.finish(x)


@graph
def param_transform():
    """A scale and a bias that arrive through layout_transform of a parameter."""
    n = Net()
    scale, bias = (relay.layout_transform(n.param((1, 1, 1, 16)), "NHWC", "NCHW") for _ in "sb")
    return n.finish(n.conv(n.conv(data(8), 8, 16) * scale + bias, 16, 32))


@graph
def data_transform():
    """The diamond, but one DATA branch makes a layout_transform round trip before the add."""
    n = Net()
    x = n.block(data(8), 8, 16)
    left = n.conv(x, 16, 32)
    right = relay.nn.relu(relay.layout_transform(n.conv(x, 16, 32, k=1), "NCHW", "NHWC"))
    return n.finish(n.conv(left + relay.layout_transform(right, "NHWC", "NCHW"), 32, 8))


# ---- Sharing and graph inputs


@graph
def same_workload():
    """Four convs in a line with one workload; each may want a different config."""
    n = Net()
    x = data()
    for _ in range(4):
        x = n.block(x, 16, 16)
    return n.finish(x)


@graph
def duplicate_conv():
    """The same conv of the same operands written twice; the compiler merges the two."""
    n = Net()
    x = n.block(data(), 16, 16)
    weight = n.weight(16, 16, 3, 3)
    left, right = (n.conv(x, 16, 16, weight=weight) for _ in range(2))
    return n.finish(n.conv(relay.sigmoid(left) * relay.tanh(right), 16, 16))


@graph
def two_inputs():
    """Two graph inputs, each with its own conv, summed."""
    n = Net()
    x = n.conv(data(8), 8, 32) + n.conv(data(16, name="other"), 16, 32)
    return n.finish(n.conv(x, 32, 8))


@graph
def input_residual():
    """A skip connection straight from the graph input, as the add's first operand."""
    n = Net()
    x = data()
    return n.finish(n.conv(x + n.conv(n.block(x, 16, 32), 32, 16), 16, 8))


# ---- Tuples, bindings and control flow


@graph
def nested_tuple():
    """The graph returns (a, (b, c))."""
    n = Net()
    x = n.block(data(8), 8, 16)
    return n.finish(relay.Tuple([x, relay.Tuple([n.conv(x, 16, 8), n.conv(x, 16, 32)])]))


@graph
def let_bindings():
    """A residual block whose values are named by let."""
    n = Net()
    scope = relay.ScopeBuilder()
    a = scope.let("a", n.block(data(8), 8, 16))
    b = scope.let("b", n.conv(n.block(a, 16, 32), 32, 16))
    scope.ret(a + b)
    return n.finish(scope.get())


@graph
def global_call():
    """main passes a tuple to another global function, which holds a conv."""
    n = Net()
    mod = tvm.IRModule()
    helper = relay.GlobalVar("helper")
    pair = relay.var("pair", relay.TupleType([relay.TensorType((1, 16, 8, 8))] * 2))
    kernel = relay.var("kernel", shape=(16, 16, 3, 3))
    first = relay.TupleGetItem(pair, 0)
    second = relay.TupleGetItem(pair, 1)
    mod[helper] = relay.Function([pair, kernel], n.conv(first, 16, 16, weight=kernel) + second)
    x = data(8)
    x = helper(relay.Tuple([n.block(x, 8, 16), n.block(x, 8, 16, k=1)]), n.weight(16, 16, 3, 3))
    return n.finish(n.conv(x, 16, 8), relay.transform.InferType()(mod))


@graph
def if_else():
    """An If on a scalar input, with a shared conv before it and a conv in each branch."""
    n = Net()
    x = n.block(data(8), 8, 16)
    cond = relay.greater(relay.var("flag", shape=()), relay.const(0.0))
    # No conv after the If: TVM 0.19 fails on that at opt_level 3 even when untuned.
    return n.finish(relay.If(cond, n.conv(x, 16, 32), n.conv(x, 16, 32, k=1)))
