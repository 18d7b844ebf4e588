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
from ...graph.strided import Steps, Strided, is_run
from ...graph.workloads import BatchedProduct, Workload
from .. import estimates
from ..emit.builder import LINE_FLOATS, Array, Builder, Expr
from ..emit.dots import Dot
from ..emit.gemm import Accumulators, Tiles
from ..emit.runs import each_vector
from ..emit.tensors import ceil_div, share, vector_width
from ..family import CHUNKS, LANES, PIXELS, BareFamily, Knob, Knobs, doubling, in_neon_form
from ..product import VECTORS, ProductFamily, divisions, register_tiles
from ..provider import ArrayType
from ..spec import Config, Cpu

Products = TypeVar("Products", bound=BatchedProduct)
_UNROLL = 4
BLOCK = Knob(256, doubling)
# Takes a row of the block, a first column, and the vector there.
Store = Callable[[Expr, Expr, Expr], None]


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
        return Matrix(b, array, b.index(view.offset + _place(b, batch, index)), rows, columns)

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

    def load(self, start: Expr, column: Expr, lanes: int) -> Expr:
        """A vector of floats along the row that begins at `start`."""
        return self.b.to_float(self._load(start, column, lanes), lanes)

    def _load(self, start: Expr, column: Expr, lanes: int) -> Expr:
        b = self.b
        if is_run(self.columns):
            return b.load(self.array, start + column, lanes)
        if not any(stride for _, stride in self.columns):
            return b.splat(b.load(self.array, start), lanes)
        return b.gathered(self.array, [start + self.column(column + i) for i in range(lanes)])


def _place(b: Builder, steps: Steps, index: Expr) -> Expr:
    total: Expr = 0
    for count, stride in steps[:0:-1]:
        total = total + b.mod(index, count) * stride
        index = b.div(index, count)
    return total + index * steps[0][1] if steps else 0


def line_stride(size: int) -> int:
    """An odd number of lines, so that the rows of a tile fall in different sets of the cache."""
    return (ceil_div(size, LINE_FLOATS) | 1) * LINE_FLOATS


@dataclass(frozen=True)
class Product:
    """A product by a matrix of `depth` by `columns`. Its last vector overlaps the one before.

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
        return Tiles(self.vectors, self.config["vectors"])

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
        return b.index(
            b.min(column, self.columns - self.lanes) if self.columns % self.lanes else column
        )

    def pack(self, b: Builder, source: Matrix, panels: tuple[Expr, Expr] | None = None) -> Array:
        """All the panels, or the given run of them, each in its own place."""
        packed = b.allocate(self.size)
        lanes = self.lanes
        transposes = source.is_transposed and self.depth >= lanes > 1

        def write(first: Expr, count: int) -> None:
            start = b.index(first * (lanes * self.depth))
            width = count * lanes
            if not transposes:
                columns = [self._column(b, first + v) for v in range(count)]
                with b.loop(self.depth) as k:
                    row = source.row(k)
                    for v, column in enumerate(columns):
                        value = source.load(row, column, lanes)
                        b.store(packed, start + k * width + v * lanes, value, lanes)
                return
            with b.loop(count) as v:
                column = self._column(b, first + v)
                lines = [b.index(source.start + source.column(column + i)) for i in range(lanes)]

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
            source = b.index(first * (lanes * self.depth))
            width = count * lanes
            target = b.index(first * (lanes * self.steps))

            def pair(k: Expr, rows: int) -> None:
                for v in range(0, width, lanes):
                    at = source + 2 * k * width + v
                    halves = [b.load(packed, at + i * width, lanes) for i in range(rows)]
                    numbers = b.shuffle([*halves, b.splat(0, lanes)][:2], order)
                    units = dot.units(b, numbers, "float32", 2 * lanes)
                    b.store(narrow, target + k * width + v, units, lanes)

            with b.loop(self.depth // 2) as k:
                pair(k, 2)
            if self.depth % 2:
                pair(self.depth // 2, 1)

        self._each_panel(b, panels, write)
        return narrow

    def _narrow_rows(self, b: Builder, dot: Dot, rows: "Block", left: Array) -> Array:
        narrow = b.allocate(rows.most * line_stride(self.steps))
        lanes = self.lanes
        lanes = vector_width(lanes, self.steps)
        with b.loop(rows.tiles * rows.size) as i:
            source = b.index(i * line_stride(self.depth))
            if self.depth % 2:
                b.store(left, source + self.depth, b.splat(0, 1))

            def write(k: Expr) -> None:
                units = dot.units(b, b.load(left, source + 2 * k, 2 * lanes), "float32", 2 * lanes)
                b.store(narrow, i * line_stride(self.steps) + k, units, lanes)

            each_vector(b, self.steps, lanes, write)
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
        """`left` holds the block's rows, `line_stride(depth)` apart."""
        stride = line_stride(self.steps)
        by_lane = in_neon_form(self.config)
        left = self._narrow_rows(b, self.dot, rows, left) if self.dot else left
        offsets = [r * stride for r in range(rows.size)]
        steps, rest = divmod(self.steps, _UNROLL)

        def write(first: Expr, count: int) -> None:
            start = b.index(first * (self.lanes * self.steps))
            width = count * self.lanes
            columns = [self._column(b, first + v) for v in range(count)]
            with b.loop(rows.tiles) as tile:
                sums = Accumulators(b, rows.size, count, self.lanes, by_lane, self.dot)
                origin = b.index(tile * (rows.size * stride))

                def step(k: Expr, length: int) -> None:
                    at = b.index(origin + k)
                    weights = b.index(start + k * width)
                    sums.multiply(left, at, offsets, range(length), packed, weights)

                if steps:
                    with b.loop(steps) as i:
                        step(i * _UNROLL, _UNROLL)
                if rest:
                    step(self.steps - rest, rest)
                for r, row in enumerate(sums.sums):
                    for column, total in zip(columns, row):
                        store(tile * rows.size + r, column, total.value)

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
        stride = line_stride(product.depth)
        lanes = vector_width(product.config["lanes"], depth)
        side = product.lanes if product.lanes > 1 else lanes  # as wide as the kernel's registers
        transposes = source.is_transposed and min(self.total, depth) >= side > 1
        margin = side if transposes else 0  # a square may reach past either end of the block
        memory = b.allocate((self.most + 2 * margin) * stride)
        rows = memory._replace(start=memory.start + margin * stride)
        count = self.tiles * self.size

        def store(i: Expr, k: Expr, value: Expr, lanes: int) -> None:
            value = value if scale is None else value * b.splat(scale, lanes)
            b.store(rows, i * stride + k, value, lanes)

        def squares(k: Expr) -> None:
            lines = [b.index(source.start + source.column(k + j)) for j in range(side)]
            with b.loop(b.div(done + (side - 1), side)) as square:
                first = b.index(b.min(self.first + square * side, self.total - side))
                for j, value in enumerate(source.square(lines, first)):
                    store(b.index(first - self.first + j), k, value, side)

        done = b.index(b.min(count, self.total - self.first)) if transposes else 0
        if transposes:
            each_vector(b, depth, side, squares)
        with b.loop(count - done, done) as i:
            start = source.row(self.row(i))
            each_vector(b, depth, lanes, lambda k: store(i, k, source.load(start, k, lanes), lanes))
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
        for vectors, pixels in register_tiles(w, w.shape[1], cpu, self.dot):
            for floats in (estimates.near_cache(cpu) // 16, estimates.near_cache(cpu) // 2):
                block = min(max(floats // (row_floats * pixels), 2), 32)
                for division in divisions(w, cpu, 1, ceil_div(w.shape[1], pixels)):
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
        chunks = min(config["chunks"], tiles.count)
        block = min(config["block"], ceil_div(tiles.count, chunks))
        panels = (product.panels.count for product in self.products(w, config))
        return tiles, chunks, block, dict(config.knobs).get("splits"), *panels


def row_tiles(w: Workload, config: Config) -> Tiles:
    """The register tiles of the rows. All have one size, which halves the code."""
    tiles = Tiles(w.shape[1], config["pixels"])
    return Tiles(tiles.count * tiles.size, tiles.size)


def each_block(
    b: Builder, w: Workload, config: Config, chunk: Expr, write: Callable[[Block], None]
) -> None:
    tiles = row_tiles(w, config)
    chunks = min(config["chunks"], tiles.count)
    longest = ceil_div(tiles.count, chunks)
    most = Tiles(longest, config["block"]).size
    first, count = share(b, tiles.count, chunks, chunk)
    with b.loop(b.div(count + (most - 1), most)) as i:
        start = b.index((first + i * most) * tiles.size)
        length = b.index(b.min(count - i * most, most))
        write(Block(b, w.shape[1], tiles.size, most * tiles.size, start, length))
