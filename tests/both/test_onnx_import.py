"""A model that is read means what ONNX means."""

import random

import numpy as np
import onnx
import pytest
from onnx import parser

import tvm_graph_tuner_ext as gt
from tests.support import onnx_conformance, onnx_nets, zoo
from tests.support.checks import run_built
from tests.support.onnx_cases import CASES
from tests.support.onnx_checks import against_onnx_runtime, fault
from tvm_graph_tuner_ext.graph.rewrites import REVISION, simplify
from tvm_graph_tuner_ext.onnx import read_graph
from tvm_graph_tuner_ext.plan.plan import read_network


def parsed(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]>'
    return parser.parse_model(header + text)


@pytest.mark.parametrize("name", CASES)
def test_a_hard_case(name, tmp_path):
    assert not against_onnx_runtime(CASES[name](), tmp_path)


@pytest.mark.parametrize("draw", range(4))
def test_a_sample_of_the_conformance_cases(draw):
    sample = random.Random(0).sample(onnx_conformance.cases(), 32)[draw::4]
    verdicts = {path.name: onnx_conformance.verdict(path)[0] for path in sample}
    assert not {n: v for n, v in verdicts.items() if v not in onnx_conformance.allowed_verdicts(n)}


def test_the_comparison_sees_faults():
    x = np.linspace(1, 2, 100, dtype="float32")
    assert not fault(x, x)
    wrong = [x * 1.001, x[:-1], x.astype("float64"), np.where(x > 1.9, np.nan, x)]
    assert all(fault(y, x) for y in wrong) and fault(np.arange(3), np.arange(3)[::-1])


def test_local_functions_nest_and_take_attributes(tmp_path):
    model = parsed(
        """g (float[2, 3] x) => (float[2, 3] y) { y = mine.Twice <slope = 0.3> (x) }
        <domain: "mine", opset_import: ["mine": 1]>
        Twice <slope> (a) => (c) { b = mine.Once <slope: float = @slope> (a)  c = mine.Once (b) }
        <domain: "mine", opset_import: ["": 18]>
        Once <slope: float = 2.0> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    )
    assert not against_onnx_runtime(model, tmp_path)


def test_external_data(tmp_path):
    saving = dict(save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert not against_onnx_runtime(CASES["resize_opset11_sizes"](), tmp_path, **saving)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(gt.TunerError, match=r"weights\.bin"):
        gt.load_model(tmp_path / "model.onnx")


def test_a_float16_model_keeps_its_types(tmp_path):
    model = parsed(
        """g (float16[1, 4, 6, 6] x, float16[4, 4, 3, 3] w) => (float16[1, 4, 4, 4] y) {
            c = Conv (x, w)
            y = Softmax <axis = 1> (c) }"""
    )
    assert not against_onnx_runtime(model, tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "n = NonZero (p)  y = Cast <to = 1> (n)",
        """k = Cast <to = 1> (p)  n = ReduceSum <keepdims = 0> (k)
        one = Constant <value_float = 1.0> ()  r = Range (one, n, one)
        s = Div (one, n)  y = Mul (s, r)""",
    ],
)
def test_what_follows_a_shape_that_depends_on_the_data(nodes, tmp_path):
    model = parsed(
        f"""g (float[4, 5] x) => (y) {{
            zero = Constant <value_float = 0.0> ()  p = Greater (x, zero)  {nodes} }}"""
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    module, inputs = gt.load_model(path), {"x": np.linspace(-1, 2, 20, dtype="f").reshape(4, 5)}
    outputs = run_built(gt.tune(*module, budget=0).build(*module, check=False), inputs)
    assert not fault(*outputs, *onnx_nets.reference(path, inputs))


def test_empty_tensors(tmp_path):
    model = parsed(
        """g (float[1, 8, 0, 4] past, float[1, 8, 4, 4] x, float[8, 8, 1, 1] w) => (y, none) {
            c = Conv (x, w)  r = Relu (past)  y = Concat <axis = 2> (r, c)  none = Neg (r) }"""
    )
    assert not against_onnx_runtime(model, tmp_path)


def test_no_index_leads_outside_its_tensor(tmp_path):
    """Even where plain TVM runs the library, and nothing checks the inputs."""
    model = parsed(
        """g (float[4, 2] x, int64[3, 2] i, float[3, 2] u) => (a, b, c, d, e) {
            a = Gather (x, i)  b = GatherElements (x, i)  c = GatherND (x, i)
            d = ScatterElements (x, i, u)  v = ReduceSum <keepdims = 0> (u, one)
            e = ScatterND (x, i, v) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "one"))
    onnx.save(model, path := tmp_path / "model.onnx")
    module, ones = gt.load_model(path), np.ones((4, 2), "float32")
    far = np.array([[4, 2], [-5, 2**40], [-(2**62), 2**31]])
    inputs = {"x": ones, "i": far, "u": ones[:3]}
    outputs = run_built(gt.tune(*module, budget=0).build(*module, check=False), inputs)
    assert len(outputs) == 5 and all(set(output.flat) <= {1, 2} for output in outputs)


# The same under both TVMs. When one changes, raise REVISION, or stored plans will be refused.
FINGERPRINTS = {
    (3, "squeezenet"): "28b06094447e3b11a7bd7082d05a4acc7fe96e8b25f6335041da0e981eb17554",
    (3, "shufflenet"): "7454c1e5196079a30457a21041eced96251e780cf2e888edb6c5ab1f007e85ec",
    (3, "inception_v2"): "0799f3a5ea4d447c4ac1247a0a6e9ceb1f9b342ff7eeeb63f92c1dc25068c425",
    (3, "resnet-18"): "4fb54fcf0178864c6365ac86458b3da1847638babab5350fe1ef691999fb8cb1",
    (3, "mobilenet-v2"): "9e3dd43fb35be1fdf7e1b109fc71ef692eac6ea2a2a0eb8a025e42608cad7ac6",
    (3, "attention"): "cb7974dbcb932f4f5da21f4bf8348aa46b9f189ce959a566aade6a2614209361",
    (3, "lstm"): "10198df175cef49a2fd0542a2522636c9fa6f0da65b186d362558b5c277f142e",
    (3, "qlinear_conv"): "e49c7723e5508a9fdca6edf4c1ab7dd5c908338c9d27b35073d433f850ca0074",
    (3, "resize_antialias"): "7f8e0375c608b94e721a9885ceca5d923757e07be625cfd2d27d35d23a433fa2",
}


@pytest.mark.parametrize("name", [name for _, name in FINGERPRINTS])
def test_a_file_and_its_module_are_one_graph(name, tmp_path):
    path = name
    if "-" not in name:
        onnx.save(CASES[name]() if name in CASES else zoo.load(name), path := tmp_path / "m.onnx")
    network, _ = read_network(*gt.load_model(path), ())
    assert simplify(read_graph(path)).fingerprint() == FINGERPRINTS[REVISION, name]
    assert network.graph.fingerprint() == FINGERPRINTS[REVISION, name]


def refusal(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(gt.TunerError) as caught:
        gt.load_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_one_line_lists_all_that_cannot_be_read(tmp_path):
    model = parsed(
        """g (float[3, 3] x) => (y) {
            a = mine.Relu (x)  b = Det (x)  c = Relu <leak = 1> (x)  d = Det (x)
            e = Pad <mode = "twist"> (x, pads)  y = Sum (a, b, c, d, e) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(4, "int64"), "pads"))
    parts = refusal(model, tmp_path).split("; ")
    wanted = [
        ("mine.Relu (opset 1) at node 'a'", "standard operators"),
        ("Det (opset 18) at node 'b', 'd'", "without it"),
        ("Relu (opset 18) at node 'c'", "leak"),
        ("Pad (opset 18) at node 'e'", "twist"),
    ]
    for part, words in zip(parts, wanted, strict=True):
        assert all(word in part for word in (*words, ", so ")), part


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("g (float[2] x) => (y) { y = Add (x, z) }", "its input 'z'"),
        ("g (float[2] x, float[3] z) => (y) { y = Add (x, z) }", "Add (opset 18) at node 'y'"),
        ("g (float[2] x) => (y) { z = Neg (x) }", "the output 'y'"),
        ("g (string[2] x) => (y) { y = Identity (x) }", "the input 'x'"),
        (
            """g (float[2] x) => (y) { y = mine.F (x) }
            <domain: "mine", opset_import: ["mine": 1]> F (a) => (b) { b = mine.F (a) }""",
            "itself",
        ),
    ],
)
def test_a_model_that_is_not_valid(text, words, tmp_path):
    assert words in refusal(parsed(text), tmp_path)
