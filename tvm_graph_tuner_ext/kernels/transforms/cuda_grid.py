"""Which element each CUDA thread moves. The kernels are written from this, and priced from it."""

import math
from typing import Any, NamedTuple

from ...graph.layouts import Transform
from .nest import axes_of, nest_of, offsets, unravel

REVISION = 1  # of the CUDA schedules; raise it with any change to their code
THREADS = 256  # in a block
WARP = 32
SECTOR = 32  # bytes that the memory system moves at once; runs this long are coalesced already
LARGE = 64 << 20  # bytes of a tensor whose transform is bound by memory, not by its launch
_TILE = 2048  # elements


class Place(NamedTuple):
    src: Any
    dst: Any
    slot: Any  # in shared memory
    inside: list[Any]  # an element is moved if all hold; the first says that its slot exists


class PlainGrid:
    """A block moves up to `share` elements, along the result's runs."""

    slots = 0

    def __init__(self, transform: Transform, share: int) -> None:
        self._axes = axes_of(transform)
        self._elements = transform.elements
        self.steps = -(-min(share, transform.elements) // THREADS)
        self.blocks = -(-transform.elements // (self.steps * THREADS))

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        index = block * (self.steps * THREADS) + index
        src, dst = offsets(self._axes, unravel(index, [axis.extent for axis in self._axes]))
        return Place(src, dst, None, [index < self._elements])


class TiledGrid:
    """A block reads a tile along the source's rows, and writes it along the result's."""

    def __init__(self, transform: Transform) -> None:
        self._nest = run, read, write, others = nest_of(transform)
        # A side is a warp wide if it can be, and a short side leaves its room to the other.
        self._writes = writes = min(write.extent, max(-(-WARP // run), _TILE // run // read.extent))
        self._reads = reads = min(read.extent, _TILE // run // writes)
        self._pitch = (reads | 1) * run  # odd, so that a column is spread over the memory banks
        tiles = -(-read.extent // reads), -(-write.extent // writes)
        self._extents = [*(axis.extent for axis in others), *tiles]
        self.blocks = math.prod(self._extents)
        self.steps = -(-reads * writes * run // THREADS)  # of each thread, to load and to store
        self.slots = writes * self._pitch

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        """`index` is `step * THREADS + thread`."""
        run, read, write, others = self._nest
        reads = self._reads
        writes = self._writes
        *outer, read_tile, write_tile = unravel(block, self._extents)
        if loading:
            w, r, k = unravel(index, [writes, reads, run])
        else:
            r, w, k = unravel(index, [reads, writes, run])
        row = read_tile * reads + r
        column = write_tile * writes + w
        src, dst = offsets([*others, read, write], [*outer, row, column])
        inside = [index < reads * writes * run, row < read.extent, column < write.extent]
        return Place(src + k, dst + k, w * self._pitch + r * run + k, inside)


def is_tiled(transform: Transform) -> bool:
    """Whether one side's accesses would be scattered without a tile."""
    nest = nest_of(transform)
    return nest.is_transpose and nest.run * transform.nbytes // transform.elements < SECTOR


def grid_of(transform: Transform, plain: bool = False) -> PlainGrid | TiledGrid:
    if plain:
        return PlainGrid(transform, THREADS)
    return TiledGrid(transform) if is_tiled(transform) else PlainGrid(transform, _TILE)
