"""Kernels that work across the channels of each pixel: LRN, channel shuffle and plain copy."""

import math
from functools import partial

from ...graph.sizes import ceil_div, smaller
from ...graph.workloads import BYTES, ChannelShuffle, Lrn, Workload
from .. import estimates
from ..emit.builder import Array, Builder, Expr
from ..emit.functions import power
from ..emit.tensors import Output, View, copy_floats, each_width, share, vector_width
from ..estimates import Work
from ..family import FLOAT32, LayoutKeeper
from ..spec import Config, Cpu

_PIXELS = 64  # of a chunk, whose lines stay in the first cache from one vector to the next
_LRN_PIXELS = 16  # squared together, so that the stores have landed before they are read
_CYCLES = {"lrn": 18.0, "channel_shuffle": 4.0, "copy": 1.0}  # for a vector


class CrossChannel(LayoutKeeper[Workload]):
    name = "across"
    ops = tuple(_CYCLES)
    versions = dict(sse=(5, 6), avx2=(5, 6), avx512=(5, 6), neon=(5, 6))
    dtypes = (FLOAT32, *((dtype,) * 3 for dtype in BYTES))

    def shape_refusal(self, w: Workload) -> str | None:
        return "normalises only floats" if w.op == "lrn" and w.dtypes != FLOAT32 else None

    def work(self, w: Workload, config: Config, cpu: Cpu) -> Work:
        return estimates.streaming(w, config, cpu, _CYCLES[w.op], in_planes=_CYCLES[w.op])

    def emit(
        self, b: Builder, w: Workload, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        if data.block == out.view.block == 1:
            each_width(b, config["lanes"], data.pixels, partial(_emit_planes, b, w, data, out))
            return
        pixels = math.prod(w.shape[2:])
        most = _LRN_PIXELS if w.op == "lrn" or data.block == w.channels else _PIXELS
        chunks = smaller(ceil_div(pixels, most * config["chunks"]) * config["chunks"], pixels)
        lanes = vector_width(config["lanes"], data.block)
        with b.parallel(w.shape[0], chunks) as (image, chunk):
            first, count = share(b, pixels, chunks, chunk)
            origin = b.index(data.offset(image, 0) + first * data.block)
            if isinstance(w, Lrn):
                squares = _squares(b, w, data, origin, count, lanes)
            with b.loop(_vectors(data, lanes)) as vector:
                channel = _channel(b, data, vector, lanes)
                starts = [
                    b.index(origin + data.offset(0, c))
                    for c in _sources(b, w, data, channel, lanes)
                ]
                with b.loop(count) as i:
                    size = lanes // len(starts)
                    pieces = [b.load(data.array, start + i * data.block, size) for start in starts]
                    order = [
                        lane % len(pieces) * size + lane // len(pieces) for lane in range(lanes)
                    ]
                    value = b.shuffle(pieces, order) if len(pieces) > 1 else pieces[0]
                    if isinstance(w, Lrn):
                        taps = w.size
                        at = b.index(i * (w.channels + taps) + channel)
                        near = [b.load(squares, at + tap, lanes) for tap in range(taps)]
                        value = _normalise(b, w, value, sum(near[1:], near[0]), lanes)
                    out.store(image, channel, first + i, [value], lanes)


def _vectors(data: View, lanes: int) -> int:
    return data.shape[1] // data.block * ceil_div(data.block, lanes)


def _channel(b: Builder, data: View, vector: Expr, lanes: int) -> Expr:
    """A vector's first channel. The last of a block overlaps the one before if need be."""
    per_block = ceil_div(data.block, lanes)
    inner = b.min(b.mod(vector, per_block) * lanes, data.block - lanes)
    return b.index(b.div(vector, per_block) * data.block + inner)


def _source(b: Builder, w: Workload, channel: Expr) -> Expr:
    """The input channel that an output channel comes from."""
    if not isinstance(w, ChannelShuffle):
        return channel
    return b.mod(channel, w.groups) * (w.channels // w.groups) + b.div(channel, w.groups)


def _sources(b: Builder, w: Workload, data: View, channel: Expr, lanes: int) -> list[Expr]:
    """The first channels of the equal runs that interleave to give an output vector."""
    if not isinstance(w, ChannelShuffle):
        return [channel]
    runs = lanes
    if lanes % w.groups == 0:
        aligned = data.block % lanes == 0 and w.channels // w.groups % (lanes // w.groups) == 0
        if aligned or data.block == w.channels:
            runs = w.groups
    return [_source(b, w, channel + i) for i in range(runs)]


def _squares(b: Builder, w: Lrn, data: View, origin: Expr, count: Expr, lanes: int) -> Array:
    """Each pixel's squared channels in a row, between zeros."""
    taps = w.size
    row = w.channels + taps
    before = taps // 2
    squares = b.allocate(_LRN_PIXELS * row)
    with b.loop(count) as i:
        copy_floats(b, squares, i * row, before, lanes, 0.0)
        copy_floats(b, squares, i * row + before + w.channels, taps - before, lanes, 0.0)
    with b.loop(_vectors(data, lanes)) as vector:
        channel = _channel(b, data, vector, lanes)
        start = b.index(origin + data.offset(0, channel))
        with b.loop(count) as i:
            value = b.let(b.load(data.array, start + i * data.block, lanes))
            b.store(squares, i * row + before + channel, value * value, lanes)
    return squares


def _normalise(b: Builder, w: Lrn, value: Expr, squares: Expr, lanes: int) -> Expr:
    beta = float(w.beta)
    base = b.let(squares * (w.alpha / w.size) + float(w.bias))
    if beta == 0.75:
        return value / b.tir.sqrt(base * b.tir.sqrt(base))
    if beta == 0.5:
        return value / b.tir.sqrt(base)
    return value / (base if beta == 1 else power(b, lanes, base, b.splat(beta, lanes)))


def _emit_planes(b: Builder, w: Workload, data: View, out: Output, lanes: int) -> None:
    """In NCHW the vectors run over pixels."""
    with b.parallel(w.shape[0], w.channels) as (image, channel):
        origin = b.index(data.offset(image, _source(b, w, channel)))
        with b.loop(ceil_div(data.pixels, lanes)) as vector:
            pixel = b.index(b.min(vector * lanes, data.plane - lanes))
            value = b.load(data.array, origin + pixel, lanes)
            if isinstance(w, Lrn):
                taps = w.size
                low = b.index(b.max(channel - taps // 2, 0))
                high = b.min(channel - taps // 2 + taps, w.channels)
                total = b.register(b.splat(0, lanes))
                with b.loop(high - low, low) as near:
                    x = b.let(b.load(data.array, data.offset(image, near) + pixel, lanes))
                    b.assign(total, x * x + total.value)
                value = _normalise(b, w, value, total.value, lanes)
            out.store_pixels(image, channel, pixel, value, lanes)
