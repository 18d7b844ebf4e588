"""Products of matrices that lie anywhere in memory, which matmul and attention share.

The right matrix is copied to panels, and a block of the left one's rows to scratch. So a head split
or a transpose before the product costs nothing, and the register tile knows only one order.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ...graph.layouts import Shape
from ...graph.sizes import ceil_div, is_open, larger, most_usual, smaller, surely
from ...graph.strided import Steps, Strided, is_run
from ...graph.workloads import BatchedProduct, Workload
from .. import estimates
from ..emit.builder import Array, Builder, Expr
from ..emit.dots import Dot
from ..emit.gemm import Accumulators, OpenTiles, Tiles
from ..emit.runs import each_vector
from ..emit.tensors import odd_lines, share, vector_width
from ..family import CHUNKS, LANES, PIXELS, BareFamily, Knob, Knobs, doubling, in_neon_form
from ..product import VECTORS, ProductFamily, divisions, register_tiles
from ..provider import ArrayType
from ..spec import Config, Cpu

Products = TypeVar("Products", bound=BatchedProduct)
_UNROLL = 4
BLOCK = Knob(256, doubling)
_MOST_OPEN_PIXELS = 6  # since all tiles have one size, and the last is filled up
# Takes a row of the block, a first column, the vector there, and the columns from there on where
# those may be fewer than its lanes.
Store = Callable[[Expr, Expr, Expr, Expr], None]


@dataclass(frozen=True)
class Matrix:
    """One matrix of a batch."""

    b: Builder
    array: Array
    start: Expr
    rows: Steps
    columns: Steps

    @staticmethod
    def of(b: Builder, array: Array, view: Strided, shape: Shape, index: Expr) -> "Matrix":
        batch, rows, columns = view.axes(shape) or []
        return Matrix(
            b, array, b.index(b.size(view.offset) + _place(b, batch, index)), rows, columns
        )

    def row(self, row: Expr) -> Expr:
        return self.b.index(self.start + _place(self.b, self.rows, row))

    def column(self, column: Expr) -> Expr:
        return _place(self.b, self.columns, column)

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory lie down a column."""
        return is_run(self.rows) and not is_run(self.columns)

    def square(self, columns: Sequence[Expr], row: Expr) -> Sequence[Expr]:
        """Transpose a square in registers. It has as many rows as there are `columns`."""
        b = self.b
        lanes = len(columns)
        loaded = (b.load(self.array, start + row, lanes) for start in columns)
        return b.transposed([b.let(b.to_float(value, lanes)) for value in loaded])

    def load(self, start: Expr, column: Expr, lanes: int, left: Expr = None) -> Expr:
        """A vector of floats along the row that begins at `start`. Only `left` columns are read."""
        return self.b.to_float(self._load(start, column, lanes, left if lanes > 1 else None), lanes)

    def _load(self, start: Expr, column: Expr, lanes: int, left: Expr) -> Expr:
        b = self.b
        if is_run(self.columns) and left is not None:
            return b.load_first(self.array, start + column, lanes, left)
        if is_run(self.columns):
            return b.load(self.array, start + column, lanes)
        if not any(stride for _, stride in self.columns):
            return b.splat(b.load(self.array, start), lanes)
        places = [i if left is None else b.min(i, left - 1) for i in range(lanes)]
        return b.gathered(self.array, [start + self.column(column + i) for i in places])

    def store(self, row: Expr, column: Expr, value: Expr, lanes: int, left: Expr) -> None:
        if left is None or lanes == 1:
            self.b.store(self.array, self.row(row) + column, value, lanes)
        else:
            self.b.store_first(self.array, self.row(row) + column, value, lanes, left)


def _place(b: Builder, steps: Steps, index: Expr) -> Expr:
    total: Expr = 0
    for count, stride in steps[:0:-1]:
        total = total + b.mod(index, count) * b.size(stride)
        index = b.div(index, count)
    return total + index * b.size(steps[0][1]) if steps else 0


def lanes_for(lanes: int, size: int) -> int:
    """A fixed size gets vectors that fit in it. An open one gets whole vectors, the last masked."""
    return lanes if is_open(size) else vector_width(lanes, size)


def in_whole_vectors(size: int, lanes: int) -> int:
    """The length of a row in scratch, where there is room after an open size."""
    return ceil_div(size, lanes) * lanes if is_open(size) else size


@dataclass(frozen=True)
class Product:
    """A product by a matrix of `depth` by `columns`. Its last vector overlaps the one before.

    Where the columns are open, that vector reaches past them instead.
    With a `dot`, both copies are then narrowed to its units, which hold two steps of the depth.
    """

    config: Config
    depth: int
    columns: int
    lanes: int  # at most `columns`
    dot: Dot | None = None

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, 2) if self.dot else self.depth

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.columns, self.lanes)

    @cached_property
    def panels(self) -> Tiles:
        most = self.config["vectors"]
        if is_open(self.vectors):
            return OpenTiles(self.vectors, most, tuple(range(most, 0, -1)))
        return Tiles(self.vectors, most)

    @property
    def size(self) -> int:
        return self.vectors * self.lanes * self.depth

    def cycles(self, tiles: Tiles) -> float:
        by_lane = in_neon_form(self.config)
        p = self.panels
        sizes = (p.size, p.full), (p.size - 1, p.count - p.full)
        each = (
            count
            * estimates.product(tiles, size, self.steps, self.steps * size * self.lanes, by_lane)
            for size, count in sizes
        )
        if not self.dot:
            return sum(each)
        return sum(each) * self.dot.cycles + 2 * (self.size + tiles.total * self.depth) / self.lanes

    def _column(self, b: Builder, vector: Expr) -> Expr:
        column = vector * self.lanes
        overlaps = self.columns % self.lanes and not is_open(self.columns)
        return b.index(b.min(column, self.columns - self.lanes) if overlaps else column)

    def _left(self, b: Builder, columns: Sequence[Expr]) -> list[Expr]:
        """For each vector of a panel, the columns from its first on, if they may be too few."""
        may_be_short = is_open(self.columns % self.lanes)
        last = b.index(b.size(self.columns) - columns[-1]) if may_be_short else None
        return [*[None] * (len(columns) - 1), last]

    def pack(self, b: Builder, source: Matrix, panels: tuple[Expr, Expr] | None = None) -> Array:
        """All the panels, or the given run of them, each in its own place."""
        packed = b.allocate(self.size)
        lanes = self.lanes
        transposes = source.is_transposed and surely(self.depth - lanes) and lanes > 1

        def write(first: Expr, count: int) -> None:
            start = b.index(first * b.size(lanes * self.depth))
            width = count * lanes
            if not transposes:
                columns = [self._column(b, first + v) for v in range(count)]
                lefts = self._left(b, columns)
                with b.loop(self.depth) as k:
                    row = source.row(k)
                    for v, (column, left) in enumerate(zip(columns, lefts)):
                        value = source.load(row, column, lanes, left)
                        b.store(packed, start + k * width + v * lanes, value, lanes)
                return
            with b.loop(count) as v:
                column = self._column(b, first + v)
                places = [column + i for i in range(lanes)]
                if is_open(self.columns):
                    places = [b.min(place, self.columns - 1) for place in places]
                lines = [b.index(source.start + source.column(place)) for place in places]

                def square(k: Expr) -> None:
                    for i, value in enumerate(source.square(lines, k)):
                        b.store(packed, start + (k + i) * width + v * lanes, value, lanes)

                each_vector(b, self.depth, lanes, square)

        self._each_panel(b, panels, write)
        return self._narrow_panels(b, self.dot, packed, panels) if self.dot else packed

    def _narrow_panels(
        self, b: Builder, dot: Dot, packed: Array, panels: tuple[Expr, Expr] | None
    ) -> Array:
        lanes = self.lanes
        narrow = b.allocate(self.vectors * self.lanes * self.steps)
        order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        order = sorted(order) if dot.in_halves else order

        def write(first: Expr, count: int) -> None:
            source = b.index(first * b.size(lanes * self.depth))
            width = count * lanes
            target = b.index(first * b.size(lanes * self.steps))

            def pair(k: Expr, rows: int) -> None:
                for v in range(0, width, lanes):
                    at = source + 2 * k * width + v
                    halves = [b.load(packed, at + i * width, lanes) for i in range(rows)]
                    numbers = b.shuffle([*halves, b.splat(0, lanes)][:2], order)
                    units = dot.units(b, numbers, "float32", 2 * lanes)
                    b.store(narrow, target + k * width + v, units, lanes)

            with b.loop(self.depth // 2) as k:
                pair(k, 2)
            b.branch(b.size(self.depth % 2) > 0, lambda: pair(b.size(self.depth // 2), 1))

        self._each_panel(b, panels, write)
        return narrow

    def _narrow_rows(self, b: Builder, dot: Dot, rows: "Block", left: Array) -> Array:
        narrow = b.allocate(rows.most * odd_lines(self.steps))
        lanes = lanes_for(self.lanes, self.steps)
        with b.loop(rows.tiles * rows.size) as i:
            source = b.index(i * b.size(odd_lines(self.depth)))
            end = source + b.size(self.depth)
            b.branch(b.size(self.depth % 2) > 0, lambda: b.store(left, end, b.splat(0, 1)))

            def write(k: Expr) -> None:
                units = dot.units(b, b.load(left, source + 2 * k, 2 * lanes), "float32", 2 * lanes)
                b.store(narrow, i * b.size(odd_lines(self.steps)) + k, units, lanes)

            each_vector(b, in_whole_vectors(self.steps, lanes), lanes, write)
        return narrow

    def multiply(
        self,
        b: Builder,
        rows: "Block",
        left: Array,
        packed: Array,
        store: Store,
        panels: tuple[Expr, Expr] | None = None,
    ) -> None:
        """`left` holds the block's rows, `odd_lines(depth)` apart."""
        stride = odd_lines(self.steps)
        by_lane = in_neon_form(self.config)
        left = self._narrow_rows(b, self.dot, rows, left) if self.dot else left
        offsets = [b.size(r * stride) for r in range(rows.size)]
        steps = self.steps // _UNROLL
        rest = self.steps % _UNROLL

        def write(first: Expr, count: int) -> None:
            start = b.index(first * b.size(self.lanes * self.steps))
            width = count * self.lanes
            columns = [self._column(b, first + v) for v in range(count)]
            lefts = self._left(b, columns)
            with b.loop(rows.tiles) as tile:
                sums = Accumulators(b, rows.size, count, self.lanes, by_lane, self.dot)
                origin = b.index(tile * b.size(rows.size * stride))

                def step(k: Expr, length: int) -> None:
                    at = b.index(origin + k)
                    weights = b.index(start + k * width)
                    sums.multiply(left, at, offsets, range(length), packed, weights)

                if steps:
                    with b.loop(steps) as i:
                        step(i * _UNROLL, _UNROLL)
                if is_open(rest):
                    with b.loop(rest, self.steps - rest) as k:
                        step(k, 1)
                elif rest:
                    step(b.size(self.steps - rest), rest)
                for r, row in enumerate(sums.sums):
                    for column, total, remaining in zip(columns, row, lefts):
                        store(tile * rows.size + r, column, total.value, remaining)

        self._each_panel(b, panels, write)

    def _each_panel(
        self, b: Builder, run: tuple[Expr, Expr] | None, write: Callable[[Expr, int], None]
    ) -> None:
        first, count = run or (0, self.panels.count)
        with b.loop(count, first) as panel:
            self.panels.visit(b, panel, write)


@dataclass(frozen=True)
class Block:
    """Some register tiles of `size` rows. Past the matrix's end, rows repeat its last."""

    b: Builder
    total: int  # the matrix's rows
    size: int
    most: int  # rows
    first: Expr
    tiles: Expr

    def row(self, i: Expr) -> Expr:
        row = self.first + i
        return self.b.min(row, self.total - 1) if self.total % self.size else row

    def gather(self, source: Matrix, product: Product, scale: Expr = None) -> Array:
        """The block's rows, as the product's left operand."""
        b = self.b
        depth = product.depth
        stride = odd_lines(product.depth)
        lanes = lanes_for(product.config["lanes"], depth)
        side = product.lanes if product.lanes > 1 else lanes  # as wide as the kernel's registers
        transposes = source.is_transposed and surely(smaller(self.total, depth) - side) and side > 1
        margin = side if transposes else 0  # a square may reach past either end of the block
        memory = b.allocate((self.most + 2 * margin) * stride)
        rows = memory._replace(start=memory.start + margin * stride)
        count = self.tiles * self.size

        def store(i: Expr, k: Expr, value: Expr, lanes: int) -> None:
            value = value if scale is None else value * b.splat(scale, lanes)
            b.store(rows, i * b.size(stride) + k, value, lanes)

        def squares(k: Expr) -> None:
            lines = [b.index(source.start + source.column(k + j)) for j in range(side)]
            with b.loop(b.div(done + (side - 1), side)) as square:
                first = b.index(b.min(self.first + square * side, self.total - side))
                for j, value in enumerate(source.square(lines, first)):
                    store(b.index(first - self.first + j), k, value, side)

        done = b.index(b.min(count, b.size(self.total) - self.first)) if transposes else 0
        if transposes:
            each_vector(b, depth, side, squares)
        with b.loop(count - done, done) as i:
            start = source.row(self.row(i))

            def copy(k: Expr) -> None:
                left = b.size(depth) - k if is_open(depth % lanes) else None
                store(i, k, source.load(start, k, lanes, left), lanes)

            each_vector(b, in_whole_vectors(depth, lanes), lanes, copy)
        return rows


class BatchedFamily(ProductFamily[Products], BareFamily[Products]):
    """Threads share the matrices of the batch, and chunks of their rows."""

    knobs = dict(lanes=LANES, vectors=VECTORS, pixels=PIXELS, block=BLOCK, chunks=CHUNKS)

    def __init__(self, dot: Dot | None = None) -> None:
        if dot:
            self.name = f"{self.name}_{dot.name}"
            self.dot = dot
            self.dtypes = self.dtypes if dot.is_float else (("int16", "int16", "int32"),)

    def config_refusal(self, w: Products, config: Config) -> str | None:
        if self.dot and self.products(w, config)[0].lanes not in self.dot.widths:
            return f"needs results of {min(self.dot.widths)} columns at least"
        return super().config_refusal(w, config)

    @abstractmethod
    def products(self, w: Products, config: Config) -> list[Product]: ...

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        assert isinstance(workload, BatchedProduct)
        return [((view.size,), workload.dtypes[0]) for view in workload.views[:-1]]

    def tilings(self, w: Products, cpu: Cpu, row_floats: int) -> Iterator[Knobs]:
        """The knobs for blocks whose rows take `row_floats` each in the cache."""
        columns = max(most_usual((w.channels, row_floats))) if is_open(row_floats) else w.channels
        for vectors, pixels in register_tiles(w, w.shape[1], cpu, self.dot, columns):
            if is_open((w.shape[1], row_floats)):
                pixels = min(pixels, _MOST_OPEN_PIXELS)
            tiles = cpu.threads if is_open(w.shape[1]) else ceil_div(w.shape[1], pixels)
            for floats in (estimates.near_cache(cpu) // 16, estimates.near_cache(cpu) // 2):
                block = min(max(floats // (max(most_usual(row_floats), 1) * pixels), 2), 32)
                for division in divisions(w, cpu, 1, tiles):
                    yield {"vectors": vectors, "pixels": pixels, "block": block, **division}

    def cycles(self, w: Products, config: Config, cpu: Cpu) -> float:
        """The cycles of the products and their copies."""
        tiles = row_tiles(w, config)
        products = self.products(w, config)
        chunks = min(config["chunks"], tiles.count)
        blocks = chunks * ceil_div(ceil_div(tiles.count, chunks), config["block"])
        near = sum(product.size for product in products) < estimates.near_cache(cpu)
        moved = sum(p.size * (0.4 * chunks + blocks * (0.02 if near else 0.1)) for p in products)
        return w.shape[0] * (sum(product.cycles(tiles) for product in products) + moved)

    def variety(self, config: Config) -> Hashable:
        return config["vectors"]

    def effect(self, w: Products, config: Config) -> Hashable:
        tiles = row_tiles(w, config)
        chunks = smaller(config["chunks"], tiles.count)
        block = smaller(config["block"], ceil_div(tiles.count, chunks))
        panels = (product.panels.count for product in self.products(w, config))
        return tiles, chunks, block, dict(config.knobs).get("splits"), *panels


def row_tiles(w: Workload, config: Config) -> Tiles:
    """The register tiles of the rows. All have one size, which halves the code."""
    if is_open(w.shape[1]):
        return OpenTiles(w.shape[1], config["pixels"], (config["pixels"],))
    tiles = Tiles(w.shape[1], config["pixels"])
    return Tiles(tiles.count * tiles.size, tiles.size)


def each_block(
    b: Builder,
    w: Workload,
    config: Config,
    chunk: Expr,
    write: Callable[[Block], None],
    row_floats: int = 0,
) -> None:
    tiles = row_tiles(w, config)
    chunks = smaller(config["chunks"], tiles.count)
    longest = ceil_div(tiles.count, chunks)
    most = config["block"] if is_open(longest) else Tiles(longest, config["block"]).size
    if is_open(row_floats):  # a block of longer rows than the usual ones takes as much cache
        most = smaller(larger(most * most_usual(row_floats) // larger(row_floats, 1), 2), most)
    first, count = share(b, tiles.count, chunks, chunk)
    with b.loop(b.div(count + b.size(most - 1), most)) as i:
        tiles_before = b.index(i * b.size(most)) if is_open(most) else i * most
        start = b.index((first + tiles_before) * tiles.size)
        length = b.index(b.min(count - tiles_before, most))
        write(Block(b, w.shape[1], tiles.size, most * tiles.size, start, length))
