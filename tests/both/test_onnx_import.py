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
from tests.support.onnx_checks import against_onnx_runtime, fault, faults
from tvm_graph_tuner_ext.backends.reading import read_graph, read_model, read_network
from tvm_graph_tuner_ext.rewrites import REVISION, simplify


def parsed(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1, "com.microsoft": 1]>'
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


def test_division_and_logic_on_their_edges(tmp_path):
    model = parsed(
        """g (int32[2, 4] a, int32[4] b) => (q, r, same) {
            q = Div (a, b)  r = Mod (a, b)  less = Less (a, b)  more = Greater (q, b)
            same = Equal (less, more) }"""
    )
    a = np.int32([[-(2**31), 7, 7, -7], [6, 6, 6, 6]])
    b = np.int32([-1, 1, -2, 2])
    q = np.int32([[-(2**31), 7, -3, -3], [-6, 6, -3, 3]])
    expected = dict(q=q, r=np.int32([[0, 0, -1, 1], [0] * 4]), same=(a < b) == (q > b))
    assert not faults(model, {"a": a, "b": b}, expected, tmp_path)


# What TVM's importers take, and the spec of today does not have. Each is checked as tune checks it.
BESIDE_THE_SPEC = {
    "old_opset": (
        1,
        """(float[1, 2, 3] x) => (p, q) <float[2] w = {1, 2}> {
        a = Add <broadcast = 1, axis = 1> (x, w)  b = PRelu <consumed_inputs = [0]> (a, w)
        c = Reshape <shape = [3, 2]> (b)  d = Pad <paddings = [0, 1, 0, 1]> (c)  e = Concat (d, d)
        f = Dropout <is_test = 1> (e)  g = Cast <to = "FLOAT"> (f)
        p, q = Split <axis = 1> (g) }""",
    ),
    "early_ops_and_sequences": (
        13,
        """(float[2, 3] x) => (seq(float[1, 3]) rows, loss) <int64[2] labels = {2, 0}> {
        a = LayerNormalization <epsilon = 0.1> (x, x)  b = com.microsoft.Trilu (a)
        rows = SplitToSequence (b)  loss = SoftmaxCrossEntropyLoss (x, labels) }""",
    ),
    "narrow_types": (
        21,
        """(float8e4m3fn[6] a, bfloat16[6] b) => (float[6] y, bfloat16[6] z) {
        c = Cast <to = 1> (a)  d = Cast <to = 1> (b)  y = Add (c, d)  z = Cast <to = 16> (y) }""",
    ),
}


@pytest.mark.parametrize("name", BESIDE_THE_SPEC)
def test_what_release_0_1_imported_is_read_and_checked(name, tmp_path):
    opset, text = BESIDE_THE_SPEC[name]
    onnx.save(parsed(f"g {text}", opset), path := tmp_path / "model.onnx")
    plan = gt.tune(path, budget=0, output=tmp_path)
    assert plan.check.reference.startswith("ONNX Runtime") and plan.check.error < 1e-5
    model = gt.load(tmp_path)
    x = np.arange(-3, 3, dtype="float32")
    if name == "old_opset":  # ONNX Runtime gets our upgrade of it, so that needs a check of its own
        rows = np.pad(np.reshape([-2, -1, 0, 2, 3, 4], (3, 2)), [(0, 0), (1, 1)])
        assert model(x=x.reshape(1, 2, 3))["q"].tolist() == rows.tolist()
    if name == "early_ops_and_sequences":
        assert list(model(x=x.reshape(2, 3))) == ["rows[0]", "rows[1]", "loss"]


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
    module = gt.load_model(path)
    ones = np.ones((4, 2), "float32")
    far = np.array([[4, 2], [-5, 2**40], [-(2**62), 2**31]])
    inputs = {"x": ones, "i": far, "u": ones[:3]}
    outputs = run_built(gt.tune(*module, budget=0).build(*module, check=False), inputs)
    assert len(outputs) == 5 and all(set(output.flat) <= {1, 2} for output in outputs)


# The same under both TVMs. When one changes, raise REVISION, or stored plans will be refused.
FINGERPRINTS = {
    (9, "squeezenet"): "28b06094447e3b11a7bd7082d05a4acc7fe96e8b25f6335041da0e981eb17554",
    (9, "shufflenet"): "7454c1e5196079a30457a21041eced96251e780cf2e888edb6c5ab1f007e85ec",
    (9, "inception_v2"): "0799f3a5ea4d447c4ac1247a0a6e9ceb1f9b342ff7eeeb63f92c1dc25068c425",
    (9, "resnet-18"): "4fb54fcf0178864c6365ac86458b3da1847638babab5350fe1ef691999fb8cb1",
    (9, "mobilenet-v2"): "9e3dd43fb35be1fdf7e1b109fc71ef692eac6ea2a2a0eb8a025e42608cad7ac6",
    (9, "attention"): "cb7974dbcb932f4f5da21f4bf8348aa46b9f189ce959a566aade6a2614209361",
    (9, "lstm"): "10198df175cef49a2fd0542a2522636c9fa6f0da65b186d362558b5c277f142e",
    (9, "qlinear_conv"): "a5433474099d387ae045812cebb47cb6239803771577cb05db4f3b404a1a6bcf",
    (9, "resize_antialias"): "7f8e0375c608b94e721a9885ceca5d923757e07be625cfd2d27d35d23a433fa2",
}


@pytest.mark.parametrize("name", [name for _, name in FINGERPRINTS])
def test_a_file_and_its_module_are_one_graph(name, tmp_path):
    path = name
    if "-" not in name:
        onnx.save(CASES[name]() if name in CASES else zoo.load(name), path := tmp_path / "m.onnx")
    network, _ = read_network(*gt.load_model(path), ())
    assert (
        simplify(read_graph(path, is_for_module=True)).fingerprint() == FINGERPRINTS[REVISION, name]
    )
    assert network.graph.fingerprint() == FINGERPRINTS[REVISION, name]


def test_a_named_size_holds_for_every_input(tmp_path):
    model = parsed("g (float[n, 2] a, float[n, 1] b, float[m] c) => (y) { y = Sum (a, b, c) }")
    onnx.save(model, tmp_path / "model.onnx")
    assert [symbol.name for symbol in read_graph(tmp_path / "model.onnx").symbols] == ["m", "n"]
    graph = read_graph(tmp_path / "model.onnx", {"c": (2,), "b": (5, 1)})
    assert [shape for shape, _ in graph.input_types().values()] == [(5, 2), (5, 1), (2,)]


def refusal(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(gt.TunerError) as caught:
        gt.load_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_one_line_lists_all_that_cannot_be_read(tmp_path):
    model = parsed(
        """g (float[3, 3] x) => (y) {
            a = mine.Relu (x)  b = TfIdfVectorizer (x)  c = Relu <leak = 1> (x)
            d = TfIdfVectorizer (a)
            e = Pad <mode = "twist"> (x, pads)  y = Sum (a, b, c, d, e) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(4, "int64"), "pads"))
    parts = refusal(model, tmp_path).split("; ")
    wanted = [
        ("mine.Relu (opset 1) at node 'a'", "standard operators"),
        ("TfIdfVectorizer (opset 18) at node 'b', 'd'", "without it"),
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
        ("g (float[2] x) => (y) { y = com.microsoft.Inverse (x) }", "it is not supported"),
        ("g (float[2] x) => (y) { y = com.microsoft.Reverse (x) }", "there is no such operator"),
        ('g (float[2] x) => (y) { y = ATen <operator = "relu"> (x) }', "without ATen fallback"),
        ("g (float[2] x) => (y) { y = ai.onnx.preview.training.Adam (x) }", "it is for training"),
        ("g (float[2] x, int64[1] a) => (y) { y = ReduceSum (x, a) }", "depends on the data"),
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


def test_defaults_that_a_file_spells_out_change_nothing(tmp_path):
    def ops(inputs, attributes):
        text = f"""g (float[1, 2, 8] q, int32[1] last, int32 total) => (y) {{
            y = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1{attributes}>
                (q, q, q, "", "", last, total{inputs}) }}"""
        onnx.save(parsed(text), tmp_path / "net.onnx")
        return [node.op for node in read_graph(tmp_path / "net.onnx").nodes]

    assert ops(', ""' * 12, ", qk_output = 0") == ops("", "")
    with pytest.raises(gt.TunerError, match="its attribute qk_output is not supported"):
        ops("", ", qk_output = 1")


def test_the_order_of_a_files_nodes_does_not_change_its_graph(tmp_path):
    def branch(name):
        return f"""
            {name}w = DequantizeLinear (w{name}, scale)
            {name}c = Conv <auto_pad = "SAME_UPPER"> (d, {name}w)
            {name}q = QuantizeLinear ({name}c, scale)  {name} = DequantizeLinear ({name}q, scale)"""

    weights = dict(wa=np.ones((8, 8, 1, 1), "int8"), wb=np.ones((8, 8, 3, 3), "int8"))
    fingerprints = set()
    for order in "ab", "ba":
        text = f"""g (uint8[1, 8, 16, 16] x) => (uint8[1, 8, 16, 16] y) {{
            d = DequantizeLinear (x, scale) {" ".join(map(branch, order))}
            sum = Add (a, b)  y = QuantizeLinear (sum, scale) }}"""
        file = onnx_nets.saved(tmp_path, text, scale=0.1, **weights)
        for model in read_model(file), gt.load_model(file)[0]:
            fingerprints.add(read_network(model, None, ())[0].graph.fingerprint())
    assert len(fingerprints) == 1
