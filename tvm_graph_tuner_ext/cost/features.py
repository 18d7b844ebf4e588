"""What makes one transform dearer per byte than another, as columns of numbers."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..planning.layouts import PLAIN, Transform, block_of

_LINE = 64  # bytes in a cache line
_WAY = 4096  # addresses this far apart compete for one set of a level 1 cache
_VECTOR = 16  # TVM's CPU schedule vectorises the result's last axis in pieces of this length
_USUAL_CACHES = (32 << 10, 1 << 20, 16 << 20)
_CHANNEL = PLAIN.index("C")


class _Side:
    """One end of many transforms: where the logical axes N, C, H and W lie in memory."""

    def __init__(self, shapes: np.ndarray, layouts: list[str]) -> None:
        table = np.array([_layout_row(layout) for layout in layouts])
        order, self.block = table[:, :4], table[:, 4]
        rows = np.arange(len(shapes))
        width = np.maximum(self.block, 1)
        sizes = shapes.copy()
        sizes[:, _CHANNEL] //= width
        self.extents = np.take_along_axis(sizes, order, axis=1)
        inner = np.cumprod(self.extents[:, ::-1], axis=1)[:, ::-1] // self.extents
        self.strides = np.empty_like(sizes)
        np.put_along_axis(self.strides, order, inner * width[:, None], axis=1)
        self.last = np.where(self.block > 0, self.block, self.extents[:, 3])
        # The axis that moves fastest, passing over those of length 1.
        moving = np.where(sizes > 1, self.strides, np.iinfo(np.int64).max).argmin(axis=1)
        self.axis = np.where(self.block > 1, _CHANNEL, moving)
        self.run = np.where(self.block > 1, self.block, sizes[rows, self.axis])
        self.kind = np.where(self.block > 0, 2, order[:, 3] == _CHANNEL)


def features(transforms: Sequence[Transform], caches: Sequence[int] = ()) -> np.ndarray:
    """A row for each transform. Changing a column needs a new version of model.json."""
    shapes = np.array([t.shape for t in transforms], dtype=np.int64)
    rows, elements = np.arange(len(shapes)), shapes.prod(axis=1)
    nbytes = np.array([t.nbytes for t in transforms])
    item, pixels = nbytes // elements, shapes[:, 2] * shapes[:, 3]
    src = _Side(shapes, [t.src for t in transforms])
    dst = _Side(shapes, [t.dst for t in transforms])

    # Elements that are neighbours on both sides, and so move as one.
    spatial = (src.axis != _CHANNEL) & (src.axis == dst.axis)
    shared = np.where(src.axis == dst.axis, np.gcd(src.run, dst.run), 1)
    shared = np.where(spatial | ((src.run == dst.run) & (shared > 1)), elements, shared)
    columns = [
        nbytes,
        np.searchsorted(caches or _USUAL_CACHES, 2 * nbytes),
        item,
        *shapes.T,
        pixels,
        shared,
        shared * item,
        dst.run / src.run,  # the direction: gathering into longer runs, or scattering from them
        np.maximum(src.run, dst.run) % np.minimum(src.run, dst.run) == 0,
        src.kind * 3 + dst.kind,
        dst.last % _VECTOR,
        dst.last % _VECTOR / dst.last,  # the share left to scalar code
        dst.last * np.where(dst.block > 0, shapes[:, 3], 1),
        dst.extents[:, 0] * dst.extents[:, 1],  # what threads share out
    ]
    for side, other in ((src, dst), (dst, src)):
        # Walking along the other side's fastest axis jumps through this side's memory.
        jump = side.strides[rows, other.axis] * item
        streams = np.where(shared == elements, 1, np.maximum(other.run // shared, 1))
        alignment = np.minimum(jump & -jump, _WAY)
        columns += [
            side.kind,
            side.block,
            side.last,
            side.run * item,
            side.run & -side.run,
            side.run & (side.run - 1) == 0,
            jump,
            alignment,
            streams,
            streams * np.maximum(alignment, _LINE) / _WAY,  # lines that compete for a cache set
            side.run * pixels * item,  # what is swept before a line is met again
        ]
    return np.column_stack(columns).astype(np.float32)


@cache
def _layout_row(layout: str) -> tuple[int, ...]:
    block = block_of(layout) or 0
    return (*map(PLAIN.index, layout[:4]), block)
