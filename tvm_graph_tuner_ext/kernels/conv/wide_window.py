"""Depthwise convolution with a wide window, whose edges would take too much code.

One vector of channels is copied with its padding, so every tile along a row is alike, and a loop
takes the window's columns a few at a time.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...graph.layouts import Shape
from ...graph.sizes import ceil_div, is_open, smaller
from ...graph.workloads import Conv
from .. import estimates
from ..emit.builder import Array, Builder, Expr, Register
from ..emit.gemm import Tiles, tiles_of
from ..emit.tensors import Output, View, channel_block, copy_floats, share
from ..estimates import Work
from ..family import CHUNKS, FLOAT32, LANES, PIXELS, Family, Knob, Knobs
from ..spec import Config, Cpu
from .window import inner_taps

_NARROWEST = 5


def _lanes(w: Conv, config: Config) -> int:
    return math.gcd(config["lanes"], channel_block(config.in_layout, w.channels))


class WideWindow(Family[Conv]):
    name = "wide"
    ops = ("conv2d",)
    dtypes = (FLOAT32,)
    versions = dict(sse=(1, 2), avx2=(1, 2), avx512=(1, 2), neon=(1, 2))
    knobs = dict(lanes=LANES, pixels=PIXELS, taps=Knob(16), chunks=CHUNKS)

    def shape_refusal(self, w: Conv) -> str | None:
        wide = w.is_channelwise and w.window[1] >= _NARROWEST
        return None if wide else f"takes only depthwise convs of {_NARROWEST} columns or more"

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        for limit in (8, 12) if cpu.registers <= 16 else (14, 8):
            pixels = tiles_of(w.out_shape[3], limit).size
            taps = Tiles(w.window[1], min(cpu.registers - 1 - pixels, 16)).size
            yield {"pixels": pixels, "taps": taps, "chunks": cpu.threads}

    def suits(self, config: Config, cpu: Cpu) -> bool:
        return config["pixels"] + config["taps"] < cpu.registers

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        size = Tiles(w.out_shape[3], config["pixels"]).size
        each = (0.55 * max(8 / size, 1) * math.prod(w.window) + 6) * (1 + 1 / size)
        return estimates.streaming(w, config, cpu, each, in_planes=each * cpu.lanes)

    def weight_shape(self, w: Conv, config: Config) -> Shape:
        lanes = _lanes(w, config)
        return (w.channels // lanes, math.prod(w.window), lanes)

    def pack(self, w: Conv, config: Config, weight: np.ndarray) -> np.ndarray:
        vectors, taps, lanes = self.weight_shape(w, config)
        return weight.reshape(vectors, lanes, taps).transpose(0, 2, 1)

    def emit(
        self, b: Builder, w: Conv, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        lanes = _lanes(w, config)
        height, width = w.out_shape[2:]
        tiles = tiles_of(width, config["pixels"])
        chunks = smaller(config["chunks"], height)
        line = (w.shape[3] + w.padding[1] + w.padding[3]) * lanes
        reach = (w.window[0] - 1) * w.dilation[0] + 1
        most = smaller((ceil_div(height, chunks) - 1) * w.strides[0] + reach, w.shape[2])
        above, left, _, right = w.padding
        with b.parallel(w.shape[0], chunks, w.channels // lanes) as (image, chunk, vector):
            first, rows = share(b, height, chunks, chunk)
            staged = b.allocate(most * line)
            top = b.index(b.min(b.max(first * w.strides[0] - b.size(above), 0), w.shape[2] - most))
            origin = data.offset(image, vector * lanes) + top * b.size(w.shape[3] * data.block)
            origin = b.index(origin)
            with b.loop(most) as y:
                start = b.index(y * b.size(line) + b.size(left * lanes))
                end = (y + 1) * b.size(line) - b.size(right * lanes)
                copy_floats(b, staged, y * b.size(line), left * lanes, lanes, 0.0)
                copy_floats(b, staged, end, right * lanes, lanes, 0.0)
                with b.loop(w.shape[3]) as x:
                    at = origin + (y * b.size(w.shape[3]) + x) * data.block
                    b.store(staged, start + x * lanes, b.load(data.array, at, lanes), lanes)
            with b.loop(rows, first) as y, b.loop(tiles.count) as tile:

                def write(x: Expr, size: int) -> None:
                    totals = [b.register(b.splat(0, lanes)) for _ in range(size)]
                    low, count = inner_taps(b, w, 0, y)
                    with b.loop(b.index(count), b.index(low)) as i:
                        row = y * w.strides[0] - b.size(above) + i * w.dilation[0] - top
                        start = b.index(row * b.size(line) + x * (w.strides[1] * lanes))
                        filters = b.index(((vector * w.window[0] + i) * w.window[1]) * lanes)
                        _add_row(b, w, config, totals, (staged, start), (weight, filters))
                    values = [total.value for total in totals]
                    out.store(image, vector * lanes, y * b.size(width) + x, values, lanes)

                if is_open(width):
                    tiles.visit(b, tile, write)
                else:
                    write(b.index(b.min(tile * tiles.size, width - tiles.size)), tiles.size)


def _add_row(
    b: Builder,
    w: Conv,
    config: Config,
    totals: Sequence[Register],
    row: tuple[Array, Expr],
    filters: tuple[Array, Expr],
) -> None:
    """Add one row of the window to a tile's sums."""
    lanes = _lanes(w, config)

    def multiply(tap: Expr, taps: int) -> None:
        at = b.index(row[1] + tap * (w.dilation[1] * lanes))
        factors = [
            b.let(b.load(filters[0], filters[1] + (tap + j) * lanes, lanes)) for j in range(taps)
        ]
        inputs: dict[int, Expr] = {}
        for column, p, j in sorted(
            (p * w.strides[1] + j * w.dilation[1], p, j)
            for p in range(len(totals))
            for j in range(taps)
        ):
            if column not in inputs:
                inputs[column] = b.let(b.load(row[0], at + column * lanes, lanes))
            b.assign(totals[p], inputs[column] * factors[j] + totals[p].value)

    taps = min(config["taps"], w.window[1])
    with b.loop(w.window[1] // taps) as step:
        multiply(step * taps, taps)
    if rest := w.window[1] % taps:
        multiply(w.window[1] - rest, rest)
