"""Pools of any dimension. A maximum or a mean over a box is one over each axis in turn."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...graph.builder import Tensor
from ..draft import integers
from .indexing import gather_elements, scatter, wrapped
from .reductions import position_of
from .table import NodeView, add_converters, converts
from .windows import Sizes, Window, planar, windows


def _pool(x: Tensor, op: str, axes: Sequence[Window], **attrs: Any) -> Tensor:
    if len(axes) == 2:
        return x.apply(op, pool_size=(axes[0].taps, axes[1].taps), **planar(*axes), **attrs)
    if len(axes) == 1:
        return _pool(x.resized(2, 2, 1), op, [Window(1, 1), *axes], **attrs).resized(2, 3)
    y = _pool(x.resized(1, 3, -1), op, axes[1:], **attrs)
    plane = y.shape[2:]
    y = y.reshape(*x.shape[:3], -1)
    return _pool(y, op, [axes[0], Window(y.shape[3], 1)], **attrs).resized(3, 4, *plane)


def _sum_pool(x: Tensor, axes: Sequence[Window], divisors: Any) -> Tensor:
    mean = _pool(x, "nn.avg_pool2d", axes, count_include_pad=True)
    factor = math.prod(w.taps for w in axes) / divisors
    return mean if np.all(factor == 1) else mean * factor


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
    counts = []
    for w in axes:
        low, high = (-w.before, w.size + w.after) if count_include_pad else (0, w.size)
        counts.append(((w.places >= low) & (w.places < high)).sum(1).clip(1))
    return _sum_pool(x, axes, reduce(np.multiply.outer, counts))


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
    return _sum_pool(abs(x).apply("power", x.like(p)), axes, 1).apply("power", x.like(1 / p))


@converts("MaxPool")
def _max_pool(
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
    places = []
    for i, w in enumerate(axes):
        # A tap in the padding repeats the nearest that is not, so it changes no answer.
        inside = (w.places >= 0) & (w.places < w.size)
        low = np.where(inside, w.places, w.size - 1).min(1, keepdims=True)
        high = np.where(inside, w.places, 0).max(1, keepdims=True)
        shape = [1] * 2 * count
        shape[i], shape[count + i] = w.places.shape
        places.append(np.minimum(np.maximum(w.places, low), high).reshape(shape))
    read, named = (
        np.ravel_multi_index(places, sizes, order=way).reshape(math.prod(y.shape[2:]), -1)
        for way in ("C", order)
    )
    taps = x.reshape(-1, math.prod(sizes)).take(read, 1)
    tap = position_of(y.reshape(*taps.shape[:2], 1), taps, 2)
    within = gather_elements(tap.like(named), tap.moveaxis(0, 2).resized(1, 3, -1), 1).transpose(
        1, 0
    )
    return (within + np.arange(taps.shape[0])[:, None] * math.prod(sizes)).reshape(*y.shape)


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
    blank = x.like(np.zeros(integers(output_shape) if output_shape else (*x.shape[:2], *sizes)))
    return scatter(blank, wrapped(indices, blank.size), x)


def global_average_pool(x: Tensor) -> Tensor:
    return x.reduce("mean", range(2, x.rank))


def _global_lp_pool(x: Tensor, p: int) -> Tensor:
    total = abs(x).apply("power", x.like(p)).reduce("sum", range(2, x.rank))
    return total.apply("power", x.like(1 / p))


add_converters(
    {
        "GlobalAveragePool": global_average_pool,
        "GlobalMaxPool": lambda x: _pool(x, "nn.max_pool2d", windows(x.shape[2:], x.shape[2:])),
        "GlobalLpPool": _global_lp_pool,
    }
)
