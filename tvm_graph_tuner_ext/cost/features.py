"""What explains a transform's time."""

import numpy as np

from .access import LINE_BYTES, PAGE, VECTOR, Access

VERSION = 1  # raise it with any change to a column, here or in `Access`; older fits are then redone
_TLB_PAGES = 64
_TILE = 8


def amounts(a: Access) -> np.ndarray:
    """Amounts of work whose times add up. The first two are the call and the tensor's bytes."""
    src, dst, n = a.src, a.dst, a.elements
    first, second, last = a.caches
    vector = np.minimum(dst.run, VECTOR)
    side = np.maximum(_TILE // a.shared, 1)  # of the tiles that the Relax schedule transposes
    runs = [np.where(s.along_channels, s.run, a.pixels) for s in (src, dst)]
    rows = np.where(a.strided, np.minimum(*runs), np.maximum(*runs) // a.shared)
    tile = np.clip(rows, 1, side) * side
    again = a.nbytes * (a.visits - 1)  # read anew if the lines do not stay in a cache
    columns = [
        np.ones(len(n)),
        a.nbytes,
        # Bytes that come from beyond each cache.
        *(a.nbytes * _beyond(2 * a.nbytes, size) for size in (second, last, last / 4)),
        *(again * _beyond(a.pressure, size, 4) for size in (first, 2 * first, second)),
        *(again * _beyond(a.pressure, size) for size in (second, last)),
        a.nbytes * a.visits * _beyond(a.pages, _TLB_PAGES, 4),
        a.nbytes
        * _beyond(2 * a.nbytes, second)
        * a.sweeps
        * np.sqrt(a.stride / a.piece)
        * (a.stride > LINE_BYTES),
        # Elements, by how they are gathered.
        n * a.strided,
        a.nbytes * ~a.copy,
        n * a.strided * a.ragged * dst.along_channels,
        n * a.irregular,
        n * a.irregular * ~a.ragged,
        n * a.irregular * a.ragged * (dst.run % src.run > 0),
        n * a.irregular * ~_power_of_two(src.run),
        n * a.contiguous * a.ragged,
        n * a.contiguous * ~_power_of_two(vector),
        n * ~a.contiguous * a.ragged,
        n * ~a.contiguous * (dst.last == 1),
        # Turns of the inner loops.
        n * a.contiguous * ~a.copy / vector,
        n / dst.run,
        n / dst.row,
        n * ~a.copy / a.shared / tile,
        n * ~a.copy * ~_power_of_two(tile * a.shared),
    ]
    return np.column_stack(columns)


def features(a: Access) -> np.ndarray:
    """Columns for the trees."""
    src, dst = a.src, a.dst
    columns = [
        a.nbytes,
        np.searchsorted(a.caches, 2 * a.nbytes),  # the cache level that holds both tensors
        a.item,
        a.elements,
        a.pixels,
        *a.shapes.T,
        a.copy,
        a.strided + 2 * a.irregular,
        a.shared,
        a.shared * a.item,
        dst.run / src.run,  # the direction: gathering into longer runs, or scattering from them
        src.kind * 3 + dst.kind,
        np.maximum(src.run, dst.run) % np.minimum(src.run, dst.run) == 0,
        np.where(a.ragged, 0, np.minimum(dst.run, VECTOR)),
        dst.last % VECTOR,
        dst.last % VECTOR / dst.last,
        dst.row,
        dst.extents[:, 0] * dst.extents[:, 1],  # what threads share out
        *(a.piece, a.stride, a.places, a.visits, a.footprint, a.pages, a.alignment, a.pressure),
        a.sweeps * a.stride * a.pixels,
    ]
    for side, other in ((src, dst), (dst, src)):
        jump = side.jump(other) * a.item
        alignment = np.minimum(jump & -jump, PAGE)
        columns += [
            *(side.kind, side.block, side.last, side.run, side.run * a.item),
            side.run & -side.run,
            _power_of_two(side.run),
            jump,
            alignment,
            other.run / a.shared * np.maximum(alignment, LINE_BYTES),
        ]
    return np.column_stack(columns).astype(np.float32)


def _beyond(size: np.ndarray, capacity: float, sharpness: int = 2) -> np.ndarray:
    """A smooth step from 0 to 1 as `size` outgrows `capacity`."""
    ratio = (size / capacity) ** sharpness
    return ratio / (1 + ratio)


def _power_of_two(n: np.ndarray) -> np.ndarray:
    return n & (n - 1) == 0
