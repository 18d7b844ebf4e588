"""Winograd runs only where no later op can blow its rounding up."""

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support.onnx_nets import saved
from tvm_graph_tuner_ext.backends.reading import read_network

NUMBERS = dict(zero=0.0, one=1.0, two=2.0, half=0.5, tiny=1e-12, epsilon=1e-5, channels=[1])

# Each defines y from a conv's result c.
FRAGILE = {
    "comparison": "t = Greater(c, zero)  y = Where(t, x, one)",
    "comparison after a pool": """p = MaxPool<kernel_shape = [1, 1]>(c)  t = Equal(p, zero)
        y = Cast<to = 1>(t)""",
    "truncation": "i = Cast<to = 6>(c)  y = Cast<to = 1>(i)",
    "floor": "r = Relu(c)  y = Floor(r)",
    "sign": "y = Sign(c)",
    "divisor": "y = Div(x, c)",
    "barely guarded divisor": "a = Abs(c)  d = Add(a, tiny)  y = Div(x, d)",
    "shifted divisor": "d = Add(c, one)  y = Div(x, d)",
    "root": "r = Relu(c)  y = Sqrt(r)",
    "fractional power": "y = Pow(c, half)",
    "logarithm": "y = Log(c)",
    "logarithm after a conv": "d = Conv(c, point)  y = Log(d)",
    "class of each pixel": "i = ArgMax<axis = 1>(c)  y = Cast<to = 1>(i)",
    "unit vectors": "n = ReduceL2(c, channels)  y = Div(c, n)",
}
GUARDED = {
    "nothing": "y = Relu(c)",
    "dividend": "y = Div(c, x)",
    "square": "y = Pow(c, two)",
    "activations": "a = Elu(c)  b = HardSwish(a)  d = LeakyRelu(b)  y = Softplus(d)",
    "softsign": "y = Softsign(c)",
    "logarithm of a probability": "p = Softmax<axis = 1>(c)  y = Log(p)",
    "logarithm past one": "a = Abs(c)  b = Add(a, one)  y = Log(b)",
    "norm": """s = Mul(c, c)  m = ReduceMean(s, channels)  e = Add(m, epsilon)  r = Sqrt(e)
        y = Div(c, r)""",
    "class of an image": "p = GlobalAveragePool(c)  i = ArgMax<axis = 1>(p)  y = Cast<to = 1>(i)",
    "other branch": "t = Greater(x, zero)  y = Where(t, c, one)",
}


def file_with(tail, folder):
    text = f"""net (float[1, 64, 28, 28] x) => (float[?] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, square)  {tail} }}"""
    rng = np.random.default_rng(0)
    weights = dict(square=rng.normal(size=(64, 64, 3, 3)), point=rng.normal(size=(64, 64, 1, 1)))
    return saved(folder, text, **NUMBERS, **weights)


def first_conv(file):
    plan = gt.tune(file, budget=0, target="llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2")
    return next(x.kernel for x in plan.layers if x.workload and x.workload.window == (3, 3))


@pytest.mark.filterwarnings("ignore::tvm_graph_tuner_ext.TunerWarning")
@pytest.mark.parametrize("name", [*FRAGILE, *GUARDED])
def test_a_conv_is_winograd_only_if_guarded(name, tmp_path):
    kernel = first_conv(file_with((FRAGILE | GUARDED)[name], tmp_path))
    assert kernel.config.kernel == ("direct" if name in FRAGILE else "winograd")


@pytest.mark.parametrize("name", ["resnet-18", "mobilenet-v2"])
def test_no_conv_of_a_classifier_is_fragile(name):
    net, _ = read_network(*gt.load_model(name), gt.OPT_OUT_OP)
    assert not [i for i in net.fragile if net.ops[i].workload and net.ops[i].workload.has_weight]
