"""A sum, mean, product, maximum or minimum over neighbouring axes: down each line of a batch."""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...graph.sizes import ceil_div, is_open, smaller
from ...graph.workloads import NUMBERS, REDUCTIONS, Reduction
from ..emit.builder import Array, Builder, Expr
from ..emit.runs import Fold, folded, reduced
from ..emit.tensors import each_width, share, vector_width
from ..estimates import FROM_CACHE, Work, words
from ..family import BareFamily, of_one_type
from ..spec import Config, Cpu


class ReductionFamily(BareFamily[Reduction]):
    name = "reduction"
    ops = REDUCTIONS
    dtypes = of_one_type(NUMBERS)
    versions = dict(sse=(2, 3), avx2=(2, 3), avx512=(2, 3), neon=(2, 3))

    def work(self, w: Reduction, config: Config, cpu: Cpu) -> Work:
        batch, length, columns = w.shape
        lanes = vector_width(cpu.lanes, length if columns == 1 else columns)
        cycles = batch * columns * (length * max(FROM_CACHE, 1 / lanes) + 20 / lanes)
        return Work(cycles * words(w), min(config["chunks"], batch * columns))

    def compute(self, b: Builder, w: Reduction, config: Config, arrays: Sequence[Array]) -> None:
        _, length, columns = w.shape
        write = partial(self._compute, b, w, config, arrays)
        each_width(b, config["lanes"], length if columns == 1 else columns, write)

    def _compute(
        self, b: Builder, w: Reduction, config: Config, arrays: Sequence[Array], lanes: int
    ) -> None:
        data, out = arrays
        batch, length, columns = w.shape
        vectors = ceil_div(columns, lanes)
        combine, first_total = _fold(b, w, lanes)
        chunks = smaller(config["chunks"], batch * vectors)
        with b.parallel(chunks) as (chunk,):
            first, count = share(b, batch * vectors, chunks, chunk)
            with b.loop(count, first) as item:
                matrix = b.index(b.div(item, vectors))
                column = b.index(b.min(b.mod(item, vectors) * lanes, b.max(columns - lanes, 0)))
                start = b.index(matrix * b.size(length * columns) + column)

                def value_at(row: Expr) -> Expr:
                    return b.load(data, start + row * b.size(columns), lanes)

                if columns == 1:
                    total = reduced(b, length, lanes, value_at, (combine, first_total))
                    total = b.first_lane(total, lanes)
                    width = 1
                else:
                    total = folded(b, length, value_at, first_total, combine)
                    width = lanes
                if w.op == "mean" and is_open(length):
                    total = total / b.splat(b.cast(b.size(length), data.dtype, 1), width)
                elif w.op == "mean":
                    total = total / b.number(length, data.dtype, width)
                b.store(out, matrix * b.size(columns) + column, total, width)


def _fold(b: Builder, w: Reduction, lanes: int) -> Fold:
    dtype = w.dtypes[0]
    least = -math.inf
    greatest = math.inf
    if "int" in dtype:
        least = np.iinfo(dtype).min
        greatest = np.iinfo(dtype).max
    folds = {
        "prod": (operator.mul, 1),
        "max": (lambda total, value: b.maximum(value, total), least),
        "min": (lambda total, value: b.minimum(value, total), greatest),
    }
    combine, start = folds.get(w.op, (operator.add, 0))
    return combine, b.number(start, dtype, lanes)
