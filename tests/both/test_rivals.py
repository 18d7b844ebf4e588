"""Rival kernels run inside a real Program, and leave its results as they were."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_model
from tvm_graph_tuner_ext.codegen.objects import linker_name
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.spec import Kernel
from tvm_graph_tuner_ext.measure import rivals
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.measure.jobs import Site
from tvm_graph_tuner_ext.measure.models import example_inputs
from tvm_graph_tuner_ext.planning.problem import chosen_groups
from tvm_graph_tuner_ext.runtime.model import Library


def tuned(file, folder):
    plan = gt.tune(file, budget=0, threads=2, output=folder)
    _, net = plan.with_network(read_model(file))
    groups = chosen_groups(net, plan.choice).items()
    return plan, [Kernel(group.task, plan.layers[i].kernel.config) for i, group in groups]


def others_for(kernel, cpu):
    """One of each family, whose weights differ in size, and one that writes another layout."""
    own = kernel.config
    found = space.proposals(kernel.task.workload, own.in_layout, own.out_layout, cpu)
    return [
        *{c.kernel: c for c in reversed(found) if c != own}.values(),
        replace(own, out_layout="NHWC"),
    ]


@pytest.mark.parametrize("batch", [1, "n"])
def test_rivals_are_timed_and_change_no_result(batch, tmp_path):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (32, 32), batch)
    plan, (_, kernel) = tuned(file, tmp_path)
    others = others_for(kernel, plan.cpu)
    inputs = example_inputs(at(plan.inputs, {"n": 3}))
    with ThisMachine(plan.target_here(), 2) as device:
        program = rivals.RunningProgram(device, tmp_path / "model.so", [inputs])
        assert program.calls(kernel) and not program.calls(Kernel(kernel.task, others[0]))
        times = program.race({kernel: others}, math.inf)
    assert not times.failures and times.own[kernel].each == times.own[kernel].total > 0
    assert [k.config for k, ratio in times.ratios.items() if 0 < ratio < math.inf] == others

    site = Site(plan.target_here())
    host = rivals._Host(Library(tmp_path / "model.so"))
    code = rivals._loaded(site, [Kernel(kernel.task, config) for config in others], tmp_path)
    host.lend_threads(code)
    call = host.symbols.index(linker_name(load_backend(), [kernel], site.info))
    expected = host(inputs)
    for config in others:
        table = (rivals._RivalEntry * len(host.symbols))()
        rival = rivals._Rival(site, code, kernel, config, [call])
        table[call] = rival.entries[call]
        host._set_rivals(table)
        np.testing.assert_equal(host(inputs), expected)
        assert table[call].calls == 1 and table[call].seconds > 0


def test_a_kernel_counts_for_each_step_of_its_loop_and_not_in_a_branch_that_is_not_taken(tmp_path):
    text = """g (float[8, 64] x, bool c) => (float[8, 64] y, z) <int64 n = {5}, bool yes = {1}> {
        y = Loop <body = b (int64 i, bool go, float[8, 64] a) => (on, float[8, 64] b) {
            b = MatMul(a, w)  on = Identity(go) }> (n, yes, x)
        z = If <then_branch = t () => (r) { r = MatMul(x, u) },
                else_branch = e () => (r) { m = MatMul(x, v)  r = Relu(m) }> (c) }"""
    shapes = dict(w=(64, 64), u=(64, 32), v=(64, 32))
    weights = {name: np.full(shape, 0.01, "float32") for name, shape in shapes.items()}
    plan, kernels = tuned(onnx_nets.saved(tmp_path, text, **weights), tmp_path / "out")
    inputs = dict(x=np.ones((8, 64), "float32"), c=np.array(True))
    with ThisMachine(plan.target_here(), 2) as device:
        program = rivals.RunningProgram(device, tmp_path / "out/model.so", [inputs])
        own = program.race({kernel: [] for kernel in kernels}, math.inf).own
    calls = {
        (k.task.workload.channels, bool(k.task.epilogue)): t.total / t.each for k, t in own.items()
    }
    assert len(kernels) == 3 and calls == {(64, False): pytest.approx(5), (32, False): 1}
