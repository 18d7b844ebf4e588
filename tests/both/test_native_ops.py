"""TVM's own norms, products and convs run in our kernels too, with the untuned build's numbers."""

from collections import Counter

import numpy as np
import tvm

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support.checks import assert_untuned_numbers

SHAPES = {
    "tokens": (2, 9, 16),
    "image": (2, 8, 5, 6),
    "heads": (2, 9, 4, 16),
    "few": (2, 12, 2, 16),
}
RNG = np.random.default_rng(0)


def weight(*shape):
    return getattr(tvm, IR).const(RNG.normal(size=shape).astype("float32"))


def in_relay():
    from tvm import relay

    nn = relay.nn
    inputs = [relay.var(name, shape=SHAPES[name]) for name in ("tokens", "image")]
    tokens, image = inputs
    rows = relay.reshape(tokens, (18, 16))
    results = [
        nn.layer_norm(tokens, weight(16), weight(16)),
        nn.layer_norm(image, weight(8), weight(8), axis=1, center=False),
        nn.group_norm(image, weight(8), weight(8), 2),
        nn.instance_norm(tokens, weight(9), weight(9)),
        nn.conv1d(tokens, weight(4, 9, 3), strides=2, padding=(1, 2)),
        nn.batch_matmul(tokens, tokens, transpose_a=True, transpose_b=False),
        nn.dense(rows, rows),
        nn.conv2d_transpose(image, weight(8, 4, 3, 4), (2, 3), (1, 0, 0, 2), output_padding=(1, 1)),
    ]
    expected = dict(layer_norm=2, group_norm=2, conv2d=7, depth_to_space=1, matmul=2)
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.Tuple(results))), expected


def in_relax():
    from tvm import relax

    inputs = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in SHAPES.items()]
    tokens, image, heads, few = inputs
    nn = relax.op.nn
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        results = [
            nn.layer_norm(image, weight(5, 6), weight(5, 6), axes=[2, 3]),
            nn.rms_norm(tokens, weight(16), axes=[-1]),
            nn.group_norm(image, weight(8), weight(8), 2, channel_axis=1, axes=[2, 3]),
            nn.conv1d(tokens, weight(4, 9, 3), strides=2, padding=(1, 2)),
            nn.conv1d_transpose(tokens, weight(9, 4, 5), strides=3, padding=(2, 1)),
            nn.attention(heads, heads, heads, weight(2, 4, 9, 9)),
            nn.attention(heads, *[relax.op.repeat(few, 2, 2)] * 2, causal_mask="BottomRight"),
            relax.op.matmul(
                heads, relax.op.permute_dims(relax.op.reshape(tokens, (9, 2, 16)), (0, 2, 1))
            ),
        ]
        builder.emit_func_output(relax.Tuple(results))
    return builder.get(), dict(
        rms_norm=1, group_norm=2, conv2d=4, depth_to_space=1, attention=2, matmul=1
    )


def test_they_have_kernels_and_give_the_same_numbers():
    module, expected = in_relay() if IR == "relay" else in_relax()
    plan = gt.tune(module, budget=0)
    assert Counter(layer.workload.op for layer in plan.layers if layer.kernel) == expected
    assert_untuned_numbers(plan, module, {})


LINES = {"x": (4, 50, 30), "updates": (7, 30)}
PLACES = np.array([[3, 0, 3, 1, 2, 3, 0], [49, 0, 49, 7, 7, 8, 1]])


def along_lines(op, x):
    """What both TVMs spell alike."""
    return [
        op.topk(x, 3, 1, "values"),
        op.topk(x, 2, 0, "indices", dtype="int64"),
        op.sort(x, 1),
        op.argsort(x),
        op.argmax(x, 1),
        op.argmin(x),
        op.cumsum(x),
        op.cumsum(x, 1, "float64", True),
        op.cumprod(x, -1, exclusive=True),
        op.prod(x, [0, 1], keepdims=True),
    ]


def lines_in_relay():
    from tvm import relay

    x, updates = inputs = [relay.var(name, shape=shape) for name, shape in LINES.items()]
    results = [
        *along_lines(relay, x),
        *relay.topk(x, 5, is_ascend=True),
        relay.scatter_nd(x, relay.const(PLACES, "int64"), updates, "add"),
        relay.variance(x, 1, unbiased=True),
        relay.sin(relay.cast(x, "float16")),
    ]
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.Tuple(results))), dict(mean=2)


def lines_in_relax():
    from tvm import relax

    inputs = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in LINES.items()]
    x, updates = inputs
    op = relax.op
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        both = builder.emit(op.topk(x, 5, largest=False))
        results = [
            *along_lines(op, x),
            both[0],
            both[1],
            op.scatter_nd(x, relax.const(PLACES.T, "int64"), updates, "add"),
            op.sin(op.astype(x, "float16")),
        ]
        builder.emit_func_output(relax.Tuple(results))
    return builder.get(), {}


def test_sorts_scans_and_scatters_have_kernels_and_give_the_same_numbers():
    module, more = lines_in_relay() if IR == "relay" else lines_in_relax()
    plan = gt.tune(module, budget=0)
    expected = dict(top=7, cumsum=2, cumprod=1, prod=1, scatter=1, map=1, **more)
    assert Counter(layer.workload.op for layer in plan.layers if layer.kernel) == expected
    inputs = {name: RNG.normal(size=shape).astype("float32") for name, shape in LINES.items()}
    inputs["x"] = inputs["x"].round(1)  # so that there are ties
    assert_untuned_numbers(plan, module, {}, inputs)
