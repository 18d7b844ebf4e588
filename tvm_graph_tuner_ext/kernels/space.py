"""The configs worth trying for a workload, and their order."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from .estimates import estimate
from .families import fault
from .spec import Config, Cpu, Workload
from .tensors import as_image, ceil_div

__all__ = ["VERSION", "estimate", "neighbours", "proposals", "relayout"]

# Goes up whenever a config's code or packed weight changes, which voids stored timings.
VERSION = 1


def proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> list[Config]:
    """Valid configs, the most promising first. The first is never Winograd."""
    return list(_proposals(workload, in_layout, out_layout, cpu))


@lru_cache(maxsize=1 << 14)
def _proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> tuple[Config, ...]:
    configs = (
        Config(kernel, in_layout, out_layout, (("lanes", cpu.lanes), *knobs.items()))
        for kernel, knobs in _schedules(as_image(workload), cpu)
    )
    valid = [config for config in dict.fromkeys(configs) if not fault(workload, config)]
    return tuple(sorted(valid, key=lambda c: (c.kernel == "winograd", estimate(workload, c, cpu))))


def _schedules(w: Workload, cpu: Cpu) -> Iterator[tuple[str, dict[str, int]]]:
    if w.op in ("lrn", "channel_shuffle", "copy"):
        yield "across", {"chunks": cpu.threads}
        return
    for pixels in (8, 4):
        yield "window", {"pixels": pixels, "chunks": cpu.threads}
    if w.op == "conv2d":
        for vectors in (2, 3, 4, 1):
            pixels = (cpu.registers - 4) // vectors
            chunks = ceil_div(math.prod(w.shape[1:]), 32768)
            chunks, splits = (
                (1, cpu.threads)
                if chunks <= 2
                else (ceil_div(chunks, cpu.threads) * cpu.threads, 1)
            )
            yield (
                "direct",
                dict(vectors=vectors, pixels=pixels, unroll=4, chunks=chunks, splits=splits),
            )
        for m in (4, 2, 6, 3):
            tile = [m if k > s else 1 for k, s in zip(w.window, w.strides)]
            yield (
                "winograd",
                dict(
                    rows=tile[0],
                    columns=tile[1],
                    vectors=2,
                    pixels=6,
                    group=2,
                    chunks=cpu.threads,
                    splits=1,
                ),
            )


def neighbours(workload: Workload, config: Config, cpu: Cpu) -> list[Config]:
    """Valid configs that differ in one knob."""
    found = []
    for name, value in config.knobs[1:]:
        for other in (value * 2, value // 2):
            knobs = tuple((n, other if n == name else v) for n, v in config.knobs)
            found.append(replace(config, knobs=knobs))
    return [other for other in found if not fault(workload, other)]


def relayout(
    workload: Workload, config: Config, in_layout: str, out_layout: str, cpu: Cpu
) -> Config | None:
    """The same schedule between other layouts, if it can run there."""
    moved = replace(config, in_layout=in_layout, out_layout=out_layout)
    return None if fault(workload, moved) else moved
