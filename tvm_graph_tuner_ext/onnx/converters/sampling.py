"""Ops that sample an image at places which are themselves tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.builder import Tensor, stack, where
from ...graph.resampling import cubic_weights
from ...graph.sizes import is_open
from .convolution import conv
from .products import matmul
from .table import choose, converts
from .windows import Sizes, windows

# Indices within an axis, or -1 for what lies outside it, and their weights. The last axis of each
# holds the taps.
Taps = tuple[Tensor, Tensor]


def _terms(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Each tap of each place times its weight: the places' axes, the taps, then the channels."""
    rows = images
    weight = x.like(1)
    inside = x.builder.constant(True)
    for i, (size, pair) in enumerate(zip(x.shape[2:], taps)):
        apart = [-1 if j == i else 1 for j in range(len(taps))]
        index, share = (y.resized(y.rank - 1, y.rank, *apart) for y in pair)
        rows = rows if i else rows.resized(rows.rank, rows.rank, *[1] * len(taps))
        rows = rows * size + index.astype("int64").maximum(0)
        weight = weight * share
        inside = inside & (index >= 0)
    places = rows.shape[: -len(taps)]
    pixels = x.moveaxis(1, -1).reshape(-1, x.shape[1]).take(rows.reshape(*places, -1), 0)
    inside, weight = (y.broadcast_to(rows.shape).reshape(*places, -1, 1) for y in (inside, weight))
    return where(inside, pixels, 0) * weight  # a weight of 0 would not cancel a NaN


def _within(index: Tensor, size: int) -> Tensor:
    return where((index >= 0) & (index < size), index, -1)


def _reflected(places: Tensor, low: float, high: Any) -> Tensor:
    """`high` is a number, or a Tensor where the size is open."""
    if high == low:
        return places * 0
    period = 2 * (high - low)
    if isinstance(period, Tensor):
        places = where(period.equals(0), places * 0, places)
        period = period.maximum(1)
    turns = ((places - low) / period + 0.5).apply("floor")
    return abs(places - low - turns * period) + low


def _grid_taps(grid: Tensor, size: int, count: int, padding: str, align_corners: int) -> Taps:
    length = grid.like(size) if is_open(size) else size
    low, high = (0, length - 1) if align_corners else (-0.5, length - 0.5)
    places = (grid + 1) / 2 * (high - low) if align_corners else ((grid + 1) * size - 1) / 2
    places = places.clip(-(2.0**23), 2.0**23)
    if count == 1:
        places = _reflected(places, low, high) if padding == "reflection" else places
        index = places.apply("round_even")
        weight = where(places.apply("isnan"), places, 1)
    else:
        index = places.apply("floor") + np.arange(1 - count // 2, 1 + count // 2)
        distance = abs(index - places)
        weight = (
            1 - distance if count == 2 else where(distance <= 1, *cubic_weights(distance, -0.75))
        )
    if padding == "reflection":
        index = _reflected(index, low, high)
    if padding != "zeros":
        index = index.clip(0, size - 1)
    return _within(index, size), weight.broadcast_to(index.shape)


@converts("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    count = choose(
        "mode", mode, {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
    )
    choose("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    data = x if x.is_float else x.astype("float32")
    columns = (
        grid.astype(data.dtype).reshape(x.shape[0], -1, x.rank - 2).split([1] * (x.rank - 2), 2)
    )
    taps = [
        _grid_taps(column, size, count, padding_mode, align_corners)
        for column, size in zip(columns[::-1], x.shape[2:])
    ]
    images = x.builder.arange(x.shape[0]).along(0, 2)
    y = _terms(data, images, taps).reduce("sum", [2], keepdims=False)
    return y.transpose(0, 2, 1).resized(2, 3, *grid.shape[1:-1]).astype(x.dtype)


@converts("DeformConv")
def _deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> Tensor:
    axes = windows(x.shape[2:], kernel_shape or weight.shape[2:], strides, dilations, pads)
    count = len(axes)
    images = x.shape[0] * offset_group
    plane = offsets.shape[2:]
    moves = offsets.reshape(images, -1, count, math.prod(plane)).unstack(2)
    taps = []
    for i, (w, move) in enumerate(zip(axes, moves)):
        tap = np.indices(weight.shape[2:])[i].reshape(-1, 1) * w.dilation - w.before
        output = x.builder.arange(plane[i]).along(i, count).broadcast_to(plane).reshape(-1)
        places = (move + (output * w.stride + tap).astype(x.dtype)).reshape(images, -1, 1)
        index = places.apply("floor") + np.arange(2)
        # An offset that is not finite points outside the image.
        share = where(places.apply("isfinite"), 1 - abs(index - places), 0)
        taps.append((_within(index, w.size), share))
    numbers = x.builder.arange(images).along(0, 2)
    y = _terms(x.resized(0, 2, images, -1), numbers, taps).reduce("sum", [2], keepdims=False)
    y = (y * mask.reshape(images, -1, 1) if mask else y).transpose(0, 2, 1)
    filters = weight.reshape(weight.shape[0], -1, *[1] * count)
    return conv(y.reshape(x.shape[0], -1, *plane), filters, bias, auto_pad="NOTSET", group=group)


def _bin_taps(
    start: Tensor, length: Tensor, bins: int, ratio: int, size: int
) -> tuple[Taps, Tensor]:
    """Regions by bins by samples by two taps, and how many samples each region's bins have."""
    start = start.reshape(-1, 1, 1)
    width = length.reshape(-1, 1, 1) / bins
    count = width.like(ratio) if ratio > 0 else width.apply("ceil")
    firsts = start + width * np.arange(bins)[:, None]
    step = width / count.maximum(1)
    if count.is_constant:
        samples = count.like(np.arange(max(int(count.known().max()), 1)))
    else:
        # They are over half a pixel apart, so no more than these fall within the image.
        skipped = ((-1 - firsts) / step.maximum(0.5) - 0.5).apply("floor").maximum(0)
        samples = skipped + start.builder.arange(2 * size + 4).astype(start.dtype)
    places = firsts + (samples + 0.5) * step
    counts = (samples < count) & (places >= -1) & (places <= size)
    places = places.clip(0, size - 1)
    low = places.apply("floor")
    weights = [where(counts, weight, 0) for weight in (1 - (places - low), places - low)]
    indices = [where(counts, index, -1) for index in (low, (low + 1).minimum(size - 1))]
    return (stack(indices, 3), stack(weights, 3)), count.maximum(1)


@converts("RoiAlign")
def _roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    averages = choose("mode", mode, {"avg": True, "max": False})
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    left, top, right, bottom = (regions * spatial_scale - shift).unstack(1)
    lengths = [n if shift else n.maximum(1) for n in (bottom - top, right - left)]
    (rows, high), (columns, wide) = (
        _bin_taps(start, length, bins, sampling_ratio, size)
        for start, length, bins, size in zip(
            (top, left), lengths, (output_height, output_width), x.shape[2:]
        )
    )
    images = x.builder.arange(x.shape[0]).take(images, 0)
    divisor = (high * wide).reshape(-1, 1, 1, 1)
    if averages and not high.is_constant:
        return _by_matrices(x, images, rows, columns) / divisor
    taps = [
        (index.resized(1, 4, *bins, -1), weight.resized(1, 4, *bins, -1))
        for (index, weight), bins in ((rows, (output_height, 1)), (columns, (1, output_width)))
    ]
    terms = _terms(x, images.reshape(-1, 1, 1), taps)
    if averages:
        return terms.reduce("sum", [3], keepdims=False).moveaxis(3, 1) / divisor
    # A sample that a region does not have must not count as a zero.
    down = _is_sample(high, rows[0].shape[2])
    across = _is_sample(wide, columns[0].shape[2])
    used = (down.resized(2, 2, 1) & across.resized(1, 1, 1)).reshape(-1, 1, 1, terms.shape[3], 1)
    return where(used, terms, -math.inf).reduce("max", [3], keepdims=False).moveaxis(3, 1)


def _is_sample(count: Tensor, samples: int) -> Tensor:
    """Which taps are samples, with a row for each region."""
    return count.reshape(-1, 1) > (count.builder.arange(2 * samples) / 2).astype(count.dtype)


def _by_matrices(x: Tensor, images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """The sums over bins, where they may have so many samples that it pays to weigh every pixel."""
    n, c, h, w = x.shape

    def matrix(index: Tensor, weight: Tensor, size: int) -> Tensor:
        index, weight = (y.resized(2, 4, -1, 1) for y in (index, weight))
        return where(index.equals(x.builder.arange(size).astype(x.dtype)), weight, 0).reduce(
            "sum", [2], keepdims=False
        )

    down = matrix(rows[0] + images.astype(x.dtype).reshape(-1, 1, 1, 1) * h, rows[1], n * h)
    across = matrix(*columns, w).transpose(0, 2, 1)

    def sums(pixels: Tensor) -> Tensor:
        lines = matmul(down, pixels.moveaxis(2, 1).reshape(n * h, c * w))
        return matmul(lines.reshape(down.shape[0], -1, w), across)

    # A weight of 0 does not cancel a NaN or an infinity, so those are counted apart.
    total = sums(where(x.apply("isfinite"), x, 0))
    for infinity, falls_short in (math.inf, x < math.inf), (-math.inf, x > -math.inf):
        total += where(sums(where(falls_short, x.like(0), 1)) > 0, x.like(infinity), 0)
    return total.resized(1, 2, -1, c).moveaxis(2, 1)


@converts("MaxRoiPool")
def _max_roi_pool(
    x: Tensor, regions: Tensor, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    """The maximum over each bin's rows, and then over its columns. An empty bin gives 0."""
    images, *corners = regions.unstack(1)
    scaled = (corner * spatial_scale for corner in corners)
    left, top, right, bottom = (n.apply("sign") * (abs(n) + 0.5).apply("floor") for n in scaled)
    y = x.take(images.astype("int64"), 0)
    is_filled = x.builder.constant(True)
    for axis, first, last, bins in zip((2, 3), (top, left), (bottom, right), pooled_shape):
        width = ((last - first + 1).maximum(1) / bins).reshape(-1, 1, 1)
        numbers = width.like(np.arange(bins)[:, None])
        places = x.builder.arange(x.shape[axis]).astype(x.dtype) - first.reshape(-1, 1, 1)
        inside = places >= (numbers * width).apply("floor")
        inside &= places < ((numbers + 1) * width).apply("ceil")
        inside = inside.resized(1, 1, *[1] * (axis - 1)).resized(
            axis + 2, axis + 2, *[1] * (3 - axis)
        )
        y = where(inside, y.resized(axis, axis, 1), -math.inf).reduce("max", [axis + 1], False)
        is_filled &= inside.astype("uint8").reduce("max", [axis + 1], False) > 0
    return where(is_filled, y, 0)
