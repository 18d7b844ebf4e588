"""How a direct conv is cut into panels, tiles and chunks."""

import itertools
import math
from functools import cached_property

from ...graph.sizes import ceil_div, is_open
from ...graph.workloads import Conv
from ..emit.builder import Builder, Expr
from ..emit.gemm import largest_divisor
from ..emit.tensors import channel_block
from ..product import WorkSplit
from ..streams import stream_count
from .panels import Panels, Span

_FEWEST_STREAMED = 1 << 15  # weights


def is_pointwise(w: Conv) -> bool:
    return w.window == (1, 1) and not any(w.padding)


def has_streams(w: Conv) -> bool:
    """Whether one row is multiplied by several panels side by side."""
    is_dense = is_pointwise(w) and w.groups == 1 and w.shape[2] == 1
    return is_dense and math.prod(w.weight_shape) >= _FEWEST_STREAMED


class DirectGeometry(WorkSplit):
    @property
    def rows(self) -> int:
        return math.prod(self.workload.out_shape[2:])

    @property
    def blocks(self) -> int:
        return self.panels

    @cached_property
    def panels(self) -> int:
        return len(self.spans)

    @cached_property
    def last_vectors(self) -> int:
        """The vectors of the last panel that hold channels. Its others are not computed."""
        if self.workload.groups > 1:
            return self.config["vectors"]
        return ceil_div(self.workload.channels - self.spans[-1].channel, self.config["lanes"])

    @cached_property
    def streams(self) -> int:
        """The panels that are multiplied side by side, if there is one row."""
        if not has_streams(self.workload):
            return 1
        return stream_count(self.rows, self.panels, self.config["vectors"], self.config)

    @cached_property
    def keeps_to_rows(self) -> bool:
        """Whether no tile passes the end of a row. Its pixels then need no address each."""
        if self.by_lane or is_open(self.rows):  # AArch64 holds a pointer for each anyway
            return False
        return self.workload.out_shape[3] % self.tiles.size == 0

    @cached_property
    def unroll(self) -> int:
        """The input channels of a step. They are neighbours in memory, and in one group."""
        layout = "NHWC" if self.config["gather"] else self.config.in_layout
        block = channel_block(layout, self.workload.shape[1])
        neighbours = math.gcd(block, self.workload.weight_shape[1])
        most = self.config["unroll"]
        if self.by_lane:  # one vector, or two that overlap
            lanes = self.config["lanes"]
            most = min(most, 2 * lanes - 1 if neighbours % lanes else lanes)
        return largest_divisor(neighbours, most)

    @cached_property
    def taps(self) -> int:
        """The taps of a step. With few channels, as in a first layer, it takes a row or all."""
        window = self.workload.window
        most = self.config["unroll"]
        counts = [math.prod(window), window[1]]
        if self.by_lane:  # floats that lie apart take a load each, and many loads spill
            block = channel_block(self.config.in_layout, self.workload.shape[1])
            close = window[1] <= 3 or (block, self.workload.dilation[1]) == (self.unroll, 1)
            counts = [window[1]] if close and self.unroll < self.config["lanes"] else []
        return next((n for n in counts if n * self.unroll <= most), 1)

    @property
    def spare(self) -> int:
        """Floats before a padded copy of the input, so that one load takes a row of three."""
        return int(self.by_lane and any(self.workload.padding) and self.taps * self.unroll == 3)

    @cached_property
    def per_group(self) -> int:
        """The panels of a group if each has its own, else 0. It is whichever is less work.

        A group's first vector may begin in the group before, so one thread must write both.
        """
        w = self.workload
        lanes = self.config["lanes"]
        size = w.channels // w.groups
        block = channel_block(self.config.out_layout, w.channels)
        if block % lanes or self.config["splits"] > 1 or size < lanes:
            return 0
        count = max(
            ceil_div(start % lanes + size, self.width) for start in range(0, w.channels, size)
        )
        shared = sum(span.last - span.first + 1 for span in self._even_spans())
        return count if count * w.groups < shared else 0

    @cached_property
    def spans(self) -> list[Span]:
        if not self.per_group:
            return self._even_spans()
        size = self.workload.channels // self.workload.groups
        lanes = self.config["lanes"]
        panels = itertools.product(range(self.workload.groups), range(self.per_group))
        return [Span(g * size // lanes * lanes + i * self.width, g, g) for g, i in panels]

    def _even_spans(self) -> list[Span]:
        channels = self.workload.channels
        size = channels // self.workload.groups
        starts = range(0, channels, self.width)
        return [Span(c, c // size, (min(c + self.width, channels) - 1) // size) for c in starts]

    def locate(self, b: Builder, panel: Expr) -> Span:
        """An entry of `spans`, at run time."""
        w = self.workload
        lanes = self.config["lanes"]
        size = w.channels // w.groups
        if self.per_group:
            group = b.index(b.div(panel, self.per_group))
            channel = b.div(group * size, lanes) * lanes + b.mod(panel, self.per_group) * self.width
            return Span(b.index(channel), group, group)
        channel = b.index(panel * self.width)
        if w.groups == 1:
            return Span(channel, 0, 0)
        last = b.div(b.min(channel + self.width, w.channels) - 1, size)
        return Span(channel, b.index(b.div(channel, size)), b.index(last))

    @cached_property
    def packing(self) -> Panels:
        w = self.workload
        taps = math.prod(w.window)
        unroll = self.unroll if taps > 1 else 1  # with one tap, every step gives the same order
        return Panels((*w.weight_shape[:2], taps), w.groups, self.width, tuple(self.spans), unroll)

    @cached_property
    def steps(self) -> int:
        """The steps of the longest panel."""
        groups = max(span.last - span.first + 1 for span in self.spans)
        return groups * self.workload.weight_shape[1] // self.unroll
