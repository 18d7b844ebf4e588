"""A copy of a batch, with updates at the rows that indices name.

A thread makes all the updates to its own rows, in order, so later ones prevail and sums are the
same in every run. A negative index counts from the end, and one outside the batch is passed over.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from ...graph.sizes import ceil_div
from ...graph.workloads import NUMBERS, Scatter, Workload
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share, vector_width
from ..estimates import FROM_CACHE, Work, words
from ..family import BareFamily
from ..provider import ArrayType
from ..spec import Config, Cpu

_LONG_ROW = 16  # for a shorter one, passing it over takes as long as writing it


class ScatterFamily(BareFamily[Scatter]):
    name = "scatter"
    ops = ("scatter",)
    dtypes = tuple((dtype, "int64", dtype) for dtype in NUMBERS)
    versions = dict(sse=(1, 2), avx2=(1, 2), avx512=(1, 2), neon=(1, 2))
    takes_open_sizes = False

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        assert isinstance(workload, Scatter)
        updates = workload.shape[0], workload.count, workload.channels
        indices = (*updates[:2], 1) if workload.whole_rows else updates
        return list(zip((workload.shape, indices, updates), workload.dtypes))

    def usual_operands(self, workload: Workload, rng: np.random.Generator) -> dict[int, np.ndarray]:
        return {1: rng.integers(workload.shape[1], size=1 << 16)}

    def work(self, w: Scatter, config: Config, cpu: Cpu) -> Work:
        batch, length, columns = w.shape
        each = 2 * FROM_CACHE * words(w)
        updates = w.count * (columns * 1.5 * each + 10 if w.whole_rows else columns * 4)
        return Work(batch * (length * columns * each + updates), batch * _pieces(w, config))

    def compute(self, b: Builder, w: Scatter, config: Config, arrays: Sequence[Array]) -> None:
        data, indices, updates, out = arrays
        batch, length, columns = w.shape
        ways = {"add": operator.add, "mul": operator.mul, "min": b.minimum, "max": b.maximum}
        combine = ways.get(w.way)
        pieces = _pieces(w, config)
        run, runs = (columns, 1) if w.whole_rows else (1, columns)

        def each_once(size: Expr, lanes: int, write: Callable[[Expr, int], None]) -> None:
            with b.loop(b.div(size, lanes)) as i:
                write(i * lanes, lanes)
            if not isinstance(size, int) or size % lanes:
                with b.loop(b.mod(size, lanes), b.div(size, lanes) * lanes) as i:
                    write(i, 1)

        with b.parallel(batch, pieces) as (matrix, piece):
            first, count = share(b, length, pieces, piece)
            own = b.index((matrix * length + first) * columns)

            def copy(offset: Expr, lanes: int) -> None:
                b.store(out, own + offset, b.load(data, own + offset, lanes), lanes)

            each_once(count * columns, vector_width(config["lanes"], length * columns), copy)
            with b.loop(w.count) as i, b.loop(runs) as column:
                place = b.index((matrix * w.count + i) * runs + column)
                row = b.index(_row(b, b.load(indices, place), length) - first)
                target = b.index(own + row * columns + column)

                def update(offset: Expr, lanes: int) -> None:
                    value = b.load(updates, place * run + offset, lanes)
                    if combine:
                        value = combine(b.load(out, target + offset, lanes), value)
                    b.store(out, target + offset, value, lanes)

                with b.when(b.within(row, count)):
                    each_once(run, vector_width(config["lanes"], run), update)


def _pieces(w: Scatter, config: Config) -> int:
    """How many pieces a matrix's rows are cut into. Each piece looks at all the indices."""
    is_long = w.whole_rows and w.channels >= _LONG_ROW
    return min(ceil_div(config["chunks"], w.shape[0]), w.shape[1]) if is_long else 1


def _row(b: Builder, index: Expr, length: int) -> Expr:
    """The row that an index names, in 32 bits. One that is outside stays outside."""
    low, high = (b.number(end, "int64", 1) for end in (-length - 1, length))
    row = b.index(b.cast(b.max(b.min(index, high), low), "int32", 1))
    return b.select(row < 0, row + length, row)
