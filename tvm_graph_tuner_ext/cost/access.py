"""How transforms walk through memory when the result is written in order, as numpy columns."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..graph.layouts import PLAIN, Transform, block_of
from .caches import LINE_BYTES, PAGE, alignment

VECTOR = 16  # TVM's CPU schedule vectorises the result's last axis in pieces of this length
_CHANNEL = PLAIN.index("C")


class Side:
    """One end of the transforms: where the logical axes N, C, H and W lie in memory."""

    def __init__(self, shapes: np.ndarray, layouts: list[str]) -> None:
        table = np.array([_layout_row(layout) for layout in layouts])
        order = table[:, :4]
        self.block = table[:, 4]
        width = np.maximum(self.block, 1)
        sizes = shapes.copy()
        sizes[:, _CHANNEL] //= width
        self.extents = np.take_along_axis(sizes, order, axis=1)
        inner = np.cumprod(self.extents[:, ::-1], axis=1)[:, ::-1] // self.extents
        self.strides = np.empty_like(sizes)
        np.put_along_axis(self.strides, order, inner * width[:, None], axis=1)
        self.last = np.where(self.block > 0, self.block, self.extents[:, 3])
        self.row = width * self.extents[:, 3]
        # The axis that moves fastest, passing over those of length 1, and how far it runs.
        moving = np.where(sizes > 1, self.strides, np.iinfo(np.int64).max).argmin(axis=1)
        self.axis = np.where(self.block > 1, _CHANNEL, moving)
        self.run = np.where(self.block > 1, self.block, sizes[np.arange(len(sizes)), self.axis])
        self.along_channels = self.axis == _CHANNEL
        self.kind = np.where(self.block > 0, 2, order[:, 3] == _CHANNEL)  # NCHW, NHWC, blocked

    def jump(self, other: "Side") -> np.ndarray:
        """The elements skipped here by a step along the other side's fastest axis."""
        return self.strides[np.arange(len(self.axis)), other.axis]


class Access:
    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.shapes = shapes = np.array([t.shape for t in transforms], dtype=np.int64)
        self.elements = shapes.prod(axis=1)
        self.pixels = shapes[:, 2] * shapes[:, 3]
        self.nbytes = np.array([t.nbytes for t in transforms])
        self.item = item = self.nbytes // self.elements
        self.src = src = Side(shapes, [t.src for t in transforms])
        self.dst = dst = Side(shapes, [t.dst for t in transforms])
        self.tasks = self.elements // dst.row // np.where(dst.block > 0, 1, dst.extents[:, 2])

        # What a vector of the result is made from: one load, even steps, or index arithmetic.
        parallel = src.axis == dst.axis
        spatial = ~src.along_channels & ~dst.along_channels
        self.copy = (self.pixels == 1) | spatial | (parallel & (src.run == dst.run))
        whole = (src.run % dst.run == 0) | (np.gcd(src.run, dst.run) % VECTOR == 0)
        self.contiguous = self.copy | (parallel & whole)
        self.irregular = parallel & ~self.contiguous
        self.strided = ~parallel & ~self.contiguous
        self.ragged = (dst.last > VECTOR) & (dst.last % VECTOR > 0)  # so not vectorised by TVM
        self.shared = np.where(parallel, np.gcd(src.run, dst.run), 1)  # neighbours on both sides

        # A line of the source is used a piece at a time. In between, `places` others are
        # visited, `stride` bytes apart: the pixels, or the channels of the result's run.
        taken = np.where(parallel, np.minimum(src.run, dst.run), 1)
        self.piece = taken * item
        self.sweeps = src.along_channels & (src.run > taken) & ~self.copy
        run_bytes = np.where(src.along_channels, src.run, 1) * item
        self.stride = np.where(self.sweeps, run_bytes, run_bytes * self.pixels)
        self.places = np.where(self.sweeps, self.pixels, np.where(self.copy, 1, dst.run / taken))
        line_bytes = np.where(self.sweeps, np.minimum(run_bytes, LINE_BYTES), LINE_BYTES)
        self.visits = np.where(self.copy, 1, np.maximum(line_bytes / self.piece, 1))
        self.footprint = self.places * np.minimum(self.stride, np.maximum(self.piece, LINE_BYTES))
        self.pages = self.places * np.minimum(self.stride / PAGE, 1)
        # A power-of-two stride uses only some sets, which is like needing a larger cache.
        self.alignment = alignment(self.stride)
        crowding = np.maximum(self.alignment / np.maximum(self.piece, LINE_BYTES), 1)
        self.pressure = self.footprint * crowding


@cache
def _layout_row(layout: str) -> tuple[int, ...]:
    block = block_of(layout) or 0
    return (*map(PLAIN.index, layout[:4]), block)
