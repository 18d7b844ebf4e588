"""The parts of the families' estimates: cycles from counts of instructions and of bytes moved.

The constants describe a core with two multiply-add pipes. They rank configs; they measure nothing.
"""

import math
from typing import NamedTuple

from ..graph.sizes import ceil_div
from ..graph.workloads import Workload
from .emit.builder import LINE_FLOATS
from .emit.gemm import Tiles
from .emit.tensors import channel_block, channel_lanes, vector_width
from .spec import Config, Cpu

_FIRST_CACHE = 6 << 10
_LAST_CACHE = 1 << 19  # one layer's share of it
_HERTZ = 3.1e9
_CALL = 3000  # cycles
# The cycles that a float takes to come from the last cache, and from memory.
FROM_CACHE = 0.25
_FROM_MEMORY = 1.1


class Work(NamedTuple):
    cycles: float  # on one core
    items: int  # the pieces that threads share

    def seconds(self, threads: int) -> float:
        return (self.cycles * imbalance(self.items, threads) / threads + _CALL) / _HERTZ


def near_cache(cpu: Cpu) -> int:
    """The floats that can be counted on to stay in a core's own caches."""
    return cpu.cache * 3 // 16


def overlapped(first: float, second: float) -> float:
    return max(first, second) + 0.25 * min(first, second)


def imbalance(units: int, threads: int) -> float:
    return ceil_div(units, threads) * threads / units if threads else 1.0


def product(tiles: Tiles, vectors: int, depth: float, panel: float, by_lane: bool = False) -> float:
    """Cycles to multiply every tile by one panel of `panel` floats."""
    total = 0.0
    for size, count in ((tiles.size, tiles.full), (tiles.size - 1, tiles.count - tiles.full)):
        # By lane the limit is a front end of three operations a cycle, loads and loop included.
        issue = (
            (size * vectors + 2 * vectors + size / 2 + 4) / 3 if by_lane else (size + vectors) / 1.5
        )
        # Weights that overflow the first cache come from the second, at half the rate.
        step = (
            max(size * vectors / 2, issue, 4.3) + (0.1 if panel > _FIRST_CACHE else 0.05) * vectors
        )
        total += count * (depth * step + size * (vectors + 1.5) + 14)
    return total


def untuned_product(flops: int, cpu: Cpu) -> Work:
    """TVM's default schedules reach about a quarter of a core's peak."""
    return Work(flops / cpu.lanes, cpu.threads)


def stores(w: Workload, config: Config) -> float:
    block = channel_block(config.out_layout, w.channels)
    lanes = config["lanes"]
    if block % lanes == 0:
        each = 0.02 if block < LINE_FLOATS or LINE_FLOATS < block == w.channels else 0.01
    else:
        each = 2.0 * (w.channels % lanes) / w.channels + 0.03 if block == w.channels else 2.0
    return each * math.prod(w.out_shape)


def weights(size: int, passes: int, splits: int, cpu: Cpu) -> float:
    """Cycles to fetch `size` floats, when each split's share is read `passes` times in a row."""
    first = _FROM_MEMORY if size > _LAST_CACHE else 3 * FROM_CACHE
    stays = size <= near_cache(cpu) or size / splits <= near_cache(cpu) / 2
    # What is far more than a share of the last cache is soon pushed out of that too.
    again = 0 if stays else 2 * FROM_CACHE if size / splits > 2 * _LAST_CACHE else FROM_CACHE
    return size * (first + again * (passes - 1))


def streaming(w: Workload, config: Config, cpu: Cpu, each: float, in_planes: float) -> Work:
    """One pass at `each` cycles for a vector of outputs, or `in_planes` when all is NCHW."""
    block = channel_block(config.in_layout, w.channels)
    outputs = math.prod(w.out_shape)
    if block == 1 == channel_block(config.out_layout, w.channels):
        each = in_planes
        lanes = vector_width(config["lanes"], w.out_shape[3])
        storing = 0.0
    else:
        lanes = channel_lanes(w, config)
        storing = stores(w, config)
    moved = FROM_CACHE * (math.prod(w.shape) + outputs)
    return Work(overlapped(each * outputs / lanes, moved) + storing, cpu.threads)


def words(w: Workload) -> int:
    """How many floats' room an element of its data takes."""
    return 2 if w.dtypes[0].endswith("64") else 1
