"""Relay's QNN ops and its plain int8 convs run in our kernels, with the numbers of TVM's build."""

import numpy as np
import pytest
from tvm import relay

import tvm_graph_tuner_ext as gt
from tests.support import relay_graphs as graphs
from tests.support.checks import assert_untuned_numbers, run_built, untuned_numbers
from tests.support.records import TARGET, conv_records, conv_tasks
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.kernels.families import is_template

qnn = relay.qnn.op
const = relay.const


def grid(scale, zero):
    return const(np.float32(scale)), const(np.int32(zero))


def conv(net, x, zero, shape, weight_zero=0, dtype="int8", **attrs):
    weight = net.rng.randint(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
    zeros = (const(zero), const(np.int32(weight_zero)))
    scales = (const(1.0), const(1.0))
    attrs = dict(kernel_size=(3, 3), channels=16, padding=(1, 1)) | attrs
    return qnn.conv2d(x, const(weight), *zeros, *scales, **attrs)


def as_tflite_writes(net):
    x = relay.var("x", shape=(1, 16, 16, 16), dtype="uint8")
    layouts = dict(data_layout="NHWC")
    y = conv(net, x, 120, (3, 3, 16, 16), 131, "uint8", kernel_layout="HWIO", **layouts)
    y = relay.nn.bias_add(y, const(net.rng.randint(-9999, 9999, 16).astype("int32")), axis=3)
    y = qnn.requantize(y, *grid(2.0**-10, 0), *grid(1, 100), out_dtype="uint8")
    return qnn.add(relay.clip(y, 100, 230), x, *grid(1, 100), *grid(0.5, 120), *grid(0.93, 40))


def as_pytorch_writes(net):
    x = qnn.quantize(relay.var("x", shape=(1, 16, 16, 16)), *grid(0.013, 64), out_dtype="uint8")
    scales = net.rng.uniform(1e-5, 2e-5, 16)
    y = conv(net, x, 64, (16, 16, 3, 3))
    y = qnn.requantize(y, *grid(scales, 0), *grid(0.02, 90), axis=1, out_dtype="int32")
    y = relay.cast(relay.clip(y, 90, 255), "uint8")
    y = qnn.concatenate([y, x], *zip(grid(0.02, 90), grid(0.013, 64)), *grid(0.02, 90), axis=1)
    return qnn.dequantize(y, *grid(0.02, 90))


def products(net):
    x = relay.var("x", shape=(64, 32), dtype="int8")
    weight = const(net.rng.randint(-128, 128, (24, 32)).astype("int8"))
    scales = [const(1.0)] * 2
    y = qnn.dense(x, weight, const(-7), const(0), *scales, 24)
    y = qnn.requantize(y, *grid(2.0**-9, 0), *grid(1, 3), out_dtype="int8")
    y = relay.reshape(y, (2, 32, 24))
    return qnn.batch_matmul(y, y, const(3), const(3), *scales)


@pytest.mark.parametrize(
    "model, step", [(as_tflite_writes, 1), (as_pytorch_writes, 0.0201), (products, 0)]
)
def test_qnn_ops_are_tuned_and_within_a_step(model, step):
    net = graphs.Net()
    mod, params = net.finish(model(net))
    plan = gt.tune(mod, params, budget=0)
    inputs, (expected,) = untuned_numbers(mod, params)
    assert not [x.op for x in plan.layers if x.op.startswith("qnn") or x.op == "nn.conv2d"]
    assert all(x.kernel for x in plan.layers if x.workload and x.workload.has_weight)
    (output,) = run_built(plan.build(mod, params), inputs)
    assert len(np.unique(expected)) > 20 and output.dtype == expected.dtype
    # TVM's add rounds each of its operands, and ours only their sum.
    assert np.abs(output * 1.0 - expected).max() <= step and (output == expected).mean() > 0.85


def test_ties_go_as_in_tvm():
    x = graphs.data(dtype="int8")
    fine = grid(1, 0)
    coarse = grid(2, 1)
    ties = [qnn.requantize(x, *fine, *coarse, rounding=way) for way in ("UPWARD", "TONEAREST")]
    ties += [qnn.add(x, x, *fine, *coarse, *coarse)]
    ties += [qnn.concatenate([x, x], *zip(fine, coarse), *coarse, axis=1)]
    model = graphs.Net().finish(relay.Tuple(ties))
    assert_untuned_numbers(gt.tune(*model, budget=0), *model)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_plain_convs_of_any_channels_are_tuned_and_exact(dtype):
    net = graphs.Net()
    x = relay.var("x", shape=(1, 3, 14, 14), dtype=dtype)
    for inputs, outputs, size, groups in [(3, 16, 3, 1), (16, 16, 3, 16), (16, 24, 1, 1)]:
        weight = net.param((outputs, inputs // groups, size, size), "w", -128, 128, "int8")
        attrs = dict(channels=outputs, groups=groups, kernel_size=(size, size), out_dtype="int32")
        y = relay.nn.conv2d(x, weight, **attrs)
        x = relay.cast(relay.clip(relay.right_shift(y, const(8)), 0, 127), dtype)
    model = net.finish(y)
    plan = gt.tune(*model, budget=0)
    kernels = [x.kernel.config for x in plan.layers if x.op == "nn.conv2d"]
    assert len(kernels) == 3 and not any(is_template(config) for config in kernels)
    assert_untuned_numbers(plan, *model)


def signed_and_ragged(net):
    x = relay.var("x", shape=(1, 3, 8, 8), dtype="int8")
    weight = const(net.rng.randint(-128, 128, (24, 3, 3, 3)).astype("int8"))
    attrs = dict(channels=24, kernel_size=(3, 3), padding=(1, 1), out_dtype="int32")
    return relay.nn.conv2d(x, weight, **attrs)


def with_zero(zero):
    return lambda net: conv(net, graphs.data(dtype="uint8"), zero, (16, 16, 3, 3))


@pytest.mark.parametrize("model", [signed_and_ragged, with_zero(0), with_zero(3)])
def test_records_of_what_tvm_makes_of_a_conv_are_used_and_nothing_saturates(model):
    net = graphs.Net()
    mod, params = net.finish(model(net))
    log = conv_records(conv_tasks(mod, params))
    plan = gt.tune(mod, params, TARGET, log, budget=0)
    (kernel,) = [layer.kernel for layer in plan.layers if layer.kernel]
    assert (kernel.source, kernel.config.kernel) == ("record", "conv2d_NCHWc_int8.x86")
    builds = plan.build(mod, params), load_backend().build_untuned(mod, params, plan.target_here())
    assert all("pmaddubsw" in built.lib.get_source("asm") for built in builds)
    if load_toolchain().target(TARGET).native:
        inputs, expected = untuned_numbers(mod, params)
        assert all(np.array_equal(run_built(built, inputs), expected) for built in builds)
