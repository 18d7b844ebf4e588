"""Convs and transposed convs of any dimension, each as one conv2d, which has kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.builder import Tensor, concat
from ...graph.ops.movement import Places
from ...graph.phases import are_alike, phases_of
from ...graph.sizes import Undecided, ceil_div, is_open, larger
from ..draft import integers
from .indexing import scatter
from .table import converts
from .windows import Sizes, Window, planar, split_padding, windows


def _correlate(x: Tensor, weight: Tensor, axes: list[Window], groups: int, dtype: str) -> Tensor:
    if groups > 1 and is_open(weight.shape[0]):
        raise Undecided(weight.shape[0])
    if len(axes) == 2:
        return x.apply("nn.conv2d", weight, groups=groups, out_dtype=dtype, **planar(*axes))
    if len(axes) == 1:
        row = x.resized(2, 2, 1), weight.resized(2, 2, 1), [Window(1, 1), *axes]
        return _correlate(*row, groups, dtype).resized(2, 3)
    # The first axis's outputs join the batch, and its taps the channels.
    first = axes[0]
    widths = [(0, 0)] * x.rank
    widths[2] = first.before, first.after
    starts = (x.builder.arange(first.outputs) * first.stride).along(0, 2)
    taps = x.pad(widths).take(starts + np.arange(first.taps) * first.dilation, 2).moveaxis(2, 1)
    taps = taps.resized(0, 4, x.shape[0] * first.outputs, x.shape[1] * first.taps)
    y = _correlate(taps, weight.resized(1, 3, -1), axes[1:], groups, dtype)
    return y.resized(0, 1, x.shape[0], first.outputs).moveaxis(1, 2)


def _check_kernel(weight: Tensor, kernel_shape: Sizes) -> None:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(f"its kernel_shape {kernel_shape} is not that of its weight")


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    axes = windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    y = _correlate(x, weight, axes, group, "" if x.is_float else "int32")
    return y + bias.along(1, y.rank) if bias else y


def _phases(weight: Tensor, axes: Sequence[Window], groups: int) -> Tensor:
    """The weight of a conv whose output channels are each output's phases of the stride."""
    for axis, w in enumerate(axes, 2):
        places = np.arange(w.taps).reshape(-1, w.stride).T[:, ::-1]  # each phase's, last first
        weight = weight.take(places.ravel(), axis)
    split = [
        size for w, total in zip(axes, weight.shape[2:]) for size in (w.stride, total // w.stride)
    ]
    weight = weight.reshape(groups, -1, weight.shape[1], *split)
    weight = weight.transpose(0, 2, *range(3, weight.rank, 2), 1, *range(4, weight.rank, 2))
    return weight.resized(0, 2 + len(axes), -1)


def _phases_together(
    x: Tensor, weight: Tensor, bias: Any, axes: list[Window], groups: int, wanted: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """A transposed conv as images, channels, and each axis's positions and then its phases.

    With it comes how many of each axis's first positions are left out, as no output lies there.
    """
    kernel = _phases(weight, axes, groups)
    outputs = weight.shape[1] * groups
    count = len(axes)
    skipped = [min(w.before // w.stride, taps - 1) for w, taps in zip(axes, kernel.shape[2:])]
    inner = [
        Window(
            w.size,
            taps,
            1,
            1,
            taps - 1 - skip,
            larger(ceil_div(w.before + n, w.stride) - w.size, 0),
        )
        for w, taps, skip, n in zip(axes, kernel.shape[2:], skipped, wanted)
    ]
    y = _correlate(x, kernel, inner, groups, "")
    if bias:
        phases = math.prod(w.stride for w in axes)
        y += bias.take(np.arange(outputs).repeat(phases), 0).along(1, y.rank)
    y = y.resized(1, 2, outputs, *(w.stride for w in axes))
    order = (2 + i + side for i in range(count) for side in (count, 0))
    return y.transpose(0, 1, *order), skipped


def _phases_apart(
    x: Tensor, weight: Tensor, bias: Any, axes: list[Window], groups: int, wanted: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """The same, from a conv for each phase."""
    outputs = weight.shape[1] * groups
    count = len(axes)
    weight = weight.resized(0, 1, groups, -1).moveaxis(2, 1).resized(0, 2, outputs)
    found = [
        phases_of(w.size, w.taps, w.stride, w.dilation, w.before + size)
        for w, size in zip(axes, wanted)
    ]
    rows, plane = zip(*found)
    parts = []
    for phases in itertools.product(*rows):
        part = x.builder.full((x.shape[0], outputs, *plane), 0, x.dtype)
        if all(phase.taps for phase in phases):
            kernel = weight
            inner = []
            for axis, (w, (taps, *geometry)) in enumerate(zip(axes, phases), 2):
                kernel = kernel.take(np.array(taps), axis)
                inner.append(Window(w.size, len(taps), 1, *geometry))
            part = _correlate(x, kernel, inner, groups, "")
        parts.append(part + bias.along(1, x.rank) if bias else part)
    y = concat(parts, 1).resized(1, 2, *(w.stride for w in axes), outputs)
    order = (axis for i in range(count) for axis in (count + 2 + i, 1 + i))
    return y.transpose(0, count + 1, *order), [0] * count


@converts("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    count = x.rank - 2
    outputs = weight.shape[1] * group
    axes = windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * count
    whole = [(w.size - 1) * w.stride + w.span + more for w, more in zip(axes, extra, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-count:] if output_shape else [w.size * w.stride for w in axes]
        # An output larger than the taps reach grows at its far end.
        totals = [larger(size - want, 0) for size, want in zip(whole, wanted, strict=True)]
        axes = [split_padding(w, total, auto_pad) for w, total in zip(axes, totals)]
    else:
        wanted = [size - w.before - w.after for size, w in zip(whole, axes)]

    alike = all(are_alike(w.taps, w.stride, w.dilation) for w in axes)
    by_phase = _phases_together if alike else _phases_apart
    y, skipped = by_phase(x, weight, bias, axes, group, wanted)
    y = y.reshape(x.shape[0], outputs, *(size * w.stride for size, w in zip(y.shape[2::2], axes)))
    for axis, (w, skip, size) in enumerate(zip(axes, skipped, wanted), 2):
        start = w.before - skip * w.stride
        y = (
            y.cut(axis, Places(start, size))
            if is_open(size)
            else y.slice(axis, start, start + size)
        )
    return y


@converts("Col2Im")
def _columns_to_image(
    x: Tensor,
    image: Tensor,
    block: Tensor,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> Tensor:
    sizes = integers(image)
    axes = windows(sizes, integers(block), strides, dilations, pads)
    offsets = np.zeros((1, 1), "int64")
    inside = np.ones((1, 1), bool)
    for w in axes:  # taps by outputs
        places = w.places.T[None, :, None, :]
        shape = len(offsets) * w.taps, -1
        offsets = (offsets[:, None, :, None] * w.size + places.clip(0, w.size - 1)).reshape(shape)
        inside = (inside[:, None, :, None] & (places >= 0) & (places < w.size)).reshape(shape)
    kept = np.flatnonzero(inside)
    planes = x.reshape(-1, inside.size).take(kept, 1)
    firsts = (x.builder.arange(planes.shape[0]) * math.prod(sizes)).along(0, 2)
    blank = x.builder.full((x.shape[0], x.shape[1] // len(offsets), *sizes), 0, x.dtype)
    return scatter(blank, firsts + offsets.ravel()[kept], planes, "add")
