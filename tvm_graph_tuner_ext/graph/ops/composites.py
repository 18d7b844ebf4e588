"""Ops that rewrites recognise for a kernel to run. Without one they are spelled out again."""

import math
from collections.abc import Sequence

import numpy as np

from ..layouts import PLAIN, Shape
from ..strided import Strided
from .elementwise import broadcast_type
from .spec import ELEMENTWISE, REQUIRED, Attrs, TensorType, unchanged
from .spelled import Term, spelled

GELU = "nn.gelu"
CHOICE = "graph_tuner.choice"
NORM = "graph_tuner.norm"
GROUP_NORM = "graph_tuner.group_norm"
DEPTH_TO_SPACE = "graph_tuner.depth_to_space"
PRODUCT = "graph_tuner.product"
ATTENTION = "graph_tuner.attention"
TOP = "graph_tuner.top"
SCATTER = "graph_tuner.scatter"


def _gelu(x: Term) -> Term:
    erf = x.apply("multiply", 0.5**0.5).apply("erf")
    return x.apply("multiply", erf.apply("multiply", 0.5).apply("add", 0.5))


def _gelu_of_array(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


def _choice(x: Term, y: Term, yes: Term, no: Term, test: str) -> Term:
    return x.apply(test, y).apply("where", yes, no)


def _norm(x: Term, epsilon: float, centred: bool) -> Term:
    last = dict(axis=(len(x.type.shape) - 1,), keepdims=True)
    x = x.apply("subtract", x.apply("mean", **last)) if centred else x
    squares = x.apply("multiply", x).apply("mean", **last)
    return x.apply("multiply", squares.apply("add", epsilon).apply("rsqrt"))


def _group_norm(x: Term, groups: int, epsilon: float, layout: str) -> Term:
    shape = x.type.shape
    rows = x.reshape(shape[0], groups, math.prod(shape[1:]) // groups)
    return _norm(rows, epsilon, True).reshape(*shape)


def _spread_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    images, channels = types[0].shape[:2]
    return types[0]._replace(shape=(images, channels // math.prod(attrs["block"]), *attrs["size"]))


def _depth_to_space(x: Term, block: Shape, corner: Shape, size: Shape, layout: str) -> Term:
    (n, depth, h, w), (down, across) = x.type.shape, block
    c = depth // (down * across)
    x = x.reshape(n, down, across, c, h, w).apply("transpose", axes=(0, 3, 4, 1, 5, 2))
    ends = tuple(start + length for start, length in zip(corner, size))
    crop = dict(begin=corner, end=ends, strides=(1, 1), axes=(2, 3))
    return x.reshape(n, c, h * down, w * across).apply("strided_slice", **crop)


def _sums_of(dtype: str) -> str:
    return "int32" if dtype == "int16" else dtype


def _flat_result(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    if [type_.shape for type_ in types] != [(view.size,) for view in attrs["views"][:-1]]:
        raise ValueError("each must be flat, and as long as its view says")
    return TensorType((attrs["views"][-1].size,), _sums_of(types[0].dtype))


def _product(x: Term, y: Term, sizes: Shape, views: Sequence[Strided]) -> Term:
    batch, _, depth, columns = sizes
    y = y.through(views[1], (batch, depth, columns))
    x = x.through(views[0], sizes[:3])
    return x.apply("matmul", y, out_dtype=_sums_of(x.type.dtype)).into(views[2])


def _attention(
    *inputs: Term,
    sizes: Shape,
    views: Sequence[Strided],
    steps: Sequence[str],
    zeros_for_nan: bool,
) -> Term:
    batch, queries, depth, keys, columns = sizes
    shapes = [sizes[:3], (batch, depth, keys), (batch, keys, columns), (1, 1, 1)]
    shapes += [(batch, queries, keys)] * len(steps)
    q, k, v, scale, *operands = (x.through(*at) for x, at in zip(inputs, zip(views, shapes)))
    scores = q.apply("matmul", k).apply("multiply", scale)
    for step, x in zip(steps, operands):
        kept = x.apply("equal", math.inf)
        scores = kept.apply("where", scores, x) if step == "fill" else scores.apply(step, x)
    shares = scores.apply("nn.softmax", axis=2)
    if zeros_for_nan:
        shares = shares.apply("isnan").apply("where", np.zeros((), "float32"), shares)
    return shares.apply("matmul", v).into(views[-1])


def _top_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    batch, _, columns = types[0].shape
    return TensorType((batch, attrs["count"], columns), attrs["dtype"])


def _top(x: Term, count: int, largest: bool, dtype: str) -> Term:
    places = x.apply("argsort", axis=1, is_ascend=not largest, dtype=dtype)
    return places.apply("strided_slice", begin=(0,), end=(count,), strides=(1,), axes=(1,))


def _scatter(x: Term, indices: Term, updates: Term, way: str) -> Term:
    places = indices.apply("broadcast_to", shape=updates.type.shape)
    return x.apply("scatter_elements", places, updates, axis=1, reduction=way)


_STACKS = {"sizes": REQUIRED, "views": REQUIRED}

OPS = [
    spelled(GELU, unchanged, {}, _gelu, relax=None, role=ELEMENTWISE, numpy=_gelu_of_array),
    # A `where` with its test, "less" or "less_equal", so that no booleans lie between them.
    spelled(CHOICE, broadcast_type, {"test": REQUIRED}, _choice, role=ELEMENTWISE),
    # Over the last axis, with no scale or shift. An RMS norm is not centred.
    spelled(NORM, unchanged, {"epsilon": REQUIRED, "centred": True}, _norm),
    spelled(
        GROUP_NORM,
        unchanged,
        {"groups": REQUIRED, "epsilon": REQUIRED, "layout": PLAIN},
        _group_norm,
    ),
    # The attributes of the rest are those of their Workloads.
    spelled(
        DEPTH_TO_SPACE,
        _spread_type,
        {"block": REQUIRED, "corner": (0, 0), "size": REQUIRED, "layout": PLAIN},
        _depth_to_space,
    ),
    spelled(TOP, _top_type, {"count": REQUIRED, "largest": False, "dtype": "int64"}, _top),
    spelled(SCATTER, unchanged, {"way": "update"}, _scatter),
    spelled(PRODUCT, _flat_result, _STACKS, _product),
    # Its inputs are queries, keys, values, a scale, and an operand for each step.
    spelled(ATTENTION, _flat_result, {**_STACKS, "steps": (), "zeros_for_nan": False}, _attention),
]
