"""The CPU time that a process's control groups allow it. runtime/cores.c reads the same files."""

import math
from collections.abc import Callable
from pathlib import PurePosixPath

_MEMBERSHIP = "/proc/self/cgroup"
_ROOT = PurePosixPath("/sys/fs/cgroup")
GLOBS = _MEMBERSHIP, f"{_ROOT}/cpu.max", f"{_ROOT}/cpu*/cpu.cfs_*_us"  # enough for a container

Read = Callable[[str], str]  # gives a file's text, or ""


def within_quota(cores: int, read: Read) -> int:
    """Each group above the process's own limits it too."""
    for line in read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                cores = _within_group(cores, _ROOT / controllers / folder, read)
    return within_container(cores, read)


def within_container(cores: int, read: Read) -> int:
    """The cores that the topmost cgroup of version 2 allows."""
    return _within_group(cores, _ROOT, read)


def _within_group(cores: int, folder: PurePosixPath, read: Read) -> int:
    """Version 2 has one file for the quota and its period, and version 1 has two."""
    quota, _, period = read(f"{folder}/cpu.max").partition(" ")
    if not quota:
        quota, period = (read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period"))
    if not (quota.isdecimal() and period.isdecimal()):
        return cores
    return min(cores, math.ceil(int(quota) / int(period)))
