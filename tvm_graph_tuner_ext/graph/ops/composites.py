"""Ops that rewrites recognise for a kernel to run. Without one they are spelled out again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.layouts import PLAIN, Shape
from ...core.strided import Strided
from .spec import ELEMENTWISE, REQUIRED, Attrs, OpCall, OpSpec, TensorType, unchanged

GELU = "nn.gelu"
NORM = "graph_tuner.norm"
GROUP_NORM = "graph_tuner.group_norm"
DEPTH_TO_SPACE = "graph_tuner.depth_to_space"
PRODUCT = "graph_tuner.product"
ATTENTION = "graph_tuner.attention"


@dataclass(frozen=True)
class _Term:
    """An expression of either IR, on which the table's other ops can be called."""

    ir: str
    call: OpCall
    expr: Any
    type: TensorType

    def apply(self, op: str, *others: "_Term | float | np.ndarray", **attrs: Any) -> "_Term":
        from . import OPS

        spec, terms = OPS[op], [self, *map(self._term, others)]
        assert spec.shape is not None
        attrs, types = {**spec.attrs, **attrs}, [term.type for term in terms]
        (type_,) = [t for t in [spec.shape(types, attrs)] if isinstance(t, TensorType)]
        if self.ir == "relax":
            attrs = {name: None if value == "" else value for name, value in attrs.items()}
        call = self.call._replace(inputs=[term.expr for term in terms], types=types, attrs=attrs)
        return _Term(self.ir, self.call, spec.emit(self.ir, call), type_)

    def _term(self, value: "_Term | float | np.ndarray") -> "_Term":
        if isinstance(value, _Term):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, self.type.dtype)
        dtype = str(array.dtype)
        expr = getattr(self.call.tvm, self.ir).const(array, dtype)
        return _Term(self.ir, self.call, expr, TensorType(array.shape, dtype))

    def reshape(self, *shape: int) -> "_Term":
        return self.apply("reshape", newshape=shape)

    def through(self, view: Strided, shape: Shape) -> "_Term":
        if view.is_whole:
            return self.reshape(*shape)
        return self.apply("take", view.indices(shape)).apply("broadcast_to", shape=shape)

    def into(self, view: Strided) -> "_Term":
        flat = self.reshape(view.size)
        return (
            flat if view.is_whole else flat.apply("take", np.argsort(view.indices(flat.type.shape)))
        )


def _spelled(
    name: str, shape: Any, attrs: Attrs, spell: Callable[..., _Term], **rest: Any
) -> OpSpec:
    def emitter(ir: str) -> Callable[[OpCall], Any]:
        return lambda c: spell(*(_Term(ir, c, *x) for x in zip(c.inputs, c.types)), **c.attrs).expr

    return OpSpec(
        name, shape, attrs, **{"relay": emitter("relay"), "relax": emitter("relax"), **rest}
    )


def _gelu(x: _Term) -> _Term:
    erf = x.apply("multiply", 0.5**0.5).apply("erf")
    return x.apply("multiply", erf.apply("multiply", 0.5).apply("add", 0.5))


def _gelu_of_array(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


def _norm(x: _Term, epsilon: float, centred: bool) -> _Term:
    last = dict(axis=(len(x.type.shape) - 1,), keepdims=True)
    x = x.apply("subtract", x.apply("mean", **last)) if centred else x
    squares = x.apply("multiply", x).apply("mean", **last)
    return x.apply("multiply", squares.apply("add", epsilon).apply("rsqrt"))


def _group_norm(x: _Term, groups: int, epsilon: float, layout: str) -> _Term:
    shape = x.type.shape
    rows = x.reshape(shape[0], groups, math.prod(shape[1:]) // groups)
    return _norm(rows, epsilon, True).reshape(*shape)


def _spread_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    images, channels = types[0].shape[:2]
    return types[0]._replace(shape=(images, channels // math.prod(attrs["block"]), *attrs["size"]))


def _depth_to_space(x: _Term, block: Shape, corner: Shape, size: Shape, layout: str) -> _Term:
    (n, depth, h, w), (down, across) = x.type.shape, block
    c = depth // (down * across)
    x = x.reshape(n, down, across, c, h, w).apply("transpose", axes=(0, 3, 4, 1, 5, 2))
    ends = tuple(start + length for start, length in zip(corner, size))
    crop = dict(begin=corner, end=ends, strides=(1, 1), axes=(2, 3))
    return x.reshape(n, c, h * down, w * across).apply("strided_slice", **crop)


def _flat_result(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    if [type_.shape for type_ in types] != [(view.size,) for view in attrs["views"][:-1]]:
        raise ValueError("each must be flat, and as long as its view says")
    return types[0]._replace(shape=(attrs["views"][-1].size,))


def _product(x: _Term, y: _Term, sizes: Shape, views: Sequence[Strided]) -> _Term:
    batch, _, depth, columns = sizes
    y = y.through(views[1], (batch, depth, columns))
    return x.through(views[0], sizes[:3]).apply("matmul", y).into(views[2])


def _attention(
    *inputs: _Term,
    sizes: Shape,
    views: Sequence[Strided],
    steps: Sequence[str],
    zeros_for_nan: bool,
) -> _Term:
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


_STACKS = {"sizes": REQUIRED, "views": REQUIRED}

OPS = [
    _spelled(GELU, unchanged, {}, _gelu, relax=None, role=ELEMENTWISE, numpy=_gelu_of_array),
    # Over the last axis, with no scale or shift. An RMS norm is not centred.
    _spelled(NORM, unchanged, {"epsilon": REQUIRED, "centred": True}, _norm),
    _spelled(
        GROUP_NORM,
        unchanged,
        {"groups": REQUIRED, "epsilon": REQUIRED, "layout": PLAIN},
        _group_norm,
    ),
    # The attributes of the rest are those of their Workloads.
    _spelled(
        DEPTH_TO_SPACE,
        _spread_type,
        {"block": REQUIRED, "corner": (0, 0), "size": REQUIRED, "layout": PLAIN},
        _depth_to_space,
    ),
    _spelled(PRODUCT, _flat_result, _STACKS, _product),
    # Its inputs are queries, keys, values, a scale, and an operand for each step.
    _spelled(ATTENTION, _flat_result, {**_STACKS, "steps": (), "zeros_for_nan": False}, _attention),
]
