"""NaN, infinities and exact zeros come out of a model as IEEE 754 and ONNX have them."""

import re

import numpy as np
import onnx.parser
import pytest
from scipy import special

import tvm_graph_tuner_ext as gt
from tests.support.checks import run_built
from tests.support.onnx_checks import built_from, faults_of
from tests.support.onnx_nets import from_text, reference, saved
from tests.support.special_values import with_special_values
from tvm_graph_tuner_ext.verify.runtimes import onnx_runtime

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NUMBERS = dict(zero=0.0, one=1.0, six=6.0, half=0.5, low=-np.inf, last=[-1])

# Each defines y from x. TVM or LLVM would simplify it as if floats were reals, or drop a NaN.
FORMULAS = {
    "imputation": "t = Equal(x, x)  y = Where(t, x, zero)",
    "is_nan": "c = Clip(x, zero, six)  t = IsNaN(c)  y = Where(t, one, c)",
    "negated": "a = Less(x, one)  t = Not(a)  y = Where(t, six, half)",
    "either": "a = Less(x, one)  b = GreaterOrEqual(x, one)  t = Or(a, b)  y = Where(t, six, half)",
    "truth": "t = Cast<to = 9>(x)  y = Cast<to = 1>(t)",
    "relu": "y = Relu(x)",
    "relu6": "y = Clip(x, zero, six)",
    "leaky": "y = LeakyRelu<alpha = 0.0>(x)",
    "prelu": "n = Neg(x)  y = PRelu(x, n)",
    "hard_sigmoid": "y = HardSigmoid(x)",
    "hard_swish": "y = HardSwish(x)",
    "sign": "y = Sign(x)",
    "max": "y = Max(zero, x)",
    "min": "y = Min(x, one)",
    "less_itself": "y = Sub(x, x)",
    "cancelled": "a = Add(x, one)  y = Sub(a, x)",
    "over_itself": "y = Div(x, x)",
    "times_zero": "y = Mul(x, zero)",
    "zero_over": "y = Div(zero, x)",
    "root": "y = Pow(x, half)",
    "sigmoid": "y = Sigmoid(x)",
    "tanh": "y = Tanh(x)",
    "erf": "y = Erf(x)",
    "softplus": "y = Softplus(x)",
    "softmax": "y = Softmax(x)",
    "reduce_max": "y = ReduceMax(x, last)",
    "reduce_min": "y = ReduceMin(x, last)",
    "lowest": "a = Min(x, low)  y = ReduceMax(a, last)",
    "max_pool": "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
}


def model_of_formulas(shape, source, **weights):
    """`source` defines x from the input."""
    bodies = []
    for name, formula in FORMULAS.items():
        for letter in "abcnt":
            formula = rename(formula, letter, f"{name}_{letter}")
        bodies.append(rename(rename(formula, "y", name), "x", f"{name}_x"))
        bodies.insert(-1, rename(source, "x", f"{name}_x"))
    outputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in FORMULAS)
    text = f"net (float{list(shape)} data) => ({outputs}) {{ {' '.join(bodies)} }}"
    return from_text(text, **NUMBERS, **weights)


def rename(text, old, new):
    return re.sub(rf"\b{old}\b", new, text)


@pytest.mark.parametrize(
    ("shape", "source"),
    [
        ((1, 2, 3, 4), "x = Identity(data)"),  # which is left to TVM
        ((1, 16, 20, 20), "x = Identity(data)"),
        ((1, 16, 8, 8), "x = Conv<group = 16>(data, weight)"),  # an epilogue
    ],
)
def test_formulas_keep_their_meaning(shape, source, tmp_path):
    model = model_of_formulas(shape, source, weight=np.ones((16, 1, 1, 1)))
    data = with_special_values(np.random.default_rng(0).normal(size=shape).astype("float32"), 0)
    built = built_from(model, tmp_path)
    (expected,) = onnx_runtime(model, "", [{"data": data}]).outputs
    assert np.isnan(expected["relu"]).any() and not np.isnan(expected["imputation"]).any()
    assert not faults_of(built, {"data": data}, expected)


@pytest.mark.parametrize("size", [24, 6000])
def test_functions_are_right_to_the_ends_of_their_range(size, tmp_path):
    text = f"""net (float[{size}] x, float[1, {size}] row) =>
        (float[?] a, float[?] b, float[?] c, float[?, ?] d) {{
        a = Sinh(x)  b = Cosh(x)  c = Tanh(x)  shares = Softmax(row)  d = Log(shares) }}"""
    x = np.resize([1e-30, -1e-6, 0.01, -0.099, 0.101, 3, 88.8, -89.3, 89.5], size).astype("float32")
    row = np.resize([-30, -60, -88, -95], (1, size)).astype("float32")
    row[0, 0] = 0
    outputs = run_built(built_from(from_text(text), tmp_path), {"x": x, "row": row})
    for output, function in zip(outputs, (np.sinh, np.cosh, np.tanh)):
        np.testing.assert_allclose(output, function(x.astype("float64")).astype("float32"), 1e-5)
    np.testing.assert_allclose(outputs[3], special.log_softmax(row, 1), atol=1e-2)


def test_one_item_of_a_batch_does_not_reach_another(tmp_path):
    text = """net (float[3, 32, 12, 12] x) => (float[3, ?, ?, ?] y, float[3, ?, ?] z) {
        a = Conv<pads = [1, 1, 1, 1]>(x, square)  b = Relu(a)
        c = Conv<group = 4>(b, grouped)  d = MaxPool<kernel_shape = [2, 2]>(c)
        y = ConvTranspose<strides = [2, 2]>(d, transposed)
        e = Reshape(b, tokens)  k = Transpose<perm = [0, 2, 1]>(e)
        f = MatMul(e, k)  g = Softmax(f)  z = MatMul(g, e) }"""
    rng = np.random.default_rng(0)
    shapes = dict(square=(32, 32, 3, 3), grouped=(24, 8, 1, 1), transposed=(24, 8, 3, 3))
    weights = {name: rng.normal(0, 0.05, shape) for name, shape in shapes.items()}
    model = from_text(text, tokens=[3, 32, 144], **weights)
    built = built_from(model, tmp_path)
    x = rng.normal(size=(3, 32, 12, 12)).astype("float32")
    clean = run_built(built, {"x": x})
    x[1, 3, 5, 5] = np.nan
    x[1, 0, 11, 11] = np.inf
    for before, after in zip(clean, run_built(built, {"x": x})):
        np.testing.assert_array_equal(after[[0, 2]], before[[0, 2]])
        assert np.isnan(after[1]).any()
    (expected,) = onnx_runtime(model, "", [{"x": x}]).outputs
    assert not faults_of(built, {"x": x}, expected)


def test_attention_gives_zeros_only_for_a_query_that_may_see_nothing(tmp_path):
    text = """net (float[1, 1, 3, 8] q, float[1, 1, 4, 8] k, bool[3, 4] mask) => (float[?] y) {
        y = Attention(q, k, k, mask) }"""
    q = np.ones((1, 1, 3, 8), "float32")
    k = np.ones((1, 1, 4, 8), "float32")
    q[..., 1, 0] = np.nan
    mask = np.array([[True] * 4, [True] * 4, [False] * 4])
    (y,) = run_built(built_from(from_text(text, 23), tmp_path), dict(q=q, k=k, mask=mask))
    np.testing.assert_allclose(y[0, 0, :, 0], [1, np.nan, 0], 1e-6)


def test_a_root_of_local_energy_is_zero_on_a_black_bar(tmp_path):
    text = """net (float[1, 64, 28, 28] x) => (float[?] y) {
        squares = Mul(x, x)  energy = Conv<pads = [1, 1, 1, 1]>(squares, w)  y = Sqrt(energy) }"""
    file = saved(tmp_path, text, w=np.random.default_rng(0).random((64, 64, 3, 3)))
    assert not gt.tune(file, budget=0, output=tmp_path).untuned
    x = np.random.default_rng(0).normal(size=(1, 64, 28, 28)).astype("float32")
    x[:, :, 13:] = 0
    (expected,) = reference(str(file), {"x": x})
    y = gt.load(tmp_path)(x=x)["y"]
    np.testing.assert_allclose(y, expected, 1e-4)


def test_a_sample_at_infinity_is_outside_the_image_and_one_at_nan_is_nan(tmp_path):
    model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 20]>
    g (float[1, 1, 1, 3] x, float[1, 1, 3, 2] grid)
    => (float[1, 1, 1, 3] nearest, float[1, 1, 1, 3] linear, float[1, 1, 1, 3] border) {
        nearest = GridSample<mode = "nearest">(x, grid)
        linear = GridSample<mode = "linear">(x, grid)
        border = GridSample<mode = "nearest", padding_mode = "border">(x, grid)
    }""")
    inputs = {
        "x": np.float32([[[[1, 2, 3]]]]),
        "grid": np.float32([[[[np.nan, 0], [np.inf, 0], [-np.inf, 0]]]]),
    }
    outputs = run_built(built_from(model, tmp_path), inputs)
    expected = [[np.nan, 0, 0], [np.nan, 0, 0], [np.nan, 3, 1]]
    np.testing.assert_array_equal([y.ravel() for y in outputs], expected)
