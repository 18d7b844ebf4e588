"""The whole store, for every machine in it: listing, exporting, importing and clearing.

None of it needs TVM. Timings of any version of the code are carried as they are.
"""

import json
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ..core.errors import TunerError, counted, warn
from ..core.files import MALFORMED, corrupt, json_lines, read_typed, write_text
from ..core.hardware import Machine
from ..core.kept import cache_folder
from ..core.targets import option_string
from .store import FORMAT_VERSION, Key, Line, subject_of

EXPORT_VERSION = 1
_KIND = "store-export"

Contents = Mapping[Key, list[Line]]


class _Device(msgspec.Struct):
    key: Key
    timings: list[Line]


class _Export(msgspec.Struct):
    format: str
    version: int
    devices: list[_Device]


def label(key: Key) -> str:
    name, arch, caches = key.machine
    threads = counted(key.threads, "thread")
    machine = Machine(name, arch, 0, caches)
    return f"{machine}; {option_string(key.target)}; {threads}; TVM {key.tvm}"


def contents(match: str = "") -> Contents:
    """The timings under each key whose label has `match` in it."""
    return {key: _lines(key) for key in sorted(_files(match), key=label)}


def export(path: Path, match: str = "") -> Contents:
    held = {key: lines for key, lines in contents(match).items() if lines}
    if not held:
        raise TunerError(f"{cache_folder()} holds no timings; tune a model first")
    devices = [_Device(*item) for item in held.items()]
    document = _Export(f"tvm-graph-tuner/{_KIND}", EXPORT_VERSION, devices)
    try:
        write_text(path, msgspec.json.encode(document).decode() + "\n")
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}; choose another path") from error
    return held


def read_export(path: Path) -> list[tuple[Key, list[Line]]]:
    devices = read_typed(path, _KIND, EXPORT_VERSION, _Export).devices
    for i, device in enumerate(devices):
        place = "key"
        try:
            label(device.key)
            for j, line in enumerate(device.timings):
                place = f"timings[{j}]"
                subject_of(line)
        except ValueError as error:
            raise corrupt(path, _KIND, ValueError(f"{error}, at devices[{i}].{place}")) from error
    return [(device.key, device.timings) for device in devices]


def add(key: Key, lines: list[Line]) -> list[Line]:
    """Store those that are new, and give them. A repeat would count against the budget twice."""
    known = Counter(map(_identity, _lines(key)))
    new = []
    for line in lines:
        known[identity := _identity(line)] -= 1
        if known[identity] < 0:
            new.append(line)
    if new:
        key.append(new)
    return new


def clear(match: str = "") -> None:
    """With no `match`, damaged files and kept builds go too."""
    paths = [p for row in _files(match).values() for p in row] if match else _timing_files()
    for path in paths:
        path.unlink(missing_ok=True)
    for kept in () if match else ("untuned", "objects", "runtimes"):
        shutil.rmtree(cache_folder() / kept, ignore_errors=True)


def _timing_files() -> list[Path]:
    kinds = "timings", "kernels", "transforms"
    return [path for kind in kinds for path in cache_folder().glob(f"{kind}-{16 * '?'}.jsonl")]


def _files(match: str) -> dict[Key, list[Path]]:
    files: dict[Key, list[Path]] = {}
    for path in _timing_files():
        try:
            header = json.loads(json_lines(path)[0][1])
            key = msgspec.convert(header, Key)
            if header["version"] not in range(1, FORMAT_VERSION + 1):
                warn(f"{path} is of another release, so it is left out")
            elif match.lower() in label(key).lower():
                files.setdefault(key, []).append(path)
        except (*MALFORMED, LookupError, OSError):
            warn(f"{path} does not start with a key, so it is left out; delete the file")
    if match and not files:
        raise TunerError(f"nothing in the store matches {match!r}; see `tvm-graph-tuner store`")
    return files


def _lines(key: Key) -> list[Line]:
    lines: list[Line] = []

    def take(line: Line) -> None:
        subject_of(line)  # which refuses nonsense
        lines.append(line)

    key.read(take)
    return lines


def _identity(line: Line) -> bytes:
    return msgspec.json.encode(line, order="sorted")
