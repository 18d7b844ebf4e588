"""Timings kept between runs, as files of JSON lines under XDG_CACHE_HOME.

A device's file has a line for its key, and then one for each timing, with the version of the code
that was timed. Version 1 had a file for each kind of timing, with that version in its key.
"""

import fcntl
import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from ..backends.toolchain import TargetInfo, installed_ir, load_toolchain, transform_code
from ..core.errors import warn
from ..core.files import MALFORMED, is_json, json_lines, warn_of_skipped
from ..core.hardware import Machine
from ..core.kept import cache_folder
from ..graph.epilogues import Task
from ..graph.layouts import Transform
from ..kernels import families
from ..kernels.spec import Config, Kernel
from ..kernels.transforms.trials import stored_transform
from .samples import Duration, Seconds, TransformRow

FORMAT_VERSION = 2
_FORMAT = "tvm-graph-tuner/store"
_NONSENSE = (*MALFORMED, ArithmeticError, AttributeError, LookupError, TypeError)


class KernelTiming(NamedTuple):
    kernel: Kernel
    cold: bool  # whether its weights came from memory
    seconds: float  # inf if it failed
    spent: float  # on the trial
    # Whether it comes from turns with another kernel of its task. It then replaces earlier ones.
    in_turns: bool = False


class KernelLine(msgspec.Struct, tag="kernel", tag_field="kind", omit_defaults=True):
    code: int
    task: dict[str, Any]
    config: dict[str, Any]
    cold: bool
    seconds: Seconds | None
    spent: Duration
    error: str | None = None
    in_turns: bool = False


class TransformLine(msgspec.Struct, tag="transform", tag_field="kind"):
    code: int
    transform: TransformRow
    seconds: Seconds


class _Version1Line(msgspec.Struct):
    entry: dict[str, Any]


Line = KernelLine | TransformLine
_VERSION_1_CODES = {"kernel": 5, "transform": 1}  # all that was ever written in that format


class Key(msgspec.Struct, frozen=True):
    """What timings hold for. It names their files."""

    machine: tuple[str, str, tuple[int, ...]]  # name, architecture and caches
    target: str
    threads: Annotated[int, msgspec.Meta(gt=0)]
    tvm: str | None

    @property
    def path(self) -> Path:
        return _path("timings", self._header)

    @property
    def _header(self) -> dict[str, Any]:
        """The format's version is in the file's name too, so releases never share a file."""
        return {"format": _FORMAT, "version": FORMAT_VERSION, **msgspec.structs.asdict(self)}

    def read(self, take: Callable[[Line], object]) -> None:
        """Call `take` for each line, oldest first. Warns of those that it refuses."""
        for kind, code in _VERSION_1_CODES.items():
            old = {"format": _FORMAT, "version": 1, "kind": f"{kind}s"}
            old |= {**msgspec.structs.asdict(self), "schedule": code}
            _read(_path(f"{kind}s", old), old, _version_1_decoder(kind, code), take)
        _read(self.path, self._header, msgspec.json.Decoder(Line).decode, take)

    def append(self, lines: Iterable[Line]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            ending = _mend_last_line(file)
            start = ending if file.seek(0, os.SEEK_END) else _header_line(self._header)
            file.write(start + msgspec.json.Encoder().encode_lines(lines))


class Store:
    """The timings on one kind of machine, for one target and thread count, under this TVM."""

    def __init__(self, machine: Machine, info: TargetInfo, threads: int) -> None:
        self.kernels: list[KernelTiming] = []  # oldest first
        self.transforms: dict[Transform, float] = {}  # the best time of each
        self.outdated = Counter[Task]()  # timings of code that has changed since
        self._info = info
        self._writable = True
        self._fault = cache(families.config_fault)
        toolchain = load_toolchain() if installed_ir() else None
        self._transform_code = transform_code(toolchain, info) if toolchain else 1
        cpu = machine.name, machine.arch, machine.caches
        self._key = Key(cpu, info.text, threads, toolchain.version if toolchain else None)
        self.path = self._key.path
        self._key.read(self._take)

    def has_run(self, kernel: Kernel) -> bool:
        return any(t.kernel == kernel and t.seconds < math.inf for t in self.kernels)

    def add_kernel(self, timing: KernelTiming, error: str | None = None) -> None:
        (task, config), cold, seconds, spent, in_turns = timing
        self.kernels.append(timing)
        code = families.code_versions(config, self._info)[-1]
        kernel = code, task.to_json(), config.to_json()
        self._append(KernelLine(*kernel, cold, None if error else seconds, spent, error, in_turns))

    def add_transform(self, transform: Transform, seconds: float) -> None:
        """Noise only ever adds time, so only a new best is kept."""
        if seconds < self.transforms.get(transform, math.inf):
            self.transforms[transform] = seconds
            row: Any = transform.shape, transform.src, transform.dst, transform.dtype
            self._append(TransformLine(self._transform_code, row, seconds))

    def _take(self, line: Line) -> None:
        subject = subject_of(line)
        if isinstance(subject, Transform):
            if line.code == self._transform_code and line.seconds:
                self.transforms[subject] = min(self.transforms.get(subject, math.inf), line.seconds)
            return
        assert isinstance(line, KernelLine)
        task, config = subject
        if {line.code, 0}.isdisjoint(families.code_versions(config, self._info)):  # 0: no kernel
            self.outdated[task] += 1
            return
        # A failed trial is never chosen, and may have failed just because its config is unfit.
        if line.seconds and (fault := self._fault(task.workload, config)):
            raise ValueError(f"'{config}' cannot run {task.workload}: {fault}")
        seconds = line.seconds if line.seconds and line.error is None else math.inf
        self.kernels.append(KernelTiming(subject, line.cold, seconds, line.spent, line.in_turns))

    def _append(self, line: Line) -> None:
        if not self._writable:
            return
        try:
            self._key.append([line])
        except OSError as error:
            self._writable = False
            warn(
                f"cannot write {self.path} ({error.strerror}), so measurements last for this "
                "run only; point XDG_CACHE_HOME at a writable folder"
            )


def subject_of(line: Line) -> Kernel | Transform:
    """What was timed. A line that makes no sense is a ValueError."""
    try:
        if isinstance(line, TransformLine):
            transform = stored_transform(*line.transform)
            if transform.src == transform.dst:
                raise ValueError(f"{transform} changes nothing")
            return transform
        kernel = Kernel(Task.from_json(line.task), Config.from_json(line.config))
        hash(kernel)  # a field may have been any JSON
    except _NONSENSE as error:
        raise ValueError(f"no {error}" if isinstance(error, KeyError) else error) from error
    if line.seconds is None and line.error is None:
        raise ValueError("it has neither a time nor an error")
    return kernel


def _read(
    path: Path,
    header: dict[str, Any],
    decode: Callable[[bytes], Line],
    take: Callable[[Line], object],
) -> None:
    try:
        lines = json_lines(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        return warn(f"cannot read {path} ({error.strerror}), so its timings go unused")
    key = json.loads(_header_line(header))
    if lines and not (is_json(lines[0][1]) and json.loads(lines[0][1]) == key):
        return warn(
            f"{path}, line {lines[0][0]}: not the key that the file is named for, so its "
            "timings go unused; delete the file"
        )
    faults: list[tuple[int, BaseException]] = []
    for number, line in lines[1:]:
        try:
            take(decode(line))
        except _NONSENSE as error:
            faults.append((number, error))
    warn_of_skipped(path, faults)


def _mend_last_line(file: Any) -> bytes:
    """Remove a last line that a kill cut short. Gives the newline that a whole one lacks."""
    size = file.seek(0, os.SEEK_END)
    if size == 0 or os.pread(file.fileno(), 1, size - 1) in b"\r\n":
        return b""
    last = os.pread(file.fileno(), size, 0).splitlines()[-1]
    if is_json(last):
        return b"\n"
    file.truncate(size - len(last))
    return b""


def _version_1_decoder(kind: str, code: int) -> Callable[[bytes], Line]:
    def decode(line: bytes) -> Line:
        entry = msgspec.json.decode(line, type=_Version1Line).entry
        return msgspec.convert({**entry, "kind": kind, "code": code}, Line)

    return decode


def _header_line(header: dict[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode() + b"\n"


def _path(name: str, header: dict[str, Any]) -> Path:
    return cache_folder() / f"{name}-{hashlib.sha256(_header_line(header)).hexdigest()[:16]}.jsonl"
