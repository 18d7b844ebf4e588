"""Slices and strides move up through the ops before them, and change no result."""

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, library_of, run_built
from tests.support.quantized_nets import QuantizedNet
from tvm_graph_tuner_ext.backends.reading import read_model, read_network
from tvm_graph_tuner_ext.graph.sizes import usual

RNG = np.random.default_rng(0)
BLOCK = """
    n = LayerNormalization(x, gain)
    q = MatMul(n, wq)  q4 = Reshape(q, heads)  Q = Transpose<perm=[0,2,1,3]>(q4)
    k = MatMul(n, wk)  k4 = Reshape(k, heads)  K = Transpose<perm=[0,2,3,1]>(k4)
    v = MatMul(n, wv)  v4 = Reshape(v, heads)  V = Transpose<perm=[0,2,1,3]>(v4)
    s = MatMul(Q, K)  biased = Add(s, bias)  p = Softmax(biased)  o = MatMul(p, V)
    t = Transpose<perm=[0,2,1,3]>(o)  m = Reshape(t, merged)  a = Add(m, x)
    z = LayerNormalization(a, gain)  u = MatMul(z, up)  r = Relu(u)  d = MatMul(r, down)
    h = Add(d, a)"""
NUMBERS = """<int64[4] heads = {0, 0, 2, 16}, int64[3] merged = {0, 0, 32}, int64 first = {0},
    int64 last = {-1}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4},
    int64[1] nine = {9}, int64[1] back = {-1}, int64[1] end = {1000000}>"""
SHAPES = dict(gain=(32,), wq=(32, 32), wk=(32, 32), wv=(32, 32), up=(32, 48), down=(48, 32))
# What follows the block, and the tokens that its second half then runs on.
ENDS = {
    "first token": ("y = Gather<axis=1>(h, first)", 1),
    "last token": ("y = Gather<axis=1>(h, last)", 1),
    "last token, by a slice": ("y = Slice(h, back, end, one)", 1),
    "every other of some": ("y = Slice(h, one, nine, one, two)", 4),
    "one token, twice": (
        "f = Gather<axis=1>(h, first)  e = Tanh(h)  j = Gather<axis=1>(e, first)  y = Add(f, j)",
        1,
    ),
    "two tokens apart": (
        "a1 = Gather<axis=1>(h, first)  a2 = Gather<axis=1>(h, last)  y = Add(a1, a2)",
        None,
    ),
    "a token and the mean": (
        "a1 = Gather<axis=1>(h, first)  a2 = ReduceMean<keepdims=0>(h, one)  y = Add(a1, a2)",
        None,
    ),
    "a softmax over the tokens": ("e = Softmax<axis=1>(h)  y = Gather<axis=1>(e, first)", None),
    "channels": ("y = Slice(h, one, four, two)", None),
}


def weights_of(shapes):
    return {name: RNG.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}


def assert_right(file, plan, folder, *shapes):
    library = library_of(plan, read_model(file, usual=plan.chosen_usual), None, folder)
    for shape in shapes:
        inputs = {"x": RNG.normal(size=shape).astype("float32")}
        assert_close(run_built(library, inputs), onnx_nets.reference(str(file), inputs))


def encoder(folder, end, sizes, bias):
    text = f"g (float[{sizes}, 32] x) => (y) {NUMBERS} {{ {BLOCK} {end} }}"
    return onnx_nets.saved(folder, text, **weights_of(SHAPES | dict(bias=bias)))


def rows_of_products(plan):
    return [usual(x.workload.shape[0]) for x in plan.layers if x.op == "nn.dense"]


@pytest.mark.parametrize("name", ENDS)
def test_a_last_block_runs_on_the_tokens_that_are_read(name, tmp_path):
    end, tokens = ENDS[name]
    file = encoder(tmp_path, end, "3, 20", (2, 20, 20))
    plan = gt.tune(file, budget=0)
    assert sorted(rows_of_products(plan)) == [3 * (tokens or 20)] * 3 + [60] * 2
    assert sum("attention" in layer.op for layer in plan.layers) == 1
    if tokens:
        assert_right(file, plan, tmp_path, (3, 20, 32))


@pytest.mark.parametrize("name", ["first token", "last token", "last token, by a slice"])
def test_so_it_does_with_open_sizes(name, tmp_path):
    file = encoder(tmp_path, ENDS[name][0], "batch, tokens", (2, 1, 1))
    plan = gt.tune(file, budget=0, usual={"batch": 2, "tokens": 20})
    assert sorted(rows_of_products(plan)) == [2, 2, 2, 40, 40]
    assert_right(file, plan, tmp_path, (1, 1, 32), (3, 17, 32), (2, 40, 32))


def test_a_quantized_model_keeps_its_layers_as_the_file_has_them(tmp_path):
    n = QuantizedNet((2, 64, 32))
    y = n.real(n.quantize(n.layer("MatMul", n.quantize("x"), (32, 32), 1)))
    onnx.save(n.model(n.op("Gather", y, n.constant(0, "int64"), axis=1)), tmp_path / "net.onnx")
    plan = gt.tune(tmp_path / "net.onnx", budget=0)
    (product,) = (x.workload for x in plan.layers if x.workload and x.workload.has_weight)
    assert (product.shape[0], product.dtypes[0]) == (128, "uint8")


def test_a_plan_of_an_earlier_revision_keeps_its_layers(tmp_path):
    model = read_model(encoder(tmp_path, ENDS["first token"][0], "3, 20", (2, 20, 20)))
    net, _ = read_network(model, None, gt.OPT_OUT_OP, revision=6)
    assert {op.workload.shape[0] for op in net.ops if op.node.op == "nn.dense"} == {60}


@pytest.mark.parametrize(
    ("sizes", "second", "strides"),
    [
        ("1, 8, 12, 13", "", [1, 2, 1, 1, 1]),
        ("n, 8, height, width", "", [1, 2, 1, 1, 1]),
        ("1, 8, 12, 13", ", pads=[1,1,0,0]", [1, 1, 1, 2, 2]),
    ],
)
def test_a_block_before_strided_layers_computes_only_their_pixels(sizes, second, strides, tmp_path):
    text = f"""g (float[{sizes}] x) => (y, z) {{
        a = Conv(x, w1)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, w2, bias)  d = Relu(c)
        e = Conv(d, w3)  f = Add(e, x)  h = Relu(f)
        y = Conv<strides=[2,2]>(h, w4)  z = Conv<strides=[2,2]{second}>(h, w5) }}"""
    shapes = dict(w1=(16, 8, 1, 1), w2=(16, 16, 3, 3), bias=(16,), w3=(8, 16, 1, 1))
    shapes |= dict(w4=(16, 8, 1, 1), w5=(32, 8, 1, 1))
    file = onnx_nets.saved(tmp_path, text, **weights_of(shapes))
    plan = gt.tune(file, budget=0)
    assert [x.workload.strides[0] for x in plan.layers if x.op == "nn.conv2d"] == strides
    others = [(2, 8, 1, 1), (1, 8, 7, 20)] if plan.usual else []
    assert_right(file, plan, tmp_path, (1, 8, 12, 13), *others)
