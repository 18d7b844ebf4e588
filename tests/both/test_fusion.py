"""What is timed and priced is what is built: one fusion group, and one copy of a packed weight."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_model, read_network
from tvm_graph_tuner_ext.codegen.lowering import lower
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.arguments import pack_weight, packing_of
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Candidate, Config, Cpu
from tvm_graph_tuner_ext.planning.problem import LayoutProblem

CPU = Cpu(8, 16, 1)
RNG = np.random.default_rng(0)
SUM_OF_CONVS = """net (float[1,16,8,8] x) => (float[1,16,8,8] y) {
    a = Conv(x, u)  b = Conv(x, v)  sum = Add(a, b)  y = Relu(sum) }"""


@pytest.fixture
def sum_of_convs(tmp_path):
    weights = {name: RNG.normal(size=(16, 16, 1, 1)) for name in "uv"}
    return read_model(onnx_nets.saved(tmp_path, SUM_OF_CONVS, **weights))


def kernels_in(graph):
    return [k for node in graph.nodes if node.op == "kernel" for k in node.attrs["kernels"]]


@pytest.mark.parametrize("layouts", [("NCHW", "NCHW8c"), ("NCHW8c", "NCHW")])
def test_a_sum_stays_in_the_kernel_that_was_timed_with_it(sum_of_convs, layouts):
    """Where the first conv writes the output's layout, the sum would save a transform there."""
    net, _ = read_network(sum_of_convs, None, ())
    candidates = {
        i: [Candidate(proposals(net.ops[i].workload, "NCHW", layout, CPU)[0], 1.0, "measured")]
        for i, layout in zip(sorted(net.groups), layouts, strict=True)
    }
    problem = LayoutProblem.of(net, candidates, CPU)
    choice, _ = problem.solve(dict.fromkeys(problem.transforms, 1.0))
    built = [kernel.task for kernel in kernels_in(lower(net, choice, CPU, load_backend().evaluate))]
    assert built == [net.groups[i].task for i in sorted(net.groups)]
    assert [len(task.epilogue) for task in built] == [0, 2]


def test_a_plan_names_each_ops_kernel_and_cannot_be_changed(sum_of_convs):
    net, _ = read_network(sum_of_convs, None, ())
    problem = LayoutProblem.of(net, {i: [own_kernel(net.ops[i].workload)] for i in net.groups}, CPU)
    prices = dict.fromkeys(problem.transforms, (1.0, "given"))
    solved = problem.solve(dict.fromkeys(prices, 1.0))
    plan = gt.Plan.of(net, solved, {}, prices, "llvm", CPU)
    assert [layer.fused_into for layer in plan.layers] == [None, None, 1, 1]
    assert plan.fitted(sum_of_convs) is plan
    with pytest.raises(FrozenInstanceError):
        plan.cost = 0.0

    moved = replace(plan, layers=(*plan.layers[:3], replace(plan.layers[3], layout="NHWC")))
    with pytest.raises(gt.TunerError, match="layer 3 .* fuses into a kernel of another layout"):
        moved.fitted(sum_of_convs)


def own_kernel(workload):
    return Candidate(proposals(workload, "NCHW", "NCHW8c", CPU)[0], 1.0, "measured")


def dense_config(name, **changes):
    knobs = dict(lanes=8, vectors=2, pixels=1, unroll=8, chunks=1, splits=1, gather=0) | changes
    return Config(name, MATRIX, MATRIX, tuple(knobs.items()))


def test_kernels_for_one_row_and_for_many_read_the_same_packed_weight():
    one = Workload("dense", (1, 96), 64), dense_config("direct_streaming")
    many = Workload("dense", (40, 96), 64), dense_config("direct", pixels=6, unroll=16, chunks=2)
    weight = RNG.normal(size=(64, 96)).astype("float32")
    assert packing_of(*one) == packing_of(*many)
    np.testing.assert_array_equal(pack_weight(*one, weight), pack_weight(*many, weight))
    assert packing_of(*one) != packing_of(one[0], dense_config("direct", vectors=4))
