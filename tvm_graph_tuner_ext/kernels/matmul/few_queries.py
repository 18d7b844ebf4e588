"""Attention that reads its keys and values where they lie, in a call with few queries.

A decoder's step has one for each head that shares a cache, and copying that would take longer than
the products. With more queries it is the usual kernel.

The cache comes from memory, so both products go through it in several streams. The CPU foresees
those, and prefetches would only slow them.
"""

from collections.abc import Callable, Sequence

from ...graph.sizes import ceil_div, is_open, known_factor, surely
from ...graph.strided import is_run
from ...graph.workloads import Attention
from ..emit.builder import Array, Builder, Expr, Register
from ..emit.gemm import Accumulators, Tiles, largest_divisor
from ..emit.tensors import odd_lines
from ..estimates import Work
from ..spec import Config, Cpu
from ..streams import side_by_side
from .attention import AttentionFamily, weigh_scores
from .batches import Block, Matrix

_FEW = 8
_STREAMS = 4
_FEWEST_FIXED_KEYS = 64  # a vector for each stream
_MOST_ROWS = 4  # of a register tile
_MOST_SUMS = 12
_MOST_VECTORS = 8  # of one row's results in registers

Rows = tuple[Array, Sequence[Expr]]  # an array, and where each row begins in it


class FewQueries(AttentionFamily):
    name = "attention_in_place"
    versions = dict(sse=(2, 3), avx2=(2, 3), avx512=(2, 3), neon=(2, 3))

    def shape_refusal(self, w: Attention) -> str | None:
        if surely(w.shape[1] - _FEW - 1) or surely(_FEWEST_FIXED_KEYS - 1 - w.keys):
            return f"takes many keys, for {_FEW} queries at most in some call"
        keys, values = (view.axes(shape) for view, shape in zip(w.views[1:3], w.matrix_shapes[1:]))
        if not (keys and values and is_run(keys[1]) and is_run(values[2])):
            return "takes keys and values that each lie in one piece"
        return None

    def config_refusal(self, w: Attention, config: Config) -> str | None:
        if any(size % config["lanes"] for size in (w.shape[2], w.channels)) or is_open(
            (w.shape[2], w.channels)
        ):
            return "needs heads of whole vectors"
        return super().config_refusal(w, config)

    def work(self, w: Attention, config: Config, cpu: Cpu) -> Work:
        cycles, items = super().work(w, config, cpu)
        # Where the usual calls have many queries it is no faster, and only takes longer to compile.
        return Work(cycles * (0.5 if w.shape[1] <= _FEW else 1.001), items)

    def attend(
        self, b: Builder, w: Attention, config: Config, matrices: Sequence[Matrix], chunk: Expr
    ) -> None:
        rows = w.shape[1]
        usual = super().attend

        def few() -> None:
            with b.when(chunk < 1):
                self._in_place(b, w, config, matrices)

        b.branch(b.size(rows) <= _FEW, few, lambda: usual(b, w, config, matrices, chunk))

    def _in_place(
        self, b: Builder, w: Attention, config: Config, matrices: Sequence[Matrix]
    ) -> None:
        lanes = config["lanes"]
        q, k, v, scale, *operands, out = matrices
        block = Block(b, w.shape[1], 1, _FEW, 0, b.size(w.shape[1]))
        factor = b.let(b.load(scale.array, scale.start))
        queries = block.gather(q, self.products(w, config)[0], factor)
        scores = b.allocate(_FEW * odd_lines(w.keys))
        factors = b.allocate(_FEW)
        _score(b, w, lanes, queries, k, scores)
        weigh_scores(b, w, lanes, block, operands, scores, factors)
        _mix_values(b, w, lanes, scores, factors, v, out)


def _each_tile(b: Builder, queries: int, write: Callable[[Expr, int], None]) -> None:
    """Call write(first, size) for register tiles of the heads that share a cache."""
    heads = known_factor(queries)
    tiles = Tiles(heads, _MOST_ROWS)
    with b.loop(queries // heads) as token, b.loop(tiles.count) as tile:
        tiles.visit(b, tile, lambda first, size: write(b.index(token * heads + first), size))


def _score(b: Builder, w: Attention, lanes: int, queries: Array, k: Matrix, scores: Array) -> None:
    """A vector of scores from each stream at a time. Past the last key they repeat its score."""
    length = b.index(ceil_div(w.keys, lanes * _STREAMS) * lanes)  # of a stream, in keys

    def write(first_row: Expr, size: int) -> None:
        rows = [b.index((first_row + row) * odd_lines(w.shape[2])) for row in range(size)]
        # For each stream, row and key, a vector whose lanes add up to the score.
        parts = b.allocate(_STREAMS * size * lanes * lanes)

        def place(stream: Expr, row: Expr, key: Expr) -> Expr:
            return ((stream * size + row) * lanes + key) * lanes

        with b.loop(ceil_div(w.keys, lanes * _STREAMS)) as vector:
            with b.loop(lanes) as i:
                for first in range(0, _STREAMS, 2):  # the sums of more would not fit in registers
                    streams = first, first + 1
                    keys = [b.min(s * length + vector * lanes + i, w.keys - 1) for s in streams]
                    starts = [b.index(k.start + k.column(key)) for key in keys]
                    sums = _products(b, w.shape[2], lanes, (queries, rows), (k.array, starts))
                    for stream, totals in zip(streams, sums):
                        for row, total in enumerate(totals):
                            b.store(parts, place(stream, row, i), total.value, lanes)
            with b.loop(_STREAMS) as stream:
                first_key = b.index(stream * length + vector * lanes)
                with b.when(first_key < b.size(w.keys)), b.loop(size) as row:
                    start = b.index(place(stream, row, 0))
                    each = [b.load(parts, start + i * lanes, lanes) for i in range(lanes)]
                    at = (first_row + row) * b.size(odd_lines(w.keys)) + first_key
                    b.store(scores, at, _totals(b, each, lanes), lanes)

    _each_tile(b, w.shape[1], write)


def _products(
    b: Builder, depth: int, lanes: int, queries: Rows, keys: Rows
) -> list[list[Register]]:
    """For each key and each query, a vector whose lanes add up to their dot product."""
    sums = [[b.register(b.splat(0, lanes)) for _ in queries[1]] for _ in keys[1]]
    for offset in range(0, depth, lanes):
        parts = [b.let(b.load(keys[0], start + offset, lanes)) for start in keys[1]]
        for start, totals in zip(queries[1], zip(*sums)):
            query = b.let(b.load(queries[0], start + offset, lanes))
            for total, part in zip(totals, parts):
                b.assign(total, query * part + total.value)
    return sums


def _totals(b: Builder, vectors: Sequence[Expr], lanes: int) -> Expr:
    """Of n vectors, lane i has a part of the total of vector i % n. With n lanes it has all."""
    half = len(vectors) // 2
    if not half:
        return b.let(vectors[0])
    halves = [_totals(b, vectors[:half], lanes), _totals(b, vectors[half:], lanes)]
    own = [i + (lanes if i & half else 0) for i in range(lanes)]
    other = [place ^ half for place in own]
    return b.let(b.let(b.shuffle(halves, own)) + b.let(b.shuffle(halves, other)))


def _mix_values(
    b: Builder, w: Attention, lanes: int, weights: Array, factors: Array, v: Matrix, out: Matrix
) -> None:
    """Each result is the sum of the values by its row of weights, times its factor."""

    def write(first_row: Expr, size: int) -> None:
        count = largest_divisor(w.channels // lanes, min(_MOST_SUMS // size, _MOST_VECTORS))
        rows = [b.index((first_row + row) * b.size(odd_lines(w.keys))) for row in range(size)]
        with b.loop(w.channels // (count * lanes)) as part:
            column = b.index(part * (count * lanes))
            sums = Accumulators(b, size, count, lanes)

            def add(keys: list[Expr]) -> None:
                for key in keys:
                    sums.update(weights, [row + key for row in rows], v.array, v.row(key) + column)

            first_key, left = side_by_side(b, 1, _STREAMS, (0, b.size(w.keys)), add)
            with b.loop(left, first_key) as key:
                add([key])
            for row, totals in enumerate(sums.sums):
                factor = b.let(b.splat(b.load(factors, first_row + row), lanes))
                for i, total in enumerate(totals):
                    out.store(
                        first_row + row, column + i * lanes, total.value * factor, lanes, None
                    )

    _each_tile(b, w.shape[1], write)
