"""Attention that reads its keys and values where they lie, in a call with few queries.

A decoder's step has one for each head that shares a cache, and copying that would take longer than
the products. With more queries it is the usual kernel.
"""

from collections.abc import Sequence

from ...graph.sizes import ceil_div, is_open, surely
from ...graph.strided import is_run
from ...graph.workloads import Attention
from ..emit.builder import Array, Builder, Expr
from ..emit.gemm import largest_divisor, prefetch_share
from ..emit.tensors import odd_lines
from ..estimates import Work
from ..spec import Config, Cpu
from .attention import AttentionFamily, weigh_scores
from .batches import Block, Matrix

_FEW = 8
_KEYS_AHEAD = 16
_MOST_VECTORS = 8  # of results in registers


class FewQueries(AttentionFamily):
    name = "attention_in_place"
    versions = dict(sse=2, avx2=2, avx512=2, neon=2)

    def shape_refusal(self, w: Attention) -> str | None:
        if surely(w.shape[1] - _FEW - 1) or not is_open(w.keys):
            return f"takes an open number of keys, for {_FEW} queries at most in some call"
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
        _score(b, w, lanes, queries, k, v, scores)
        weigh_scores(b, w, lanes, block, operands, scores, factors)
        count = largest_divisor(w.channels // lanes, _MOST_VECTORS)
        with b.loop(w.shape[1]) as row, b.loop(w.channels // (count * lanes)) as part:
            columns = [b.index(part * (count * lanes) + i * lanes) for i in range(count)]
            sums = [b.register(b.splat(0, lanes)) for _ in columns]
            start = b.index(row * b.size(odd_lines(w.keys)))
            with b.loop(w.keys) as key:
                weight = b.let(b.splat(b.load(scores, start + key), lanes))
                values = v.row(key)
                for total, column in zip(sums, columns):
                    b.assign(total, weight * b.load(v.array, values + column, lanes) + total.value)
            factor = b.let(b.splat(b.load(factors, row), lanes))
            for total, column in zip(sums, columns):
                out.store(row, column, total.value * factor, lanes, None)


def _score(
    b: Builder, w: Attention, lanes: int, queries: Array, k: Matrix, v: Matrix, scores: Array
) -> None:
    """A vector of scores at a time. Past the last key they repeat its score.

    The cache comes from memory, so later keys and these keys' values are fetched meanwhile.
    """
    depth = w.shape[2]
    with b.loop(ceil_div(w.keys, lanes)) as vector, b.loop(w.shape[1]) as row:
        query = b.index(row * odd_lines(depth))

        def sums_of(first: int, count: int) -> Expr:
            """The scores of those keys, in a vector whose lane i has a part of key i % count."""
            if count > 1:
                half = count // 2
                halves = [sums_of(first, half), sums_of(first + half, half)]
                own = [i + (lanes if i & half else 0) for i in range(lanes)]
                other = [place ^ half for place in own]
                return b.let(b.let(b.shuffle(halves, own)) + b.let(b.shuffle(halves, other)))
            key = b.index(k.start + k.column(b.min(vector * lanes + first, w.keys - 1)))
            prefetch_share(b, k.array, key, _KEYS_AHEAD, depth)
            value = b.index(v.row(b.min(vector * lanes + first, w.keys - 1)))
            prefetch_share(b, v.array, value, 0, w.channels)
            total = b.register(b.splat(0, lanes))
            for offset in range(0, depth, lanes):
                product = b.load(queries, query + offset, lanes) * b.load(
                    k.array, key + offset, lanes
                )
                b.assign(total, product + total.value)
            return total.value

        b.store(scores, row * b.size(odd_lines(w.keys)) + vector * lanes, sums_of(0, lanes), lanes)
