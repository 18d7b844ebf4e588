"""Imports must mean what ONNX means."""

import numpy as np
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, inputs_of, run_built


def test_reductions_whose_axes_are_an_input(tmp_path):
    ops = ["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp"]
    nodes = [helper.make_node(op, ["image", "axes"], [op]) for op in ops]
    nodes.append(helper.make_node("Concat", ops, ["y"], axis=1))
    axes = numpy_helper.from_array(np.array([-1, -2]), "axes")
    path = onnx_nets.save(tmp_path / "net.onnx", nodes, [axes], opset=18)
    model = gt.load_model(path)
    inputs = inputs_of(*model)
    built = gt.tune(*model, budget=0).build(*model)
    assert_close(run_built(built, inputs), onnx_nets.reference(path, inputs))
