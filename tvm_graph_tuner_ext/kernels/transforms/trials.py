"""A transform with the schedule to time it under, and its form in files."""

from typing import Any, Literal, NamedTuple

import msgspec

from ...core.errors import TunerError
from ...graph.layouts import Transform

DEFAULT = "default"  # the schedule that a built model runs
PLAIN_SCHEDULE = "plain"  # on CUDA under Relax, the schedule that Relay would run
COLD = "cold"  # on CUDA, the default schedule on buffers that have left the L2 cache
MEMCPY = "memcpy"  # on CUDA, the driver's own copy, on such buffers too
LAUNCHED = "launched"  # on CUDA, the default schedule, each run launched by the host

_Row = tuple[
    tuple[int, int, int, int],
    str,
    str,
    str,
    Literal["default", "plain", "cold", "memcpy", "launched"],
]
_MOST_BYTES = 1 << 40


def stored_transform(shape: tuple[int, ...], src: str, dst: str, dtype: str) -> Transform:
    transform = Transform(shape, src, dst, dtype)
    if transform.nbytes > _MOST_BYTES:
        raise TunerError(f"no machine has timed {transform}")
    return transform


class ScheduledTransform(NamedTuple):
    """A kernel to time. A transform between equal layouts is a plain copy, kept for reference."""

    transform: Transform
    schedule: str = DEFAULT

    @property
    def is_plain(self) -> bool:
        return self.schedule == PLAIN_SCHEDULE

    def to_json(self) -> list[Any]:
        t = self.transform
        return [t.shape, t.src, t.dst, t.dtype, self.schedule]

    @staticmethod
    def from_json(row: list[Any]) -> "ScheduledTransform":
        shape, src, dst, dtype, schedule = msgspec.convert(row, _Row)
        return ScheduledTransform(stored_transform(shape, src, dst, dtype), schedule)
