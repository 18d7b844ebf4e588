"""What a kernel is asked for: a workload, how it is run and on which CPU."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import msgspec

from ..graph.epilogues import Task
from ..graph.workloads import Workload

__all__ = ["Candidate", "Config", "Cpu", "Kernel", "Workload"]

_Scalar = bool | int | float | str
_LONGEST_NAME = 64


class _StoredConfig(msgspec.Struct):
    kernel: str
    in_layout: str
    out_layout: str
    knobs: dict[str, _Scalar | tuple[_Scalar, ...]]


@dataclass(frozen=True)
class Config:
    """One way to run a workload. `kernel` names one of ours, or one of TVM's autotvm templates."""

    kernel: str
    in_layout: str
    out_layout: str
    knobs: tuple[tuple[str, Any], ...] = ()  # values: numbers, strings, or tuples of them

    def __getitem__(self, knob: str) -> Any:
        return dict(self.knobs)[knob]

    def fault(self) -> str | None:
        """Why it is not a kernel's name, two layouts and named knobs, if it is not."""
        names = self.kernel, self.in_layout, self.out_layout
        if not all(isinstance(name, str) and len(name) <= _LONGEST_NAME for name in names):
            return "a config names a kernel and two layouts"
        if type(self.knobs) is not tuple or not all(map(_is_knob, self.knobs)):
            return "a knob is a name and a value"
        return "a knob is given twice" if len(dict(self.knobs)) < len(self.knobs) else None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "knobs": dict(self.knobs)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Config":
        row = msgspec.convert(data, _StoredConfig)
        return Config(row.kernel, row.in_layout, row.out_layout, tuple(row.knobs.items()))

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.knobs)])


def _is_knob(knob: Any) -> bool:
    return type(knob) is tuple and len(knob) == 2 and isinstance(knob[0], str)


class Kernel(NamedTuple):
    """Its arguments are the data, the packed weight if any, the epilogue's, then any open sizes."""

    task: Task
    config: Config


@dataclass(frozen=True)
class Candidate:
    """A config with its time, and where that time came from."""

    config: Config
    seconds: float
    source: str  # "measured", "record" (the user's log) or "default" (no timing: an estimate)


@dataclass(frozen=True)
class Cpu:
    """What a kernel needs to know of its target."""

    lanes: int  # float32 numbers in a vector register
    registers: int
    threads: int
    cache: int = 512 << 10  # bytes in a core's second cache
    dots: tuple[str, ...] = ()  # the dot-product instructions that kernels may use
    widens_halves: bool = False  # whether one instruction makes a vector of float16 into float32
