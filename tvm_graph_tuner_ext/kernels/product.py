"""What the families built on a matrix product share: how its work is split, and their knobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..graph.workloads import Conv, Workload
from . import estimates
from .emit.builder import Builder
from .emit.dots import Dot
from .emit.gemm import Accumulators, Tiles
from .emit.tensors import ceil_div
from .estimates import imbalance
from .family import Family, Kind, Knob, Knobs, doubling, has_neon, in_neon_form
from .spec import Config, Cpu

VECTORS = Knob(16)
SPLITS = Knob(1 << 10, lambda value, cpu: doubling(value, cpu) if cpu.threads > 1 else [])
_MOST_ACCUMULATORS = 32
_MOST_POINTERS = 10  # that stay in AArch64's integer registers, one for each pixel


@dataclass(frozen=True)
class WorkSplit(ABC):
    """Rows go into register tiles and those into chunks; output channels go into splits."""

    workload: Conv
    config: Config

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
        return Tiles(self.rows, self.config["pixels"])

    @cached_property
    def chunks(self) -> int:
        return min(self.config["chunks"], self.tiles.count)

    @cached_property
    def splits(self) -> int:
        return min(self.config["splits"], self.blocks)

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
    w: Workload, rows: int, cpu: Cpu, dot: Dot | None = None
) -> list[tuple[int, int]]:
    """Pairs of vectors and pixels."""
    counts = [1, 2, 3, 4]
    if isinstance(w, Conv) and w.groups > 1:
        counts.append(5)
    if rows < 3:
        counts += [6, 8]
    counts = sorted({min(count, ceil_div(w.channels, cpu.lanes)) for count in counts})
    return [(count, Tiles(rows, _most_pixels(count, cpu, dot)).size) for count in counts]


def divisions(w: Workload, cpu: Cpu, chunks: int, most: int) -> Iterator[Knobs]:
    """Ways to share the work among the threads, with at least `chunks` chunks."""
    threads = cpu.threads // math.gcd(cpu.threads, w.shape[0])
    for splits in (n for n in range(1, threads + 1) if threads % n == 0):
        step = threads // splits
        yield {"chunks": min(ceil_div(chunks, step) * step, most), "splits": splits}
