"""What the ONNX importer spells in its own way reaches the planner as the op that it is."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tvm.relax.frontend import detach_params
from tvm.relax.frontend.onnx import from_onnx

import tvm_graph_tuner_ext as gt
from tests.support.checks import assert_close, check_plan, inputs_of, run_built
from tests.support.relax_built import built_transforms
from tvm_graph_tuner_ext.backends.reading import load_model

pytestmark = pytest.mark.filterwarnings("ignore:Field .shape.")  # of the output, left open

WEIGHTS = {"w": (8, 8, 3, 3), "b": (8,), "slope": (8, 1, 1), "matrix": (5, 288), "bias": (5,)}


def model_of(body, opset=13):
    """A conv with a bias, whose result is `c`, and then `body`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {opset}]>
        model (float[1, 8, 6, 6] x) => (float[] y) {{
            c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            {body}
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        low = 0.1 if name == "b" else -0.3
        array = rng.uniform(low, 0.3, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


# The body, its opset, and the ops that the planner sees after the first conv and its bias.
CASES = {
    "batch_norm": ("y = BatchNormalization (c, b, b, b, b)", 15, []),
    "sum": ("s = Sum (c, x, x) y = Mean (s, c)", 13, ["add", "add", "add", "divide"]),
    "lrn": ("y = LRN <size = 3, alpha = 0.5> (c)", 13, ["nn.lrn"]),
    "prelu": ("y = PRelu (c, slope)", 13, ["maximum", "minimum", "multiply", "add"]),
    "old_clip": ("y = Clip <min = 0.0, max = 0.5> (c)", 9, ["maximum", "minimum"]),
    "clip": ("low = Constant <value = float {0.1}> () y = Clip (c, low)", 13, ["maximum"]),
    "same": ('y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (c, w)', 13, ["nn.conv2d"]),
    "pad": ("y = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 0.5> (c)", 9, ["nn.pad"]),
    "mirror": ('y = Pad <pads = [0, 0, 1, 1, 0, 0, 1, 1], mode = "reflect"> (c)', 9, ["opaque"]),
    "gemm": (
        "f = Flatten (c) d = Dropout (f) y = Gemm <transB = 1, beta = 0.5> (d, matrix, bias)",
        13,
        ["reshape", "nn.dense", "add"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_modules_from_tvms_importer(name):
    body, opset, expected = CASES[name]
    plan = check_plan(from_onnx(model_of(body, opset)), {}, built_transforms)
    assert [layer.op for layer in plan.layers] == ["nn.conv2d", "add", *expected]


def test_params_attached_to_the_function_or_detached_from_it():
    mod = from_onnx(model_of("y = Relu (c)"), keep_params_in_input=True)
    plan = check_plan(mod, None, built_transforms)
    assert plan.layers[0].kernel
    main = plan.apply(*detach_params(mod))["main"]
    assert [var.name for var in main.params] == ["x"] and "params" not in main.attrs


def test_shape_arithmetic_is_worked_out(tmp_path):
    model = model_of("""
        shape = Shape (c)
        factors = Constant <value = int64[4] {2, 1, 2, 4}> ()
        two = Constant <value = int64 {2}> ()
        product = Mul (shape, factors)
        parts = Div (product, two)
        y = Reshape (c, parts)""")
    onnx.save(model, tmp_path / "model.onnx")
    mod, params = load_model(tmp_path / "model.onnx")
    plan = gt.tune(mod, params, budget=0)
    inputs = inputs_of(mod, params)
    assert plan.layers[-1].shape == (1, 4, 6, 12)
    references = ReferenceEvaluator(model).run(None, inputs)
    assert_close(run_built(plan.build(mod, params), inputs), references)
