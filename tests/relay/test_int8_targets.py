"""Our int8 kernels and TVM's own build for every x86 target, those with VNNI too."""

import pytest
from tvm import relay

import tvm_graph_tuner_ext as gt
from tests.support import relay_graphs as graphs
from tests.support.checks import assert_untuned_numbers
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.relay import context

VNNI = "llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake"


def quantized(net):
    weight = relay.const(net.rng.randint(-4, 4, (16, 16, 3, 3)).astype("int8"))
    grids = map(relay.const, (3, 0, 0.1, 0.1))
    attrs = dict(kernel_size=(3, 3), channels=16)
    return net.finish(relay.qnn.op.conv2d(graphs.data(dtype="uint8"), weight, *grids, **attrs))


def dense(net):
    x = relay.var("x", shape=(4, 32), dtype="uint8")
    weight = net.param((16, 32), "w", -4, 4, "int8")
    return net.finish(relay.nn.dense(x, weight, out_dtype="int32"))


MODELS = {"conv": graphs.int8, "qnn": lambda: quantized(graphs.Net())}
MODELS["dense"] = lambda: dense(graphs.Net())


@pytest.mark.parametrize("name", MODELS)
def test_it_builds_for_vnni_and_is_right_here(name):
    model = MODELS[name]()
    plan = gt.tune(*model, VNNI, budget=0)
    untuned = load_backend().build_untuned(*model, plan.target_here())
    tuned = plan.build(*model)
    assert "vpdpbusd" in untuned.lib.get_source("asm")
    assert "vpdpbusd" in tuned.lib.get_source("asm")
    assert_untuned_numbers(gt.tune(*model, budget=0), *model)


@pytest.mark.usefixtures("templates_only")
def test_code_that_llvm_rejects_is_an_error_and_no_abort(monkeypatch, tmp_path):
    monkeypatch.setattr(context, "lowering_passes", list)
    model = graphs.int8()
    with pytest.raises(gt.TunerError, match="cannot compile.*died"):
        gt.tune(*model, VNNI, budget=0, output=tmp_path)
    with pytest.raises(gt.TunerError, match="cannot compile.*died"):
        gt.tune(*model, VNNI, budget=0).build(*model)
