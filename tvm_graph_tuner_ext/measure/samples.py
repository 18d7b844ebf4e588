"""Raw timings, what they were measured on, and their file, samples.json."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..backends.toolchain import load_toolchain, transform_code
from ..core.errors import TunerError, counted
from ..core.files import MALFORMED, PathLike, corrupt, read_rows, warn_of_skipped, write_text
from ..core.hardware import EMULATOR, Machine, this_machine
from ..core.targets import TargetInfo
from ..graph.layouts import Transform
from ..kernels.transforms.trials import (
    DEFAULT,
    ScheduledTransform,
)

FILE_NAME = "samples.json"
FORMAT_VERSION = 1

# As files hold them. The bounds are beyond any real figure, and keep arithmetic finite.
Seconds = Annotated[float, msgspec.Meta(ge=1e-15, le=1e9)]
Duration = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Repeats = Annotated[list[Seconds], msgspec.Meta(min_length=1)]
TransformRow = tuple[tuple[int, int, int, int], str, str, str]
_WholeRow = tuple[
    Any, Any, Any, Any, Any, Any
]  # a ScheduledTransform, then its repeats or its failure


@dataclass(frozen=True)
class Setup:
    """Everything but the transform that a timing depends on."""

    device: Machine
    target: str  # as an option string
    lanes: int
    threads: int
    ir: str
    tvm: str
    schedule_version: int
    method: str

    def __post_init__(self) -> None:
        if min(self.lanes - 1, self.threads, *(size - 1 for size in self.device.caches)) < 0:
            raise TunerError("the lanes, threads or a cache's size are not positive")

    def __str__(self) -> str:
        return label(self.device, self.target, self.threads, self.ir)

    @property
    def origin(self) -> str:
        """Where the samples came from, for the head of a report."""
        emulated = self.device.name == EMULATOR
        return f"{'NOT MEASURED: the times are from' if emulated else 'Measured on'} {self}"

    def suits(
        self, info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
    ) -> bool:
        """Whether these timings hold for that target: on `board`, else here if it can run here."""
        if ir not in (None, self.ir):
            return False
        if info.kind == "cuda":
            same = self.device.name == board.name if board else self.device.name != EMULATOR
            return same and f"-arch={info.arch}" in self.target.split()
        if board or info.native:
            hardware = self.device.same_design(board or this_machine()) and self.lanes == info.lanes
        else:
            hardware = self.target == str(info)
        return hardware and self.threads == threads


def label(device: object, target: object, threads: int, ir: str | None) -> str:
    parts = [device, target, counted(threads, "thread"), ir and ir.capitalize()]
    return "; ".join(str(part) for part in parts if part)


class _SamplesDocument(msgspec.Struct):
    setup: Setup | None
    seconds_spent: Duration
    samples: list[msgspec.Raw]  # each is decoded alone, so that a bad one costs only itself
    failures: list[msgspec.Raw]


@dataclass
class Samples:
    setup: Setup | None = None  # None for timings that came with no word of their origin
    repeats: dict[ScheduledTransform, list[float]] = field(default_factory=dict)  # in seconds
    failures: dict[ScheduledTransform, str] = field(default_factory=dict)
    seconds_spent: float = 0.0

    def add(self, trial: ScheduledTransform, repeats: list[float]) -> None:
        if not repeats or not all(is_duration(seconds) and seconds > 0 for seconds in repeats):
            raise TunerError(f"the time of {trial.transform} is {repeats}, not positive seconds")
        # Five digits are beyond any timer here, and keep the file small.
        self.repeats.setdefault(trial, []).extend(float(f"{s:.5g}") for s in repeats)

    def timings(self) -> dict[Transform, float]:
        """What a model learns from: the best repeat of each real transform."""
        return {
            transform: min(repeats)
            for (transform, schedule), repeats in self.repeats.items()
            if schedule == DEFAULT and transform.src != transform.dst
        }

    def of_relay(self) -> "Samples | None":
        """A GPU's samples from Relax, as Relay's own would be. None if they time no such kernel."""
        plain = {ScheduledTransform(k.transform): x for k, x in self.repeats.items() if k.is_plain}
        if not (plain and self.setup):
            return None
        references = {
            kernel: repeats
            for kernel, repeats in self.repeats.items()
            if kernel.transform.src == kernel.transform.dst
        }
        return Samples(replace(self.setup, ir="relay"), references | plain)

    def save(self, folder: PathLike) -> None:
        head = {
            "format": "tvm-graph-tuner/profile",
            "version": FORMAT_VERSION,
            "setup": self.setup and asdict(self.setup),
            "seconds_spent": round(self.seconds_spent, 2),
        }
        fields = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
        fields += [_table("failures", self.failures), _table("samples", self.repeats)]
        write_text(Path(folder) / FILE_NAME, "{\n" + ",\n".join(fields) + "\n}\n")

    @staticmethod
    def load(folder: PathLike) -> "Samples":
        path = Path(folder) / FILE_NAME
        document, data = read_rows(path, "profile", FORMAT_VERSION, _SamplesDocument)
        samples = Samples(document.setup, seconds_spent=document.seconds_spent)
        faults: list[tuple[int, BaseException]] = []

        def read(field: str, last: Any, keep: Callable[..., None]) -> None:
            place = max(data.find(f'"{field}"'.encode()), 0)
            for row in getattr(document, field):
                place = data.index(row, place) + len(row)
                try:
                    *head, value = msgspec.json.decode(row, type=_WholeRow)
                    keep(ScheduledTransform.from_json(head), msgspec.convert(value, last))
                except MALFORMED as error:
                    faults.append((data.count(b"\n", 0, place - len(row)) + 1, error))

        read("samples", Repeats, samples.add)
        read("failures", str, samples.failures.__setitem__)
        if faults and not samples.repeats:
            raise corrupt(f"{path}, line {faults[0][0]},", "profile", faults[0][1])
        warn_of_skipped(path, faults)
        return samples


def read_setup(folder: PathLike) -> Setup | None:
    """A profile's, without the time that reading its samples takes."""
    return read_rows(Path(folder) / FILE_NAME, "profile", FORMAT_VERSION, _SamplesDocument)[0].setup


def is_duration(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and bool(0 <= value < math.inf)
    except (TypeError, ValueError):
        return False


def _table(name: str, values: dict[ScheduledTransform, Any]) -> str:
    """A JSON field with a row on each line."""
    rows = (json.dumps([*t.to_json(), v], separators=(",", ":")) for t, v in values.items())
    return f'"{name}": [' + ",".join(f"\n{row}" for row in rows) + "]"


def setup_of(machine: Machine, info: TargetInfo, threads: int, method: str) -> Setup:
    """The setup of transforms that the installed TVM compiles."""
    toolchain = load_toolchain()
    versions = toolchain.name, toolchain.version, transform_code(toolchain, info)
    return Setup(machine, str(info), info.lanes, threads, *versions, method)
