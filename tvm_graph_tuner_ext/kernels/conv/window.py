"""Depthwise convolution and pools: each channel is reduced over a window on its own.

Vectors run over channels, with a tile of `pixels` along the row. Nothing is padded: a row's loop
skips the window's rows outside the image, and tiles at the edges have code of their own.
In NCHW the vectors run along the row instead, over a padded copy of one plane.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

from ...graph.layouts import Shape
from ...graph.sizes import at_most, ceil_div, is_open, may_reach, smaller, usual
from ...graph.workloads import BYTES, Conv, Pool, Windowed, Workload
from .. import estimates
from ..emit.builder import Array, Builder, Expr, Register
from ..emit.gemm import Tiles, tiles_of
from ..emit.tensors import (
    Output,
    View,
    channel_block,
    channel_lanes,
    each_width,
    share,
    stage_rows,
)
from ..estimates import Work
from ..family import CHUNKS, FLOAT32, LANES, PIXELS, Family, Knobs, has_neon
from ..spec import Config, Cpu

_WIDEST_UNROLLED = 9
_MOST_IN_CACHE = 1 << 18  # elements of an image
_MOST_NEON_PIXELS = 16  # that leave registers for a row of weights and the inputs
_MOST_EXACT_TAPS = 256  # products of numbers up to 255, which float32 sums with no rounding


class WindowFamily(Family[Windowed]):
    name = "window"
    ops = ("conv2d", "dense", "max_pool2d", "avg_pool2d")
    dtypes = (
        FLOAT32,
        *itertools.product(BYTES, (*BYTES, "int16"), ["int32"]),
        *((dtype, dtype, result) for dtype in BYTES for result in (dtype, "float32")),
    )
    versions = dict(sse=(5, 6, 7), avx2=(5, 6, 7), avx512=(5, 6, 7), neon=(6, 7))
    knobs = dict(lanes=LANES, pixels=PIXELS, chunks=CHUNKS)
    has_neon_form = True

    def shape_refusal(self, w: Windowed) -> str | None:
        if isinstance(w, Conv) and not w.is_channelwise:
            return "takes only depthwise convs"
        if w.dtypes[0] not in BYTES:
            return None
        result = "int32" if w.has_weight else w.dtypes[0] if w.op == "max_pool2d" else "float32"
        has_zero_point = isinstance(w, Conv) and w.has_zero_point
        if w.dtypes[2] != result or (w.dtypes[1] == "int16" and not has_zero_point):
            return f"takes no {w.op} of {w.number_types}"
        too_large = w.has_weight and math.prod(w.window) > _MOST_EXACT_TAPS
        return f"sums {_MOST_EXACT_TAPS} products of bytes at most" if too_large else None

    def config_refusal(self, w: Windowed, config: Config) -> str | None:
        same = config.in_layout == config.out_layout
        return None if same or w.has_weight else "keeps a pool's layout"

    def propose(self, w: Windowed, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        limits = (8, 5, 10, _MOST_NEON_PIXELS) if has_neon(cpu) else (8, 5, 10)
        sizes = [tiles_of(w.out_shape[3], limit).size for limit in limits]
        yield from ({"pixels": size, "chunks": cpu.threads} for size in sizes)
        yield {"pixels": sizes[0], "chunks": 1}

    def work(self, w: Windowed, config: Config, cpu: Cpu) -> Work:
        each = (0.6 * math.prod(w.window) + 1) * (1 + 1 / min(config["pixels"], w.out_shape[3]))
        if cpu.lanes == 16 and w.out_shape[3] % Tiles(w.out_shape[3], config["pixels"]).size:
            each *= 1.04  # tiles of two sizes
        in_planes = each * (cpu.lanes if w.dtypes[0] in BYTES else 3)
        return estimates.streaming(w, config, cpu, each, in_planes)

    def suits(self, config: Config, cpu: Cpu) -> bool:
        return not has_neon(cpu) or config["pixels"] <= _MOST_NEON_PIXELS

    def weight_type(self, workload: Workload) -> str:
        return "float32"

    def weight_shape(self, w: Windowed, config: Config) -> Shape:
        block = channel_block(config.in_layout, w.channels)
        lanes = channel_lanes(w, config)
        return (w.channels // block, ceil_div(block, lanes), math.prod(w.window), lanes)

    def pack(self, w: Windowed, config: Config, weight: np.ndarray) -> np.ndarray:
        planes, vectors, taps, lanes = self.weight_shape(w, config)
        weight = weight.reshape(planes, -1, taps)
        starts = np.minimum(np.arange(vectors) * lanes, weight.shape[1] - lanes)
        return weight[:, starts[:, None] + np.arange(lanes)].transpose(0, 1, 3, 2)

    def emit(
        self, b: Builder, w: Windowed, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        if data.block == out.view.block == 1 and data.dtype == "float32":
            write = partial(_emit_planes, b, w, config, data, weight, out)
            each_width(b, config["lanes"], w.out_shape[3], write)
            return
        lanes = channel_lanes(w, config)
        planes, vectors, taps, _ = self.weight_shape(w, config)
        height, width = w.out_shape[2:]
        chunks = smaller(config["chunks"], height)
        with b.parallel(w.shape[0], chunks, planes) as (image, chunk, plane):
            first, rows = share(b, height, chunks, chunk)
            with b.loop(rows, first) as y, b.loop(vectors) as vector:
                inner = vector * lanes
                if data.block % lanes:
                    inner = b.min(inner, data.block - lanes)
                channel = b.index(plane * data.block + inner)
                origin = b.index(data.offset(image, 0) + plane * data.plane + inner)
                filters = (weight, b.index((plane * vectors + vector) * b.size(taps * lanes)))

                def store(x: Expr, size: int, like: int | None = None) -> None:
                    values = _tile(b, w, data, origin, filters, lanes, y, x, like, size)
                    out.store(image, channel, y * b.size(width) + x, values, lanes)

                if is_open((w.shape[3], w.padding[1], w.padding[3], w.window[1])):
                    tiles = tiles_of(width, 1 if _is_wide(w) else config["pixels"])
                    with b.loop(tiles.count) as tile:
                        tiles.visit(b, tile, store)
                else:
                    for start, size, count in _runs(w, config["pixels"]):
                        with b.loop(count) as tile:
                            store(start + tile * size, size, start)


def _is_wide(w: Windowed) -> bool:
    """Whether a loop takes the window's columns."""
    return may_reach(w.window[1], _WIDEST_UNROLLED + 1)


def _outgrows_cache(w: Windowed) -> bool:
    """Whether it is a pool that waits for memory. A depthwise conv has more work to hide that."""
    is_fixed = not is_open(w.window) and not _is_wide(w)
    return is_fixed and not w.has_weight and usual(math.prod(w.shape[1:])) > _MOST_IN_CACHE


def _runs(w: Windowed, pixels: int) -> list[tuple[int, int, int]]:
    """The first column, tile size and tile count of each run of tiles that can share code."""
    tiles = Tiles(w.out_shape[3], 1 if _is_wide(w) else pixels)
    sizes = [tiles.size - (i >= tiles.full) for i in range(tiles.count)]

    def kind(tile: tuple[int, int]) -> tuple[int, int]:
        start, size = tile
        left = start * w.strides[1] - w.padding[1]
        right = left + (size - 1) * w.strides[1] + (w.window[1] - 1) * w.dilation[1]
        shared = (left >= 0 and right < w.shape[3]) or _is_wide(w)
        return size, -1 if shared else start

    placed = zip(itertools.accumulate(sizes, initial=0), sizes)
    runs = [list(run) for _, run in itertools.groupby(placed, kind)]
    return [(*run[0], len(run)) for run in runs]


def inner_taps(
    b: Builder, w: Windowed, axis: int, position: Expr, margins: tuple[int, int] = (0, 0)
) -> tuple[Expr, Expr]:
    """The first of a window's taps that falls in the image or its margins, and how many do."""
    if (w.padding[axis], w.padding[axis + 2]) == margins:
        return 0, b.size(w.window[axis])
    start = position * w.strides[axis] - b.size(w.padding[axis])
    step = w.dilation[axis]
    first = b.div(b.max(b.size(step - 1 - margins[0]) - start, 0), step)
    limit = b.size(w.shape[2 + axis] + margins[1] + step - 1)
    end = b.min(b.div(limit - start, step), w.window[axis])
    return first, end - first


def _counted(b: Builder, w: Windowed, axis: int, position: Expr) -> Expr:
    """One factor of an average's divisor."""
    assert isinstance(w, Pool)
    margins = w.counted_padding[axis], w.counted_padding[axis + 2]
    return b.max(inner_taps(b, w, axis, position, margins)[1], 1)


def _identity(w: Windowed) -> float:
    return -math.inf if w.op == "max_pool2d" else 0.0


def _reduce(b: Builder, w: Windowed, total: Register, value: Expr, factor: Expr) -> None:
    old = total.value
    if w.op == "max_pool2d":
        b.assign(total, b.maximum(value, old))
    else:
        b.assign(total, (value * factor if w.has_weight else value) + old)


def _tile(
    b: Builder,
    w: Windowed,
    data: View,
    origin: Expr,
    filters: tuple[Array, Expr],
    lanes: int,
    y: Expr,
    x: Expr,
    like: int | None,
    size: int,
) -> list[Expr]:
    """The results for `size` pixels from (y, x), which meet the edges as those from `like` do.

    Where the width is open, the columns that may lie in the padding are tested instead.
    """
    down, across = w.strides
    columns = w.window[1]
    left = b.size(w.padding[1])
    initial = b.splat(_identity(w), lanes)
    in_bytes = w.dtypes[2] in BYTES
    if in_bytes:
        initial = b.splat(b.tir.IntImm(data.dtype, int(np.iinfo(data.dtype).min)), lanes)
    zero = None if data.zero is None else b.let(b.splat(b.to_float(data.zero), lanes))
    totals = [b.register(initial) for _ in range(size)]

    def read(at: Expr) -> Expr:
        value = b.load(data.array, at, lanes)
        value = value if in_bytes else b.to_float(value, lanes)
        return value if zero is None else value - zero

    first, count = inner_taps(b, w, 0, y)

    def place(i: Expr) -> Expr:
        row = y * down - b.size(w.padding[0]) + i * w.dilation[0]
        return b.index(origin + (row * b.size(w.shape[3]) + x * across - left) * data.block)

    def is_inside(column: int) -> Expr:
        if like is not None:
            return 0 <= like * across - w.padding[1] + column < w.shape[3]
        last = (size - 1) * across + (columns - 1) * w.dilation[1]
        if at_most(w.padding[1]) <= column <= last - at_most(w.padding[3]):
            return True
        return b.within(x * across - left + column, w.shape[3])

    def factor(tap: Expr) -> Expr:
        return b.let(b.load(filters[0], filters[1] + tap * lanes, lanes)) if w.has_weight else None

    if _outgrows_cache(w) and not b.neon:  # fetch the rows that the next windows add
        for i in range(w.window[0], w.window[0] + min(down, w.window[0])):
            ahead = place(i)
            for offset in range(0, size * across * data.block, max(data.block, data.line)):
                b.prefetch(data.array, ahead + offset, soon=False)
    count = b.index(count)
    first = b.index(first)
    if b.neon:
        # Or LLVM moves the padding into each load's offset, which AArch64 then cannot encode.
        top = b.wide(place(first) + b.hidden_zero)
        filters = (filters[0], b.wide(filters[1] + first * b.size(columns * lanes)))
        first = 0
    with b.loop(count, first) as i:
        if b.neon:
            i = b.wide(i)
            start = top + i * b.size(w.dilation[0] * w.shape[3] * data.block)
        else:
            start = place(i)
        if _is_wide(w):
            first, count = inner_taps(b, w, 1, x)
            with b.loop(b.index(count), b.index(first)) as j:
                value = read(start + j * (w.dilation[1] * data.block))
                _reduce(b, w, totals[0], value, factor(i * b.size(columns) + j))
        else:
            factors = [factor(i * columns + j) for j in range(columns)]
            uses = sorted(
                (p * across + j * w.dilation[1], p, j) for p in range(size) for j in range(columns)
            )
            for column, group in itertools.groupby(uses, lambda use: use[0]):
                test = is_inside(column)
                if test is not False:
                    with nullcontext() if test is True else b.when(test):
                        value = b.let(read(start + column * data.block))
                        for _, p, j in group:
                            _reduce(b, w, totals[p], value, factors[j])
    values = [total.value for total in totals]
    if w.op != "avg_pool2d":
        return values
    rows = b.index(_counted(b, w, 0, y))
    position = x if like is None or _is_wide(w) else like
    divisors = [b.to_float(b.index(rows * _counted(b, w, 1, position + p))) for p in range(size)]
    return [value * b.splat(b.splat(1, 1) / d, lanes) for value, d in zip(values, divisors)]


def _emit_planes(
    b: Builder, w: Windowed, config: Config, data: View, weight: Array, out: Output, lanes: int
) -> None:
    height, width = w.out_shape[2:]
    with b.parallel(w.shape[0], w.channels) as (image, channel):
        origin = b.index(data.offset(image, channel))
        if any(w.padding):
            top, left, bottom, right = w.padding
            shape = (1, 1, w.shape[2] + top + bottom, w.shape[3] + left + right)
            staged = View(b, b.allocate(math.prod(shape)), shape, 1)
            fill = _identity(w)
            stage_rows(
                b, data, origin, staged, 0, b.size(-top), shape[2], left, config["lanes"], fill
            )
            data = staged
            origin = 0
        with b.loop(height) as y, b.loop(ceil_div(width, lanes)) as vector:
            x = b.index(b.min(vector * lanes, width - lanes))
            start = b.index(origin + y * b.size(w.strides[0] * data.shape[3]) + x * w.strides[1])
            total = b.register(b.splat(_identity(w), lanes))
            with b.loop(w.window[0]) as i, b.loop(w.window[1]) as j:
                at = start + i * b.size(w.dilation[0] * data.shape[3]) + j * w.dilation[1]
                tap = (channel * b.size(w.window[0]) + i) * b.size(w.window[1]) + j
                factor = b.splat(b.load(weight, tap), lanes) if w.has_weight else None
                _reduce(b, w, total, _strided(b, data.array, at, w.strides[1], lanes), factor)
            value = total.value
            if w.op == "avg_pool2d":
                value /= b.to_float(_counted(b, w, 1, b.let(b.ramp(x, 1, lanes))), lanes)
                value /= b.splat(b.to_float(_counted(b, w, 0, y)), lanes)
            out.store_pixels(image, channel, y * b.size(width) + x, value, lanes)


def _strided(b: Builder, array: Array, start: Expr, stride: int, lanes: int) -> Expr:
    if stride != 2 or lanes == 1:
        return b.load(array, b.ramp(start, stride, lanes))
    halves = [b.load(array, start, lanes), b.load(array, start + (lanes - 1), lanes)]
    return b.shuffle(halves, [2 * i + (2 * i >= lanes) for i in range(lanes)])
