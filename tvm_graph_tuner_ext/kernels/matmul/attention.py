"""softmax(scale * Q K, with masks and biases) V, for a block of queries at a time.

Only that block's scores are ever held. They are not divided by their sums: the results are.
"""

import math
from collections.abc import Iterator, Sequence

from ...graph.sizes import is_open, larger, smaller
from ...graph.workloads import Attention
from ..emit.builder import Array, Builder, Expr
from ..emit.runs import LOWEST, exponentials, largest, reduced
from ..emit.tensors import copy_floats, odd_lines
from ..estimates import Work
from ..family import Knobs
from ..provider import Versions
from ..spec import Config, Cpu
from .batches import (
    BatchedFamily,
    Block,
    Matrix,
    Product,
    each_block,
    in_whole_vectors,
    lanes_for,
    row_tiles,
)

_SOFTMAX_CYCLES = 12.0  # for a vector of scores
_ROW_CYCLES = 60


class AttentionFamily(BatchedFamily[Attention]):
    name = "attention"
    ops = ("attention",)
    versions: Versions = dict(sse=(2, 3, 4), avx2=(2, 3, 4), avx512=(2, 3, 4), neon=(2, 3, 4))

    def products(self, w: Attention, config: Config) -> list[Product]:
        # TVM mixes up registers that hold vectors of different widths.
        lanes = min(lanes_for(config["lanes"], size) for size in (w.keys, w.channels))
        sizes = (w.shape[2], w.keys), (w.keys, w.channels)
        return [Product(config, depth, columns, lanes, self.dot) for depth, columns in sizes]

    def propose(self, w: Attention, in_layout: str, out_layout: str, cpu: Cpu) -> Iterator[Knobs]:
        return (knobs for knobs in self.tilings(w, cpu, w.keys) if knobs.pop("splits") == 1)

    def work(self, w: Attention, config: Config, cpu: Cpu) -> Work:
        batch, queries, _ = w.shape
        keys, _ = self.products(w, config)
        row = keys.vectors * (_SOFTMAX_CYCLES + len(w.score_steps)) + _ROW_CYCLES
        chunks = min(config["chunks"], row_tiles(w, config).count)
        return Work(self.cycles(w, config, cpu) + batch * queries * row, batch * chunks)

    def compute(self, b: Builder, w: Attention, config: Config, arrays: Sequence[Array]) -> None:
        chunks = smaller(config["chunks"], row_tiles(w, config).count)
        with b.parallel(w.shape[0], chunks) as (index, chunk):
            shapes = zip(arrays, w.views, w.tensor_shapes)
            self.attend(b, w, config, [Matrix.of(b, *each, index) for each in shapes], chunk)

    def attend(
        self, b: Builder, w: Attention, config: Config, matrices: Sequence[Matrix], chunk: Expr
    ) -> None:
        """One chunk of the queries of one of the batch."""
        keys, values = self.products(w, config)
        stride = b.size(odd_lines(w.keys))
        q, k, v, scale, *operands, out = matrices
        packed_keys = keys.pack(b, k)
        packed_values = values.pack(b, v)

        def write(block: Block) -> None:
            scores = b.allocate(block.most * odd_lines(w.keys))
            factors = b.allocate(block.most)

            def store_score(i: Expr, column: Expr, value: Expr, _: Expr) -> None:
                b.store(scores, i * stride + column, value, keys.lanes)

            def store_result(i: Expr, column: Expr, value: Expr, remaining: Expr) -> None:
                factor = b.let(b.splat(b.load(factors, i), values.lanes))
                out.store(block.row(i), column, value * factor, values.lanes, remaining)

            factor = b.let(b.load(scale.array, scale.start))
            queries = block.gather(q, keys, factor)
            keys.multiply(b, block, queries, packed_keys, store_score)
            weigh_scores(b, w, keys.lanes, block, operands, scores, factors)
            values.multiply(b, block, scores, packed_values, store_result)

        each_block(b, w, config, chunk, write, w.keys)


def weigh_scores(
    b: Builder,
    w: Attention,
    lanes: int,
    block: Block,
    operands: Sequence[Matrix],
    scores: Array,
    factors: Array,
) -> None:
    """The softmax of each row of a block, but for a factor, which goes to `factors`."""
    stride = b.size(odd_lines(w.keys))
    length = in_whole_vectors(larger(w.keys, 1), lanes)  # of a row of scores
    with b.loop(block.tiles) as tile:
        # Apart, so that the CPU works on one row while it waits for another.
        with b.loop(block.size, tile * block.size) as i:
            starts = [(operand, operand.row(block.row(i))) for operand in operands]
            top = _largest(b, w, lanes, (scores, b.index(i * stride)), starts)
            b.store(factors, i, b.first_lane(top, lanes))
        with b.loop(block.size, tile * block.size) as i:
            start = b.index(i * stride)
            top = b.splat(b.load(factors, i), lanes)

            def score(offset: Expr) -> Expr:
                return b.load(scores, start + offset, lanes)

            total = exponentials(b, length, lanes, score, b.let(top), (scores, start))
            total = b.let(b.first_lane(total, lanes))
            b.store(factors, i, b.splat(1, 1) / total)
            with b.when(is_open(w.keys) and b.size(w.keys) < 1):  # a sum of nothing
                b.store(factors, i, b.splat(1, 1))
            if w.zeros_for_nan:  # any sum but NaN and 0 is at least 1
                with b.when(b.tir.Or(b.is_nan(total), total < b.splat(0.5, 1))):
                    copy_floats(b, scores, start, length, lanes, 0.0)
                    b.store(factors, i, b.splat(1, 1))


def _largest(
    b: Builder,
    w: Attention,
    lanes: int,
    row: tuple[Array, Expr],
    operands: list[tuple[Matrix, Expr]],
) -> Expr:
    """Mask a row of scores, and give the largest."""

    def masked(offset: Expr, left: Expr = None) -> Expr:
        value = b.load(row[0], row[1] + offset, lanes)
        for step, (operand, start) in zip(w.score_steps, operands):
            other = b.let(operand.load(start, offset, lanes, left))
            if step == "fill":
                value = b.tir.Select(other > b.splat(-LOWEST, lanes), value, other)
                if lanes > 1:  # it would become a masked store, which is slow on AMD's cores
                    value = b.fenced(value, lanes)
            else:
                value = value + other if step == "add" else b.let(value * other)
        return value

    keep = row if operands else None
    combine, lowest = largest(b, lanes)
    if not is_open(w.keys):
        return reduced(b, w.keys, lanes, masked, (combine, lowest), keep)
    # The last vector is filled up with scores that get no weight.
    whole = in_whole_vectors(larger(w.keys, 1), lanes) - lanes
    left = b.size(w.keys - whole)
    last = b.register(b.splat(-math.inf, lanes))
    with b.when(left > 0):
        scores = masked(b.size(whole), left)
        b.assign(last, b.tir.Select(b.lanes_below(left, lanes), scores, last.value))
    b.store(row[0], row[1] + b.size(whole), last.value, lanes)
    return reduced(b, whole, lanes, masked, (combine, b.let(combine(lowest, last.value))), keep)
