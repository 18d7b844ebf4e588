"""What this machine is, read from the operating system."""

import math
import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import TunerError

_ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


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
    if threads is None:
        return default_threads()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1:
        raise TunerError(f"threads is {threads!r}; give a positive integer")
    return int(threads)


def usable_cores() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    if cores and quota.isdecimal():
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores or 1


@cache
def this_machine() -> Machine:
    name = cpu_name(_read("/proc/cpuinfo"), platform.processor())
    return Machine(name, canonical_arch(platform.machine()), usable_cores(), _caches())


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
    info = _fields(_read("/proc/cpuinfo"))
    return frozenset((info.get("flags") or info.get("Features", "")).split())


def _fields(cpuinfo: str) -> dict[str, str]:
    fields = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _caches() -> tuple[int, ...]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kilobytes = _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and kilobytes.isdecimal():
            sizes[_read(folder / "level")] = int(kilobytes) * 1024
    return tuple(sizes[level] for level in sorted(sizes))


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
