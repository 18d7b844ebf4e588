"""Running sums and products down each line of a batch.

Each lane has a line of its own, so every result is rounded as in a plain loop. A model that takes
the sine of a long sum would not agree with its reference in any other order.
"""

import operator
from collections.abc import Callable, Sequence

from ...graph.sizes import ceil_div
from ...graph.workloads import NUMBERS, SCANS, Scan
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share, vector_width
from ..estimates import FROM_CACHE, Work, words
from ..family import BareFamily, of_one_type
from ..spec import Config, Cpu

Combine = Callable[[Expr, Expr], Expr]
_WIDEST_SQUARE = 8  # more lines at once than a set of the first cache has ways would thrash it


class ScanFamily(BareFamily[Scan]):
    name = "scan"
    ops = SCANS
    dtypes = of_one_type(NUMBERS)
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    takes_open_sizes = False

    def work(self, w: Scan, config: Config, cpu: Cpu) -> Work:
        batch, length, columns = w.shape
        lanes = _lanes(w, config)
        each = max(2 * FROM_CACHE * words(w), (6 if columns == 1 else 2) / lanes)
        return Work(each * batch * length * columns, min(config["chunks"], batch * columns))

    def compute(self, b: Builder, w: Scan, config: Config, arrays: Sequence[Array]) -> None:
        write = _in_squares if w.channels == 1 else _row_by_row
        write(b, w, config, operator.add if w.op == "cumsum" else operator.mul, *arrays)


def _lanes(w: Scan, config: Config) -> int:
    batch, length, columns = w.shape
    lanes = max(config["lanes"] // words(w), 1)
    return vector_width(lanes, columns if columns > 1 else min(batch, length, _WIDEST_SQUARE))


def _row_by_row(
    b: Builder, w: Scan, config: Config, combine: Combine, data: Array, out: Array
) -> None:
    batch, length, columns = w.shape
    lanes = _lanes(w, config)
    vectors = ceil_div(columns, lanes)
    pieces = min(ceil_div(config["chunks"], batch), ceil_div(columns, 64), vectors)
    with b.parallel(batch, pieces) as (matrix, piece):
        first, count = share(b, vectors, pieces, piece)

        def write(row: Expr, follows: bool) -> None:
            start = b.index((matrix * length + row) * columns)
            with b.loop(count, first) as vector:
                at = b.index(start + b.min(vector * lanes, columns - lanes))
                value = b.load(data, at, lanes)
                total = combine(b.load(out, at - columns, lanes), value) if follows else value
                b.store(out, at, total, lanes)

        write(0, False)
        with b.loop(length - 1, 1) as row:
            write(row, True)


def _in_squares(
    b: Builder, w: Scan, config: Config, combine: Combine, data: Array, out: Array
) -> None:
    """Lines that lie along the memory are transposed, a square at a time."""
    batch, length, _ = w.shape
    lanes = _lanes(w, config)
    groups = ceil_div(batch, lanes)
    chunks = min(config["chunks"], groups)
    with b.parallel(chunks) as (chunk,):
        first, count = share(b, groups, chunks, chunk)
        with b.loop(count, first) as group:
            start = b.index(b.min(group * lanes, batch - lanes) * length)
            lines = [start + lane * length for lane in range(lanes)]
            carried = b.register(b.number(combine is operator.mul, data.dtype, lanes))
            with b.loop(length // lanes) as i:
                rows = [b.let(b.load(data, line + i * lanes, lanes)) for line in lines]
                totals = [carried.value]
                for step in b.transposed(rows):
                    totals.append(b.let(combine(totals[-1], step)))
                b.assign(carried, totals[-1])
                for line, row in zip(lines, b.transposed(totals[1:])):
                    b.store(out, line + i * lanes, row, lanes)
            for i in range(length - length % lanes, length):
                step = b.gathered(data, [line + i for line in lines])
                b.assign(carried, combine(carried.value, step))
                for lane, line in enumerate(lines):
                    b.store(out, line + i, b.shuffle([carried.value], [lane]))
