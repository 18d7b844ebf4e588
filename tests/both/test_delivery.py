"""What is delivered when a plan fails its check, and what the user is told of it."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends import libraries
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core import kept
from tvm_graph_tuner_ext.pipeline import job
from tvm_graph_tuner_ext.verify import layers, untuned
from tvm_graph_tuner_ext.verify.apart import outputs_of

IMAGE = np.random.default_rng(0).normal(size=(1, 8, 12, 12)).astype("float32")


def double_weights(monkeypatch, chosen):
    """From now on, in each lowered graph, the constants that `chosen` gives for it."""

    def write(graph, *others, real=libraries.write_tuned):
        for value in list(chosen(graph)):
            weight = graph.constants[value]()
            graph.constants[value] = lambda weight=weight: weight * np.float32(2)
        return real(graph, *others)

    for module in job, layers:
        monkeypatch.setattr(module, "write_tuned", write)


def spoil(monkeypatch, is_at_fault):
    def weights(graph):
        nodes = (node for node in graph.nodes if node.op == "kernel")
        return (node.inputs[1] for node in nodes if is_at_fault(node.attrs["kernels"][0]))

    double_weights(monkeypatch, weights)


def spoil_every_plan(monkeypatch):
    def weights(graph):
        return (value for value, load in graph.constants.items() if load().size > 100)

    double_weights(monkeypatch, weights)


def assert_computes(folder, file):
    (expected,) = onnx_nets.reference(file, {"image": IMAGE})
    (output,) = gt.load(folder)(image=IMAGE).values()
    np.testing.assert_allclose(output, expected, atol=1e-4)


def families(plan):
    convs = (layer for layer in plan.layers if layer.workload and layer.workload.has_weight)
    return [layer.kernel and layer.kernel.config.kernel for layer in convs]


def test_only_the_winograd_layer_at_fault_steps_back(tmp_path, monkeypatch):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (64, 64, 96, 64))
    before = families(gt.tune(file, budget=0, threads=1))
    assert before[1:] == ["winograd"] * 3
    spoil(monkeypatch, lambda k: (k.config.kernel, k.task.workload.channels) == ("winograd", 96))
    with pytest.warns(gt.TunerWarning, match=r"stepped back: 1 from Winograd.*'c2' \(Conv\)"):
        plan = gt.tune(file, budget=0, output=tmp_path, threads=1)
    assert families(plan) == [*before[:2], "direct", before[3]] and not plan.untuned
    assert gt.Plan.load(tmp_path / "plan.json") == plan
    assert_computes(tmp_path, file)


def test_only_the_layer_at_fault_takes_its_plain_form(tmp_path, monkeypatch):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (4, 6, 4))
    spoil(monkeypatch, lambda k: (k.task.workload.op, k.task.workload.channels) == ("conv2d", 6))
    with pytest.warns(gt.TunerWarning, match="stepped back: 1 to TVM's plain form"):
        plan = gt.tune(file, budget=0, output=tmp_path, threads=1)
    assert [bool(name) for name in families(plan)] == [True, False, True] and not plan.untuned
    assert_computes(tmp_path, file)


def test_the_untuned_model_is_delivered_with_its_own_time(tmp_path, monkeypatch, run):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (4, 4))
    spoil_every_plan(monkeypatch)
    status, printed = run("tune", file, "-o", tmp_path, "--budget", 0, "--json")
    result = json.loads(printed)
    plan = gt.Plan.load(tmp_path / "plan.json")
    assert not status and result["untuned"] and not result["optimal"]
    assert result["cost"] == result["timing"]["untuned"] > 0 and result["timing"]["tuned"] is None
    time = f"{plan.timing.untuned * 1e3:.3f} ms"
    first, *others = str(plan).splitlines()
    assert f"UNTUNED model ({time})" in first and "'c0' (Conv)" in first
    page = (tmp_path / "report.html").read_text()
    assert time in page and "ptim" not in page + "".join(others)
    assert not any(layer.kernel for layer in plan.layers)
    assert_computes(tmp_path, file)


def test_a_damaged_untuned_build_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(untuned, "_WORTH_KEEPING", 0)
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (4,))
    model = gt.load_model(file)
    info = load_toolchain().target()
    graph = load_backend().read(*model)
    untuned.build_untuned_library(model, graph, info, tmp_path / "first.so")
    (place,) = kept.kept_files("untuned")
    whole = place.read_bytes()
    for damaged in whole[:-1000], whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:]:
        place.write_bytes(damaged)
        assert not kept.fetch("untuned", place.stem, tmp_path / "second.so")
    untuned.build_untuned_library(model, graph, info, tmp_path / "second.so")
    (output,) = outputs_of(tmp_path / "second.so", {"image": IMAGE})
    np.testing.assert_allclose(output, *onnx_nets.reference(file, {"image": IMAGE}), atol=1e-4)
    assert kept.fetch("untuned", place.stem, tmp_path / "third.so")


def test_a_temporary_folder_that_runs_no_code_is_named(tmp_path, monkeypatch):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (4,))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(gt.TunerError, match="^the temporary folder .* noexec.*set TMPDIR"):
        gt.tune(file, budget=0, output=tmp_path)


def test_a_temporary_folder_that_fills_up_is_named(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = onnx_nets.conv_net(tmp_path / "net.onnx", (4,))
    monkeypatch.setattr(libraries, "start", fail)
    with pytest.raises(gt.TunerError, match="^the temporary folder .* is full; set TMPDIR"):
        gt.tune(file, budget=0, output=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(gt.TunerError, match="^the temporary folder .* is full"):
        gt.tune(file, budget=0, output=tmp_path)


def test_a_file_that_is_newer_than_onnx_is_not_blamed(tmp_path):
    text = "net (float[2] x) => (float[2] y) { y = OpOfTheFuture(x) }"
    file = onnx_nets.saved(tmp_path, text, onnx.defs.onnx_opset_version() + 1)
    with pytest.raises(gt.TunerError, match=f"onnx {onnx.__version__}") as error:
        gt.tune(file, budget=0)
    assert "export" not in str(error.value).split(";")[0]
