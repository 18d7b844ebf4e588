"""The transforms that a profile measures: one fixed sequence, well spread at any length."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ..core.targets import TargetInfo
from ..graph.layouts import PLAIN, Shape, Transform, blocked
from ..kernels.transforms.trials import ScheduledTransform
from .gpu_sampling import gpu_kernels

T = TypeVar("T")

_BLOCKED = "blocked"


class Mix(NamedTuple):
    """How often each is drawn."""

    dtypes: dict[str, float]
    sizes: dict[tuple[int, int], float]  # ranges of bytes
    batches: dict[int, float]
    layouts: dict[tuple[str, str], float]


_FOR_CPUS = Mix(
    dtypes={"float32": 0.7, "float16": 0.15, "int8": 0.15},
    # From a level 1 cache to main memory. The largest are slow to check, so rare.
    sizes={(2**7, 2**13): 0.08, (2**13, 2**22): 0.83, (2**22, 2**24): 0.07, (2**24, 2**26): 0.02},
    batches={1: 0.8, 2: 0.07, 3: 0.03, 4: 0.05, 8: 0.05},
    layouts={
        (_BLOCKED, _BLOCKED): 0.44,
        (PLAIN, _BLOCKED): 0.18,
        (_BLOCKED, PLAIN): 0.18,
        ("NHWC", _BLOCKED): 0.06,
        (_BLOCKED, "NHWC"): 0.06,
        (PLAIN, "NHWC"): 0.04,
        ("NHWC", PLAIN): 0.04,
    },
)
_GPU_LAYOUTS = {PLAIN: 3, "NHWC": 3, _BLOCKED: 3, "HWCN": 1, "HWNC": 1}  # those of the templates
_FOR_GPUS = Mix(
    dtypes={"float32": 0.5, "float16": 0.25, "int8": 0.25},
    # Up to a megabyte, a transform takes little longer than an empty kernel.
    sizes={(2**10, 2**20): 0.25, (2**20, 2**24): 0.5, (2**24, 2**27): 0.25},
    batches={1: 0.4, 2: 0.05, 3: 0.05, 4: 0.1, 8: 0.15, 16: 0.15, 32: 0.1},
    layouts={(a, b): m * n for a, m in _GPU_LAYOUTS.items() for b, n in _GPU_LAYOUTS.items()},
)


def profile_kernels(
    info: TargetInfo, bundled: bool = False, ir: str = "relax"
) -> Iterator[ScheduledTransform]:
    if info.kind == "cuda":
        return gpu_kernels(sample_transforms(mix=_FOR_GPUS), bundled, ir)
    return map(ScheduledTransform, sample_transforms())


def sample_transforms(seed: int = 0, mix: Mix = _FOR_CPUS) -> Iterator[Transform]:
    """Distinct transforms, without end. Only `random()` is used, which no Python release alters."""
    rng = random.Random(seed)
    seen = set()
    while True:
        dtype = _pick(rng, mix.dtypes)
        elements = _between(rng, *_pick(rng, mix.sizes)) / np.dtype(dtype).itemsize
        shape = _shape(rng, elements, _pick(rng, mix.batches))
        src, dst = (_layout(rng, kind, shape[1]) for kind in _pick(rng, mix.layouts))
        transform = Transform(shape, src, dst, dtype)
        if src != dst and transform not in seen:
            seen.add(transform)
            yield transform


def _shape(rng: random.Random, elements: float, batch: int) -> Shape:
    most = max(4.0, min(2048, elements / batch))
    unit = _pick(rng, {32: 0.45, 16: 0.2, 8: 0.15, 4: 0.05, 1: 0.15})
    if unit == 1:
        channels = round(_between(rng, 2.5, min(most, 200)))
    else:
        channels = unit * max(1, round(_between(rng, min(24, most), most) / unit))
    side = math.sqrt(elements / batch / channels)
    style = _pick(rng, {"halved": 0.35, "square": 0.35, "oblong": 0.3})
    if style == "halved" and side > 5:  # what is left of a usual image after some strides
        base = _pick(rng, {7: 0.6, 8: 0.3, 5: 0.1})
        side = base * 2 ** max(0, round(math.log2(side / base)))
    stretch = _between(rng, 0.5, 2) if style == "oblong" else 1
    return batch, channels, max(1, round(side * stretch)), max(1, round(side / stretch))


def _layout(rng: random.Random, kind: str, channels: int) -> str:
    if kind != _BLOCKED:
        return kind
    blocks = [block for block in range(1, min(channels, 1024) + 1) if channels % block == 0]
    return blocked(_pick(rng, {block: _popularity(block) for block in blocks}))


def _popularity(block: int) -> float:
    """Kernels favour blocks of a vector or a few; a count of channels has many other divisors."""
    return {8: 8, 16: 8, 32: 8, 4: 3, 64: 3, 1: 1, 2: 1}.get(block, 0.5 if block < 64 else 0.25)


def _pick(rng: random.Random, weights: dict[T, float]) -> T:
    totals = np.cumsum(list(weights.values()))
    return list(weights)[int(np.searchsorted(totals, rng.random() * totals[-1]))]


def _between(rng: random.Random, low: float, high: float) -> float:
    """A random number whose logarithm is uniform."""
    return low * (high / low) ** rng.random()
