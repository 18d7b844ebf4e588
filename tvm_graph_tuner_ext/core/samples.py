"""Raw timings, what they were measured on, and their file, samples.json."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .errors import TunerError, one_line
from .files import PathLike, read_document, write_text
from .hardware import Machine, this_machine
from .layouts import Transform
from .targets import TargetInfo

FILE_NAME = "samples.json"
FORMAT_VERSION = 1
DEFAULT = "default"  # the schedule that a built model runs
PLAIN_SCHEDULE = "plain"  # on CUDA, a thread per element, to compare with


class Trial(NamedTuple):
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
    def from_json(row: list[Any]) -> "Trial":
        shape, src, dst, dtype, schedule = row
        if schedule not in (DEFAULT, PLAIN_SCHEDULE) or not re.fullmatch(r"[a-z0-9_]+", dtype):
            raise ValueError(f"unknown dtype or schedule in {row!r}")
        return Trial(Transform(shape, src, dst, dtype), schedule)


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

    def __str__(self) -> str:
        return label(self.device, self.target, self.threads, self.ir)

    def suits(self, info: TargetInfo, threads: int, ir: str | None) -> bool:
        """Whether these timings hold for that target, which means this CPU if it can run here."""
        if ir not in (None, self.ir):
            return False
        if info.kind == "cuda":
            return f"-arch={info.arch}" in self.target.split()
        if info.native:
            hardware = self.device.same_design(this_machine()) and self.lanes == info.lanes
        else:
            hardware = self.target == str(info)
        return hardware and self.threads == threads

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Setup":
        device = Machine(**{**data["device"], "caches": tuple(map(int, data["device"]["caches"]))})
        setup = Setup(**{**data, "device": device})
        for record in (device, setup):
            for name, kind in type(record).__annotations__.items():
                if kind in (str, int) and not isinstance(getattr(record, name), kind):
                    raise ValueError(f"{name} is {getattr(record, name)!r}")
        return setup


def label(device: object, target: object, threads: int, ir: str | None) -> str:
    parts = [device, target, f"{threads} thread{'s' * (threads != 1)}", ir and ir.capitalize()]
    return "; ".join(str(part) for part in parts if part)


@dataclass
class Samples:
    setup: Setup | None = None  # None for timings that came with no word of their origin
    repeats: dict[Trial, list[float]] = field(default_factory=dict)  # in seconds
    failures: dict[Trial, str] = field(default_factory=dict)
    seconds_spent: float = 0.0

    def add(self, trial: Trial, repeats: list[float]) -> None:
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

    def save(self, folder: PathLike) -> None:
        head = {
            "format": "tvm-graph-tuner/profile",
            "version": FORMAT_VERSION,
            "setup": self.setup and asdict(self.setup),
            "seconds_spent": round(self.seconds_spent, 2),
        }
        fields = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
        fields += [_table("failures", self.failures), _table("samples", self.repeats)]
        try:
            write_text(Path(folder) / FILE_NAME, "{\n" + ",\n".join(fields) + "\n}\n")
        except OSError as error:
            raise TunerError(f"cannot write to the folder {folder}: {error.strerror}") from error

    @staticmethod
    def load(folder: PathLike) -> "Samples":
        path = Path(folder) / FILE_NAME
        document = read_document(path, "profile", FORMAT_VERSION)
        try:
            setup = None if document["setup"] is None else Setup.from_json(document["setup"])
            samples = Samples(setup, seconds_spent=document["seconds_spent"])
            if not is_duration(samples.seconds_spent):
                raise ValueError(f"seconds_spent is {samples.seconds_spent!r}")
            for *trial, repeats in document["samples"]:
                samples.add(Trial.from_json(trial), repeats)
            for *trial, reason in document["failures"]:
                samples.failures[Trial.from_json(trial)] = reason
        except (KeyError, TypeError, ValueError) as error:
            raise corrupt(path, error) from error
        return samples


def is_duration(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and bool(0 <= value < math.inf)
    except (TypeError, ValueError):
        return False


def corrupt(path: PathLike, error: Exception) -> TunerError:
    cause = f"no {error}" if isinstance(error, KeyError) else one_line(error)
    return TunerError(f"{path} is corrupt ({cause}); make the profile again")


def _table(name: str, values: dict[Trial, Any]) -> str:
    """A JSON field with a row on each line."""
    rows = (json.dumps([*t.to_json(), v], separators=(",", ":")) for t, v in values.items())
    return f'"{name}": [' + ",".join(f"\n{row}" for row in rows) + "]"
