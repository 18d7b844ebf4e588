"""Rough times of kernels."""

import math

from . import direct, window
from .spec import Config, Cpu, Workload
from .tensors import as_image, channel_block


def estimate(workload: Workload, config: Config, cpu: Cpu) -> float:
    w, lanes = as_image(workload), config["lanes"]
    outputs = math.prod(w.out_shape)
    block = channel_block(config.out_layout, w.channels)
    cycles = outputs * (0.2 if block % lanes == 0 or block == w.channels else 2.0)
    if config.kernel == "direct":
        g = direct.Geometry(w, config)
        inputs = sum(b - a + 1 for a, b in g.spans) * math.prod(w.weight_shape[1:])
        v, p = config["vectors"], g.tiles.size
        cycles += w.shape[0] * inputs * g.tiles.count * max(v * p / 2, (v + p) / 1.6, 4)
    else:
        cycles += outputs * math.prod(w.window) / window.channel_lanes(w, config)
    return cycles / 3e9 / cpu.threads
