"""The configs worth trying for a workload, and their order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ..core.configs import Config, Cpu
from ..core.workloads import Workload
from . import direct, winograd
from .estimates import NEAR_CACHE, estimate
from .families import fault
from .gemm import Tiles
from .tensors import as_image, ceil_div, channel_block

__all__ = ["VERSION", "estimate", "neighbours", "proposals", "relayout"]

# Goes up whenever a config's code or packed weight changes, which voids stored timings.
VERSION = 5
_HOPELESS = 1.6  # times the best estimate
_REPEAT = 1.08  # the handicap of a config for each one of its kind that is ahead of it

Knobs = dict[str, int]


def proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> list[Config]:
    """Valid configs, the most promising first. The first is never Winograd."""
    return list(_proposals(workload, in_layout, out_layout, cpu))


@lru_cache(maxsize=1 << 14)
def _proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> tuple[Config, ...]:
    def make(kernel: str, knobs: Knobs) -> Config:
        return Config(kernel, in_layout, out_layout, (("lanes", cpu.lanes), *knobs.items()))

    simplest = [make("across", {"chunks": 1}), make("window", {"pixels": 1, "chunks": 1})]
    simplest.append(make("direct", dict.fromkeys(direct.KNOBS, 1) | {"gather": 0}))
    kernel = next((config.kernel for config in simplest if not fault(workload, config)), None)
    if kernel is None:
        return ()
    w = as_image(workload)
    if kernel == "direct":
        configs = [
            make("direct", knobs) for knobs in _direct(w, channel_block(in_layout, w.shape[1]), cpu)
        ]
        configs += [make("winograd", knobs) for knobs in _winograd(w, cpu)]
    elif kernel == "window":
        sizes = (Tiles(w.out_shape[3], limit).size for limit in (8, 5, 10))
        configs = [make(kernel, {"pixels": size, "chunks": cpu.threads}) for size in sizes]
        configs.append(make(kernel, {**dict(configs[0].knobs[1:]), "chunks": 1}))
    else:
        configs = [make(kernel, {"chunks": cpu.threads})]
    return _ranked(workload, [c for c in dict.fromkeys(configs) if not fault(workload, c)], cpu)


def _ranked(workload: Workload, configs: list[Config], cpu: Cpu) -> tuple[Config, ...]:
    """By estimate, but varied near the top, where the estimate may be wrong."""
    configs.sort(key=lambda config: estimate(workload, config, cpu))
    default = next(config for config in configs if config.kernel != "winograd")
    limit = _HOPELESS * estimate(workload, configs[0], cpu)
    seen: dict[tuple[int, ...], int] = {}
    scores = {}
    for config in configs:
        knobs, seconds = dict(config.knobs), estimate(workload, config, cpu)
        tile = (knobs["rows"], knobs["columns"]) if "rows" in knobs else (knobs.get("vectors", 0),)
        seen[tile] = seen.get(tile, -1) + 1
        if config.kernel == default.kernel or seconds < limit:
            scores[config] = seconds * _REPEAT ** math.sqrt(seen[tile])
    scores[default] = 0.0
    return tuple(sorted(scores, key=scores.__getitem__))


def _most_pixels(vectors: int, cpu: Cpu) -> int:
    """Beside the accumulators, registers hold the tile's shorter side and one of the other."""
    sizes = range(1, 15)
    return max((p for p in sizes if vectors * p + min(vectors, p) < cpu.registers), default=0)


def _register_tiles(w: Workload, rows: int, cpu: Cpu) -> list[tuple[int, int]]:
    """Pairs of vectors and pixels."""
    counts = [1, 2, 3, 4] + [5] * (w.groups > 1) + [6, 8] * (rows < 3)
    counts = sorted({min(count, ceil_div(w.channels, cpu.lanes)) for count in counts})
    return [(count, Tiles(rows, _most_pixels(count, cpu)).size) for count in counts]


def _divisions(w: Workload, cpu: Cpu, chunks: int, most: int) -> Iterator[Knobs]:
    """Ways to share the work among the threads, with at least `chunks` chunks."""
    threads = cpu.threads // math.gcd(cpu.threads, w.shape[0])
    for splits in (n for n in range(1, threads + 1) if threads % n == 0):
        step = threads // splits
        yield {"chunks": min(ceil_div(chunks, step) * step, most), "splits": splits}


def _direct(w: Workload, block: int, cpu: Cpu) -> Iterator[Knobs]:
    rows, inputs = math.prod(w.out_shape[2:]), math.prod(w.shape[1:])
    pointwise = direct.is_pointwise(w)
    # A longer step gains a little, and takes longer to compile.
    unroll = 16 if pointwise and cpu.registers <= 16 and w.weight_shape[1] >= 256 else 8
    gather = int(pointwise and (w.strides != (1, 1) or block < min(cpu.lanes, w.shape[1])))
    for (vectors, pixels), part in itertools.product(_register_tiles(w, rows, cpu), (2, 6)):
        chunks = ceil_div(inputs * part // (math.prod(w.strides) if gather else 1), NEAR_CACHE)
        for division in _divisions(w, cpu, chunks, ceil_div(rows, pixels)):
            yield {
                "vectors": vectors,
                "pixels": pixels,
                "unroll": unroll,
                **division,
                "gather": gather,
            }


def _winograd(w: Workload, cpu: Cpu) -> Iterator[Knobs]:
    taps = [ceil_div(*pair) for pair in zip(w.window, w.strides)]
    if max(taps) < 3 or w.groups > 1:
        return
    # Of the sizes that need as many tiles, only the smallest is of use.
    sizes = [
        sorted(
            {ceil_div(size, ceil_div(size, m)) for m in range(2, min(6, 9 - r) + 1)}
            if r > 1
            else {1}
        )
        for size, r in zip(w.out_shape[2:], taps)
    ]
    for rows, columns in itertools.product(*sizes):
        if rows < columns and sizes[0] == sizes[1] or min(taps) > 1 and abs(rows - columns) > 2:
            continue
        tiles = ceil_div(w.out_shape[2], rows) * ceil_div(w.out_shape[3], columns)
        points = (rows + taps[0] - 1) * (columns + taps[1] - 1)
        inputs = w.shape[1] * math.prod(w.strides)
        for vectors, pixels in _register_tiles(w, tiles, cpu)[-3:]:
            width = vectors * cpu.lanes
            fitting = max(NEAR_CACHE // (points * (inputs + width) * pixels), 1)
            count = ceil_div(tiles, pixels)
            for chunks in sorted({ceil_div(count, fitting), ceil_div(count, max(fitting, 4))}):
                for division in _divisions(w, cpu, chunks, count):
                    spilled = points * inputs * ceil_div(tiles, division["chunks"]) > NEAR_CACHE
                    group = (
                        max(ceil_div(w.channels, width) // division["splits"], 1) if spilled else 1
                    )
                    tile = {"rows": rows, "columns": columns, "vectors": vectors, "pixels": pixels}
                    yield {**tile, "group": min(group, 4), **division}


def neighbours(workload: Workload, config: Config, cpu: Cpu) -> list[Config]:
    """Valid configs that differ in one knob, and in their code, the most promising first."""
    knobs, found = dict(config.knobs), []
    for name, value in config.knobs:
        if name in ("chunks", "splits"):
            values = [value * 2, value // 2] if name == "chunks" or cpu.threads > 1 else []
        elif name in ("unroll", "group"):
            values = [value * 2, value // 2]
        else:
            values = [] if name == "lanes" else [value + 1, value - 1]
        found += [replace(config, knobs=tuple({**knobs, name: v}.items())) for v in values]
    found = [other for other in found if not fault(workload, other) and _fits(other, cpu)]
    distinct = {_effect(workload, other): other for other in found}
    distinct.pop(_effect(workload, config), None)
    return sorted(distinct.values(), key=lambda other: estimate(workload, other, cpu))


def _fits(config: Config, cpu: Cpu) -> bool:
    knobs = dict(config.knobs)
    return "vectors" not in knobs or knobs["pixels"] <= _most_pixels(knobs["vectors"], cpu)


def _effect(workload: Workload, config: Config) -> object:
    """What the knobs come to, once they are cut down to the workload."""
    if config.kernel == "direct":
        d = direct.Geometry(as_image(workload), config)
        return config["gather"], d.width, d.tiles.count, d.unroll, d.taps, d.chunks, d.splits
    if config.kernel == "winograd":
        g = winograd.Geometry(workload, config)
        return g.tile, g.width, g.tiles.count, g.group, g.chunks, g.splits
    return config


def relayout(
    workload: Workload, config: Config, in_layout: str, out_layout: str, cpu: Cpu
) -> Config | None:
    """The same schedule between other layouts, if it can run there."""
    moved = replace(config, in_layout=in_layout, out_layout=out_layout)
    return None if fault(workload, moved) else moved
