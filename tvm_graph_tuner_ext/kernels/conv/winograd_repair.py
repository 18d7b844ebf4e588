"""Tiles of a Winograd conv whose input is not finite, computed again as a direct conv.

The transforms mix all of a tile's inputs, so a NaN or an infinity would reach outputs that do not
depend on it, and an infinity would turn into NaN. Such tiles are rare, so this code is small and
not fast. It recovers each weight from the transformed ones, which spares a second copy of them.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import Output, View, copy_floats
from .winograd_geometry import WinogradGeometry

# A recovered weight that is smaller than this share of its terms is their rounding, and was 0.
_ROUNDING = 4e-7


@dataclass(frozen=True)
class Repair:
    """It repairs the tiles of one image, in one thread's blocks of output channels."""

    b: Builder
    g: WinogradGeometry
    data: View
    weight: Array
    out: Output
    image: Expr
    first_block: Expr
    blocks: Expr

    def run(self, products: Array, first_tile: Expr, tiles: Expr) -> None:
        """`products` are a block's. An input that is not finite reaches every channel of them."""
        b = self.b
        g = self.g
        rows, columns = (_covering_points(g.matrices(axis).data) for axis in (0, 1))
        points = [y * g.patch[1] + x for y in rows for x in columns]
        stride = g.stride(g.group * g.width)
        with b.loop(tiles) as tile:
            first, *others = (b.load(products, p * stride + tile * g.width) for p in points)
            total = b.let(sum(others, first))
            with b.when(b.is_nan(total - b.let(total))):
                top = b.index(b.div(first_tile + tile, g.grid[1]) * g.tile[0])
                left = b.index(b.mod(first_tile + tile, g.grid[1]) * g.tile[1])
                with b.when(self._outputs_without_nan((top, left)) > 0):
                    self._recompute((top, left))

    def _each_output(self, corner: tuple[Expr, Expr], visit: Callable[..., None]) -> None:
        """`visit` takes an output's row and column, and its place in the tile."""
        b = self.b
        g = self.g
        top, left = corner
        height, width = map(b.size, g.workload.out_shape[2:])
        rows = b.index(b.min(height - top, g.tile[0]))
        columns = b.index(b.min(width - left, g.tile[1]))
        with b.loop(rows) as y, b.loop(columns) as x:
            visit(b.index(top + y), b.index(left + x), b.index(y * g.tile[1] + x))

    def _input(self, channel: Expr, y: Expr, x: Expr, tap: tuple[Expr, Expr]) -> Expr:
        """What an output multiplies by one tap, which is 0 in the padding."""
        b = self.b
        w = self.g.workload
        data = self.data
        row = b.index(y * w.strides[0] + tap[0] - b.size(w.padding[0]))
        column = b.index(x * w.strides[1] + tap[1] - b.size(w.padding[1]))
        value = b.register(b.splat(0, 1))
        with b.when(b.within(row, w.shape[2])), b.when(b.within(column, w.shape[3])):
            pixel = row * b.size(w.shape[3]) + column
            place = data.offset(self.image, channel) + pixel * data.block
            b.assign(value, b.load(data.array, place))
        return value.value

    def _outputs_without_nan(self, corner: tuple[Expr, Expr]) -> Expr:
        """The outputs with no NaN in the first channel of their window. The others are right.

        After one conv a pixel is NaN in all its channels, so most tiles need no more than this.
        """
        b = self.b
        window = self.g.workload.window
        count = b.register(b.integer(0))

        def probe(y: Expr, x: Expr, _: Expr) -> None:
            total = b.register(b.splat(0, 1))
            with b.loop(window[0]) as i, b.loop(window[1]) as j:
                b.assign(total, total.value + b.tir.abs(self._input(0, y, x, (i, j))))
            b.assign(count, count.value + b.select(b.is_nan(total.value), 0, 1))

        self._each_output(corner, probe)
        return count.value

    def _recompute(self, corner: tuple[Expr, Expr]) -> None:
        b = self.b
        g = self.g
        w = self.g.workload
        lanes = g.config["lanes"]
        vectors = g.config["vectors"]
        tables = [self._recovery_table(axis) for axis in (0, 1)]
        sums = b.allocate(math.prod(g.tile) * lanes)
        panels = b.loop(self.blocks * g.group, self.first_block * g.group)
        with panels as panel, b.loop(vectors) as vector:
            copy_floats(b, sums, 0, math.prod(g.tile) * lanes, lanes, 0.0)
            with b.loop(w.shape[1]) as c, b.loop(w.window[0]) as i, b.loop(w.window[1]) as j:
                factor = self._weights(tables, panel, vector, c, (i, j))

                def add(y: Expr, x: Expr, place: Expr) -> None:
                    product = b.splat(self._input(c, y, x, (i, j)), lanes) * factor
                    total = product + b.load(sums, place * lanes, lanes)
                    b.store(sums, place * lanes, total, lanes)

                self._each_output(corner, add)
            channel = b.index(panel * g.width + vector * lanes)

            def store(y: Expr, x: Expr, place: Expr) -> None:
                total = b.let(b.load(sums, place * lanes, lanes))
                pixel = b.index(y * b.size(w.out_shape[3]) + x)
                self.out.store_clipped(self.image, channel, pixel, [total], lanes)

            self._each_output(corner, store)

    def _recovery_table(self, axis: int) -> Array:
        """Taps by points: a left inverse of the weights' transform along one axis."""
        transform = self.g.matrices(axis).weight
        sizes = np.abs(transform).sum(1)  # each row's rounding is in proportion to its own size
        inverse = np.linalg.pinv(transform / sizes[:, None]) / sizes
        table = self.b.allocate(inverse.size)
        for place, factor in enumerate(inverse.round(9).ravel()):
            self.b.store(table, place, self.b.splat(float(factor) + 0.0, 1))
        return table

    def _weights(
        self, tables: list[Array], panel: Expr, vector: Expr, channel: Expr, tap: tuple[Expr, Expr]
    ) -> Expr:
        """A vector of output channels, for one input channel and one tap of the written window."""
        b = self.b
        g = self.g
        w = self.g.workload
        lanes = self.g.config["lanes"]
        down, across = w.strides
        height, width = g.patch
        phase = b.mod(tap[0], down) * across + b.mod(tap[1], across)
        first_panel = b.div(panel, g.group) * (g.points * g.group) + b.mod(panel, g.group)
        row = b.index(first_panel * g.inputs + phase * w.shape[1] + channel)
        total = b.register(b.splat(0, lanes))
        size = b.register(b.splat(0, lanes))
        with b.loop(height) as y, b.loop(width) as x:
            factor = b.load(tables[0], b.div(tap[0], down) * height + y)
            factor *= b.load(tables[1], b.div(tap[1], across) * width + x)
            at = (row + (y * width + x) * (g.group * g.inputs)) * g.width + vector * lanes
            term = b.let(b.load(self.weight, at, lanes) * b.splat(factor, lanes))
            b.assign(total, total.value + term)
            b.assign(size, size.value + b.tir.abs(term))
        was_zero = b.tir.abs(total.value) < size.value * _ROUNDING
        return b.let(b.tir.Select(was_zero, b.splat(0, lanes), total.value))


def _covering_points(transform: np.ndarray) -> tuple[int, ...]:
    """The fewest rows of the input's transform that between them read every input."""
    rows = range(len(transform))
    choices = (some for count in rows for some in itertools.combinations(rows, count + 1))
    return next(some for some in choices if transform[list(some)].any(0).all())
