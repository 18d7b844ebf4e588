"""Libraries are compared with a reference, and a wrong one is never delivered."""

import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_network
from tvm_graph_tuner_ext.onnx import reader
from tvm_graph_tuner_ext.pipeline.verifying import verify_folder
from tvm_graph_tuner_ext.report.text import check_table
from tvm_graph_tuner_ext.verify import layers, runtimes
from tvm_graph_tuner_ext.verify.reference import of_module

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")
IMAGE = np.random.default_rng(0).normal(size=(1, 8, 12, 12)).astype("float32")
node = helper.make_node


def weights(**arrays):
    return [numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]


def chain(path, *ops):
    names = ["image", *(op.lower() for op in ops)]
    return onnx_nets.save(path, [node(op, [a], [b]) for op, a, b in zip(ops, names, names[1:])])


def reference_of(module, params=None):
    return of_module(module, read_network(module, params, ())[0].graph)


def misread(monkeypatch, op, other):
    monkeypatch.setitem(reader.CONVERTERS, ("", op), reader.CONVERTERS["", other])


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_is_checked_on_given_inputs_and_verified_later(tmp_path, monkeypatch):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (8,), batch="n")
    out = tmp_path / "out"
    np.savez(tmp_path / "in.npz", image=np.concatenate([IMAGE, -IMAGE]))
    plan = gt.tune(file, budget=0, output=out, inputs=tmp_path / "in.npz")
    assert plan.inputs["image"][0] == (2, 8, 12, 12) and gt.Plan.load(out / "plan.json") == plan
    assert (plan.check.reference, plan.check.inputs) == (
        f"ONNX Runtime {onnxruntime.__version__}",
        "given",
    )
    assert plan.check.error < 1e-4
    for text in (str(plan), (out / "report.html").read_text()):
        assert plan.check.reference in text and f"{plan.check.error:.2g} of an output" in text

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "on 4 sets of made-up inputs" in check_table(verify_folder(out, file))
    model = onnx.load(file)
    weight = numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(*weights(w0=weight * np.float32(1.01)))
    onnx.save(model, file)
    with pytest.raises(gt.TunerError, match=r"another model.*'r0' \(Relu\) is off by 0.0099 of"):
        verify_folder(out, file)
    stored = json.loads((out / "plan.json").read_text())
    (out / "plan.json").write_text(json.dumps(stored | {"tolerances": {"float32": 0.02}}))
    with pytest.warns(gt.TunerWarning, match="built from another model"):
        assert verify_folder(out, file).check.error == pytest.approx(0.0099, abs=1e-4)


def test_a_misread_file_is_refused_by_its_first_wrong_layer(tmp_path, monkeypatch):
    file = chain(tmp_path / "net.onnx", "Abs", "Tanh", "Neg")
    out = tmp_path / "out"
    out.mkdir()
    (out / "model.so").write_text("earlier")
    misread(monkeypatch, "Tanh", "Sigmoid")
    layer = r"first layer that differs is 'tanh' \(Tanh\)"
    with pytest.raises(gt.TunerError, match=f"{layer}.*the untuned one is wrong too"):
        gt.tune(file, budget=0, output=out)
    assert files_in(out) == {"model.so": b"earlier"}
    plan = gt.tune(*(model := gt.load_model(file)), budget=0)
    assert "not checked     no library was built" in str(plan)
    with pytest.raises(gt.TunerError, match=layer):
        plan.build(*model)


def test_quantized_layers_are_held_to_one_step(tmp_path, monkeypatch):
    nodes = [
        node("QuantizeLinear", ["image", "scale"], ["a"]),
        node("DequantizeLinear", ["a", "scale"], ["b"]),
        node("Softplus", ["b"], ["c"]),
        node("QuantizeLinear", ["c", "scale"], ["d"]),
        node("DequantizeLinear", ["d", "scale"], ["e"]),
    ]
    file = onnx_nets.save(tmp_path / "net.onnx", nodes, weights(scale=np.float32(0.0125)))
    inputs = {"image": np.linspace(2.5, 3, IMAGE.size, dtype="float32").reshape(IMAGE.shape)}
    check = gt.tune(file, budget=0, output=tmp_path, inputs=inputs).check
    assert (check.number_type, check.layers) == ("quantized", 2) and check.steps <= 1
    misread(monkeypatch, "Softplus", "Relu")  # within the bound on the outputs, for these inputs
    with pytest.raises(gt.TunerError, match=r"'d' \(QuantizeLinear\), which is off by . steps"):
        verify_folder(tmp_path, file, inputs)


def test_onnx_runtime_sums_signed_bytes_exactly(tmp_path):
    nodes = [
        node("QuantizeLinear", ["image", "scale"], ["a"]),
        node("MatMulInteger", ["a", "w"], ["b"]),
        node("Cast", ["b"], ["c"], to=onnx.TensorProto.FLOAT),
    ]
    given = weights(scale=np.float32(1), w=np.full((12, 16), 127, "int8"))
    model = onnx.load(onnx_nets.save(tmp_path / "net.onnx", nodes, given))
    model.ir_version = 99
    (outputs,) = runtimes.onnx_runtime(model, "", [{"image": np.full_like(IMAGE, 255)}]).outputs
    assert (outputs["c"] == 12 * 255 * 127).all()


def test_onnx_runtime_as_the_baseline_spares_the_untuned_build(tmp_path, monkeypatch):
    monkeypatch.setattr(load_backend(), "build_untuned", None)
    file = chain(tmp_path / "net.onnx", "Tanh")
    options = dict(budget=0.5, baseline="onnxruntime")
    plan = gt.tune(file, output=tmp_path, **options)
    assert plan.timing.untuned is None and plan.timing.reference > 0 < plan.timing.tuned
    assert gt.Plan.load(tmp_path / "plan.json").timing == plan.timing
    assert "speed-up, measured" in (tmp_path / "report.html").read_text()
    assert re.search(
        rf"^ONNX Runtime {onnxruntime.__version__} .* ms\ntuned.*speed-up", str(plan), re.M
    )
    with pytest.raises(gt.TunerError, match="cannot be timed on a board"):
        gt.tune(file, device="127.0.0.1:1/board", **options)
    module, _ = gt.load_model(file)
    os.remove(file)
    with pytest.warns(gt.TunerWarning), pytest.raises(gt.TunerError, match="needs an ONNX file"):
        gt.tune(module, **options)


def test_a_model_that_blows_roundings_up_is_not_refused_for_them(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 13]>
    wild (float[500] x) => (float[500] y) <float k = {-14}> {
        a = Mul(x, k)  b = Exp(a)  y = Sin(b) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    plan = gt.tune(path, budget=0, output=tmp_path)
    assert plan.check.reference and not plan.untuned
    assert plan.check.error < 1e-3 or "WIDENED" in str(plan)


CHAOTIC = """net (float[n, 64] x) => (y) {
    sums = MatMul(x, w)  phase = Mul(sums, far)  wave = Sin(phase)  y = Softplus(wave) }"""


def chaotic(folder):
    return onnx_nets.saved(
        folder, CHAOTIC, w=np.random.default_rng(0).normal(size=(64, 64)), far=1e6
    )


def test_a_model_whose_outputs_noise_decides_is_checked_layer_by_layer(tmp_path):
    plan = gt.tune(chaotic(tmp_path), budget=0, output=tmp_path)
    assert plan.check.apart == 4 and plan.check.error < 1e-3 and not plan.untuned
    assert "layer by layer" in str(plan) and "own roundings decide" in plan.check.remark
    assert verify_folder(tmp_path, tmp_path / "net.onnx").check.apart == 4


def test_noise_does_not_hide_a_wrong_layer(tmp_path, monkeypatch):
    misread(monkeypatch, "Softplus", "Sigmoid")
    with pytest.raises(gt.TunerError, match=r"layer by layer, .* 'y' \(Softplus\)"):
        gt.tune(chaotic(tmp_path), budget=0, output=tmp_path)


@pytest.mark.parametrize("is_resized", [False, True])
def test_noise_does_not_hide_a_stray_nan(is_resized, tmp_path, monkeypatch):
    file = chaotic(tmp_path)
    gt.tune(file, budget=0, output=tmp_path)
    loaded = type(gt.load(tmp_path))
    call = loaded.__call__

    def with_nan(model, inputs):
        y = call(model, inputs)["y"]
        if len(y) == 3:
            y[2, 7] = np.nan
            return {"y": y[is_resized:]}
        return {"y": y}

    monkeypatch.setattr(loaded, "__call__", with_nan)
    with pytest.raises(gt.TunerError, match=r"\(2, 64\), not" if is_resized else "NaN or infinite"):
        verify_folder(tmp_path, file)


def test_given_inputs_are_compared_layer_by_layer_however_large(tmp_path, monkeypatch):
    compared = []
    compare = layers.compare_layers

    def spy(plan, reference, cases, *others):
        compared.extend(len(case.inputs["x"]) for case in cases)
        return compare(plan, reference, cases, *others)

    monkeypatch.setattr(layers, "compare_layers", spy)
    given = {"x": IMAGE.reshape(-1, 64)}
    plan = gt.tune(chaotic(tmp_path), budget=0, output=tmp_path, inputs=given, usual={"n": 18})
    assert compared == [18, 1, 2] and plan.check.inputs == "given"


def test_a_made_up_set_that_never_ends_is_left_out(tmp_path, monkeypatch):
    text = """net (float[6] x) => (y) <bool yes = {1}, float one = {1}> {
        top = ReduceMax<keepdims = 0>(x)  wild = Greater(top, one)
        y = Loop("", wild, x) <body = b (int64 i, bool c, float[6] a) => (bool d, float[6] b) {
            d = Identity(c)  b = Neg(a) }> }"""
    monkeypatch.setattr(runtimes, "_PATIENCE_SECONDS", 1.0)
    check = gt.tune(onnx_nets.saved(tmp_path, text), budget=0, output=tmp_path).check
    assert check.remark == "on the inputs of a wide range it takes too long"
    assert check.made_up_sets == 3


def test_what_no_input_exercised_is_said(tmp_path):
    text = """net (float[6] x) => (int64[1, ?] found, float[6] y) {
        high = Greater(x, far)  found = NonZero(high)
        top = ReduceMax<keepdims = 0>(x)  rare = Greater(top, far)
        y = If(rare) <
            then_branch = yes () => (float[6] a) { a = Neg(x) },
            else_branch = no () => (float[6] b) { b = Abs(x) }> }"""
    file = onnx_nets.saved(tmp_path, text, far=1000.0)
    plan = gt.tune(file, budget=0, output=tmp_path)
    empty, side = plan.check.unexercised
    assert "'found'" in empty and "always empty" in empty and "true side" in side
    assert str(plan).count("never exercised") == 2
    given = {"x": np.full(6, 2000, "float32")}
    assert not verify_folder(tmp_path, file, given).check.unexercised


def test_a_function_serves_as_the_reference(tmp_path):
    model = gt.load_model(chain(tmp_path / "net.onnx", "Tanh"))
    os.remove(tmp_path / "net.onnx")
    options = dict(budget=0)
    plan = gt.tune(*model, reference=lambda x: np.tanh(x["image"].astype("float64")), **options)
    assert plan.check.reference == "the function <lambda>" and plan.check.error < 1e-5
    with pytest.raises(gt.TunerError, match="output 'tanh'.* is off by 0.24"):
        gt.tune(*model, reference=lambda x: {"tanh": x["image"]}, **options)
    with pytest.raises(gt.TunerError, match="reference failed .KeyError"):
        gt.tune(*model, reference=lambda x: x["data"], **options)


def test_a_change_since_loading_is_noticed(tmp_path):
    file = Path(onnx_nets.conv_net(tmp_path / "net.onnx", (4,)))
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    module, _ = gt.load_model(file)
    assert reference_of(module).cases[0].outputs[0].shape == (1, 4, 12, 12)

    def unchecked(message, module, params=None):
        with pytest.warns(gt.TunerWarning, match=message):
            assert not reference_of(module, params).name

    backend = load_backend()
    graph = backend.read(module, None)
    value, load = next(iter(graph.constants.items()))
    graph.constants[value] = lambda: load() + np.float32(1)
    unchecked("graph or weights", backend.write(graph, gt.tune(module, budget=0).target_here()))
    unchecked("'image' of .* set by params", module, {"image": IMAGE})
    (tmp_path / "weights").write_bytes(b"other")
    unchecked("weights was changed", module)
    (tmp_path / "weights").unlink()
    unchecked("weights was removed", module)


def test_other_references_step_in_when_onnx_runtime_crashes(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_: os.abort())
    model = gt.load_model(chain(tmp_path / "net.onnx", "Log"))
    reference = reference_of(model[0])
    assert "reference evaluator" in reference.name and "crashed" in reference.remark
    np.testing.assert_allclose(
        np.exp(reference.cases[0].outputs[0]), reference.inputs["image"], 1e-5
    )
    monkeypatch.setattr(runtimes, "_SMALL_BYTES", 0)
    plan = gt.tune(*model, budget=0)
    plan.build(*model)
    assert re.search("the untuned build, on .* made-up inputs; ONNX Runtime cannot run", str(plan))


def test_the_scores_behind_an_index_are_known(tmp_path):
    nodes = [
        node("ArgMax", ["image"], ["a"], axis=1),
        node("Cast", ["a"], ["b"], to=onnx.TensorProto.INT32),
    ]
    model = onnx.load(file := onnx_nets.save(tmp_path / "net.onnx", nodes))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    onnx.save(model, file)
    case = reference_of(gt.load_model(file)[0]).cases[0]
    scores, axis = case.rankings["b"]
    np.testing.assert_array_equal(scores.argmax(axis, keepdims=True), case.outputs[0])
