"""The public way to measure layout transforms."""

from collections.abc import Iterable
from typing import Any

from ..core.errors import TunerError
from ..graph.layouts import Transform, transform_list
from .choice import open_device
from .device import require_native


def measure_transforms(
    transforms: Iterable[Transform],
    target: Any = None,
    *,
    threads: int | None = None,
    device: str | None = None,
) -> list[float]:
    """Seconds for each transform. Results are stored, and taken from the store when there."""
    transforms = transform_list(transforms)
    with open_device(device, target, threads) as opened:
        if not opened.runs_target:
            require_native(opened.info)
        known = opened.transform_seconds
        step = opened.runs_at_once
        new = [t for t in dict.fromkeys(transforms) if t.src != t.dst and t not in known]
        for start in range(0, len(new), step):
            for reason in opened.time_transforms(new[start : start + step]).values():
                raise TunerError(reason)
        return [0.0 if t.src == t.dst else known[t] for t in transforms]
