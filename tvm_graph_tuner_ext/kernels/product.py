"""What the families built on a matrix product share: how its work is split, and their knobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ..graph.sizes import ceil_div, known_factor, most_usual, one_if_negative, smaller
from ..graph.workloads import Conv, Workload
from . import estimates
from .emit.builder import Builder
from .emit.dots import Dot
from .emit.gemm import MOST_SIZES, Accumulators, Tiles, may_be_few, tiles_of
from .estimates import imbalance
from .family import Family, Kind, Knob, Knobs, doubling, has_neon, in_neon_form
from .spec import Config, Cpu

VECTORS = Knob(16)
SPLITS = Knob(1 << 10, lambda value, cpu: doubling(value, cpu) if cpu.threads > 1 else [])
# Where the rows are open, this is the most tiles in a chunk, and the chunks come in multiples of
# the knob `chunks`.
CHUNK_TILES = Knob(1 << 16, doubling)
_MOST_ACCUMULATORS = 32
_MOST_POINTERS = 10  # that stay in AArch64's integer registers, one for each pixel


@dataclass(frozen=True)
class WorkSplit(ABC):
    """Rows go into register tiles and those into chunks; output channels go into splits."""

    workload: Conv
    config: Config

    few_tiles: ClassVar[int] = 8  # for each thread

    @property
    @abstractmethod
    def rows(self) -> int:
        """The rows of the product for one image."""

    @property
    @abstractmethod
    def blocks(self) -> int:
        """The runs of output channels that the splits share out."""

    @cached_property
    def by_lane(self) -> bool:
        return in_neon_form(self.config)

    @cached_property
    def width(self) -> int:
        """The output channels of a panel."""
        return self.config["vectors"] * self.config["lanes"]

    @cached_property
    def tiles(self) -> Tiles:
        return tiles_of(self.rows, self.config["pixels"], is_line=self.workload.shape[2] == 1)

    @cached_property
    def chunks(self) -> int:
        count = self.config["chunks"]
        if self.chunk_tiles:
            least = ceil_div(self.tiles.count, self.chunk_tiles)
            count = ceil_div(least, count) * count
            count += (least - count) * self._has_few_tiles
        return smaller(count, self.tiles.count)

    @cached_property
    def splits(self) -> int:
        threads = 1 + (self.config["chunks"] - 1) * self._has_few_tiles
        return smaller(self.config["splits"] * threads, self.blocks)

    @cached_property
    def chunk_tiles(self) -> int:
        """0 where the rows are fixed."""
        return dict(self.config.knobs).get("chunk_tiles", 0)

    @cached_property
    def _has_few_tiles(self) -> int:
        """1 in a call with too few tiles to share evenly. Its threads share the channels."""
        threads = self.config["chunks"]
        if (
            not self.chunk_tiles
            or threads == 1
            or self.workload.groups > 1
            or self.blocks % threads
        ):
            return 0
        return one_if_negative(self.tiles.count - self.few_tiles * threads)

    @property
    def items(self) -> int:
        """The pieces of work that the threads share."""
        return self.workload.shape[0] * self.splits * self.chunks

    def accumulators(self, b: Builder, rows: int) -> Accumulators:
        return Accumulators(b, rows, self.config["vectors"], self.config["lanes"], self.by_lane)

    def cycles(self, depth: int) -> float:
        """The cycles that it takes to multiply every tile by one panel."""
        vectors = self.config["vectors"]
        return estimates.product(self.tiles, vectors, depth, depth * self.width, self.by_lane)

    def imbalances(self, threads: int) -> tuple[float, float]:
        """The longest share of the channels, and of the tiles, over an even one."""
        sharing = min(self.chunks, threads // self.splits)
        return imbalance(self.blocks, self.splits), imbalance(self.tiles.count, sharing)


class ProductFamily(Family[Kind]):
    """Its knobs include `vectors`, `pixels`, `chunks` and `splits`."""

    has_neon_form = True

    def config_refusal(self, w: Kind, config: Config) -> str | None:
        if config["vectors"] * config["pixels"] > _MOST_ACCUMULATORS:
            return f"needs vectors times pixels to be {_MOST_ACCUMULATORS} at most"
        return None

    def suits(self, config: Config, cpu: Cpu) -> bool:
        return config["pixels"] <= _most_pixels(config["vectors"], cpu, self.dot)


def _most_pixels(vectors: int, cpu: Cpu, dot: Dot | None) -> int:
    """Beside the accumulators, registers hold the tile's shorter side and one of the other.

    By lane they hold a vector for each pixel and a pair of weights, and LLVM needs one to spare.
    """
    registers = cpu.registers - (dot.spare if dot else 0)
    if has_neon(cpu):
        return min((registers - 3) // (vectors + 1), _MOST_POINTERS)
    sizes = range(1, 15)
    return max((p for p in sizes if vectors * p + min(vectors, p) < registers), default=0)


def register_tiles(
    w: Workload, rows: int, cpu: Cpu, dot: Dot | None = None, columns: int = 0
) -> list[tuple[int, int]]:
    """Pairs of vectors and pixels. The `columns` are by default the channels."""
    counts = [1, 2, 3, 4]
    if isinstance(w, Conv) and w.groups > 1:
        counts.append(5)
    if most_usual(rows) < 3:
        counts += [6, 8]
    widest = ceil_div(most_usual(columns or w.channels), cpu.lanes)
    counts = sorted({min(count, widest) for count in counts})
    # Then each number of rows has code of its own, and no row is computed twice.
    most = MOST_SIZES if may_be_few(rows) and w.shape[2] == 1 else _MOST_ACCUMULATORS
    limits = (min(_most_pixels(count, cpu, dot), most) for count in counts)
    return [(count, tiles_of(rows, limit).size) for count, limit in zip(counts, limits)]


def divisions(
    w: Workload, cpu: Cpu, chunks: int, most: int, chunk_tiles: int = 0
) -> Iterator[Knobs]:
    """Ways to share the work among the threads, with at least `chunks` chunks and at `most`.

    Where the rows are open, `chunk_tiles` takes the place of both.
    """
    threads = cpu.threads // math.gcd(cpu.threads, known_factor(w.shape[0]))
    for splits in (n for n in range(1, threads + 1) if threads % n == 0):
        step = threads // splits
        if chunk_tiles:
            yield {
                "chunks": step,
                "splits": splits,
                "chunk_tiles": min(chunk_tiles, CHUNK_TILES.most),
            }
        else:
            yield {"chunks": min(ceil_div(chunks, step) * step, most), "splits": splits}
