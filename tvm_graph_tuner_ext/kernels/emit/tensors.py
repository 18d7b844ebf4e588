"""Where a kernel finds its input, and how its results reach the output.

Every layout is a blocked one here: NCHW has blocks of one channel, and NHWC has a single block.
A dense layer's matrix is an NHWC image with a pixel for each row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...graph.epilogues import Operand, Step
from ...graph.layouts import PLAIN, Shape, block_of
from ...graph.sizes import ceil_div, is_open
from ...graph.workloads import BYTES, MATRIX, Conv, Dense, Workload
from ..spec import Config
from .builder import LINE_FLOATS, Array, Builder, Expr
from .epilogue import apply_steps


def channel_block(layout: str, channels: int) -> int:
    return (
        channels if layout in ("NHWC", MATRIX) else 1 if layout == PLAIN else block_of(layout) or 1
    )


def as_image(workload: Workload) -> Any:
    """A matrix as an image of one line. A dense layer becomes the 1x1 conv that it is."""
    if len(workload.shape) != 2:
        return workload
    rows, columns = workload.shape
    shape = 1, columns, 1, rows
    if not isinstance(workload, Dense):
        return replace(workload, shape=shape)
    conv = Conv("conv2d", shape, workload.channels, dtypes=workload.dtypes)
    return replace(conv, has_zero_point=workload.has_zero_point, storage=workload.storage)


def vector_width(lanes: int, size: int) -> int:
    """The widest vector that fits in `size` floats."""
    return min(lanes, 1 << (size.bit_length() - 1))


def each_width(b: Builder, lanes: int, size: int, write: Callable[[int], None]) -> None:
    """Call write(width) with vectors that fit in `size`. An open size gets code for two widths."""
    if not is_open(size):
        write(vector_width(lanes, size))
    elif lanes == 1:
        write(1)
    else:
        b.branch(b.size(size) >= lanes, lambda: write(lanes), lambda: write(1))


def odd_lines(floats: int) -> int:
    """Room for so many, in an odd number of lines, so that such runs spread over a cache's sets."""
    return (ceil_div(floats, LINE_FLOATS) // 2 * 2 + 1) * LINE_FLOATS


def channel_lanes(w: Workload, config: Config) -> int:
    """The channels in a vector. The last vector of a block overlaps the one before if need be."""
    block = channel_block(config.in_layout, w.channels)
    if block == w.channels or config.in_layout == config.out_layout:
        return vector_width(config["lanes"], block)
    return math.gcd(config["lanes"], block)


def share(b: Builder, total: int, parts: int, part: Expr) -> tuple[Expr, Expr]:
    """The start and length of one of `parts` nearly equal runs."""
    if total % parts == 0:
        return b.index(part * b.size(total // parts)), b.size(total // parts)

    def boundary(index: Expr) -> Expr:
        wide = b.tir.Cast("int64", b.integer(index)) * b.size(total)  # it may pass 32 bits
        return b.index(b.tir.Cast("int32", b.div(wide, parts)))

    start = boundary(part)
    return start, b.index(boundary(part + 1) - start)


@dataclass(frozen=True)
class View:
    """An array seen as a logical NCHW tensor."""

    b: Builder
    array: Array
    shape: Shape
    block: int
    zero: Expr = None  # the integer that stands for zero, if there is one

    @property
    def dtype(self) -> str:
        return self.array.dtype

    @property
    def line(self) -> int:
        """The elements in a cache line."""
        return 4 * LINE_FLOATS if self.dtype in BYTES else LINE_FLOATS

    @property
    def pixels(self) -> int:
        return self.shape[2] * self.shape[3]

    @property
    def plane(self) -> Expr:
        """The floats from one block of channels to the next."""
        return self.b.size(self.pixels * self.block)

    @property
    def step(self) -> Expr:
        """The floats from one pixel to the next. Only a matrix's block may be open."""
        return self.b.size(self.block)

    def offset(self, image: Expr, channel: Expr) -> Expr:
        """Where the channel's first pixel lies."""
        start = image * self.b.size(self.shape[1] * self.pixels)
        if self.block == self.shape[1]:
            return start + channel
        return (
            start + self.b.div(channel, self.block) * self.plane + self.b.mod(channel, self.block)
        )


def view_of(b: Builder, array: Array, shape: Shape, layout: str) -> View:
    return View(b, array, shape, channel_block(layout, shape[1]))


@dataclass(frozen=True)
class Planes:
    """One number for each image and channel."""

    array: Array


@dataclass(frozen=True)
class Output:
    """Runs the epilogue, and stores to channels `first` onwards of `view`."""

    b: Builder
    view: View
    first: int
    channels: int
    steps: Sequence[Step]
    arguments: Sequence[Array | Planes | View]  # for a "channel", a "plane" and a "tensor"
    keep: Expr = None  # channels below this one stay as they are

    def store(
        self, image: Expr, channel: Expr, pixel: Expr, values: Sequence[Expr], lanes: int
    ) -> None:
        """Store vectors over channels, one for each pixel from `pixel` on.

        `channel` is a multiple of `lanes`, or else the vector lies within one block.
        """
        if self.takes_vectors(lanes):
            self._store(image, channel, pixel, values, lanes, lanes)
        else:
            self._store_lanes(image, channel, pixel, values, lanes, lanes)

    def store_clipped(
        self, image: Expr, channel: Expr, pixel: Expr, values: Sequence[Expr], lanes: int
    ) -> None:
        """Like `store`, for vectors that may reach past the last channel.

        `channel` is a multiple of `lanes`.
        """
        b = self.b
        left = self.channels - channel
        rest = self.channels % lanes

        def store_rest() -> None:
            self._store(image, channel, pixel, values, lanes, lanes, rest)

        if self.takes_vectors(lanes):
            b.branch(
                left >= lanes,
                lambda: self._store(image, channel, pixel, values, lanes, lanes),
                (lambda: b.branch(left > 0, store_rest)) if rest else None,
            )
        else:
            self._store_lanes(image, channel, pixel, values, lanes, b.min(left, lanes))

    def store_pixels(
        self, image: Expr, channel: Expr, pixel: Expr, value: Expr, lanes: int
    ) -> None:
        """Store a vector over pixels, to an NCHW output."""
        self._store(image, channel, pixel, [value], lanes, 1)

    def prefetch(self, image: Expr, channel: Expr, pixel: Expr, pixels: int) -> None:
        """Ask for the lines that `store` will touch."""
        for view, first in [(self.view, self.first), *((a, 0) for a in self.arguments)]:
            if isinstance(view, View):
                start = self.b.index(view.offset(image, channel + first) + pixel * view.block)
                for offset in range(0, pixels * view.block, max(view.line, view.block)):
                    self.b.prefetch(view.array, start + offset)

    @property
    def line(self) -> int:
        """The fewest elements in a cache line of a tensor that `store` touches."""
        return min(view.line for view in (self.view, *self.arguments) if isinstance(view, View))

    def takes_vectors(self, lanes: int) -> bool:
        return self.view.block % lanes == 0 or self.view.block == self.view.shape[1]

    def _store_lanes(
        self,
        image: Expr,
        channel: Expr,
        pixel: Expr,
        values: Sequence[Expr],
        lanes: int,
        count: Expr,
    ) -> None:
        b = self.b
        spill = b.allocate(len(values) * lanes)
        held = "int32" if "int" in b.dtype(values[0]) else "float32"
        for i, value in enumerate(values):
            b.store(spill, i * lanes, b.bits(b.cast(value, held, lanes), "float32", lanes), lanes)
        with b.loop(count) as lane, b.loop(len(values)) as i:
            value = b.bits(b.load(spill, i * lanes + lane), held, 1)
            self._store(image, channel + lane, pixel + i, [value], 1, 1)

    def _store(
        self,
        image: Expr,
        channel: Expr,
        pixel: Expr,
        values: Sequence[Expr],
        lanes: int,
        channels: int,
        used: int = 0,
    ) -> None:
        """A vector has `channels` channels. If only the first are `used`, no other is touched."""
        b = self.b

        def read(array: Array, at: Expr, count: int) -> Expr:
            return _load_ends(b, array, at, count, used) if used else b.load(array, at, count)

        start = b.index(self.view.offset(image, channel + self.first) + pixel * self.view.step)

        def find(argument: Array | Planes | View) -> Expr:
            """The offset of a tensor, or the value of any other argument."""
            if isinstance(argument, View):
                return b.index(argument.offset(image, channel) + pixel * argument.step)
            at = channel
            if isinstance(argument, Planes):
                argument = argument.array
                at = image * b.size(self.channels) + channel
            return b.let(b.splat(read(argument, at, channels), lanes // channels))

        known = list(map(find, self.arguments))
        if self.keep is not None:
            lane = b.let(b.ramp(b.index(channel - self.keep), 1, lanes))
        for i, value in enumerate(values):

            def load(operand: Operand, i: int = i) -> Expr:
                argument = self.arguments[int(operand.value)]
                held = known[int(operand.value)]
                if isinstance(argument, View):
                    return b.let(read(argument.array, held + i * argument.step, lanes))
                return held

            result = b.cast(apply_steps(b, self.steps, value, lanes, load), self.view.dtype, lanes)
            at = start + i * self.view.step
            if self.keep is not None:
                # Or LLVM would make a masked store of this, which is slow on AMD.
                old = read(self.view.array, at + b.hidden_zero, lanes)
                result = b.tir.Select(lane >= 0, result, old)
            if used:
                _store_ends(b, self.view.array, at, b.let(result), used)
            else:
                b.store(self.view.array, at, result, lanes)


def _load_ends(b: Builder, array: Array, at: Expr, lanes: int, count: int) -> Expr:
    """A vector whose first `count` lanes come from two narrower ones, which may overlap."""
    size = 1 << count.bit_length() - 1
    if size == 1:
        return b.splat(b.load(array, at), lanes)
    ends = [b.load(array, at + first, size) for first in (0, count - size)]
    places = [*range(size), *range(3 * size - count, 2 * size)]
    ends += ends[:1] * (lanes // size - 2)  # TVM makes no vector longer than its operands
    return b.shuffle(ends, places + [0] * (lanes - count))


def _store_ends(b: Builder, array: Array, at: Expr, vector: Expr, count: int) -> None:
    """The inverse of `_load_ends`. A masked store would be slow on AMD."""
    size = 1 << count.bit_length() - 1
    for first in sorted({0, count - size}):
        b.store(array, at + first, b.shuffle([vector], range(first, first + size)), size)


def copy_floats(
    b: Builder,
    target: Array,
    start: Expr,
    size: int,
    lanes: int,
    source: tuple[Array, Expr] | Expr,
) -> None:
    """Fill a run of `target` from an array and offset, or with a number."""
    if size == 0:
        return
    lanes = lanes if is_open(size) else vector_width(lanes, size)

    def move(offset: Expr, lanes: int = lanes) -> None:
        if isinstance(source, tuple):
            value = b.load(source[0], source[1] + offset, lanes)
        else:
            value = b.splat(source, lanes)
        b.store(target, start + offset, value, lanes)

    with b.loop(size // lanes) as i:
        move(i * lanes)
    if size % lanes and is_open(size):
        with b.loop(size % lanes, size // lanes * lanes) as i:
            move(i, 1)
    elif size % lanes:
        move(size - lanes)


def stage_rows(
    b: Builder,
    source: View,
    start: Expr,
    target: View,
    plane: Expr,
    top: Expr,
    rows: Expr,
    left: int,
    lanes: int,
    fill: float = 0.0,
) -> None:
    """Copy `rows` rows from `top` on of the plane at `start`, with padding all round them."""
    width = source.shape[3] * source.block
    padded = target.shape[3] * source.block
    left *= source.block
    with b.loop(rows) as row:
        to = b.index(plane * target.plane + row * b.size(padded))
        origin = b.index(start + (top + row) * b.size(width))

        def copy() -> None:
            copy_floats(b, target.array, to, left, lanes, fill)
            copy_floats(b, target.array, to + b.size(left), width, lanes, (source.array, origin))
            copy_floats(
                b,
                target.array,
                to + b.size(left) + b.size(width),
                padded - left - width,
                lanes,
                fill,
            )

        b.branch(
            b.within(top + row, source.shape[2]),
            copy,
            lambda: copy_floats(b, target.array, to, padded, lanes, fill),
        )
