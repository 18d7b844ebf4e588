"""Quantized models run on bytes, whatever form they come in, with ONNX Runtime's numbers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets, qemu
from tests.support import quantized_nets as nets
from tests.support.checks import kernels_built, run_built
from tests.support.kernel_assembly import arm_target
from tests.support.onnx_checks import against_onnx_runtime, faults
from tvm_graph_tuner_ext import rewrites
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_graph
from tvm_graph_tuner_ext.kernels.families import is_template
from tvm_graph_tuner_ext.planning.anchors import with_kernels
from tvm_graph_tuner_ext.planning.network import Network
from tvm_graph_tuner_ext.rewrites import simplify
from tvm_graph_tuner_ext.verify.runtimes import onnx_runtime


def saved(model, folder):
    onnx.save(model, path := folder / "model.onnx")
    return path


def what_runs(path):
    """Each kernel with its data's type, and the ops of TVM's on tensors."""
    net = with_kernels(Network(simplify(read_graph(path))))
    groups = net.groups
    inside = {i for group in groups.values() for i in group.members[1:]}
    return [
        f"{op.workload.op} {op.workload.dtypes[0]}" if op.workload else op.node.op
        for i, op in enumerate(net.ops)
        if i not in inside and op.node.op != "reshape"
        if op.workload or np.prod(net.graph.shape(op.node.outputs[0])) > 1
    ]


def test_a_cnn_stays_in_bytes_with_its_residual_add_in_a_conv(tmp_path):
    convs = ["conv2d uint8", "max_pool2d uint8", "conv2d uint8", "conv2d uint8"]
    joined = ["map uint8", "map uint8", "concatenate"]  # its parts have other readers
    rest = ["avg_pool2d uint8", "dense uint8", "map uint8"]
    assert what_runs(saved(nets.cnn(), tmp_path)) == ["map float32", *convs, *joined, *rest]


@pytest.mark.parametrize(
    "model, kinds, products",
    [
        (nets.cnn, {}, {"uint8 x int8"}),
        (nets.cnn, dict(dtype="int8", weights="any"), {"int8 x int16"}),
        (nets.operators, dict(weights="shifted"), {"uint8 x int8"}),
        (nets.operators, dict(dtype="int8"), {"int8"}),
        (nets.dynamic, {}, {"uint8 x int8"}),
        (nets.tokens, {}, {"uint8 x int8", "int16"}),
    ],
)
def test_every_layer_is_within_a_step_of_onnx_runtime(model, kinds, products, tmp_path):
    plan = gt.tune(saved(model(**kinds), tmp_path), budget=0, output=tmp_path / "out")
    layers = [x for x in plan.layers if x.is_product]
    assert {x.workload.number_types for x in layers} == products
    assert all(x.kernel and not is_template(x.kernel.config) for x in layers)
    assert not plan.untuned and plan.check.layers and plan.check.steps <= 1
    assert plan.check.error < 0.03


def test_a_channel_shuffle_is_found_between_roundings(tmp_path):
    n = nets.QuantizedNet((1, 16, 20, 20))
    x = n.quantize("x")
    x = n.quantize(n.op("Reshape", n.real(x), n.constant([1, 2, 8, 20, 20], "int64")), like=x)
    x = n.quantize(n.op("Transpose", n.real(x), perm=[0, 2, 1, 3, 4]), like=x)
    x = n.quantize(n.op("Reshape", n.real(x), n.constant(n.shape, "int64")), like=x)
    model = n.model(n.real(x))
    assert what_runs(saved(model, tmp_path)) == [
        "map float32",
        "channel_shuffle uint8",
        "map uint8",
    ]
    assert not against_onnx_runtime(model, tmp_path)


def test_the_bound_on_outputs_allows_for_the_reference_s_own_noise(tmp_path):
    n = nets.QuantizedNet((64, 80))
    rounded = n.real(n.quantize(n.op("Tanh", "x")))
    difference = n.op("Sub", rounded, n.op("Tanh", "x"))  # one tipped rounding turns it over
    path = saved(n.model(difference), tmp_path)
    scale = onnx.numpy_helper.to_array(n.constants[0])
    ties = np.arctanh((np.arange(64 * 80) % 19 + 0.5) * scale).reshape(64, 80)
    x = np.where(np.arange(80) < 8, ties, np.random.default_rng(0).normal(size=ties.shape))
    options = dict(budget=0, output=tmp_path / "out", inputs={"x": x.astype("float32")})
    plan = gt.tune(path, **options)
    assert plan.check.allowed > plan.check.error > 0.1 and "WIDENED" in str(plan)
    with pytest.raises(gt.TunerError, match="allow a larger tolerance"):
        gt.tune(path, tolerance=0.01, **options)


def with_a_constant_part(n):
    token = n.op("Unsqueeze", n.real(n.weight((1, 80))), n.constant([0], "int64"))
    return n.op(
        "Concat",
        token,
        n.op("Reshape", n.real(n.quantize("x")), n.constant([1, -1, 80], "int64")),
        axis=1,
    )


def with_a_huge_mask(n):
    mask = n.op("Cast", n.op("Cast", n.op("Greater", "x", n.constant(-1)), to=6), to=1)
    hidden = n.op("Mul", n.op("Sub", n.constant(1), mask), n.constant(-1e9))
    return n.op("Add", n.real(n.quantize("x")), hidden)


def with_ties(n):
    halves = nets.Grid("", n.constant(0.125), n.constant(100, "uint8"))
    return n.real(n.quantize("x", like=halves))


@pytest.mark.parametrize("model", [with_a_constant_part, with_a_huge_mask, with_ties])
def test_what_lies_between_two_roundings_keeps_its_value(model, tmp_path):
    n = nets.QuantizedNet((64, 80))
    y = n.quantize(model(n), like=nets.Grid("", n.constant(0.25), n.constant(127, "uint8")))
    model = n.model(n.real(y))
    inputs = {"x": np.random.default_rng(0).normal(size=n.shape).astype("float32")}
    (expected,) = onnx_runtime(model, "", [inputs]).outputs  # optimised, it would drop a rounding
    assert not faults(model, inputs, expected, tmp_path)


def test_a_plane_too_large_to_sum_as_bytes_is_averaged_as_floats(tmp_path):
    n = nets.QuantizedNet((1, 2, 512, 512))
    model = n.model(n.op("GlobalAveragePool", n.real(n.quantize("x"))))
    assert "avg_pool2d float32" in what_runs(saved(model, tmp_path))


def one_conv(weight_axis=0, zero=3.0):
    n = nets.QuantizedNet((1, 8, 24, 24))
    centred = n.op("Sub", n.op("Cast", n.quantize("x").data, to=1), n.constant(zero))
    weight = n.real(n.weight((8, 8, 3, 3), weight_axis), axis=weight_axis)
    return n.model(n.op("Conv", n.op("Mul", centred, n.constant(0.1)), weight, pads=[1] * 4))


@pytest.mark.parametrize(
    "kinds, dtype",
    [({}, "uint8"), (dict(zero=127.5), "float32"), (dict(zero=300), "float32")]
    + [(dict(weight_axis=1), "float32")],
)
def test_only_what_integer_sums_can_give_is_run_on_bytes(kinds, dtype, tmp_path):
    assert f"conv2d {dtype}" in what_runs(saved(one_conv(**kinds), tmp_path))
    assert not against_onnx_runtime(one_conv(**kinds), tmp_path)


def test_floats_are_quantized_exactly_even_at_ties(tmp_path):
    n = nets.QuantizedNet((64, 80))
    x = n.quantize("x", like=nets.Grid("", n.constant(0.3), n.constant(7, "uint8")))
    path = saved(n.model(n.real(x)), tmp_path)
    ties = np.arange(-20, 5100, dtype="float32") % 512 / 2
    inputs = {"x": (ties * np.float32(0.3)).reshape(64, 80)}
    plan = gt.tune(path, budget=0)
    assert any(layer.kernel for layer in plan.layers)
    outputs = run_built(plan.build(*gt.load_model(path), check=False), inputs)
    assert np.array_equal(outputs, onnx_nets.reference(str(path), inputs))


@qemu.needs_qemu
@pytest.mark.parametrize("core, kernel", [("cortex-a76", "_sdot"), ("cortex-a72", "_int16")])
def test_a_whole_model_is_right_under_qemu(core, kernel, tmp_path, monkeypatch):
    path = saved(nets.cnn(), tmp_path)
    seen = kernels_built(monkeypatch)
    plan = gt.tune(path, target=arm_target(core), budget=0)
    model = gt.load_model(path)
    load_backend().export(plan.build(*model, check=False), tmp_path / "a.so", plan.target_here())
    x = np.random.default_rng(0).normal(size=(1, 3, 40, 40)).astype("float32")
    (expected,) = onnx_runtime(onnx.load(path), "", [{"x": x}]).outputs
    for ours, theirs in zip(qemu.run_model(tmp_path / "a.so", [x]), expected.values(), strict=True):
        assert np.abs(ours - theirs).max() < 0.11 and (ours == theirs).mean() > 0.85
    assert any(config.kernel.endswith(kernel) for _, config in seen)


def test_a_plan_from_before_integer_kernels_keeps_its_float_ones(tmp_path, monkeypatch):
    path = saved(nets.cnn(), tmp_path)
    with monkeypatch.context() as before:
        before.setitem(rewrites._SINCE, 99, rewrites._SINCE[4])
        plan = gt.tune(path, budget=0)
    plan = replace(plan, revision=3, fingerprint="")
    seen = kernels_built(monkeypatch)
    plan.build(*gt.load_model(path))
    assert {w.number_types for w, _ in seen if w.has_weight} == {"float32"}
    assert plan.check.layers and plan.check.steps <= 1
