"""Convs and dense layers on narrow numbers: the direct product, over units in place of floats.

A chunk's input is first copied as NHWC units, which pads it, and converts or rounds it. A zero
point stays in the inputs and the padding, and the sums start at minus its share of them.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ...graph.layouts import Shape
from ...graph.sizes import ceil_div, larger, smaller
from ...graph.workloads import BYTES, Conv, Weighted
from ..emit.builder import LINE_FLOATS, Array, Builder, Expr
from ..emit.dots import Dot
from ..emit.gemm import Accumulators
from ..emit.tensors import Output, View, as_image, channel_block, copy_floats, share
from ..estimates import FROM_CACHE, Work
from ..family import FLOAT32, Knobs
from ..product import ProductFamily
from ..spec import Config, Cpu
from .direct import ChunkInput, Direct, multiply_chunk
from .direct_geometry import DirectGeometry, is_pointwise
from .panels import NarrowPanels, Span

_DIRECT = Direct()


class Narrow(ProductFamily[Conv]):
    dot: Dot
    ops = Direct.ops
    versions = dict(sse=(1, 2, 3, 4), avx2=(1, 2, 3, 4), avx512=(1, 2, 3, 4), neon=(1, 2, 3, 4))
    knobs = {name: knob for name, knob in Direct.knobs.items() if name != "gather"}
    open_knobs = Direct.open_knobs

    def __init__(self, dot: Dot) -> None:
        self.name = f"direct_{dot.name}"
        self.dot = dot
        weights = ("int8",) if dot.weight == "int8" else (*BYTES, "int16")
        integers = tuple(itertools.product(BYTES, weights, ["int32"]))
        self.dtypes = (FLOAT32,) if dot.is_float else integers

    def _geometry(self, w: Conv, config: Config) -> DirectGeometry:
        knobs = (*config.knobs, ("gather", 0))
        return DirectGeometry(in_units(w, self.dot), replace(config, in_layout="NHWC", knobs=knobs))

    def propose(self, w: Conv, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        if w.is_channelwise and (self.dot.is_float or w.channels > 1):
            return
        for knobs in _DIRECT.tilings(in_units(w, self.dot), "NHWC", cpu, self.dot):
            yield {name: value for name, value in knobs.items() if name != "gather"}

    def work(self, w: Conv, config: Config, cpu: Cpu) -> Work:
        g = self._geometry(w, config)
        cycles, items = _DIRECT.work(g.workload, g.config, cpu)
        inputs = math.prod(w.shape) // (math.prod(w.strides) if is_pointwise(w) else 1)
        each = conversion_cycles(w, self.dot, config)
        # A chunk also copies the rows that it shares with the next.
        again = 1 + (g.chunks - 1) * (w.window[0] - 1) * w.dilation[0] / w.shape[2]
        return Work(cycles * self.dot.cycles + each * inputs * g.splits * again, items)

    def variety(self, config: Config) -> Hashable:
        return config["vectors"]

    def effect(self, w: Conv, config: Config) -> Hashable:
        g = self._geometry(w, config)
        return _DIRECT.effect(g.workload, g.config)

    def packing(self, workload: Weighted, config: Config) -> NarrowPanels:
        panels = self._geometry(as_image(workload), config).packing
        return NarrowPanels(panels, self.dot, config["lanes"])

    def emit(
        self, b: Builder, w: Conv, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        g = self._geometry(w, config)
        dot = self.dot
        lanes = config["lanes"]
        with b.parallel(w.shape[0], g.splits, g.chunks) as (image, split, chunk):
            tiles = share(b, g.tiles.count, g.chunks, chunk)
            zero = b.index(dot.shift(data.dtype) + (0 if data.zero is None else data.zero))
            source = _Staging(b, w, g, dot, data, image).run(*tiles, zero)

            def sums(span: Span, rows: int, vectors: int) -> Accumulators:
                starts = None
                if not isinstance(zero, int) or zero:
                    at = span.channel + self.packing(w, config).sums_offset
                    totals = (b.load(weight, at + v * lanes, lanes) for v in range(vectors))
                    starts = [b.let(x * b.splat(b.integer(0 - zero), lanes)) for x in totals]
                return Accumulators(b, rows, vectors, lanes, g.by_lane, dot, starts, g.width)

            multiply_chunk(b, g, source, weight, out, (image, split, *tiles), sums)


def in_units(w: Conv, dot: Dot) -> Conv:
    units = w.groups * ceil_div(w.weight_shape[1], dot.count)
    return replace(w, shape=(w.shape[0], units, *w.shape[2:]))


def conversion_cycles(w: Conv, dot: Dot, config: Config) -> float:
    """The cycles that it takes to convert one number of the input."""
    run = _run(w, dot, channel_block(config.in_layout, w.shape[1]), config["lanes"])
    return (1.5 / run if run else 1.0) + FROM_CACHE / 2 * dot.is_float


def _run(w: Conv, dot: Dot, block: int, lanes: int) -> int:
    """The channels that are converted at once, or 0 if a unit's do not lie together."""
    together = block % dot.count == w.weight_shape[1] % dot.count == 0
    return math.gcd(block, lanes * dot.count) if together else 0


class _Staging:
    """Copies the span of the padded, flattened plane that a chunk's windows cover."""

    def __init__(
        self, b: Builder, w: Conv, g: DirectGeometry, dot: Dot, data: View, image: Expr
    ) -> None:
        self.b = b
        self.w = w
        self.g = g
        self.dot = dot
        self.data = data
        self.origin = b.index(data.offset(image, 0))
        self.units = g.workload.shape[1]
        # An odd number of lines apart, the pixels of a tile fall in different sets of the cache.
        self.size = self.units + LINE_FLOATS * (self.units % (4 * LINE_FLOATS) == 0)
        self.reader = g.workload
        self.skips: Shape = (1, 1)
        if is_pointwise(w):  # only the pixels that are read, and if those are all, as one line
            plane = (1, g.rows) if w.strides == (1, 1) else w.out_shape[2:]
            shape = (1, self.units, *plane)
            self.reader = replace(g.workload, shape=shape, strides=(1, 1))
            self.skips = w.strides

    def run(self, first_tile: Expr, tiles: Expr, zero: Expr) -> ChunkInput:
        b = self.b
        g = self.g
        w = self.reader
        size = self.size
        top, left, _, right = w.padding
        height, width = w.shape[2:]
        line = left + width + right
        out_height, out_width = w.out_shape[2:]
        gap = w.strides[0] * line - w.strides[1] * out_width
        reach = (w.window[0] - 1) * w.dilation[0] * line + (w.window[1] - 1) * w.dilation[1] + 1
        further = ceil_div(g.tiles.count, g.chunks) * g.tiles.size - 1
        wraps = smaller(out_height - 1, ceil_div(further, out_width))
        array = b.allocate(
            g.spare + (further * w.strides[1] + wraps * larger(gap, 0) + reach) * size
        )
        array = Array(array.buffer, array.start + g.spare)
        staged = View(b, array, (1, size, 1, line), size)
        top, left, length, gap = map(b.size, (top, left, line, gap))

        def place(pixel: Expr) -> Expr:
            pixel = b.index(pixel)
            return b.index(pixel * w.strides[1] + b.div(pixel, out_width) * gap)

        first = place(g.tiles.start(b, first_tile))
        end = b.index(place(g.tiles.end(b, first_tile + tiles) - 1) + b.size(reach))
        first_row = b.index(b.div(first, line))
        fill = self._padding(zero)
        with b.loop(b.index(b.div(end - 1, line) + 1 - first_row), first_row) as y:
            start = b.index((y * length - first) * size)
            low = b.index(b.max(first - y * length, 0))
            high = b.index(b.min(end - y * length, length))
            begin = low
            stop = high
            if any(w.padding):
                begin = b.index(b.min(b.max(low, left), high))
                stop = b.index(b.max(b.min(high, left + b.size(width)), begin))
                stop = b.index(b.select(b.within(y - top, height), stop, begin))
                for since, until in ((low, begin), (stop, high)):
                    with b.loop(b.index(until - since), since) as x:
                        copy_floats(b, array, start + x * size, self.units, g.config["lanes"], fill)
            row = b.index((y - top) * b.size(self.skips[0] * self.w.shape[3]) - left)

            def places(x: Expr) -> tuple[Expr, Expr]:
                return self.origin + (row + x * self.skips[1]) * self.data.block, start + x * size

            pixels = begin, b.index(stop - begin)
            convert_pixels(b, self.w, self.dot, g.config["lanes"], self.data, array, places, pixels)
        return ChunkInput(w, staged, b.index(first * -size))

    def _padding(self, zero: Expr) -> Expr:
        b = self.b
        bits = 32 // self.dot.count
        number = b.integer(zero) & b.integer((1 << bits) - 1)
        for width in (8, 16)[bits // 16 :]:
            number = b.index(number)
            number = number | (number << b.integer(width))
        return b.let(b.bits(number, "float32", 1))


def convert_pixels(
    b: Builder,
    w: Conv,
    dot: Dot,
    lanes: int,
    data: View,
    to: Array,
    places: Callable[[Expr], tuple[Expr, Expr]],
    pixels: tuple[Expr, Expr],
    less: Expr = None,
) -> None:
    """Write a first pixel and a count of them as units, with `less` taken from each number.

    `places` tells where a pixel's first channel is in `data`, and where it goes.
    """
    first, count = pixels
    per_group = ceil_div(w.weight_shape[1], dot.count)

    def store(x: Expr, unit: Expr, numbers: Expr, size: int) -> None:
        if less is not None:
            numbers = b.cast(numbers, "int16", size) - b.splat(b.cast(less, "int16", 1), size)
        b.store(to, places(x)[1] + unit, dot.units(b, numbers, data.dtype, size), size // dot.count)

    if run := _run(w, dot, data.block, lanes):
        with (
            b.loop(w.shape[1] // data.block) as plane,
            b.loop(count, first) as x,
            b.loop(data.block // run) as i,
        ):
            numbers = b.load(data.array, places(x)[0] + plane * data.plane + i * run, run)
            store(x, plane * (data.block // dot.count) + i * (run // dot.count), numbers, run)
        return
    whole, rest = divmod(w.weight_shape[1], dot.count)
    nothing = b.tir.Cast(data.dtype, b.integer(0))
    for begin, units, size in ((0, whole, dot.count), (whole, int(rest > 0), rest)):
        if not units:
            continue
        with b.loop(w.groups) as group, b.loop(units, begin) as unit:
            channel = group * w.weight_shape[1] + unit * dot.count
            offsets = [b.index(data.offset(0, channel + i)) for i in range(size)]
            with b.loop(count, first) as x:
                numbers = [b.load(data.array, places(x)[0] + offset) for offset in offsets]
                vector = b.shuffle(numbers + [nothing] * (dot.count - size), range(dot.count))
                store(x, group * per_group + unit, vector, dot.count)
