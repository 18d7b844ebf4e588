"""Folding weights with numpy leaves TVM's own build as it was."""

import numpy as np
import tvm
from tvm import relay

from tvm_graph_tuner_ext.backends.relay.context import offline, pass_context
from tvm_graph_tuner_ext.backends.relay.folding import QuickFolding
from tvm_graph_tuner_ext.backends.relay.walk import dag_of, op_name


def network():
    rng = np.random.default_rng(0)

    def weight(*shape):
        return relay.const(rng.uniform(0.5, 1, shape).astype("float32"))

    x = relay.var("x", shape=(1, 4, 6, 6))
    y = relay.nn.conv2d(x, weight(16, 4, 3, 3), channels=16, kernel_size=3)
    y = relay.nn.batch_norm(y, *(weight(16) for _ in range(4)))[0]
    return tvm.IRModule.from_expr(relay.nn.dense(relay.nn.batch_flatten(y), weight(8, 256)))


def test_the_module_is_the_one_that_tvm_alone_makes():
    def optimised(folds):
        with offline(), pass_context(folds=folds):
            return relay.optimize(network(), "llvm")[0]["main"]

    tvm.ir.assert_structural_equal(optimised(True), optimised(False))


def test_packing_is_folded_unless_it_pads():
    weight = relay.const(np.ones((6, 4), "float32"))
    packed = [relay.layout_transform(weight, "NC", layout) for layout in ("NC2n", "NC4n")]
    module = tvm.IRModule.from_expr(relay.Tuple(packed))
    QuickFolding().run_before_pass(module, relay.transform.FoldConstant().info)
    assert [op_name(node) for node in dag_of(module["main"]) if op_name(node)] == [
        "layout_transform"
    ]
    assert module["main"].body[0].data.shape == (3, 4, 2)
