"""The parts of the families' estimates: cycles from counts of instructions and of bytes moved.

The constants describe a core with two multiply-add pipes. They rank configs; they measure nothing.
"""

import math
from typing import NamedTuple

from ..core.configs import Config, Cpu
from ..core.workloads import Workload
from .builder import LINE_FLOATS
from .gemm import Tiles
from .tensors import ceil_div, channel_block, channel_lanes, vector_width

NEAR_CACHE = 96 << 10  # floats that can be counted on to stay in a core's own caches
_FIRST_CACHE = 6 << 10
_LAST_CACHE = 1 << 19  # one layer's share of it
_HERTZ = 3.1e9
_CALL = 3000  # cycles
FROM_CACHE, _FROM_MEMORY = 0.25, 1.1  # cycles a float, from the last cache and from memory


class Work(NamedTuple):
    cycles: float  # on one core
    items: int  # the pieces that threads share

    def seconds(self, threads: int) -> float:
        return (self.cycles * imbalance(self.items, threads) / threads + _CALL) / _HERTZ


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


def stores(w: Workload, config: Config) -> float:
    block, lanes = channel_block(config.out_layout, w.channels), config["lanes"]
    if block % lanes == 0:
        each = 0.02 if block < LINE_FLOATS or LINE_FLOATS < block == w.channels else 0.01
    else:
        each = 2.0 * (w.channels % lanes) / w.channels + 0.03 if block == w.channels else 2.0
    return each * math.prod(w.out_shape)


def weights(size: int, passes: int) -> float:
    again = (passes - 1) * FROM_CACHE if size > NEAR_CACHE else 0
    return size * (again + (_FROM_MEMORY if size > _LAST_CACHE else 3 * FROM_CACHE))


def streaming(w: Workload, config: Config, cpu: Cpu, each: float, in_planes: float) -> Work:
    """One pass at `each` cycles for a vector of outputs, or `in_planes` when all is NCHW."""
    block, outputs = channel_block(config.in_layout, w.channels), math.prod(w.out_shape)
    if block == 1 == channel_block(config.out_layout, w.channels):
        each, lanes, storing = in_planes, vector_width(config["lanes"], w.out_shape[3]), 0.0
    else:
        lanes, storing = channel_lanes(w, config), stores(w, config)
    moved = FROM_CACHE * (math.prod(w.shape) + outputs)
    return Work(overlapped(each * outputs / lanes, moved) + storing, cpu.threads)
