"""Measurements kept between runs, as files of JSON lines under XDG_CACHE_HOME.

The first line names the format and the key. Each later line is {"entry": {...}}.
"""

import fcntl
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backends.toolchain import TargetInfo, installed_ir, load_toolchain
from ..core.errors import warn
from ..core.hardware import this_machine

FORMAT_VERSION = 1


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root) / "tvm-graph-tuner"


class Store:
    """The measurements of one `kind`, such as "transforms", under one schedule `version`."""

    def __init__(self, info: TargetInfo, threads: int, kind: str, version: int | str) -> None:
        machine = this_machine()
        key = {
            "kind": kind,
            "machine": [machine.name, machine.arch, machine.caches],
            "target": info.text,
            "threads": threads,
            "tvm": load_toolchain().version if installed_ir() else None,
            "schedule": version,
        }
        # The format's version is in the file's name too, so releases never share a file.
        self._header = _line({"format": "tvm-graph-tuner/store", "version": FORMAT_VERSION, **key})
        digest = hashlib.sha256(self._header).hexdigest()[:16]
        self.path = cache_folder() / f"{kind}-{digest}.jsonl"
        self._unsaved: list[bytes] = []

    def append(self, entry: dict[str, Any]) -> None:
        line = _line({"entry": entry})
        if not self._unsaved:
            try:
                return self._write(line)
            except OSError as error:
                warn(
                    f"cannot write {self.path} ({error.strerror}), so measurements last for this "
                    "run only; point XDG_CACHE_HOME at a writable folder"
                )
        self._unsaved.append(line)

    def entries(self) -> list[dict[str, Any]]:
        """Every entry, oldest first, with those of other runs. A damaged line is skipped."""
        lines, entries = [], []
        with suppress(OSError):
            lines = self.path.read_bytes().splitlines()
        for line in lines + self._unsaved:
            with suppress(ValueError, KeyError, TypeError):
                if isinstance(entry := json.loads(line)["entry"], dict):
                    entries.append(entry)
        return entries

    def _write(self, line: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            if size == 0:
                line = self._header + line
            elif os.pread(file.fileno(), 1, size - 1) != b"\n":  # a killed run cut its line
                line = b"\n" + line
            file.write(line)


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
