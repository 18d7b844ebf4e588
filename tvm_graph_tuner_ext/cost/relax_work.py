"""The work of the Relax schedule, which moves tiles and transposes them in registers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.layouts import Transform
from ..kernels.transforms.cpu_tiling import LONGEST_VECTOR, SERIAL_BYTES, TASK_BYTES, tiling_of
from .caches import (
    LINE_BYTES,
    PAGE,
    Caches,
    alignment,
    beyond,
    evicted,
    power_of_two,
    resonance,
    set_loads,
)
from .work import TransformWork


class _Cuts(NamedTuple):
    """The `Cut` of one axis of each transform."""

    extent: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    side: np.ndarray
    share: np.ndarray
    tiles: np.ndarray
    parts: np.ndarray


class _Tilings:
    """Transforms' tilings, as numpy columns."""

    def __init__(self, transforms: Sequence[Transform], threads: int, lanes: int) -> None:
        table = np.array([_row(transform, lanes) for transform in transforms]).T
        self.nbytes, self.elements, self.run, self.reads, self.writes, self.outer = table[:6]
        self.irregular = table[6] > 0  # neither block divides the other
        self.long, self.short = long, short = _Cuts(*table[7:14]), _Cuts(*table[14:])
        self.item = self.nbytes // self.elements
        self.vector = 4 * lanes
        self.run_bytes = self.run * self.item
        self.copy = self.run == self.elements
        self.shuffled = self.reads * self.writes > 1
        self.square = self.shuffled & (self.reads == self.writes) & power_of_two(self.reads)
        self.steps = self.outer * long.tiles * short.parts * ~self.copy
        self.tiles = self.outer * long.tiles * short.tiles * ~self.copy
        cut_up = self.outer * long.parts * short.parts
        self.tasks = np.where(self.copy, -(-self.nbytes // TASK_BYTES), cut_up)
        self.parallel = self.nbytes >= SERIAL_BYTES
        self.threads = np.where(self.parallel, threads, 1)
        self.share = np.ceil(self.tasks / self.threads) / self.tasks  # of the busiest thread
        self.own = self.nbytes * self.share


def _row(transform: Transform, lanes: int) -> list[int]:
    tiling = tiling_of(transform, lanes)
    nest = tiling.nest
    row = [transform.nbytes, transform.elements, nest.run, *tiling.sides]
    row += [math.prod(axis.extent for axis in nest.others), any(a.jumps for a in nest.others)]
    for cut in tiling.long, tiling.short:
        row += [cut.axis.extent, cut.axis.src, cut.axis.dst, *cut[1:], cut.tiles, cut.parts]
    return row


class _End:
    """How the source or the result is walked: in streams, each a `piece` at a `step`, in bytes."""

    def __init__(self, t: _Tilings, name: str) -> None:
        self._t = t
        long = t.long
        short = t.short
        along, across = (getattr(cut, name) * t.item for cut in (long, short))
        width = np.minimum(short.side * short.share, short.extent)
        self.several = (across > t.run_bytes) & ~t.copy
        self.step = step = np.maximum(along, 1)
        self.piece = piece = t.run_bytes * np.where(self.several, 1, width)
        self.gaps = (along > piece) & ~t.copy
        self.length = np.where(self.gaps, piece, long.extent * piece)  # without a break
        self.stride = np.where(self.several, across, step)  # between places that are used in turn
        self.places = np.where(self.several, width, long.side)
        self.loads = set_loads(self.stride, self.places)

        spanned = piece + LINE_BYTES - np.gcd(np.gcd(step, piece), LINE_BYTES)
        self.fetched = np.where(self.gaps, np.minimum(spanned, step) / piece, 1)  # for a byte used
        streams = np.where(t.irregular, short.extent, np.where(self.several, width, 1))
        self.footprint = self.gaps * long.extent * piece * self.fetched * streams
        crowding = np.maximum(alignment(step) / np.maximum(piece, LINE_BYTES), 1)
        self.pressure = self.footprint * crowding
        self.region = self.gaps * step * long.extent

        # The vectors of a tile's rows, and the share of them that lie across two lines.
        rows, runs = (t.writes, t.reads) if name == "src" else (t.reads, t.writes)
        self.row = runs * t.run_bytes
        odd_bits = sum(self.row % t.vector >> bit & 1 for bit in range(t.vector.bit_length()))
        whole = 2 ** np.floor(np.log2(np.minimum(t.run, LONGEST_VECTOR)))
        copied = np.ceil(t.run / whole) * np.maximum(whole * t.item // t.vector, 1)
        in_tile = np.where(t.shuffled, rows * (self.row // t.vector + odd_bits), copied)
        self.vectors = t.tiles * in_tile
        apart = np.where(t.shuffled, np.maximum(along, across), np.gcd(along, across))
        overhang = np.minimum(self.row, t.vector) - np.gcd(apart, LINE_BYTES)
        self.split = np.maximum(overhang, 0) / LINE_BYTES

    def memory(self, caches: Caches) -> list[np.ndarray]:
        t = self._t
        first, second, last = caches
        levels = first, second, last / 2
        missed = [t.nbytes * beyond(2 * t.own, size) for size in levels]
        visits = np.where(self.several, np.maximum(LINE_BYTES / (t.long.side * self.step), 1), 1)
        conflicts = evicted(self.loads)
        wasted = t.nbytes * (self.fetched - 1)
        prefetched = np.minimum(self.step - self.piece, 4 * LINE_BYTES) / self.piece
        starts = np.minimum(LINE_BYTES / self.piece, 1)
        of_gaps = [
            starts,
            starts * np.minimum(self.step / PAGE, 1),
            beyond(self.region, second),
            alignment(self.step) >= PAGE / 4,
        ]
        of_streams = beyond(self.places, 8), 1 - beyond(self.length, 8 * LINE_BYTES)
        return [
            *(t.nbytes * visits * conflicts * k for k in (1, self.loads.max(axis=1) > 12)),
            t.nbytes * visits * evicted(self.loads, ways=4),
            missed[1] * conflicts * self.several,
            missed[0] * self.split,
            *(wasted * beyond(2 * self.footprint, size) for size in levels),
            wasted * beyond(self.pressure, second / 2),
            *(nbytes * self.gaps * prefetched for nbytes in missed),
            *(nbytes * self.gaps * k for nbytes in missed[1:] for k in of_gaps),
            *(nbytes * self.several * k for nbytes in missed for k in of_streams),
        ]

    def columns(self) -> list[np.ndarray]:
        return [
            *(self.row, self.split, self.vectors / self._t.nbytes),
            *(self.several, self.places, evicted(self.loads), self.loads.max(axis=1)),
            *(self.stride, self.stride & -self.stride, resonance(self.stride)),
            *(self.piece, self.step, alignment(self.step), self.gaps * self.step / self.piece),
            *(self.length, self.fetched, self.footprint, self.pressure, self.region),
        ]


def relax_work(
    transforms: Sequence[Transform], caches: Caches, threads: int, lanes: int
) -> TransformWork:
    t = _Tilings(transforms, threads, lanes)
    source = _End(t, "src")
    result = _End(t, "dst")
    # Threads that share out the short axis write into each other's lines.
    contested = result.gaps * (t.outer % t.threads > 0) * (t.short.parts > 1) / t.outer
    borders = contested * LINE_BYTES / result.step
    core = [*_core(t), *(end.vectors * k for end in (source, result) for k in (1, end.split))]
    memory = [
        *caches.traffic(t.nbytes, t.own),
        t.nbytes * beyond(2 * t.own, caches.first) * t.shuffled,
        *source.memory(caches),
        *result.memory(caches),
        *(t.nbytes * borders * k for k in (1, result.fetched - 1)),
    ]
    return TransformWork.of(
        [np.ones(len(t.nbytes)), t.nbytes, t.parallel],
        [amount * t.share for amount in core],
        [amount * t.share for amount in memory],
        [*_columns(t), *source.columns(), *result.columns(), contested, borders],
    )


def _core(t: _Tilings) -> list[np.ndarray]:
    long = t.long
    short = t.short
    odd_run = ~power_of_two(t.run)
    shuffles = t.tiles * t.square * t.reads * np.log2(t.reads)
    # LLVM makes what it can of an oblong tile, so they are told apart by the runs in them.
    oblong = t.tiles * (t.shuffled & ~t.square) * t.reads * t.writes
    narrow_rows = (side * t.run_bytes < 4 for side in (t.reads, t.writes))
    return [
        *(t.nbytes * k for k in (1, t.copy)),
        *(shuffles * (t.run_bytes == size) for size in (1, 2, 4, 8, 16)),
        *(shuffles * odd_run * k for k in (1, t.item < 4)),
        *(oblong * t.run * k for k in (1, t.item < 4)),
        *(oblong * k for k in (t.reads > t.writes, t.reads < t.writes, t.item == 1, *narrow_rows)),
        oblong * ~power_of_two(t.reads * t.writes * t.run),
        oblong * (t.run_bytes == 2) * (t.run == 1) * (t.writes == 2) * (t.reads > 4),
        *(t.tiles * k for k in (1, short.extent % short.side > 0, long.extent % long.side > 0)),
        *(t.tiles * ~t.shuffled * k for k in (short.share > 8, odd_run)),
        *(t.tiles * k for k in (t.irregular * (short.share > 1), t.shuffled * (short.share > 2))),
        *(t.steps * k for k in (1, short.tiles % short.share > 0)),
        *(t.tasks * k for k in (1, t.irregular)),
    ]


def _columns(t: _Tilings) -> list[np.ndarray]:
    columns = [
        *(t.nbytes, t.own, t.item, t.run, t.run_bytes, power_of_two(t.run), t.reads, t.writes),
        *(t.copy, t.shuffled, t.square, t.irregular, t.long.src < t.short.src),
        *(t.outer, t.tasks, t.share),
        t.tiles * t.reads * t.writes * t.run / t.elements,  # over 1 where tiles overlap
        *(count / t.nbytes for count in (t.tiles, t.steps, t.tasks)),
    ]
    for cut in t.long, t.short:
        columns += [cut.extent, cut.side, cut.share, cut.parts]
        columns += [cut.extent % cut.side > 0, cut.tiles % cut.share > 0]
    return columns
