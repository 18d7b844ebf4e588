"""A transpose of any rank that moves the last axis.

It goes by tiles that are whole vectors on both sides, and transposes each in registers.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...graph.sizes import ceil_div
from ...graph.strided import Strided
from ...graph.workloads import BYTES, NUMBERS, Transpose
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share, vector_width
from ..estimates import FROM_CACHE, Work, words
from ..family import BareFamily, of_one_type
from ..spec import Config, Cpu

_WIDEST = 8  # more rows at once than a set of the first cache has ways would thrash it


class TransposeFamily(BareFamily[Transpose]):
    name = "transpose"
    ops = ("transpose",)
    dtypes = of_one_type((*NUMBERS, *BYTES))
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    takes_open_sizes = False

    def work(self, w: Transpose, config: Config, cpu: Cpu) -> Work:
        return Work(4 * FROM_CACHE * words(w) * w.channels, config["chunks"])

    def compute(self, b: Builder, w: Transpose, config: Config, arrays: Sequence[Array]) -> None:
        steps = Strided.whole(w.channels).transposed(w.sizes, w.order)
        assert steps is not None
        counts, reads = zip(*steps.steps or [(1, 1)])
        writes = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
        lanes = vector_width(min(max(config["lanes"] // words(w), 1), _WIDEST), w.channels)
        tile = list(map(max, _sides(counts, reads, lanes), _sides(counts, writes, lanes)))
        *outer, inner = map(ceil_div, counts, tile)
        pieces = min(ceil_div(config["chunks"], math.prod(outer)), inner)
        with b.parallel(*outer, pieces) as (*numbers, piece):
            first, count = share(b, inner, pieces, piece)
            with b.loop(count, first) as last:
                sides = zip([*numbers, last], tile, counts)
                corner = [b.min(i * side, size - side) for i, side, size in sides]
                source, target = (
                    (array, b.index(sum(i * stride for i, stride in zip(corner, strides))))
                    for array, strides in zip(arrays, (reads, writes))
                )
                places = np.indices(tile).reshape(len(tile), -1)
                _move(b, lanes, source, target, np.dot([reads, writes], places).tolist())


def _sides(counts: Sequence[int], strides: Sequence[int], lanes: int) -> list[int]:
    """The sides of the smallest tile whose runs of neighbours fill a vector."""
    return [min(count, ceil_div(lanes, stride)) for count, stride in zip(counts, strides)]


def _cover(offsets: Iterable[int], lanes: int) -> list[int]:
    """The starts of vectors that hold those offsets and no others. A run's last may overlap."""
    wanted = set(offsets)
    starts = list[int]()
    for offset in sorted(wanted):
        if not starts or offset >= starts[-1] + lanes:
            whole = (offset - back for back in range(lanes))
            starts.append(next(i for i in whole if wanted.issuperset(range(i, i + lanes))))
    return starts


def _move(
    b: Builder,
    lanes: int,
    source: tuple[Array, Expr],
    target: tuple[Array, Expr],
    offsets: list[list[int]],
) -> None:
    """`offsets` are those of each of a tile's elements in the source, and then in the target."""
    loads, stores = (_cover(side, lanes) for side in offsets)
    origin = dict(zip(offsets[1], offsets[0]))
    loaded = [b.let(b.load(source[0], source[1] + start, lanes)) for start in loads]
    held = {start + lane: (i, lane) for i, start in enumerate(loads) for lane in range(lanes)}
    wanted = [[held[origin[start + lane]] for lane in range(lanes)] for start in stores]
    if wanted == [[(i, lane) for i in range(lanes)] for lane in range(lanes)]:
        values = b.transposed(loaded)
    else:
        values = [_picked(b, loaded, row) for row in wanted]
    for start, value in zip(stores, values):
        b.store(target[0], target[1] + start, value, lanes)


def _picked(b: Builder, vectors: Sequence[Expr], wanted: Sequence[tuple[int, int]]) -> Expr:
    """A vector of the given lanes of the given vectors."""
    used = sorted({i for i, _ in wanted})
    lanes = len(wanted)
    order = [used.index(i) * lanes + lane for i, lane in wanted]
    return b.shuffle([vectors[i] for i in used], order) if lanes > 1 else vectors[used[0]]
