"""What a machine is, read from its operating system."""

import math
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from . import arguments
from .errors import TunerError

_ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_CPUINFO, _QUOTA = "/proc/cpuinfo", "/sys/fs/cgroup/cpu.max"
_CACHES = [f"/sys/devices/system/cpu/cpu0/cache/index{index}" for index in range(8)]
DESCRIBING_FILES = [
    _CPUINFO,
    _QUOTA,
    *(f"{cache}/{name}" for cache in _CACHES for name in ("level", "type", "size")),
]


@dataclass(frozen=True)
class Machine:
    name: str
    arch: str
    cores: int
    caches: tuple[int, ...] = ()  # bytes in each data cache, level 1 first; empty if unknown

    def __str__(self) -> str:
        cores = f", {self.cores} core{'s' * (self.cores > 1)}" if self.cores else ""
        return f"{self.name}, {self.arch}{cores}"

    def same_design(self, other: "Machine") -> bool:
        """Whether the two have the same family and model, whatever they are sold as."""
        designs = {(m.arch, m.name.rpartition("(")[2]) for m in (self, other)}
        return len(designs) == 1


def canonical_arch(name: str) -> str:
    return _ARCH_ALIASES.get(name.lower(), name.lower())


def default_threads() -> int:
    """TVM_NUM_THREADS if it is set, else the cores that this process may use."""
    text = os.environ.get("TVM_NUM_THREADS", "").strip()
    if not text:
        return usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise TunerError(f"TVM_NUM_THREADS is {text!r}; set it to a positive integer, or unset it")
    return int(text)


def resolve_threads(threads: int | None) -> int:
    """A caller's thread count, checked, or the default for None."""
    return default_threads() if threads is None else arguments.count("threads", threads)


def usable_cores() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _within_quota(cores or 1, _read(_QUOTA))


def _within_quota(cores: int, cpu_max: str) -> int:
    quota, _, period = cpu_max.partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdecimal() else cores


@cache
def this_machine() -> Machine:
    files = {path: _read(path) for path in DESCRIBING_FILES}
    return machine_of(files, platform.machine(), usable_cores(), platform.processor())


def machine_of(files: Mapping[str, str], arch: str, cores: int, name: str = "") -> Machine:
    """From the text of its DESCRIBING_FILES. `name` serves if they give none."""
    sizes = {}
    for folder in _CACHES:
        level, kind, size = (files[f"{folder}/{x}"].strip() for x in ("level", "type", "size"))
        if kind != "Instruction" and size.removesuffix("K").isdecimal():
            sizes[level] = int(size.removesuffix("K")) * 1024
    caches = tuple(sizes[level] for level in sorted(sizes))
    cores = _within_quota(cores, files[_QUOTA])
    return Machine(cpu_name(files[_CPUINFO], name), canonical_arch(arch), cores, caches)


def cpu_name(cpuinfo: str, otherwise: str = "") -> str:
    """The name in the text of a /proc/cpuinfo."""
    info = _fields(cpuinfo)
    name = " ".join((info.get("model name") or otherwise or "CPU").split())
    # Virtual machines give several generations one name, so the numbers belong to it.
    if "cpu family" in info:
        name += f" (family {info['cpu family']} model {info.get('model')})"
    elif "CPU part" in info:
        name += f" (implementer {info.get('CPU implementer')} part {info['CPU part']})"
    return name


def cpu_flags() -> frozenset[str]:
    """The instruction sets that Linux lists for this CPU; empty on other systems."""
    info = _fields(_read(_CPUINFO))
    return frozenset((info.get("flags") or info.get("Features", "")).split())


def _fields(cpuinfo: str) -> dict[str, str]:
    fields = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
