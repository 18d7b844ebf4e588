"""Reductions, scans, softmax and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph.builder import Tensor, concat, where
from ...graph.sizes import is_open, larger
from ..draft import Unsupported, draft_of, integers
from .movement import flatten
from .table import NodeView, add_converters, choose, converts

Axes = Sequence[int]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return x.reduce("sum", axes)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.is_float:
        return x.reduce("mean", axes)
    return _sum(x, axes) / larger(math.prod(x.shape[axis] for axis in axes), 1)


def _extreme(op: str) -> Callable[[Tensor, Axes], Tensor]:
    def extreme(x: Tensor, axes: Axes) -> Tensor:
        if x.dtype == "bool":
            return extreme(x.astype("uint8"), axes) > 0
        if x.array is None:
            return x.reduce(op, axes)
        low, high = (
            (-np.inf, np.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        start = low if op == "max" else high
        return x.like(getattr(np, op)(x.array, tuple(axes), keepdims=True, initial=start))

    return extreme


largest = _extreme("max")
least = _extreme("min")


def _on_floats(function: Callable[[Tensor, Axes], Tensor]) -> Callable[[Tensor, Axes], Tensor]:
    return lambda x, axes: function(x if x.is_float else x.astype("float64"), axes).astype(x.dtype)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    top = largest(x, axes)
    top = where(top.apply("isfinite"), top, 0)
    return _sum((x - top).apply("exp"), axes).apply("log") + top


def _reduction(function: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor,
        axes: Tensor | Axes | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        along = [x.axis(axis) for axis in integers(axes or ())]
        along = along if along or noop_with_empty_axes else list(range(x.rank))
        result = function(x, along)
        return result.reshape(
            *(n for i, n in enumerate(result.shape) if keepdims or i not in along)
        )

    return convert


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": _sum,
    "Mean": _mean,
    "Max": largest,
    "Min": least,
    "Prod": lambda x, axes: x.reduce("prod", axes),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "L1": lambda x, axes: _sum(x if x.dtype.startswith("u") else abs(x), axes),
    "L2": _on_floats(lambda x, axes: _sum(x * x, axes).apply("sqrt")),
    "LogSum": _on_floats(lambda x, axes: _sum(x, axes).apply("log")),
    "LogSumExp": _on_floats(_log_sum_exp),
}
add_converters({f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()})


def position_of(best: Tensor, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where along an axis `x` first, or last, equals `best`. The axis stays, with one element."""
    size = x.shape[axis]
    if is_open(size):
        draft_of(x).require_at_least(size, 1)
    places = x.builder.arange(size).along(axis, x.rank)
    found = where(x.equals(best), places, 0 if last else size - 1)
    return found.reduce("max" if last else "min", [axis])


def _best_place(op: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where the "max" or the "min" is. As in ONNX Runtime, NaN neither wins nor is beaten."""
    if not x.is_float:
        return position_of(_extreme(op)(x, [axis]), x, axis, last)
    numbers = where(x.apply("isnan"), -np.inf if op == "max" else np.inf, x)
    found = position_of(_extreme(op)(numbers, [axis]), x, axis, last)
    return where(x.slice(axis, 0, 1).apply("isnan"), 0, found)


def _position(op: str) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axis = x.axis(axis)
        found = _best_place(op, x, axis, bool(select_last_index))
        return found if keepdims else found.resized(axis, axis + 1)

    return convert


def _scan(op: str, start: int) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
        along = x.axis(*integers(axis))
        step = -1 if reverse else 1
        x = x.slice(along, None, None, step)
        if exclusive:
            first = x.builder.full((*x.shape[:along], 1, *x.shape[along + 1 :]), start, x.dtype)
            x = concat([first, x], along).slice(along, 0, x.shape[along])
        return x.apply(op, axis=along).slice(along, None, None, step)

    return convert


def _hardmax(x: Tensor, axis: int) -> Tensor:
    found = _best_place("max", x, axis)
    is_found = found.equals(x.builder.arange(x.shape[axis]).along(axis, x.rank))
    return (is_found & ~x.apply("isnan")).astype(x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    return x.apply("nn.softmax", axis=axis)


def over_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, opset: int
) -> Tensor:
    axis = x.axis(axis)
    if opset >= 13 or x.shape[axis + 1 :].count(1) == x.rank - axis - 1:
        return function(x, axis)
    return function(flatten(x, axis), 1).reshape(*x.shape)  # it took all the later axes too


def _over_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis, node: over_axis(function, x, axis, node.opset)


add_converters(
    {
        "ArgMax": _position("max"),
        "ArgMin": _position("min"),
        "CumSum": _scan("cumsum", 0),
        "CumProd": _scan("cumprod", 1),
        "Softmax": _over_axis(softmax),
        "LogSoftmax": _over_axis(lambda x, axis: x.apply("nn.log_softmax", axis=axis)),
        "Hardmax": _over_axis(_hardmax),
    }
)


def _standardised(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised tensor, its mean, and the inverse of the deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    factor = (_mean(centred * centred, axes) + epsilon).apply("rsqrt")
    return centred * factor, mean, factor


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """The tensor in at least the precision that the statistics are asked in."""
    return x.astype("float64") if stash_type == 11 else x


@converts("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    node: NodeView,
) -> list[Tensor]:
    if node.opset < 14 and any(node.outputs[1:]):
        raise Unsupported("it gives training statistics", "export the model in inference mode")
    running = [mean, variance]
    if training_mode:
        others = [0, *range(2, x.rank)]
        centred = x - (mean := _mean(x, others))
        variance = _mean(centred * centred, others)
        pairs = zip(running, (mean, variance))
        running = [a * momentum + b.reshape(-1).astype(a.dtype) * (1 - momentum) for a, b in pairs]
    scale, bias, mean, variance = (
        (v.along(1, x.rank) if spatial else v).astype(x.dtype)
        for v in (scale, bias, mean, variance)
    )
    factor = scale * (variance + epsilon).apply("rsqrt")
    return [x * factor + (bias - mean * factor), *running]


@converts("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    y, _, _ = _standardised(x, range(2, x.rank), epsilon)
    return y * scale.along(1, x.rank) + bias.along(1, x.rank)


@converts("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    groups = _stashed(x, stash_type).reshape(x.shape[0], num_groups, -1)
    y = _standardised(groups, [2], epsilon)[0].astype(x.dtype).reshape(*x.shape)
    # Before opset 21 there was one number for each group.
    channels = np.arange(x.shape[1]) // (x.shape[1] // scale.size)
    scale, bias = (v.take(channels, 0).along(1, x.rank) for v in (scale, bias))
    return y * scale + bias


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Tensor]:
    y, *statistics = _standardised(_stashed(x, stash_type), range(x.axis(axis), x.rank), epsilon)
    y = y.astype(x.dtype) * scale
    return [
        y + bias if bias else y,
        *(s.astype("float32").declaring("float32") for s in statistics),
    ]


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float, stash_type: int) -> Tensor:
    x = _stashed(x, stash_type)
    factor = (_mean(x * x, range(x.axis(axis), x.rank)) + epsilon).apply("rsqrt")
    return ((x * factor).astype(scale.dtype) * scale).declaring(scale.declared)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, axes: Axes, epsilon: float = 1e-9) -> Tensor:
    centred = x - _mean(x, axes)
    return centred / (_mean(centred * centred, axes).apply("sqrt") + epsilon)


@converts("LpNormalization")
def _lp_norm(x: Tensor, axis: int, p: int) -> Tensor:
    norm: Any = choose("p", p, {1: _REDUCTIONS["L1"], 2: _REDUCTIONS["L2"]})(x, [axis])
    return where(norm.equals(0), 0, x / norm)


@converts("LRN")
def _lrn(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if x.rank == 4 and size % 2 and x.dtype == "float32":
        return x.apply("nn.lrn", size=size, alpha=alpha, beta=beta, bias=bias)
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)]
    near = (x * x).pad(widths).take(np.add.outer(np.arange(x.shape[1]), np.arange(size)), 1)
    squares = near.reduce("sum", [2], keepdims=False)
    return x / (squares * (alpha / size) + bias).apply("power", x.like(beta))
