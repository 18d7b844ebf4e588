"""The work of Relay's schedule, which writes the result in order, 16 elements at a time."""

from collections.abc import Sequence

import numpy as np

from ..graph.layouts import Transform
from .access import VECTOR, Access
from .caches import (
    LINE_BYTES,
    PAGE,
    Caches,
    beyond,
    evicted,
    power_of_two,
    resonance,
    set_loads,
)
from .work import TransformWork

_TLB_PAGES = 64, 2048
_WIDTHS = 1, 2, 4


def relay_work(transforms: Sequence[Transform], caches: Caches, threads: int) -> TransformWork:
    a = Access(transforms)
    share = np.ceil(a.tasks / threads) / a.tasks  # of the busiest thread
    loads = set_loads(a.stride, a.places)
    core = _core(a)
    memory = _memory(a, caches, a.nbytes * share, loads)
    return TransformWork.of(
        [np.ones(len(share)), a.nbytes],
        [amount * share for amount in core],
        [amount * share for amount in memory],
        [*_columns(a), share, evicted(loads), loads.max(axis=1)],
    )


def _core(a: Access) -> list[np.ndarray]:
    """Elements by the code that gathers them, and the iterations of the loops around that code."""
    src = a.src
    dst = a.dst
    n = a.elements
    length = a.dst.last
    tasks = a.tasks
    vector = np.minimum(length, VECTOR)
    single = length == 1
    divides = dst.run % src.run == 0
    odd_vector = ~power_of_two(vector)
    odd_run = ~power_of_two(src.run)
    odd_rows = ~power_of_two(np.where(dst.block > 0, dst.extents[:, 2], dst.extents[:, 1]))
    batched = dst.extents[:, 0] > 1
    loaded = n * a.contiguous
    singles = n * a.strided * single
    stepped, stepped_ragged = (n * a.strided * ~single * k for k in (~a.ragged, a.ragged))
    indexed, indexed_ragged = (n * a.irregular * k for k in (~a.ragged, a.ragged))
    return [
        a.nbytes,
        *(
            loaded * k
            for k in (~a.ragged * ~single / vector, odd_vector / vector, a.ragged, single)
        ),
        loaded * ~single * (dst.block > 0) * (dst.extents[:, 3] <= VECTOR) / length,
        n * a.copy * a.ragged / length,
        *(kind * (a.item == width) for kind in (stepped, stepped_ragged) for width in _WIDTHS),
        stepped * odd_vector * (a.item == 2),
        (stepped + stepped_ragged) / vector,
        *(stepped_ragged * k for k in (~dst.along_channels, -length % VECTOR / length)),
        *(stepped_ragged * k for k in (length < 32, length > 128, length > 256)),
        *(singles * k for k in (1, src.run > 8, dst.extents[:, 3] < 32)),
        *(indexed * k for k in (1, odd_run * (length > VECTOR), odd_vector, ~divides, 1 / vector)),
        *(indexed_ragged * k for k in (1, divides / src.run, ~divides, odd_run)),
        indexed_ragged * ~divides * (length <= 64),
        *(n * a.irregular * odd_run * k for k in (~power_of_two(length), dst.block == 0)),
        n * ~single / length,
        # A task finds its place by dividing, which short rows of plain loads do not hide.
        *(tasks * k for k in (1, odd_rows, batched, a.irregular * vector)),
        tasks * ~power_of_two(np.maximum(src.block, 1)),
        *(tasks * a.contiguous * k for k in (1, odd_rows)),
        tasks * a.contiguous * batched * ~power_of_two(dst.extents[:, 1]),
        tasks * a.contiguous * ~power_of_two(a.pixels) * (dst.row * a.item <= LINE_BYTES),
    ]


def _memory(a: Access, caches: Caches, own: np.ndarray, loads: np.ndarray) -> list[np.ndarray]:
    first, second, last = caches
    again = a.nbytes * (a.visits - 1)  # read anew if the lines do not stay in a cache
    conflicts = evicted(loads) * ~a.sweeps
    fullest = loads.max(axis=1)
    missed = np.maximum(beyond(a.pressure, first, 8), conflicts)
    # Pieces of whole lines still draw their neighbours in.
    wide = a.sweeps * (a.piece >= LINE_BYTES / 2) * (a.stride > a.piece)
    neighbours = a.nbytes * wide * np.minimum(2 * LINE_BYTES / a.piece, 1)
    pages = a.nbytes / a.piece * np.minimum(a.stride / PAGE, 1) * ~a.copy
    hard_to_prefetch = [
        a.sweeps * np.sqrt(a.stride / a.piece) * (a.stride > LINE_BYTES),
        ~a.sweeps * beyond(a.places, 16, 2),
        ~a.copy,
    ]
    return [
        *caches.traffic(a.nbytes, own),
        *(again * missed * k for k in (a.sweeps, ~a.sweeps, a.alignment >= PAGE / 2)),
        *(again * conflicts * (fullest > lines) for lines in (12, 24)),
        *(again * beyond(a.pressure, size) for size in (first / 2, 2 * first, second / 2, second)),
        *(again * beyond(a.pressure, size) for size in (4 * second, last)),
        *(again * beyond(a.footprint, size) for size in (second / 2, second, last / 2)),
        *(neighbours * beyond(a.stride * a.pixels, size) for size in (first, second, last / 2)),
        *(pages * beyond(a.pages, entries) for entries in _TLB_PAGES),
        *(
            a.nbytes * beyond(2 * a.nbytes, size) * k
            for size in (second, last / 2)
            for k in hard_to_prefetch
        ),
    ]


def _columns(a: Access) -> list[np.ndarray]:
    src = a.src
    dst = a.dst
    columns = [
        *(a.nbytes, a.item, a.elements, a.pixels, *a.shapes.T),
        *(a.copy, a.strided + 2 * a.irregular, a.ragged, a.shared, a.shared * a.item),
        dst.run / src.run,  # the direction: gathering into longer runs, or scattering from them
        src.kind * 3 + dst.kind,
        *(dst.run % src.run == 0, src.run / dst.run % 1),
        np.where(a.ragged, 0, np.minimum(dst.last, VECTOR)),
        *(dst.last % VECTOR, dst.last % 8, dst.last % VECTOR / dst.last, dst.last // VECTOR),
        *(dst.row, dst.extents[:, 3], dst.extents[:, 3] % 8, a.tasks, a.elements / a.tasks),
        *map(power_of_two, (dst.extents[:, 1], dst.extents[:, 2], a.pixels)),
        *(a.piece, a.stride, a.places, a.visits, a.footprint, a.pages, a.alignment, a.pressure),
        *(resonance(a.stride), a.sweeps * a.stride * a.pixels),
    ]
    for side, other in ((src, dst), (dst, src)):
        jump = side.jump(other) * a.item
        columns += [
            *(side.kind, side.block, side.last, side.run, side.run * a.item),
            *(side.run & -side.run, power_of_two(side.run), jump, np.minimum(jump & -jump, PAGE)),
        ]
    return columns
