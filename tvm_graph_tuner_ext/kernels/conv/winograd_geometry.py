"""How a Winograd conv is cut into tiles, panels and chunks."""

import math
from dataclasses import replace
from functools import cached_property

from ...graph.layouts import Shape
from ...graph.sizes import ceil_div, is_open
from ...graph.workloads import Conv
from ..emit.builder import Builder, Expr
from ..emit.gemm import OpenTiles, Tiles, largest_divisor
from ..emit.tensors import channel_block, odd_lines
from ..product import WorkSplit
from . import cook_toom


def unstrided_window(w: Conv) -> Shape:
    """The window once the phases of the stride have become channels."""
    return tuple(map(ceil_div, w.window, w.strides))


class WinogradGeometry(WorkSplit):
    types = "float32", "float32"  # of the transformed inputs, and of their products
    few_tiles = 2  # threads that share the channels each transform the inputs

    @property
    def rows(self) -> int:
        """The rows of the product, each of which is a Winograd tile."""
        return math.prod(self.grid)

    @property
    def blocks(self) -> int:
        """The runs of output channels, each of which is a `group` of panels."""
        return ceil_div(self.workload.channels, self.width) // self.group

    @cached_property
    def tiles(self) -> Tiles:
        """The rows lie in scratch, which has room for a whole last tile."""
        tiles = super().tiles
        return replace(tiles, overlaps=False) if isinstance(tiles, OpenTiles) else tiles

    @cached_property
    def tile(self) -> Shape:
        return self.config["rows"], self.config["columns"]

    @cached_property
    def window(self) -> Shape:
        return unstrided_window(self.workload)

    @cached_property
    def patch(self) -> Shape:
        """The input of a tile, which is also the shape of its transform."""
        return tuple(size + taps - 1 for size, taps in zip(self.tile, self.window))

    @cached_property
    def points(self) -> int:
        return math.prod(self.patch)

    @cached_property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.workload.out_shape[2:], self.tile))

    @cached_property
    def inputs(self) -> int:
        return self.workload.shape[1] * math.prod(self.workload.strides)

    @cached_property
    def staged(self) -> bool:
        """Whether the input must be copied to get vectors over its channels."""
        lanes = self.config["lanes"]
        channels = self.workload.shape[1]
        block = channel_block(self.config.in_layout, channels)
        return self.workload.strides != (1, 1) or not (
            block % lanes == 0 or lanes < block == channels
        )

    @cached_property
    def depth(self) -> int:
        """The floats of a tile at one point."""
        return ceil_div(self.inputs, self.config["lanes"]) * self.config["lanes"]

    @cached_property
    def group(self) -> int:
        return largest_divisor(ceil_div(self.workload.channels, self.width), self.config["group"])

    @cached_property
    def capacity(self) -> int:
        """The Winograd tiles of the longest chunk."""
        if is_open(self.rows):
            return self.chunk_tiles * self.tiles.size
        return min(ceil_div(self.tiles.count, self.chunks) * self.tiles.size, self.tiles.total)

    def stride(self, floats: int) -> int:
        """The distance between points."""
        return odd_lines(self.capacity * floats)

    def finished(self, b: Builder, value: Expr) -> Expr:
        """A result, from what the output transform gives."""
        return value

    def matrices(self, axis: int) -> cook_toom.Matrices:
        return cook_toom.matrices(self.tile[axis], self.window[axis])
