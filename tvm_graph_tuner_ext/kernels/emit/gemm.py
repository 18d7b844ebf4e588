"""The register tile of a matrix product, which direct and Winograd convs share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...graph.sizes import ceil_div, is_open, least_usual
from .builder import LINE_FLOATS, Array, Builder, Expr, Register, vector_type
from .dots import Dot
from .tensors import vector_width

_FEW_ROWS = 192
_MANY_TILES = 64
MOST_SIZES = 8  # of tile in one kernel


def largest_divisor(number: int, limit: int) -> int:
    return next(d for d in range(min(number, limit), 0, -1) if number % d == 0)


@dataclass(frozen=True)
class Tiles:
    """`total` rows cut into tiles of at most `limit`, whose sizes differ by one at most.

    A short last tile would have too few accumulators to hide the latency of a multiply-add.
    """

    total: int
    limit: int

    @property
    def count(self) -> int:
        return ceil_div(self.total, self.limit)

    @property
    def size(self) -> int:
        return ceil_div(self.total, self.count)

    @property
    def full(self) -> int:
        """How many tiles have `size` rows. They come first."""
        return self.total - self.count * (self.size - 1)

    def start(self, b: Builder, tile: Expr) -> Expr:
        if self.full == self.count:
            return tile * self.size
        return tile * (self.size - 1) + b.min(tile, self.full)

    def end(self, b: Builder, tile: Expr) -> Expr:
        """The row after those of the tiles before this one."""
        return self.start(b, tile)

    def visit(self, b: Builder, tile: Expr, write: Callable[[Expr, int], None]) -> None:
        """Call write(start, size) for each size that the tile may have."""
        start = b.index(self.start(b, tile))
        b.branch(
            self.full == self.count or tile < self.full,
            lambda: write(start, self.size),
            lambda: write(start, self.size - 1),
        )


@dataclass(frozen=True)
class OpenTiles(Tiles):
    """An open number of rows. The last tile is the smallest of `sizes` that holds the rest.

    It `overlaps` the one before if need be. Rows that are too few for that take shorter tiles.
    Otherwise it reaches past the last row.
    """

    sizes: tuple[int, ...]  # that have code, from `limit` down to 1
    overlaps: bool = False

    @property
    def size(self) -> int:
        return self.limit

    def start(self, b: Builder, tile: Expr) -> Expr:
        """No row of the tile lies before it."""
        if not self.overlaps:
            return tile * self.limit
        return b.min(tile * self.limit, b.max(self.total - self.limit, 0))

    def end(self, b: Builder, tile: Expr) -> Expr:
        return b.min(tile * self.limit, self.total)

    def visit(self, b: Builder, tile: Expr, write: Callable[[Expr, int], None]) -> None:
        total = b.size(self.total)
        first = b.index(tile * self.limit)
        left = b.index(b.min(total - first, self.limit))
        size: Expr = self.limit
        for smaller in self.sizes[1:]:
            size = b.select(left <= smaller, smaller, size)
        for longer, shorter in itertools.pairwise(self.sizes) if self.overlaps else ():
            size = b.index(size)
            size = b.select(b.tir.And(size >= longer, total < longer), shorter, size)
        size = b.index(size)

        def one_of(sizes: Sequence[int], start: Expr) -> None:
            b.branch(
                not sizes[1:] or size >= sizes[0],
                lambda: write(start, sizes[0]),
                lambda: one_of(sizes[1:], start),
            )

        if not self.overlaps:
            return one_of(self.sizes, first)
        with b.loop(b.tir.truncdiv(left + size - 1, size)) as i:
            one_of(self.sizes, b.index(b.min(first + i * size, total - size)))


def may_be_few(rows: int) -> bool:
    """Whether open rows usually fill so few tiles that the last one counts."""
    return is_open(rows) and least_usual(rows) < _FEW_ROWS


def tiles_of(total: int, limit: int, is_line: bool = False) -> Tiles:
    """The fewer rows an open number usually is, the more sizes of tile are worth their code.

    The rows of a matrix or a line, such as tokens, vary more than the pixels of a picture.
    """
    if not is_open(total):
        return Tiles(total, limit)
    count = least_usual(total) // limit
    sizes = {limit, 1}
    if is_line and may_be_few(total):
        sizes.update(range(limit, 0, -ceil_div(limit, MOST_SIZES)))
    elif count < _MANY_TILES:
        sizes.add(ceil_div(limit, 2))
    return OpenTiles(total, limit, tuple(sorted(sizes, reverse=True)), overlaps=len(sizes) < limit)


class Accumulators:
    """`rows` by `vectors` registers.

    x86 broadcasts each input from memory. NEON cannot, but multiplies by any lane of a register,
    so `by_lane` holds a vector of inputs for each row while the weights pass through.
    With a `dot`, inputs and weights are its units. `starts` are each column's first values.
    A panel of weights has a `width`, if that is more than these vectors use.
    """

    def __init__(
        self,
        b: Builder,
        rows: int,
        vectors: int,
        lanes: int,
        by_lane: bool = False,
        dot: Dot | None = None,
        starts: Sequence[Expr] | None = None,
        width: int = 0,
    ) -> None:
        self.b = b
        self.vectors = vectors
        self.lanes = lanes
        self.width = width or vectors * lanes
        self.by_lane = by_lane
        self.dot = dot
        zero = b.splat(b.integer(0) if dot and not dot.is_float else 0, lanes)
        self.sums = [list(map(b.register, starts or [zero] * vectors)) for _ in range(rows)]
        self.masks: Sequence[Expr] = ()  # if any, the lanes of each vector that are added to

    def _add(self, row: Sequence[Register], vector: int, inputs: Expr, weights: Expr) -> None:
        total = row[vector]
        if self.dot:
            added = self.dot.add(self.b, total.value, inputs, weights, self.lanes)
        else:
            added = inputs * weights + total.value
        if self.masks:
            # LLVM would merge a run of masked steps into the last, and hold on to the first sums.
            chosen = self.b.tir.Select(self.masks[vector], added, total.value)
            added = self.b.fenced(chosen, self.lanes)
        self.b.assign(total, added)

    def _weights(self, weight: Array, start: Expr) -> Expr:
        value = self.b.load(weight, start, self.lanes)
        return self.b.let(
            _from_halves(self.b, value, self.lanes) if weight.dtype == "uint16" else value
        )

    def multiply(
        self,
        data: Array,
        at: Expr,
        rows: Sequence[Expr],
        offsets: Sequence[int],
        weight: Array,
        start: Expr,
        spare: int = 0,
    ) -> None:
        """One iteration of a loop that moves `at` and `start`: an `update` for each of the offsets.

        Row r reads `at + rows[r] + offset`, and the weights follow one another. The offsets rise.
        By lane, the best iteration is one vector of neighbouring offsets, and `spare` floats before
        the first may be loaded to fill it.
        """
        b = self.b
        lanes = self.lanes
        width = self.width
        if not self.by_lane:
            places = [at + row for row in rows]
            for i, offset in enumerate(offsets):
                self.update(data, [place + offset for place in places], weight, start + i * width)
            return
        places = [b.wide(at) + b.wide(row) for row in rows]
        start = b.wide(start)
        for first, size, used in _loads(offsets, offsets[0] - spare, lanes):
            inputs = [b.let(b.widen(b.load(data, p + first, size), size, lanes)) for p in places]
            for lane, v in itertools.product(used, range(self.vectors)):
                factor = self._weights(weight, start)
                start += lanes if v + 1 < self.vectors else width - v * lanes
                for held, sums in zip(inputs, self.sums):
                    if self.dot and self.dot.in_halves:  # LLVM would keep a copy of the lane
                        b.assign(sums[v], self.dot.add(b, sums[v].value, held, factor, lanes, lane))
                        continue
                    value = b.shuffle([held], [lane] * lanes) if lanes > 1 else held
                    self._add(sums, v, value, factor)

    def update(self, data: Array, rows: Sequence[Expr], weight: Array, start: Expr) -> None:
        """Add the outer product of the floats at `rows` and the vectors from `start` on."""
        b = self.b
        lanes = self.lanes
        scalars: dict[int, Expr] = {}
        vectors: dict[int, Expr] = {}
        pairs = [(r, v) for r in range(len(rows)) for v in range(self.vectors)]
        # The shorter side stays in registers while the longer one passes through.
        if self.vectors > len(rows):
            pairs.sort(key=lambda pair: pair[1])
        for r, v in pairs:
            if v not in vectors:
                vectors[v] = self._weights(weight, start + v * lanes)
            if r not in scalars:
                scalars[r] = b.let(b.splat(b.load(data, rows[r]), lanes))
            self._add(self.sums[r], v, scalars[r], vectors[v])

    def column(self, vector: int) -> list[Expr]:
        return [row[vector].value for row in self.sums]


def _from_halves(b: Builder, bits: Expr, lanes: int) -> Expr:
    """TVM would have a library widen each number."""
    floats = f"<{lanes} x float>"
    text = f"""(<{lanes} x i16> %bits) {{
        %halves = bitcast <{lanes} x i16> %bits to <{lanes} x half>
        %r = fpext <{lanes} x half> %halves to {floats}
        ret {floats} %r
    }}"""
    return b.call_llvm(f"from_halves_{lanes}", floats, text, vector_type(lanes), bits)


def _loads(offsets: Sequence[int], low: int, lanes: int) -> Iterator[tuple[int, int, list[int]]]:
    """Vectors from `low` on that hold the floats at `offsets`: start, size, and lanes to use.

    LLVM would split a load whose last lane is unused, and would load two vectors that abut at once,
    into twice the registers.
    """
    size = vector_width(lanes, offsets[-1] + 1 - low)
    end = None
    while offsets:
        reach = size - (offsets[0] == end and size > 1)
        taken = [offset for offset in offsets if offset < offsets[0] + reach]
        start = max(taken[-1] + 1 - size, low)
        yield start, size, [offset - start for offset in taken]
        offsets = offsets[len(taken) :]
        end = start + size


def prefetch_share(b: Builder, array: Array, start: Expr, step: Expr, size: int) -> None:
    """Ask for the `step`th run of `size` floats from `start`."""
    if is_open(size) and least_usual(size) > 2 * LINE_FLOATS:
        with b.loop(ceil_div(size, LINE_FLOATS)) as line:
            b.prefetch(array, start + step * b.size(size) + line * LINE_FLOATS, soon=False)
        return
    for offset in range(0, least_usual(size), LINE_FLOATS):
        b.prefetch(array, start + step * b.size(size) + offset, soon=False)
