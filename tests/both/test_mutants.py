"""The check catches a seeded fault in any weight, bias, pad or scale."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import quantized_nets
from tests.support.onnx_nets import from_text
from tvm_graph_tuner_ext.graph.builder import where
from tvm_graph_tuner_ext.onnx import reader
from tvm_graph_tuner_ext.pipeline.verifying import verify_folder

pytestmark = pytest.mark.filterwarnings("ignore::tvm_graph_tuner_ext.TunerWarning")


def weights(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}


def images():
    text = """net (float[1, 3, 12, 12] x) => (float[?] y) {
        a = Conv<pads = [1, 0, 1, 2]>(x, weight, bias)  b = Relu(a)  c = Mul(b, scale)
        d = Conv<strides = [2, 2]>(c, second)  e = GlobalAveragePool(d)  f = Flatten(e)
        y = Gemm(f, head, shift) }"""
    shapes = dict(weight=(8, 3, 3, 3), bias=8, second=(8, 8, 3, 3), head=(8, 5), shift=5)
    return from_text(text, scale=0.5, **weights(**shapes))


def masked_scores():
    """Its fills are a billion times its other outputs."""
    text = """net (float[6, 8] x, bool[6, 6] mask) => (float[?] y) {
        a = Gemm(x, weight, bias)  b = Pad(a, pads)  c = Mul(b, scale)
        y = Where(mask, c, fill) }"""
    return from_text(
        text, scale=0.5, fill=-1e9, pads=[0, 0, 0, 2], **weights(weight=(8, 4), bias=4)
    )


def faint_detections():
    """None of its probabilities reaches 1e-4."""
    text = """net (float[1, 3, 8, 8] x) => (float[?] y) {
        a = Conv<pads = [0, 1, 2, 1]>(x, weight, bias)  b = Mul(a, scale)  c = Sub(b, far)
        y = Sigmoid(c) }"""
    return from_text(text, scale=0.5, far=14.0, **weights(weight=(4, 3, 3, 3), bias=4))


def padded_only():
    """Its weight and its bias count only where a mask has holes."""
    text = """net (float[1, 9, 4] x, float[1, 9] mask) => (float[?] y) {
        m = Unsqueeze(mask, last)  t = Cast<to = 9>(m)  a = MatMul(x, weight)  b = Add(a, bias)
        c = Mul(b, scale)  d = Where(t, x, c)  y = Pad(d, pads) }"""
    numbers = dict(scale=0.5, last=[-1], pads=[0, 0, 0, 0, 2, 0])
    return from_text(text, **numbers, **weights(weight=(4, 4), bias=4))


def mutants(model, rng):
    """One element of each float constant is off, and then each padding."""
    for i, tensor in enumerate(model.graph.initializer):
        array = numpy_helper.to_array(tensor).copy()
        if tensor.name == "pads":
            array = np.roll(array, len(array) // 2)
        elif array.dtype == "float32":
            array.flat[rng.integers(array.size)] += 0.2 * np.abs(array).max()
        else:
            continue
        mutant = onnx.load_from_string(model.SerializeToString())
        mutant.graph.initializer[i].CopyFrom(numpy_helper.from_array(array, tensor.name))
        yield tensor.name, mutant
    mutant = onnx.load_from_string(model.SerializeToString())
    for pads in (a for node in mutant.graph.node for a in node.attribute if a.name == "pads"):
        pads.ints[:] = [*pads.ints[2:], *pads.ints[:2]]
        yield "a conv's pads", mutant


@pytest.mark.parametrize("make", [images, masked_scores, faint_detections, padded_only])
def test_every_mutant_is_caught_by_its_outputs_and_the_model_is_not(make, tmp_path):
    onnx.save(model := make(), file := tmp_path / "net.onnx")
    plan = gt.tune(file, budget=0, output=tmp_path)
    assert not plan.untuned and plan.check.allowed is None
    caught = []
    for name, mutant in mutants(model, np.random.default_rng(0)):
        onnx.save(mutant, file)
        with pytest.raises(gt.TunerError, match="from another model.*output 'y'"):
            verify_folder(tmp_path, file)
        caught.append(name)
    assert {"weight", "bias", "scale"} < set(caught) and any("pads" in name for name in caught)


def test_a_quantized_library_is_not_verified_against_other_weights(tmp_path):
    onnx.save(quantized_nets.dynamic(), file := tmp_path / "net.onnx")
    gt.tune(file, budget=0, output=tmp_path)
    assert verify_folder(tmp_path, file).check.layers
    onnx.save(quantized_nets.dynamic(seed=1), file)
    with pytest.raises(gt.TunerError, match="built from another model"):
        verify_folder(tmp_path, file)


def one_off(tensor, change):
    """With its first element changed."""
    mask = np.arange(tensor.size).reshape(tensor.shape) == 0
    return where(tensor.like(mask * 1.0) > 0, change(tensor), tensor)


# What becomes of a conv's operands and attributes.
FAULTS = {
    "weight": lambda x, w, b, **attrs: ((x, one_off(w, lambda w: w + 0.2), b), attrs),
    "bias": lambda x, w, b, **attrs: ((x, w, one_off(b, lambda b: b + 0.2)), attrs),
    "scale": lambda x, w, b, **attrs: ((x, w * 1.05, b), attrs),
    "pads": lambda *operands, **attrs: (operands, attrs | {"pads": [0, 0, 2, 2]}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_a_quantized_output_hides_is_caught(fault, tmp_path, monkeypatch):
    net = quantized_nets.QuantizedNet((1, 3, 24, 24))
    x = net.quantize(net.conv(net.quantize("x"), 3, 8))
    mean = net.op("ReduceMean", net.op("Exp", net.op("Tanh", net.real(x))))
    onnx.save(net.model(mean), file := tmp_path / "net.onnx")
    right = reader.CONVERTERS["", "Conv"]

    def misread(*operands, **attrs):
        operands, attrs = FAULTS[fault](*operands, **attrs)
        return right.function(*operands, **attrs)

    monkeypatch.setitem(reader.CONVERTERS, ("", "Conv"), right._replace(function=misread))
    model = gt.load_model(file)
    with pytest.raises(gt.TunerError, match="of the quantized layers"):
        gt.tune(*model, budget=0).build(*model)
