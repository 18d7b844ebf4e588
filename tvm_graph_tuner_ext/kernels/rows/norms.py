"""Softmax and norms. Their scales and shifts are the epilogue."""

import math
from functools import partial

from ...graph.sizes import smaller
from ...graph.workloads import GroupNorm, Norm, Softmax
from .. import estimates
from ..emit.builder import Array, Builder, Expr
from ..emit.runs import Loader, each_vector, exponentials, folded, largest, reduced
from ..emit.tensors import Output, View, each_width, share, vector_width
from ..estimates import Work
from ..family import LANES, LayoutKeeper
from ..spec import Config, Cpu

_CYCLES = {"layer_norm": 3.5, "rms_norm": 2.5, "softmax": 9.0, "log_softmax": 9.0}  # for a vector
_ROW_CYCLES = 50
# Powers are held this many binary places up until they are divided by their sum. The smallest
# shares are then denormal and not 0, so that their logarithms are finite.
_SOFTMAX_LIFT = 24
_SEGMENT = 1 << 10  # pixels that are summed apart, so that a long sum keeps its digits


def _inverse_deviation(
    b: Builder, squares: Expr, count: int, w: Norm | GroupNorm, lanes: int
) -> Expr:
    return b.let(
        b.splat(1, lanes) / b.tir.sqrt(squares * b.inverse(count, lanes) + float(w.epsilon))
    )


def _squared(b: Builder, value_at: Loader, mean: Expr) -> Loader:
    def square(offset: Expr) -> Expr:
        value = b.let(value_at(offset) - mean)
        return value * value

    return square


class Rows(LayoutKeeper[Softmax | Norm]):
    name = "rows"
    ops = tuple(_CYCLES)
    versions = dict(sse=(1, 2), avx2=(1, 2), avx512=(1, 2), neon=(1, 2))

    def work(self, w: Softmax | Norm, config: Config, cpu: Cpu) -> Work:
        each = _CYCLES[w.op] + _ROW_CYCLES * vector_width(cpu.lanes, w.channels) / w.channels
        return estimates.streaming(w, config, cpu, each, in_planes=each)

    def effect(self, w: Softmax | Norm, config: Config) -> int:
        return 0  # one chunk for each thread is all that there is to it

    def emit(
        self, b: Builder, w: Softmax | Norm, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        each_width(b, config["lanes"], w.channels, partial(self._emit, b, w, config, data, out))

    def _emit(
        self, b: Builder, w: Softmax | Norm, config: Config, data: View, out: Output, lanes: int
    ) -> None:
        size = w.channels
        chunks = smaller(config["chunks"], w.shape[3])
        with b.parallel(chunks) as (chunk,):
            first, count = share(b, w.shape[3], chunks, chunk)
            with b.loop(count, first) as row:
                array = data.array
                start = b.index(row * b.size(size))

                def value_at(offset: Expr) -> Expr:
                    return b.load(array, start + offset, lanes)

                mean = b.splat(0, lanes)
                if isinstance(w, Softmax):
                    mean = reduced(b, size, lanes, value_at, largest(b, lanes))
                    powers = b.allocate(size)
                    lift = _SOFTMAX_LIFT if w.op == "softmax" else 0
                    total = exponentials(b, size, lanes, value_at, mean, (powers, 0), lift)
                    if w.op == "softmax":
                        array = powers
                        start = 0
                        mean = b.splat(0, lanes)
                        factor = b.let(b.splat(1, lanes) / total)
                    else:
                        factor = b.let(b.splat(b.tir.log(b.first_lane(total, lanes)), lanes))
                else:
                    if w.op == "layer_norm":
                        mean = b.let(reduced(b, size, lanes, value_at) * b.inverse(size, lanes))
                    squares = reduced(b, size, lanes, _squared(b, value_at, mean))
                    factor = _inverse_deviation(b, squares, size, w, lanes)

                def write(offset: Expr) -> None:
                    value = b.let(value_at(offset) - mean)
                    value = b.let(value - factor if w.op == "log_softmax" else value * factor)
                    out.store(0, offset, row, [value], lanes)

                each_vector(b, size, lanes, write)


class GroupNormFamily(LayoutKeeper[GroupNorm]):
    """A thread takes as few whole groups as fill whole vectors, and passes over them thrice."""

    name = "groups"
    ops = ("group_norm",)
    versions = dict(sse=(1, 2), avx2=(1, 2), avx512=(1, 2), neon=(1, 2))
    knobs = dict(lanes=LANES)

    def work(self, w: GroupNorm, config: Config, cpu: Cpu) -> Work:
        each = 8.0 if config.in_layout == "NHWC" else 5.0  # there a pass uses part of each line
        return estimates.streaming(w, config, cpu, each, in_planes=4.0)

    def emit(
        self, b: Builder, w: GroupNorm, config: Config, data: View, weight: Array, out: Output
    ) -> None:
        if data.block == 1:
            write = partial(_emit_planes, b, w, data, out)
            return each_width(b, config["lanes"], data.pixels, write)
        size = w.channels // w.groups
        pixels = math.prod(w.shape[2:])
        lanes = math.gcd(config["lanes"], data.block)
        span = math.lcm(size, lanes)
        with b.parallel(w.shape[0], w.channels // span) as (image, part):

            def pixels_of(vector: Expr) -> Loader:
                start = b.index(data.offset(image, part * span + vector * lanes))
                return lambda pixel: b.load(data.array, start + pixel * data.block, lanes)

            means = b.allocate(span)
            squares = b.allocate(span)
            for sums in (means, squares):
                with b.loop(span // lanes) as vector:
                    value_at = pixels_of(vector)
                    if sums is squares:
                        mean = b.let(b.load(means, vector * lanes, lanes))
                        value_at = _squared(b, value_at, mean)
                    b.store(sums, vector * lanes, _long_sum(b, pixels, lanes, value_at), lanes)
                _average_groups(b, sums, span, size, pixels)
            with b.loop(span // lanes) as vector:
                value_at = pixels_of(vector)
                channel = b.index(part * span + vector * lanes)
                mean = b.let(b.load(means, vector * lanes, lanes))
                factor = _inverse_deviation(b, b.load(squares, vector * lanes, lanes), 1, w, lanes)
                with b.loop(pixels) as pixel:
                    value = b.let(b.let(value_at(pixel) - mean) * factor)
                    out.store(image, channel, pixel, [value], lanes)


def _long_sum(b: Builder, count: int, lanes: int, value_at: Loader) -> Expr:
    zero = b.splat(0, lanes)

    def segment(first: Expr, length: int) -> Expr:
        return folded(b, length, lambda i: value_at(first + i), zero) if length else zero

    whole = count // _SEGMENT
    rest = count % _SEGMENT
    total = segment(b.size(count - rest), rest)
    return (
        folded(b, whole, lambda i: segment(i * _SEGMENT, _SEGMENT), total, ways=1)
        if whole
        else total
    )


def _average_groups(b: Builder, sums: Array, span: int, size: int, pixels: int) -> None:
    """Replace each channel's sum with its group's mean."""
    with b.loop(span // size) as group:
        total = folded(b, size, lambda i: b.load(sums, group * size + i), b.splat(0, 1), ways=1)
        with b.loop(size) as i:
            b.store(sums, group * size + i, total * b.inverse(size * pixels, 1))


def _emit_planes(b: Builder, w: GroupNorm, data: View, out: Output, lanes: int) -> None:
    """In NCHW the vectors run over pixels."""
    size = w.channels // w.groups
    count = w.channels // w.groups * data.pixels
    with b.parallel(w.shape[0], w.groups) as (image, group):

        def plane(i: Expr) -> Loader:
            start = b.index(data.offset(image, group * size + i))
            return lambda pixel: b.load(data.array, start + pixel, lanes)

        def total(values: Loader) -> Expr:
            zero = b.splat(0, lanes)
            return folded(
                b, size, lambda i: reduced(b, data.pixels, lanes, values(i)), zero, ways=1
            )

        mean = b.let(total(plane) * b.inverse(count, lanes))
        squares = total(lambda i: _squared(b, plane(i), mean))
        factor = _inverse_deviation(b, squares, count, w, lanes)
        with b.loop(size) as i:
            value_at = plane(i)

            def write(pixel: Expr) -> None:
                value = b.let(b.let(value_at(pixel) - mean) * factor)
                out.store_pixels(image, group * size + i, pixel, value, lanes)

            each_vector(b, data.pixels, lanes, write)
