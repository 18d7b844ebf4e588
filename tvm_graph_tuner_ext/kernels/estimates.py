"""Rough times of kernels, from counts of their instructions and of the bytes that they move.

The constants describe a core with two multiply-add pipes. They rank configs; they measure nothing.
"""

import math
from functools import lru_cache

from ..core.configs import Config, Cpu
from ..core.workloads import Workload
from . import direct, window, winograd
from .builder import LINE
from .gemm import Tiles
from .tensors import as_image, ceil_div, channel_block, vector_width

NEAR_CACHE = 96 << 10  # floats that can be counted on to stay in a core's own caches
_FIRST_CACHE = 6 << 10
_LAST_CACHE = 1 << 19  # one layer's share of it
_MOST_ADDRESSES = 9  # that stay in registers, one for each pixel of a tile
_HERTZ = 3.1e9
_CALL = 3000  # cycles
_FROM_CACHE, _FROM_MEMORY = 0.25, 1.1  # cycles a float, from the last cache and from memory


@lru_cache(maxsize=1 << 16)
def estimate(workload: Workload, config: Config, cpu: Cpu) -> float:
    """Seconds."""
    w = as_image(workload)
    model = {"direct": _direct, "winograd": _winograd}.get(config.kernel, _streaming)
    cycles, items = model(w, config, cpu)
    return (cycles * _imbalance(items, cpu.threads) / cpu.threads + _CALL) / _HERTZ


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + 0.25 * min(first, second)


def _imbalance(units: int, threads: int) -> float:
    return ceil_div(units, threads) * threads / units if threads else 1.0


def _product(tiles: Tiles, vectors: int, depth: float, panel: float) -> float:
    """Cycles to multiply every tile by one panel of `panel` floats."""
    total = 0.0
    for size, count in ((tiles.size, tiles.full), (tiles.size - 1, tiles.count - tiles.full)):
        loads = (size + vectors) / 1.5
        # Weights that overflow the first cache come from the second, at half the rate.
        step = (
            max(size * vectors / 2, loads, 4.3) + (0.1 if panel > _FIRST_CACHE else 0.05) * vectors
        )
        total += count * (depth * step + size * (vectors + 1.5) + 14)
    return total


def _stores(w: Workload, config: Config) -> float:
    block, lanes = channel_block(config.out_layout, w.channels), config["lanes"]
    if block % lanes == 0:
        each = 0.02 if block < LINE or LINE < block == w.channels else 0.01
    else:
        each = 2.0 * (w.channels % lanes) / w.channels + 0.03 if block == w.channels else 2.0
    return each * math.prod(w.out_shape)


def _weights(size: int, passes: int) -> float:
    again = (passes - 1) * _FROM_CACHE if size > NEAR_CACHE else 0
    return size * (again + (_FROM_MEMORY if size > _LAST_CACHE else 3 * _FROM_CACHE))


def _direct(w: Workload, config: Config, cpu: Cpu) -> tuple[float, int]:
    g, batch = direct.Geometry(w, config), w.shape[0]
    chunks, splits = g.chunks, g.splits
    depth = sum(last - first + 1 for _, first, last in g.spans) * math.prod(w.weight_shape[1:])
    depth = depth // g.panels
    compute = batch * g.panels * _product(g.tiles, config["vectors"], depth, depth * g.width)
    compute *= 1 + 0.25 / (g.unroll * g.taps)
    if g.tiles.size > _MOST_ADDRESSES and not direct.is_pointwise(w):
        compute *= 1.15
    compute *= _imbalance(g.panels, splits) * _imbalance(
        g.tiles.count, min(chunks, cpu.threads // splits)
    )
    inputs, block = math.prod(w.shape), channel_block(config.in_layout, w.shape[1])
    if config["gather"]:
        inputs //= math.prod(w.strides)
        compute += 2.0 * inputs * splits / vector_width(config["lanes"], block)
    elif block < min(LINE, w.shape[1]) and w.shape[1] > 4:
        compute *= 1.03 if block >= config["lanes"] else 1.3
    if any(w.padding):
        compute += 0.3 * inputs * splits
    passes = g.panels / w.groups if inputs / batch / chunks > NEAR_CACHE else splits
    moved = _FROM_CACHE * (inputs * passes + math.prod(w.out_shape))
    moved += _weights(g.panels * depth * g.width, batch * chunks)
    return _overlapped(compute, moved) + _stores(w, config), batch * chunks * splits


def _winograd(w: Workload, config: Config, cpu: Cpu) -> tuple[float, int]:
    g, batch, lanes = winograd.Geometry(w, config), w.shape[0], config["lanes"]
    splits, panels = g.splits, g.groups * g.group
    compute = panels * g.points * _product(g.tiles, config["vectors"], g.inputs, g.inputs * g.width)
    compute *= 1 + 0.15 / g.tiles.size + 0.1 / ceil_div(g.tiles.count, g.chunks)
    compute *= _imbalance(g.groups, splits)
    compute *= _imbalance(g.tiles.count, min(g.chunks, cpu.threads // splits))
    vectors = g.tiles.total * g.points / lanes
    compute += vectors * (4.0 * g.depth * splits + 2.5 * panels * g.width)
    if g.staged:
        block = channel_block(config.in_layout, w.shape[1])
        compute += 1.5 * splits * math.prod(w.shape[1:]) / vector_width(lanes, block)
    # Transformed inputs and products that overflow the near caches travel further.
    transformed = g.points * g.tiles.total
    spilled = g.points * g.capacity * (g.depth + g.group * g.width) > NEAR_CACHE
    moved = math.prod(w.shape[1:]) + math.prod(w.out_shape[1:])
    moved += spilled * transformed * (g.depth * (g.groups + 1) + 2 * panels * g.width)
    weights = _weights(g.points * g.inputs * panels * g.width, batch * g.chunks)
    cycles = _overlapped(batch * compute, batch * moved * _FROM_CACHE + weights)
    return cycles + _stores(w, config), batch * g.chunks * splits


def _streaming(w: Workload, config: Config, cpu: Cpu) -> tuple[float, int]:
    block, outputs = channel_block(config.in_layout, w.channels), math.prod(w.out_shape)
    lanes = window.channel_lanes(w, config)
    each = {"lrn": 18.0, "channel_shuffle": 4.0, "copy": 1.0}.get(
        w.op, 0.6 * math.prod(w.window) + 1
    )
    if config.kernel == "window":
        each *= 1 + 1 / min(config["pixels"], w.out_shape[3])
    if block == 1 == channel_block(config.out_layout, w.channels):
        lanes = vector_width(config["lanes"], w.out_shape[3])
        each, stores = (3 * each if config.kernel == "window" else each), 0.0
    else:
        stores = _stores(w, config)
    moved = _FROM_CACHE * (math.prod(w.shape) + outputs)
    return _overlapped(each * outputs / lanes, moved) + stores, cpu.threads
