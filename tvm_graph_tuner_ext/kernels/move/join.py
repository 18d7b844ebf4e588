"""A concat of many tensors of any rank. Relax's asks of each element which part it is from."""

from collections.abc import Sequence
from itertools import accumulate

from ...graph.sizes import ceil_div
from ...graph.workloads import BYTES, NUMBERS, Join, Workload
from ..emit.builder import Array, Builder
from ..emit.tensors import copy_floats, share
from ..estimates import FROM_CACHE, Work, words
from ..family import BareFamily, of_one_type
from ..provider import ArrayType
from ..spec import Config, Cpu


class JoinFamily(BareFamily[Join]):
    name = "join"
    ops = ("join",)
    dtypes = of_one_type((*NUMBERS, *BYTES))
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    takes_open_sizes = False

    def operands(self, workload: Workload, config: Config) -> list[ArrayType]:
        assert isinstance(workload, Join)
        return [((workload.shape[1], width), workload.dtypes[0]) for width in workload.widths]

    def work(self, w: Join, config: Config, cpu: Cpu) -> Work:
        row = 2 * FROM_CACHE * words(w) * w.channels + 5 * len(w.widths)
        return Work(w.shape[1] * row, config["chunks"])

    def compute(self, b: Builder, w: Join, config: Config, arrays: Sequence[Array]) -> None:
        """Threads share the rows, and the parts too where rows are few."""
        *parts, out = arrays
        _, rows, total = w.shape
        chunks = min(config["chunks"], rows)
        pieces = min(ceil_div(config["chunks"], rows), len(parts))
        with b.parallel(chunks, pieces) as (chunk, piece):
            first, count = share(b, rows, chunks, chunk)
            with b.loop(count, first) as row:
                for part, width, start in zip(parts, w.widths, accumulate(w.widths, initial=0)):
                    with b.when(pieces == 1 or b.tir.EQ(piece, b.integer(start * pieces // total))):
                        source = part, row * width
                        copy_floats(b, out, row * total + start, width, config["lanes"], source)
