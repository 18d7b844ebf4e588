"""Kernels that write their result once, in the order of its memory, and keep their layout."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from ...graph.epilogues import TENSORS, Operand
from ...graph.layouts import Shape
from ...graph.sizes import ceil_div, exact_quotient, is_open, may_reach, smaller, usual
from ...graph.workloads import (
    MATRIX,
    DepthToSpace,
    Elementwise,
    Lookup,
    Resampling,
    Resize,
    Workload,
)
from .. import estimates
from ..emit.builder import MOST_ELEMENTS, Array, Builder, Expr
from ..emit.epilogue import apply_steps
from ..emit.runs import each_vector
from ..emit.tensors import Output, Planes, View, copy_floats, each_width, share
from ..estimates import Work
from ..family import Kind, LayoutKeeper
from ..provider import ArrayType
from ..spec import Config, Cpu

# From a first channel and a number of lanes to a pixel's vector.
Pixel = Callable[[Expr, int], Expr]
Line = Callable[[Expr], Pixel]  # from a column to the pixel there
_FEW_CHANNELS = 4  # fewer fill no vector
_LONGEST_RESIZE = 1 << 14  # so that its coordinates have 32 bits


class _Stream(LayoutKeeper[Kind]):
    versions = dict(sse=(1, 2), avx2=(1, 2), avx512=(1, 2), neon=(1, 2))

    def work(self, w: Kind, config: Config, cpu: Cpu) -> Work:
        return estimates.streaming(w, config, cpu, 2.0, in_planes=2.0)

    def effect(self, w: Kind, config: Config) -> int:
        return 0  # one chunk for each thread is all that there is to it


def _stream(
    b: Builder,
    config: Config,
    out: Output,
    plane: Shape,
    line: Callable[[Expr, Expr], Line],
) -> None:
    """Write `line(image, y)(x)` to each pixel of a plane of that shape."""
    height, width = plane
    block = smaller(out.view.block, out.channels)
    chunks = smaller(config["chunks"], height)

    def in_vectors(lanes: int) -> None:
        with b.parallel(out.view.shape[0], chunks) as (image, chunk):
            first, count = share(b, height, chunks, chunk)
            with b.loop(out.channels // block) as part, b.loop(count, first) as y:
                pixels = line(image, y)
                with b.loop(width) as x:
                    pixel = pixels(x)

                    def write(offset: Expr) -> None:
                        channel = b.index(part * b.size(block) + offset)
                        value = b.let(pixel(channel, lanes))
                        out.store(image, channel, y * b.size(width) + x, [value], lanes)

                    each_vector(b, block, lanes, write)

    each_width(b, config["lanes"], block, in_vectors)


class Map(_Stream[Elementwise]):
    """Element-wise ops that follow no other kernel."""

    name = "map"
    ops = ("map",)
    dtypes = tuple((dtype, "float32", "float32") for dtype in TENSORS.values())
    versions = dict(sse=(2, 3), avx2=(2, 3), avx512=(2, 3), neon=(2, 3))

    def work(self, w: Elementwise, config: Config, cpu: Cpu) -> Work:
        if w.channels < _FEW_CHANNELS and config.in_layout in ("NHWC", MATRIX):
            w = Elementwise("map", (1, size := math.prod(w.shape), 1, 1), size)
        return super().work(w, config, cpu)

    def emit(
        self, b: Builder, w: Elementwise, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        if data.block == w.channels == out.view.shape[1] and not may_reach(
            w.channels, _FEW_CHANNELS
        ):
            write = partial(_map_short_rows, b, w, config, data, out)
            return each_width(b, config["lanes"], data.pixels, write)
        if data.block == 1 == out.view.block and data.pixels != 1:
            return each_width(
                b, config["lanes"], data.pixels, partial(_map_planes, b, w, data, out)
            )

        def line(image: Expr, pixel: Expr) -> Line:
            return lambda _: _pixel(b, data, image, pixel)

        _stream(b, config, out, (math.prod(w.shape[2:]), 1), line)


def _map_planes(b: Builder, w: Elementwise, data: View, out: Output, lanes: int) -> None:
    """In NCHW the vectors run over pixels."""
    with b.parallel(w.shape[0], w.channels) as (image, channel):

        def write(pixel: Expr) -> None:
            value = b.let(b.load(data.array, data.offset(image, channel) + pixel, lanes))
            out.store_pixels(image, channel, pixel, value, lanes)

        each_vector(b, data.pixels, lanes, write)


def _map_short_rows(
    b: Builder, w: Elementwise, config: Config, data: View, out: Output, lanes: int
) -> None:
    """A vector runs on over several pixels, and as many pixels as it has lanes fill whole ones."""
    pixels = data.pixels
    channels = w.channels
    groups = ceil_div(pixels, lanes)
    chunks = smaller(config["chunks"], groups)
    with b.parallel(w.shape[0], chunks) as (image, chunk):
        first, count = share(b, groups, chunks, chunk)
        with b.loop(count, first) as group:
            pixel = image * b.size(pixels) + b.min(group * lanes, pixels - lanes)
            start = b.index(pixel * channels)
            for offset in range(0, channels * lanes, lanes):

                def load(operand: Operand, offset: int = offset) -> Expr:
                    argument = out.arguments[int(operand.value)]
                    if isinstance(argument, View):
                        return b.let(b.load(argument.array, start + offset, lanes))
                    array = argument
                    at = 0
                    if isinstance(array, Planes):
                        array = array.array
                        at = image * channels
                    places = [at + (offset + lane) % channels for lane in range(lanes)]
                    return b.let(b.gathered(array, places))

                value = b.let(b.load(data.array, start + offset, lanes))
                value = b.cast(apply_steps(b, out.steps, value, lanes, load), out.view.dtype, lanes)
                b.store(out.view.array, start + offset, value, lanes)


def _pixel(b: Builder, data: View, image: Expr, pixel: Expr, first: Expr = 0) -> Pixel:
    def load(channel: Expr, lanes: int) -> Expr:
        return b.load(data.array, data.offset(image, first + channel) + pixel * data.step, lanes)

    return load


class LookupFamily(_Stream[Lookup]):
    """Rows of a table. An index wraps around, so none reads outside it."""

    name = "lookup"
    ops = ("lookup",)
    dtypes = tuple((index, "float32", "float32") for index in ("int64", "int32"))

    def shape_refusal(self, w: Lookup) -> str | None:
        too_large = usual(w.table_rows * w.channels) > MOST_ELEMENTS
        return f"takes tables of {MOST_ELEMENTS} elements at most" if too_large else None

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        assert isinstance(workload, Lookup)
        table = workload.table_rows, workload.channels
        return list(zip((workload.shape[:1], table), workload.dtypes))

    def emit(
        self, b: Builder, w: Lookup, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        def line(image: Expr, row: Expr) -> Line:
            rows = b.size(w.table_rows)
            index = b.tir.truncmod(b.load(data.array, row), rows)
            index = b.index(b.tir.Cast("int32", index))
            start = b.index(b.tir.Select(index < 0, index + rows, index) * b.size(w.channels))
            return lambda _: lambda channel, lanes: b.load(weight, start + channel, lanes)

        _stream(b, config, out, (w.shape[3], 1), line)


class Resample(_Stream[Resampling]):
    """Resize, and the depth-to-space that ends a transposed conv. Vectors run over channels.

    In NCHW a resize's run over pixels.
    """

    name = "resample"
    ops = (*DepthToSpace.ops, *Resize.ops)
    versions = dict(sse=(2, 3), avx2=(2, 3), avx512=(2, 3), neon=(2, 3))

    def shape_refusal(self, w: Resampling) -> str | None:
        too_long = any(not is_open(n) and n > _LONGEST_RESIZE for n in w.shape[2:] + w.plane)
        if too_long and isinstance(w, Resize):
            return f"resizes axes of {_LONGEST_RESIZE} at most"
        return None

    def work(self, w: Resampling, config: Config, cpu: Cpu) -> Work:
        each = 6.0 if w.op == "resize_linear" else 2.0
        # The rows that are resized one element at a time, for each that is written.
        rows = 1 if w.op == "depth_to_space" else min(w.shape[2] / w.out_shape[2], each / 3)
        return estimates.streaming(w, config, cpu, each, in_planes=1.5 + 2 * rows * cpu.lanes)

    def emit(
        self, b: Builder, w: Resampling, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        if isinstance(w, DepthToSpace):
            return _stream(b, config, out, w.plane, partial(_spread_line, b, w, data))
        assert isinstance(w, Resize)
        if data.block == 1 == out.view.block:
            write = partial(_resize_planes, b, w, config, data, out)
            return each_width(b, config["lanes"], w.plane[1], write)
        line = _linear_line if w.op == "resize_linear" else _nearest_line
        _stream(b, config, out, w.plane, partial(line, b, w, data))


def _spread_line(b: Builder, w: DepthToSpace, data: View, image: Expr, y: Expr) -> Line:
    down, across = w.block
    top, left = map(b.size, w.corner)
    width = b.size(w.shape[3])
    row = b.index(b.div(y + top, down))
    phase = b.index(b.mod(y + top, down) * across)

    def pixel(x: Expr) -> Pixel:
        first = b.index((phase + b.mod(x + left, across)) * w.channels)
        return _pixel(b, data, image, b.index(row * width + b.div(x + left, across)), first)

    return pixel


def _nearest_line(b: Builder, w: Resize, data: View, image: Expr, y: Expr) -> Line:
    start = b.index(_source(b, w, 2, y)[0] * b.size(w.shape[3]))
    return lambda x: _pixel(b, data, image, b.index(start + _source(b, w, 3, x)[0]))


def _linear_line(b: Builder, w: Resize, data: View, image: Expr, y: Expr) -> Line:
    *rows, down = _source(b, w, 2, y)

    def pixel(x: Expr) -> Pixel:
        *columns, across = _source(b, w, 3, x)
        corners = [
            [_pixel(b, data, image, r * b.size(w.shape[3]) + c) for c in columns] for r in rows
        ]

        def mixed(channel: Expr, lanes: int) -> Expr:
            lines = [[corner(channel, lanes) for corner in row] for row in corners]
            return _mix(b, [_mix(b, pair, across, lanes) for pair in lines], down, lanes)

        return mixed

    return pixel


def _resize_planes(
    b: Builder, w: Resize, config: Config, data: View, out: Output, lanes: int
) -> None:
    """An input row is resized once, and kept for the output rows that lie near it."""
    height, width = w.out_shape[2:]
    taps = 2 if w.op == "resize_linear" else 1
    chunks = smaller(config["chunks"], height)
    length = b.size(width)

    def mixed(values: list[Expr], share_of_second: Expr, lanes: int) -> Expr:
        return _mix(b, values, share_of_second, lanes) if values[1:] else b.let(values[0])

    with b.parallel(w.shape[0], chunks) as (image, chunk):
        *columns, shares = tables = [b.allocate(width) for _ in range(3)]
        with b.loop(width) as x:
            for table, value in zip(tables, _source(b, w, 3, x)):
                b.store(table, x, b.to_float(value))
        # Rows of one parity take turns in a slot, and `held` has the number of each slot's row.
        slots = b.allocate(2 * width)
        held = b.allocate(2)
        first, count = share(b, height, chunks, chunk)

        def resized(channel: Expr, row: Expr) -> Expr:
            slot = b.index(row % 2)
            start = b.index(data.offset(image, channel) + row * b.size(w.shape[3]))
            number = b.let(b.to_float(row))
            with b.when(b.tir.NE(b.load(held, slot), number)):
                b.store(held, slot, number)
                with b.loop(width) as x:
                    places = (b.index(b.cast(b.load(c, x), "int32", 1)) for c in columns[:taps])
                    values = [b.load(data.array, start + place) for place in places]
                    b.store(slots, slot * length + x, mixed(values, b.load(shares, x), 1))
            return b.index(slot * length)

        with b.loop(w.channels) as channel:
            copy_floats(b, held, 0, 2, 1, -1.0)
            with b.loop(count, first) as y:
                *rows, down = _source(b, w, 2, y)
                starts = [resized(channel, row) for row in rows[:taps]]

                def write(x: Expr) -> None:
                    value = mixed([b.load(slots, at + x, lanes) for at in starts], down, lanes)
                    out.store_pixels(image, channel, y * length + x, value, lanes)

                each_vector(b, width, lanes, write)


def _mix(b: Builder, pair: list[Expr], share_of_second: Expr, lanes: int) -> Expr:
    first, second = pair
    rest = b.splat(1.0 - share_of_second, lanes)
    return b.let(second * b.splat(share_of_second, lanes) + first * rest)


def _source(b: Builder, w: Resize, axis: int, place: Expr) -> tuple[Expr, Expr, Expr]:
    """The inputs on either side of an output, and how near the second it is. It is exact."""
    inputs = w.shape[axis]
    outputs = w.out_shape[axis]
    last = inputs - 1
    if is_open((inputs, outputs)):
        times = exact_quotient(outputs, inputs)
        if not times or is_open(times) or w.coordinates not in ("asymmetric", "half_pixel"):
            return _source_in_floats(b, w, axis, place)
        inputs = 1
        outputs = times
    scale = Fraction(inputs, outputs)
    if w.coordinates == "align_corners":
        scale = Fraction(inputs - 1, max(outputs - 1, 1))
    is_centred = w.coordinates == "half_pixel" or (w.coordinates.endswith("pixel") and outputs > 1)
    shift = (scale - 1) / 2 if is_centred else Fraction()
    unit = math.lcm(scale.denominator, shift.denominator)
    at = b.index(b.max(place * int(scale * unit) + int(shift * unit), 0))
    first = b.index(b.div(at, unit))
    second = b.index(b.min(first + 1, last))
    return first, second, b.let(b.to_float(at - first * unit) * (1 / unit))


def _source_in_floats(b: Builder, w: Resize, axis: int, place: Expr) -> tuple[Expr, Expr, Expr]:
    """The same for a scale that is open, with the roundings of graph.resampling."""
    inputs = b.to_float(w.shape[axis])
    outputs = b.to_float(w.out_shape[axis])
    at = b.to_float(place)
    if w.coordinates == "align_corners":
        at = b.let(at * (inputs - 1.0)) / b.let(b.max(outputs - 1.0, b.splat(1, 1)))
    elif w.coordinates == "asymmetric":
        at = at / b.let(outputs / inputs)
    else:
        at = b.let(b.let(at + 0.5) / b.let(outputs / inputs)) - 0.5
    if w.coordinates == "pytorch_half_pixel":
        at = b.tir.Select(outputs > 1.0, at, b.splat(0, 1))
    at = b.let(b.max(at, b.splat(0, 1)))
    first = b.index(b.min(b.cast(at, "int32", 1), w.shape[axis] - 1))
    return first, b.index(b.min(first + 1, w.shape[axis] - 1)), b.let(at - b.to_float(first))
