"""Each kernel is compiled once, and its object file kept."""

import shutil

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tests.both.test_neon import conv
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.codegen import objects
from tvm_graph_tuner_ext.core import kept
from tvm_graph_tuner_ext.core.kept import cache_folder
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel
from tvm_graph_tuner_ext.measure import kernels
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.measure.jobs import Site
from tvm_graph_tuner_ext.measure.worker import Worker


def build(folder, seed=0):
    file = onnx_nets.conv_net(folder / "net.onnx", (16,) * 5, seed=seed)
    return gt.tune(file, budget=0, output=folder / "out", threads=1)


def test_like_layers_share_an_object_and_new_weights_compile_nothing(tmp_path, monkeypatch):
    distinct = {(x.workload, x.kernel.config) for x in build(tmp_path).layers if x.kernel}
    assert len(kept.kept_files("objects")) == len(distinct) < 5
    monkeypatch.setattr(load_backend(), "write_kernels", lambda *_: 1 / 0)
    assert build(tmp_path, seed=1).check.error < 1e-4
    shutil.rmtree(cache_folder() / "objects")
    with pytest.raises(gt.TunerError, match="cannot compile.*division by zero"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("batch", "width", "calls"),
    [(1, 32, ["conv2d"] * 2), (1, 16, ["conv2d"] * 2), (2, 32, ["concat"])],
)
def test_a_concats_parts_are_called_one_by_one_where_they_are_adjacent(
    batch, width, calls, tmp_path
):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(n, 8, 3, 3)).astype("float32") for n in (16, width)]
    nodes = [helper.make_node("Conv", ["image", w], [f"c{w}"], pads=[1] * 4) for w in "ab"]
    nodes.append(helper.make_node("Concat", ["ca", "cb"], ["both"], axis=1))
    nodes.append(helper.make_node("GlobalMaxPool", ["both"], ["top"]))
    arrays = map(numpy_helper.from_array, weights, "ab")
    file = onnx_nets.save(tmp_path / "net.onnx", nodes, arrays, batch)
    plan = gt.tune(file, budget=0, output=tmp_path / "out", threads=1)
    assert not plan.untuned and plan.check.error < 1e-4
    model = gt.load(tmp_path / "out")
    trace = model.trace({"image": np.ones(*model.inputs["image"])})
    assert [call.name for call in trace if call.name in ("conv2d", "concat")] == calls


def test_a_damaged_object_is_compiled_again(tmp_path):
    build(tmp_path)
    first, second, *_ = kept.kept_files("objects")
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes()[:-8] + bytes(8))
    plan = build(tmp_path)
    assert not plan.untuned and plan.check.error < 1e-4


@pytest.mark.parametrize("source", ["graph/strided.py", "kernels/emit/gemm.py", "core/targets.py"])
def test_a_change_to_the_source_renames_every_object(source, tmp_path, monkeypatch):
    info = load_toolchain().target()
    w = conv(8, 4, 8)
    kernel = Kernel(Task(w), proposals(w, "NHWC", "NHWC", Cpu(8, 16, 1))[0])
    before = objects.symbol_of(load_backend(), [kernel], info)
    package = shutil.copytree(kept._PACKAGE, tmp_path / "package")
    monkeypatch.setattr(kept, "_PACKAGE", package)
    monkeypatch.setattr(kept, "source_digest", kept.source_digest.__wrapped__)
    assert objects.symbol_of(load_backend(), [kernel], info) == before
    (package / source).write_text("changed")
    assert objects.symbol_of(load_backend(), [kernel], info) != before


def test_only_the_newest_are_kept_and_none_need_be(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_KEPT", 1)
    build(tmp_path)
    assert len(kept.kept_files("objects")) == 1
    shutil.rmtree(cache_folder() / "objects")
    (cache_folder() / "objects").write_text("in the way")
    assert build(tmp_path).check.error < 1e-4


@pytest.mark.parametrize("hopeless, fewest, most", [(0.005, 2, 2), (np.inf, 4, 99)])
def test_a_hopeless_trial_stops_early(hopeless, fewest, most, monkeypatch):
    info = load_toolchain().target()
    w = conv(8, 4, 8)
    runs = []
    kernel = Kernel(Task(w), proposals(w, "NHWC", "NHWC", Cpu(info.lanes, info.registers, 1))[0])
    monkeypatch.setattr(kernels, "_call_overhead", lambda count: 0.0)
    monkeypatch.setattr(kernels, "_time", lambda *_: runs.append(1) or 0.01)
    stage = kernels.kernel_job(kernel, False, 1 << 20, hopeless).run
    assert stage.function(Site(info), *stage.arguments) == 0.01 and fewest <= len(runs) <= most


def test_no_worker_is_started_once_the_time_is_up(monkeypatch):
    monkeypatch.setattr(Worker, "launch", lambda _: pytest.fail("a worker was started"))
    with ThisMachine(load_toolchain().target(), 1) as device:
        configs = proposals(w := conv(8, 4, 8), "NHWC", "NHWC", device.cpu)
        batch = [Kernel(Task(w), config) for config in configs]
        assert batch and not list(device.time_kernels(batch, False, deadline=0))
