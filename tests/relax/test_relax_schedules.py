"""Ops with no kernel of ours give TVM's own numbers, in vectors and on all threads."""

import pytest
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax import op

from tests.support.checks import assert_close, inputs_of, run_built
from tests.support.relax_dialect import Function, var
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.relax.schedules import DefaultSchedules
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain

IMAGE = var("image", (1, 16, 32, 32))
ROWS = var("rows", (4, 64, 96))
GAMMA = var("gamma", (96,))
KERNEL = var("kernel", (16, 16, 3, 3))
HEADS = op.reshape(ROWS, (1, 64, 4, 96))

OPS = {
    "elementwise": op.where(op.less(ROWS, GAMMA), op.nn.gelu_tanh(ROWS + GAMMA), op.exp(ROWS)),
    "mask": op.logical_and(op.less(ROWS, GAMMA), op.greater(ROWS, -GAMMA)),
    "transpose": op.permute_dims(ROWS, (1, 2, 0)),
    "concat": op.concat([IMAGE, op.nn.relu(IMAGE)], 1),
    "split": op.split(ROWS, 2, 1),
    "take": op.take(ROWS, op.astype(op.abs(GAMMA) * relax.const(60.0), "int64"), 1),
    "resize": op.image.resize2d(IMAGE, (48, 64)),
    "pad": op.nn.pad(IMAGE, (0, 0, 0, 0, 2, 2, 0, 0), "reflect"),
    "row_sum": op.sum(ROWS, 2),
    "column_max": op.max(ROWS, 1),
    "argmax": op.argmax(ROWS, 2),
    "softmax": op.nn.softmax(ROWS),
    "layer_norm": op.nn.layer_norm(ROWS, GAMMA, GAMMA, -1),
    "matmul": op.nn.relu(op.matmul(op.permute_dims(ROWS, (0, 2, 1)), ROWS)),
    "attention": op.nn.attention(HEADS, HEADS, HEADS),
    "conv_transpose": op.nn.conv2d_transpose(IMAGE, KERNEL, 2, 1, 1),
    "float64_conv": op.nn.conv2d(*(op.astype(x, "float64") for x in (IMAGE, KERNEL)), padding=1),
    "dilated_pool": op.nn.max_pool2d(IMAGE, 3, padding=2, dilation=2),
}


def module_of(expr):
    function = Function(relax.analysis.free_vars(expr), expr)
    return relax.transform.ConvertToDataflow(1)(tvm.IRModule({"main": function}))


def stages(function):
    """The steps and the kinds of loop around each innermost block."""
    sch = s_tir.Schedule(function)
    blocks = []
    tvm_ffi.structural_walk(function.body, (s_tir.SBlock, blocks.append))
    for block in (block for block in blocks if block.iter_vars):
        steps = 1
        kinds = set()
        for loop in map(sch.get, sch.get_loops(sch.get_sblock(block.name_hint))):
            steps = steps * loop.extent.value
            kinds = kinds | {loop.kind}
        yield block.name_hint, steps, kinds


def assert_same_numbers(mod, scheduled):
    info = load_toolchain().target()
    inputs = inputs_of(mod, {})
    outputs = run_built(relax.build(scheduled, load_toolchain().tvm_target(info)), inputs)
    references = run_built(load_backend().build_untuned(mod, {}, info), inputs)
    assert_close(*([x.astype("float64") for x in row] for row in (outputs, references)))


@pytest.mark.parametrize("name", OPS)
def test_no_large_loop_is_left_naive(name):
    mod = module_of(OPS[name])
    scheduled = DefaultSchedules()(mod)
    functions = [f for f in scheduled.functions.values() if isinstance(f, tirx.PrimFunc)]
    large = [stage for f in functions for stage in stages(f) if stage[1] >= 1 << 13]
    assert large
    for stage, _, kinds in large:
        assert {tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED} <= kinds, stage
    assert_same_numbers(mod, scheduled)


def test_awkward_sizes_and_ops_that_cannot_be_scheduled():
    x = var("x", (37, 1, 53))
    results = [op.sum(x), op.variance(x, 2), op.nn.softmax(x, 0), op.cumsum(x, 2), op.sort(x)]
    mod = module_of(relax.Tuple([*results, op.nn.rms_norm(x, var("w", (53,))), op.sum(x, 1)]))
    assert_same_numbers(mod, DefaultSchedules()(mod))


def test_a_reduction_after_a_single_number_and_a_copy_of_stored_booleans():
    masks = op.broadcast_to(op.reshape(op.less(ROWS, GAMMA), (4, 1, 64, 96)), (4, 2, 64, 96))
    mod = module_of(relax.Tuple([op.std(ROWS), masks]))
    assert_same_numbers(mod, DefaultSchedules()(mod))


@pytest.mark.parametrize(
    "expr, parts",
    [
        (op.concat([ROWS, op.strided_slice(ROWS, [2], [0], [7]), op.exp(ROWS)], 2), [96, 7, 96]),
        (op.nn.pad(ROWS, (0, 0, 1, 1, 3, 5)), [3, 96, 5]),
    ],
)
def test_a_row_whose_parts_end_inside_vectors_is_a_plain_loop_for_each(expr, parts):
    scheduled = DefaultSchedules()(mod := module_of(expr))
    loops = []
    (function,) = (f for f in scheduled.functions.values() if isinstance(f, tirx.PrimFunc))
    tvm_ffi.structural_walk(function.body, (tirx.For, loops.append))
    assert [x.extent.value for x in loops if x.kind == tirx.ForKind.SERIAL][-3:] == parts
    assert any(x.kind == tirx.ForKind.PARALLEL for x in loops)
    assert_same_numbers(mod, scheduled)


def test_a_chain_of_elementwise_ops_is_one_loop():
    scheduled = DefaultSchedules()(module_of(op.nn.relu(op.tanh(ROWS + GAMMA) * ROWS)))
    (function,) = (f for f in scheduled.functions.values() if isinstance(f, tirx.PrimFunc))
    assert len(list(stages(function))) == 1
