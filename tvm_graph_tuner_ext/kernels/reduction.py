"""A sum, mean, maximum or minimum over neighbouring axes: the rows of each matrix of a stack."""

import operator
from collections.abc import Sequence

from ..core.configs import Config, Cpu, Kernel
from ..core.workloads import REDUCTIONS, Workload
from .builder import Array, Builder, Expr
from .estimates import FROM_CACHE, Work
from .family import LayoutKeeper
from .runs import LOWEST, folded, reduced
from .tensors import ceil_div, share, vector_width


class Reduction(LayoutKeeper):
    name = "reduction"
    ops = REDUCTIONS
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)

    def work(self, w: Workload, config: Config, cpu: Cpu) -> Work:
        batch, length, columns = w.shape
        lanes = vector_width(cpu.lanes, length if columns == 1 else columns)
        cycles = batch * columns * (length * max(FROM_CACHE, 1 / lanes) + 20 / lanes)
        return Work(cycles, min(config["chunks"], batch * columns))

    def write(
        self, b: Builder, kernel: Kernel, arguments: Sequence[Array], out: Array, channels: range
    ) -> None:
        w, (data,) = kernel.task.workload, arguments
        (batch, length, columns), largest = w.shape, w.op in ("max", "min")
        lanes = vector_width(kernel.config["lanes"], length if columns == 1 else columns)
        vectors, scale = ceil_div(columns, lanes), {"mean": 1 / length, "min": -1.0}.get(w.op, 1.0)
        chunks = min(kernel.config["chunks"], batch * vectors)
        with b.parallel(chunks) as (chunk,):
            first, count = share(b, batch * vectors, chunks, chunk)
            with b.loop(count, first) as item:
                matrix = b.index(b.div(item, vectors))
                column = b.index(b.min(b.mod(item, vectors) * lanes, max(columns - lanes, 0)))
                start = b.index(matrix * (length * columns) + column)

                def value_at(row: Expr) -> Expr:
                    value = b.load(data, start + row * columns, lanes)
                    return value * -1.0 if w.op == "min" else value

                if columns == 1:
                    total = b.first_lane(reduced(b, length, lanes, value_at, largest), lanes)
                    b.store(out, matrix, total * scale)
                else:
                    zero = b.splat(LOWEST if largest else 0, lanes)
                    total = folded(b, length, value_at, zero, b.max if largest else operator.add)
                    b.store(out, matrix * columns + column, total * scale, lanes)
