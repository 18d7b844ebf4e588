"""Which elements each CUDA thread moves. The kernels are written from this, and priced from it."""

import math
from typing import Any, NamedTuple

from ...graph.layouts import Transform
from .nest import Axis, Nest, axes_of, nest_of, offsets, unravel

REVISION = 3  # of the CUDA schedules; raise it with any change to their code
WARP = 32
SECTOR = 32  # bytes that the memory system moves at once; runs this long are coalesced already
BANK = 4  # bytes in a bank of shared memory
LARGE = 64 << 20  # bytes of a tensor whose transform is bound by memory, not by its launch
_THREADS = 256  # in a block of ours
_VECTOR = 16  # bytes that a thread can load or store at once
_TILE_BYTES = 8192
_RELAY_THREADS = 1024
_RELAY_BLOCKS = 256


class Place(NamedTuple):
    src: Any
    dst: Any
    slot: Any  # in shared memory
    inside: list[Any]  # an element is moved if all hold; the first says that its slot exists


class Sweep(NamedTuple):
    """The loads of a thread, or its stores."""

    steps: int
    width: int  # elements in each: neighbours in memory, aligned, and all inside or all outside


class Grid:
    """A block's elements are numbered `(step * threads + thread) * width + lane`."""

    blocks: int
    threads = _THREADS
    slots = 0
    loads: Sweep
    stores: Sweep

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        raise NotImplementedError


class RelayGrid(Grid):
    """How TVM 0.19 launches a transform: a thread for each element of the result.

    A large tensor is strided over by a fixed count of threads. float16 is stored in pairs.
    """

    def __init__(self, transform: Transform) -> None:
        self._axes = axes_of(transform)
        self._elements = transform.elements
        width = 2 if transform.dtype == "float16" and transform.elements % 2 == 0 else 1
        moves = transform.elements // width
        threads = _RELAY_THREADS
        most_blocks = _RELAY_BLOCKS
        if width == 2:  # it likes a launch that divides the pairs, if that is not much smaller
            even_threads = _largest_divisor(moves, threads)
            even_blocks = _largest_divisor(moves // even_threads, most_blocks)
            if even_threads * even_blocks >= 0.7 * threads * most_blocks:
                threads = even_threads
                most_blocks = even_blocks
        self.threads = min(threads, transform.elements)
        self.blocks = min(most_blocks, -(-moves // self.threads))
        self.loads = self.stores = Sweep(-(-moves // (self.blocks * self.threads)), width)

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        span = self.threads * self.stores.width
        element = (index // span * self.blocks + block) * span + index % span
        return _place_of(element, self._axes, self._elements)


class DirectGrid(Grid):
    """A block moves a tile's worth of elements, along the result's runs."""

    def __init__(self, transform: Transform) -> None:
        self._axes = axes_of(transform)
        self._elements = transform.elements
        width = math.gcd(_widest(transform), nest_of(transform).run)
        steps = -(-min(_tile_size(transform), transform.elements) // (self.threads * width))
        self._share = steps * self.threads * width
        self.loads = self.stores = Sweep(steps, width)
        self.blocks = -(-transform.elements // self._share)

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        return _place_of(block * self._share + index, self._axes, self._elements)


class TiledGrid(Grid):
    """A block reads a tile along the source's rows, and writes it along the result's.

    Where both kinds of row are short, the tile is several layers deep along a third axis.
    """

    def __init__(self, transform: Transform) -> None:
        self._nest = run, read, write, _ = nest_of(transform)
        self._reads, self._writes = reads, writes = _sides(transform)
        self._face = reads * writes * run
        self._layer, self._others = _third_axis(self._nest)
        self._layers = min(_tile_size(transform) // self._face, self._layer.extent)
        sides = (self._layer, self._layers), (read, reads), (write, writes)
        tiles = (-(-axis.extent // side) for axis, side in sides)
        self._extents = [*(axis.extent for axis in self._others), *tiles]
        self.blocks = math.prod(self._extents)
        self._size = self._layers * self._face
        self.loads = self._sweep(_widest(transform), loading=True)
        self.stores = self._sweep(_widest(transform), loading=False)
        # A gap after the rows that one store gathers puts the next thread's in another bank.
        rows = max(self.stores.width // run, 1)
        self._span = math.lcm(rows * reads * run, self.loads.width)
        if _widest(transform) == 1:
            self._gap = 0 if reads % 2 else run
        else:
            self._gap = BANK // transform.item_size
        self.slots = self._size + -(-self._size // self._span) * self._gap

    def _sweep(self, widest: int, loading: bool) -> Sweep:
        """Every vector must start at a multiple of its width, and end within a contiguous row."""
        run, read, write, others = self._nest
        near, far = (read, write) if loading else (write, read)
        near_side = self._reads if loading else self._writes
        side = 0 if loading else 1
        far_stride = far.offsets(1)[side]
        row = near.extent * run
        if near_side == near.extent and far_stride == row:  # the tile's rows follow each other
            lengths = [self._face, row * far.extent]
        else:
            lengths = [near_side * run, row, far_stride]
        strides = (axis.offsets(i)[side] for axis in others for i in _first_steps(axis))
        width = math.gcd(widest, *lengths, *strides)
        return Sweep(-(-self._size // (self.threads * width)), width)

    def place(self, block: Any, index: Any, loading: bool) -> Place:
        run, read, write, _ = self._nest
        reads = self._reads
        writes = self._writes
        *outer, layer_tile, read_tile, write_tile = unravel(block, self._extents)
        if loading:
            d, w, r, k = self._split(index, writes, reads, self._layer.src)
        else:
            d, r, w, k = self._split(index, reads, writes, self._layer.dst)
        layer = layer_tile * self._layers + d
        row = read_tile * reads + r
        column = write_tile * writes + w
        axes = [*self._others, self._layer, read, write]
        src, dst = offsets(axes, [*outer, layer, row, column])
        loaded = d * self._face + (w * reads + r) * run + k
        inside = [index < self._size, row < read.extent, column < write.extent]
        if self._layer.extent % self._layers:
            inside.append(layer < self._layer.extent)
        return Place(src + k, dst + k, loaded + loaded // self._span * self._gap, inside)

    def _split(self, index: Any, far: int, near: int, layer_stride: int) -> list[Any]:
        """The layer, and the steps along the far axis, the near one and the run."""
        run = self._nest.run
        if layer_stride != near * run:
            return unravel(index, [self._layers, far, near, run])
        # On this side the next layer continues a row.
        far_step, layer, *rest = unravel(index, [far, self._layers, near, run])
        return [layer, far_step, *rest]


def _third_axis(nest: Nest) -> tuple[Axis, list[Axis]]:
    """The axis that best continues the shorter rows, and those that remain."""
    side = 0 if nest.read.extent < nest.write.extent else 1
    regular = [axis for axis in nest.others if axis.jumps is None]
    third = min(regular, key=lambda axis: axis.offsets(1)[side], default=Axis(1, 0, 0))
    return third, [axis for axis in nest.others if axis is not third]


def is_tiled(transform: Transform) -> bool:
    """Whether one side's accesses would be scattered without a tile."""
    nest = nest_of(transform)
    return nest.is_transpose and nest.run * transform.item_size < SECTOR


def grid_of(transform: Transform, plain: bool = False) -> Grid:
    if plain:
        return RelayGrid(transform)
    return TiledGrid(transform) if is_tiled(transform) else DirectGrid(transform)


def _widest(transform: Transform) -> int:
    """A warp that moves single numbers of 4 bytes fills a cache line already."""
    return _VECTOR // transform.item_size if transform.item_size < BANK else 1


def _tile_size(transform: Transform) -> int:
    return _TILE_BYTES // min(transform.item_size, BANK)


def _sides(transform: Transform) -> tuple[int, int]:
    """Steps of the read and of the write axis in a tile.

    A side is a cache line long if it can be, and a short side leaves its room to the other.
    """
    run, read, write, _ = nest_of(transform)
    runs = _tile_size(transform) // run
    line = WARP * max(BANK // transform.item_size, 1)
    unit = _widest(transform) // math.gcd(_widest(transform), run)  # runs that make whole vectors

    def cut(axis: Axis, most: int) -> int:
        return axis.extent if axis.extent <= most else max(most // unit, 1) * unit

    writes = cut(write, max(-(-line // run), runs // read.extent))
    return cut(read, runs // writes), writes


def _first_steps(axis: Axis) -> list[int]:
    """Steps from whose offsets all the others' are made."""
    return [1, *(steps for steps, _ in axis.jumps or ())]


def _place_of(element: Any, axes: list[Axis], elements: int) -> Place:
    src, dst = offsets(axes, unravel(element, [axis.extent for axis in axes]))
    return Place(src, dst, None, [element < elements])


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)
