"""A Graph made by hand compiles, and every op of the table means the same under both TVMs."""

import numpy as np
import pytest
from scipy import special

import tvm_graph_tuner_ext as gt
from tests.support.checks import assert_close, run_built
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.graph import Graph
from tvm_graph_tuner_ext.graph.layouts import to_layout
from tvm_graph_tuner_ext.graph.ops import (
    OPS,
    SHUFFLE,
    composites,
    elementwise,
    open_sizes,
    quantized,
)
from tvm_graph_tuner_ext.graph.ops.dynamic import PROGRAM_ONLY
from tvm_graph_tuner_ext.graph.strided import Strided
from tvm_graph_tuner_ext.rewrites import simplify

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 0.9, (2, 1, 8, 4, 6)).astype("float32")
INTEGERS = RNG.integers(-20, 20, 9).astype("int32")
SHIFTS = RNG.integers(1, 5, 9).astype("int32")
WEIGHT = RNG.normal(size=(4, 8, 1, 1)).astype("float32")
WINDOWS = X.reshape(1, 8, 2, 2, 3, 2)
SHUFFLED = X.reshape(1, 2, 4, 4, 6).swapaxes(1, 2).reshape(X.shape)
SQUARES = sum(np.pad(X**2, [(0, 0), (1, 1), (0, 0), (0, 0)])[:, i : i + 8] for i in range(3))
HALVES = dict(pool_size=(2, 2), strides=(2, 2))
NEAREST = dict(method="nearest_neighbor", coordinate_transformation_mode="asymmetric")
OF_TWO_FLOATS = "subtract multiply maximum minimum power mod"
OF_TWO_INTEGERS = """add divide mod floor_mod floor_divide left_shift right_shift bitwise_and
    bitwise_or bitwise_xor equal not_equal less less_equal greater greater_equal"""

# An op, its inputs and attributes, and the result where the table has no numpy rule.
CASES = [
    ("cast", [X * 9], dict(dtype="int32"), None),
    ("clip", [X], dict(a_min=0.3, a_max=0.6), None),
    ("round_even", [np.arange(-6, 6, dtype="float32") / 2], {}, None),
    ("where", [X > Y, X, Y], {}, None),
    ("acosh", [X + 1], {}, None),
    ("logical_not", [X > Y], {}, None),
    ("bitwise_not", [INTEGERS], {}, None),
    *((f"logical_{name}", [X > Y, X > 0.5], {}, None) for name in ("and", "or", "xor")),
    *((name, [X, Y], {}, None) for name in OF_TWO_FLOATS.split()),
    *((name, [INTEGERS, SHIFTS], {}, None) for name in OF_TWO_INTEGERS.split()),
    ("reshape", [X], dict(newshape=(8, 24)), None),
    ("broadcast_to", [X], dict(shape=(2, 8, 4, 6)), None),
    ("transpose", [X], dict(axes=(3, 0, 2, 1)), None),
    ("concatenate", [X, Y], dict(axis=2), None),
    ("split", [X], dict(indices_or_sections=(1, 5), axis=1), None),
    ("strided_slice", [X], dict(begin=(1,), end=(6,), strides=(2,), axes=(3,)), None),
    ("take", [X, INTEGERS], dict(axis=1), None),
    *((name, [X], dict(axis=(1, 3)), None) for name in ("sum", "mean", "max", "min", "prod")),
    *((name, [X], dict(axis=2), None) for name in ("cumsum", "cumprod")),
    ("nn.pad", [SHIFTS], dict(pad_width=((1, 2),), pad_value=7.0), np.r_[7, SHIFTS, 7, 7]),
    (
        "scatter_elements",
        [np.zeros(5, "int32"), SHIFTS, INTEGERS],
        dict(reduction="add"),
        np.bincount(SHIFTS, INTEGERS, 5),
    ),
    ("argsort", [SHIFTS], dict(is_ascend=False), np.argsort(-SHIFTS, kind="stable")),
    ("nn.softmax", [X], dict(axis=1), special.softmax(X, 1)),
    ("nn.log_softmax", [X], {}, special.log_softmax(X, -1)),
    ("nn.dense", [X[0, 0], Y[0, 0]], {}, X[0, 0] @ Y[0, 0].T),
    ("matmul", [X[0], Y[0].swapaxes(1, 2)], {}, X[0] @ Y[0].swapaxes(1, 2)),
    ("nn.conv2d", [X, WEIGHT], {}, np.einsum("nchw,ocij->nohw", X, WEIGHT)),
    ("nn.max_pool2d", [X], HALVES, WINDOWS.max((3, 5))),
    ("nn.avg_pool2d", [X], HALVES, WINDOWS.mean((3, 5))),
    ("nn.global_avg_pool2d", [X], {}, X.mean((2, 3), keepdims=True)),
    ("image.resize2d", [X], dict(size=(8, 6), **NEAREST), X.repeat(2, 2)),
    ("nn.lrn", [X], dict(size=3, alpha=0.5), X / (2 + SQUARES / 6) ** 0.75),
    ("layout_transform", [X], dict(src_layout="NCHW", dst_layout="NCHW4c"), to_layout(X, "NCHW4c")),
    (SHUFFLE, [X], dict(groups=2), SHUFFLED),
    (
        SHUFFLE,
        [to_layout(X, "NCHW4c")],
        dict(groups=2, layout="NCHW4c"),
        to_layout(SHUFFLED, "NCHW4c"),
    ),
]
ROWS = X.reshape(2, 96)
NORMED = ((ROWS.T - ROWS.mean(1)) / np.sqrt(ROWS.var(1) + 0.1)).T
FLAT = Strided.whole(192)
SQUARE = Strided.whole(128)
TURNED = FLAT.transposed((8, 4, 6), (0, 2, 1))
MASK = np.array([np.inf, -1, np.inf, np.inf], "float32")
SCORES = np.where(MASK > 0, 2 * X[0] @ Y[0].swapaxes(1, 2), MASK)
MASKED = dict(sizes=(8, 4, 6, 4, 6), steps=("fill",), zeros_for_nan=True)
MASKED["views"] = FLAT, TURNED, FLAT, Strided.whole(1), Strided(4, 0, ((32, 0), (4, 1))), FLAT
# What rewrites recognise, and emitters spell out again.
COMPOSITES = [
    (composites.NORM, [ROWS], dict(epsilon=0.1), NORMED),
    (composites.GROUP_NORM, [X], dict(groups=2, epsilon=0.1), NORMED.reshape(X.shape)),
    (
        composites.DEPTH_TO_SPACE,
        [X],
        dict(block=(1, 2), corner=(0, 1), size=(4, 9)),
        np.stack([X[:, :4], X[:, 4:]], 4).reshape(1, 4, 4, 12)[..., 1:10],
    ),
    (
        composites.PRODUCT,
        [X.ravel(), Y.ravel()],
        dict(sizes=(8, 4, 6, 4), views=(FLAT, TURNED, SQUARE.transposed((4, 8, 4), (1, 0, 2)))),
        (X[0] @ Y[0].swapaxes(1, 2)).swapaxes(0, 1).ravel(),
    ),
    (
        composites.ATTENTION,
        [X.ravel(), Y.ravel(), Y.ravel(), np.full(1, 2, "float32"), MASK],
        MASKED,
        (special.softmax(SCORES, 2) @ Y[0]).ravel(),
    ),
]
COMPOSITES += [(composites.CHOICE, [X, Y, -X, Y], dict(test="less"), np.where(X < Y, -X, Y))]
ROW_PLACES = np.array([[[2], [0], [2]]])
COMPOSITES += [
    (composites.TOP, [X[0]], dict(count=2, largest=True), np.argsort(-X[0], 1)[:, :2]),
    (
        composites.SCATTER,
        [X[0, :1], ROW_PLACES, Y[0, :1, :3]],
        {},
        np.stack([Y[0, 0, 1], X[0, 0, 1], Y[0, 0, 2], X[0, 0, 3]])[None],
    ),
]
BYTES = (X * 280).astype("uint8")
SIGNED = (WEIGHT * 50).clip(-128, 127).astype("int8")
ZERO = np.array([200], "int32")
COMPOSITES += [
    (
        quantized.INTEGER_CONV,
        [BYTES, SIGNED, ZERO],
        {},
        np.einsum("nchw,ocij->nohw", BYTES - ZERO, SIGNED),
    ),
    (
        quantized.INTEGER_DENSE,
        [BYTES.reshape(24, 8), SIGNED[..., 0, 0], ZERO],
        {},
        (BYTES.reshape(24, 8) - ZERO) @ SIGNED[..., 0, 0].T,
    ),
    (quantized.INTEGER_POOL, [BYTES], HALVES, BYTES.reshape(WINDOWS.shape).mean((3, 5))),
    (quantized.AFFINE, [BYTES, X, Y], {}, BYTES * X + Y),
    (
        quantized.QUANTIZE,
        [np.float32([-200, 0.5, 1.5, 200])],
        dict(dtype="int8"),
        [-128, 0, 2, 127],
    ),
]
COMPOSITES += [
    (
        quantized.WIDEN,
        [np.uint8([[0x21, 0xF0]]), np.float32([[2, 3]]), np.float32([[1, 8]])],
        dict(bits=4, block=2, columns=3),
        [[0, 2, -24]],
    )
]
CASES += [(composites.GELU, [X], {}, None)]
CASES += [
    (spec.name, [X], {}, None)
    for spec in elementwise.OPS
    if spec.shape and spec.name not in [case[0] for case in CASES]
]
FOR_OPEN_SIZES = [
    (open_sizes.SIZES, [], dict(sizes=(3, 5)), [3, 5]),
    (open_sizes.ARANGE, [], dict(count=3), [0, 1, 2]),
    (open_sizes.STRETCH, [X], dict(shape=(2, 8, 4, 6)), np.concatenate([X, X])),
]
BRANCH = ("if", [np.array(False), X, Y], {}, Y)


def by_hand(cases):
    graph = Graph()
    inputs = {}
    expected = []
    for op, arrays, attrs, result in cases:
        values = []
        for array in arrays:
            inputs[name := f"x{len(inputs)}"] = np.asarray(array, order="C")
            values.append(graph.add_input(name, (array.shape, str(array.dtype))))
        outputs = graph.add(op, *values, **attrs)
        graph.outputs += outputs
        dtype = graph.values[outputs[0]].dtype
        if result is None:
            expected += OPS[op].evaluate(arrays, graph.nodes[-1].attrs, dtype)
        else:
            expected.append(np.asarray(result, dtype))
    return graph, inputs, expected


def test_every_op_that_can_be_made_has_a_case():
    assert {case[0] for case in [*CASES, *COMPOSITES, *FOR_OPEN_SIZES, BRANCH]} == {
        op for op in OPS if OPS[op].shape and op not in PROGRAM_ONLY
    }


@pytest.mark.parametrize(
    "cases", [CASES + COMPOSITES + FOR_OPEN_SIZES, [BRANCH]], ids=["flat", "branch"]
)
def test_a_graph_made_by_hand_compiles(cases):
    graph, inputs, expected = by_hand(cases)
    backend = load_backend()
    info = load_toolchain().target()
    outputs = run_built(backend.build(graph, info), inputs)
    assert [graph.static_type(v) for v in graph.outputs] == [(e.shape, e.dtype) for e in expected]
    assert [output.dtype for output in outputs] == [array.dtype for array in expected]
    assert_close([output * 1.0 for output in outputs], [array * 1.0 for array in expected])


def test_a_written_graph_reads_back_as_itself():
    # On Relax a transform is written as scheduled code, and a blocked shuffle is spelled out.
    graph, *_ = by_hand([case for case in CASES if "4c" not in str(case[2])] + [BRANCH])
    backend = load_backend()
    again = backend.read(backend.write(graph, load_toolchain().target()), {})
    rows = [
        [(node.op, node.attrs) for node in simplify(each).nodes if node.op != "transpose"]
        for each in (graph, again)
    ]
    unlike = {op for (op, a), (_, b) in zip(*rows, strict=True) if a != b}
    assert not unlike


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("nn.rleu", {}, "did you mean 'nn.relu'"),
        ("reshape", {}, "attributes of reshape are newshape"),
        ("nn.relu", {"alpha": 1}, "are none"),
        ("reshape", {"newshape": (7,)}, "cannot be reshaped"),
    ],
)
def test_a_wrong_node_is_refused(op, attrs, message):
    with pytest.raises(gt.TunerError, match=message):
        by_hand([(op, [X], attrs, None)])
