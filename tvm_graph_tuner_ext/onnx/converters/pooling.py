"""Pools of any dimension. A maximum or a mean over a box is one over each axis in turn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.builder import Tensor, where
from ...graph.sizes import is_open
from ..draft import sizes_in
from .indexing import gather_elements, scatter, wrapped
from .reductions import position_of
from .table import NodeView, add_converters, converts
from .windows import Sizes, Window, planar, windows


def _pool(x: Tensor, op: str, axes: Sequence[Window], **attrs: Any) -> Tensor:
    if len(axes) == 2:
        return x.apply(op, pool_size=(axes[0].taps, axes[1].taps), **planar(*axes), **attrs)
    if len(axes) == 1:
        return _pool(x.resized(2, 2, 1), op, [Window(1, 1), *axes], **attrs).resized(2, 3)
    y = _pool(x.resized(1, 3, math.prod(x.shape[1:3])), op, axes[1:], **attrs)
    plane = y.shape[2:]
    y = y.reshape(*x.shape[:3], -1)
    return _pool(y, op, [axes[0], Window(y.shape[3], 1)], **attrs).resized(3, 4, *plane)


def _sum_pool(x: Tensor, axes: Sequence[Window], divisors: Tensor) -> Tensor:
    mean = _pool(x, "nn.avg_pool2d", axes, count_include_pad=True)
    factor = math.prod(w.taps for w in axes) / divisors.astype("float64")
    is_needless = factor.array is not None and np.all(factor.array == 1)
    return mean if is_needless else mean * factor.astype(x.dtype)


def _places(x: Tensor, w: Window) -> Tensor:
    """`w.places`, where sizes may be open."""
    starts = x.builder.arange(w.outputs) * w.stride - w.before
    return starts.along(0, 2) + np.arange(w.taps) * w.dilation


@converts("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    axes = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded = any(w.before or w.after for w in axes)
    if not (count_include_pad and padded) and all(w.dilation == 1 for w in axes):
        return _pool(x, "nn.avg_pool2d", axes)
    if count_include_pad and is_open(x.shape[2:]) and not any(w.overhang for w in axes):
        return _pool(x, "nn.avg_pool2d", axes, count_include_pad=True)
    divisors = x.builder.constant(1, "int64")
    for axis, w in enumerate(axes, 2):
        low, high = (-w.before, w.size + w.after) if count_include_pad else (0, w.size)
        places = _places(x, w)
        counts = ((places >= low) & (places < high)).astype("int64").reduce("sum", [1], False)
        divisors *= counts.maximum(1).along(axis, x.rank)
    return _sum_pool(x, axes, divisors)


@converts("LpPool")
def _lp_pool(
    x: Tensor,
    p: int,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Tensor:
    axes = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _sum_pool(abs(x).apply("power", x.like(p)), axes, x.like(1)).apply(
        "power", x.like(1 / p)
    )


@converts("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    *,
    node: NodeView,
) -> list[Tensor]:
    axes = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _pool(x, "nn.max_pool2d", axes)
    return (
        [y, _winners(x, y, axes, "F" if storage_order else "C")] if any(node.outputs[1:]) else [y]
    )


def _winners(x: Tensor, y: Tensor, axes: Sequence[Window], order: Any) -> Tensor:
    """Where each maximum lies in the flattened input."""
    sizes = x.shape[2:]
    count = len(axes)
    read = named = x.builder.constant(0, "int64")
    for i, w in enumerate(axes):
        # A tap in the padding repeats the nearest that is not, so it changes no answer.
        places = _places(x, w)
        inside = (places >= 0) & (places < w.size)
        low = where(inside, places, w.size - 1).reduce("min", [1])
        high = where(inside, places, 0).reduce("max", [1])
        shape = [1] * 2 * count
        shape[i], shape[count + i] = places.shape
        places = places.maximum(low).minimum(high).reshape(*shape)
        read += places * math.prod(sizes[i + 1 :])
        named += places * math.prod(sizes[i + 1 :] if order == "C" else sizes[:i])
    outputs = math.prod(y.shape[2:])
    planes = math.prod(x.shape[:2])
    read, named = (each.reshape(outputs, math.prod(w.taps for w in axes)) for each in (read, named))
    taps = x.reshape(planes, math.prod(sizes)).take(read, 1)
    tap = position_of(y.reshape(planes, outputs, 1), taps, 2)
    within = gather_elements(named, tap.reshape(planes, outputs).transpose(1, 0), 1).transpose(1, 0)
    return (within + (x.builder.arange(planes) * math.prod(sizes)).along(0, 2)).reshape(*y.shape)


@converts("MaxUnpool")
def _max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    pads: Sizes = None,
) -> Tensor:
    axes = windows(x.shape[2:], kernel_shape, strides, None, pads)
    sizes = [(w.size - 1) * w.stride + w.taps - w.before - w.after for w in axes]
    blank = x.builder.full(sizes_in(output_shape or (*x.shape[:2], *sizes)), 0, x.dtype)
    return scatter(blank, wrapped(indices, blank.size), x)


def global_average_pool(x: Tensor) -> Tensor:
    return x.reduce("mean", range(2, x.rank))


def _global_max_pool(x: Tensor) -> Tensor:
    if is_open(x.shape[2:]) and x.rank != 4:
        return x.reduce("max", range(2, x.rank))
    return _pool(x, "nn.max_pool2d", windows(x.shape[2:], x.shape[2:]))


def _global_lp_pool(x: Tensor, p: int) -> Tensor:
    total = abs(x).apply("power", x.like(p)).reduce("sum", range(2, x.rank))
    return total.apply("power", x.like(1 / p))


add_converters(
    {
        "GlobalAveragePool": global_average_pool,
        "GlobalMaxPool": _global_max_pool,
        "GlobalLpPool": _global_lp_pool,
    }
)
