"""What a machine is, read from its operating system.

With unlike cores, it is its big ones, which TVM's pool knows by their highest frequency.
"""

import os
import platform
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from . import arguments, quotas
from .errors import TunerError, counted

_ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_CPUINFO = "/proc/cpuinfo"
_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
_FREQUENCY = "/sys/devices/system/cpu/cpu{}/cpufreq/cpuinfo_max_freq"
_CACHE = "/sys/devices/system/cpu/cpu{}/cache/index{}/{}"
DESCRIBING_GLOBS = (
    _CPUINFO,
    *quotas.GLOBS,
    _SIBLINGS.format("*"),
    _FREQUENCY.format("*"),
    _CACHE.format("*", "*", "*"),
)

# Arm's own designs, by part number. LLVM has the same names, in lower case.
_CORTEX = {
    **{0xD03: "A53", 0xD04: "A35", 0xD05: "A55", 0xD07: "A57", 0xD08: "A72", 0xD09: "A73"},
    **{0xD0A: "A75", 0xD0B: "A76", 0xD0D: "A77", 0xD41: "A78", 0xD42: "A78AE", 0xD4B: "A78C"},
    **{0xD44: "X1", 0xD46: "A510", 0xD47: "A710", 0xD4D: "A715", 0xD80: "A520", 0xD81: "A720"},
}
_NEOVERSE = {0xD0C: "N1", 0xD40: "V1", 0xD49: "N2", 0xD4F: "V2"}
_ARM_DESIGNS = {
    f"implementer 0x41 part {part:#x})": f"{line}-{model}"
    for line, models in (("Cortex", _CORTEX), ("Neoverse", _NEOVERSE))
    for part, model in models.items()
}
_QEMU_PARTS = ("", ""), ("0x00", "0x051")  # it shows its host's cpuinfo, or a core of its own
EMULATOR = "Emulator"  # the name of a device whose timings mean nothing


@dataclass(frozen=True)
class Machine:
    name: str
    arch: str
    cores: int  # hardware threads. It keys stored timings, so its meaning must not change
    caches: tuple[int, ...] = ()  # bytes in each data cache, level 1 first; empty if unknown

    def __str__(self) -> str:
        cores = f", {counted(self.cores, 'core')}" if self.cores else ""
        return f"{self.arm_design or self.name}, {self.arch}{cores}"

    @property
    def arm_design(self) -> str:
        """Such as "Cortex-A76", or empty."""
        return _ARM_DESIGNS.get(self.name.rpartition("(")[2], "")

    @property
    def own_cache(self) -> int | None:
        """A core's bytes of the second cache, if known. With no third, a few cores share it."""
        if not self.caches[1:]:
            return None
        return self.caches[1] // (1 if self.caches[2:] else min(max(self.cores, 1), 4))

    @property
    def last_cache(self) -> int:
        """Its size in bytes. If Linux lists none past level 1, a small board's or a server's."""
        usual = (2 if self.arm_design.startswith("Cortex") else 32) << 20
        return max(self.caches[1:], default=usual)

    @property
    def assumptions(self) -> list[str]:
        """What had to be assumed about it, as notes for the user."""
        note = f"the CPU lists no cache sizes, so its last is taken for {self.last_cache >> 20} MB"
        return [] if self.caches[1:] else [note]

    def same_design(self, other: "Machine") -> bool:
        """Whether the two have the same family and model, whatever they are sold as."""
        designs = {(m.arch, m.name.rpartition("(")[2]) for m in (self, other)}
        return len(designs) == 1


@dataclass(frozen=True)
class Processor:
    """The cores that run a model. Only `machine` is ever stored."""

    machine: Machine
    cores: tuple[int, ...] = ()  # the number of one hardware thread of each
    flags: frozenset[str] = frozenset()  # the instruction sets that Linux lists
    threads: int = 1  # by default: one for each core, within the CPU quota


def canonical_arch(name: str) -> str:
    return _ARCH_ALIASES.get(name.lower(), name.lower())


def default_threads() -> int:
    """TVM_NUM_THREADS if it is set, else the big physical cores that this process may use."""
    text = os.environ.get("TVM_NUM_THREADS", "").strip()
    if not text:
        return _read_processor().threads
    if not text.isdecimal() or int(text) < 1:
        raise TunerError(f"TVM_NUM_THREADS is {text!r}; set it to a positive integer, or unset it")
    return int(text)


def resolve_threads(threads: int | None) -> int:
    """A caller's thread count, checked, or the default for None."""
    return default_threads() if threads is None else arguments.count("threads", threads)


def allowed_cores() -> list[int]:
    """The calling thread's affinity mask."""
    has_mask = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if has_mask else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The allowed cores, big and little, capped by the container's CPU quota."""
    return quotas.within_quota(len(allowed_cores()), _read)


def cores_for(threads: int) -> list[int]:
    """The big cores if they are enough, else all that are allowed."""
    big = _read_processor().cores
    return list(big) if threads <= len(big) else allowed_cores()


def _read_processor() -> Processor:
    return processor_of(_read, platform.machine(), allowed_cores(), platform.processor())


this_processor = cache(_read_processor)


def this_machine() -> Machine:
    return this_processor().machine


def processor_of(
    read: Callable[[str], str], arch: str, allowed: Collection[int], name: str = ""
) -> Processor:
    """`read` gives the text of a file in DESCRIBING_GLOBS, or "". `name` serves if none has one."""
    blocks = {
        int(number): block
        for block in read(_CPUINFO).split("\n\n")
        if (number := _fields(block).get("processor", "")).isdecimal()
    }
    # A design goes by its first core, whichever of its cores are allowed.
    firsts: dict[object, int] = {}
    design = {n: firsts.setdefault(_part(_fields(block)), n) for n, block in blocks.items()}
    groups: dict[int, list[int]] = {}
    for core in sorted(allowed):
        groups.setdefault(design.get(core, 0), []).append(core)
    speed = {first: max(_frequency(read, n) for n in group) for first, group in groups.items()}
    big = [first for first in groups if speed[first] > min(speed.values())] or list(groups)
    logical = sorted(core for first in big for core in groups[first])
    by_siblings = {read(_SIBLINGS.format(n)) or n: n for n in reversed(logical)}
    cores = tuple(sorted(by_siblings.values()))
    first = min(big, key=speed.__getitem__)  # work is shared evenly, so the slowest sets the pace

    block = blocks.get(first, "")
    arch = canonical_arch(arch)
    info = _fields(block)
    threads = quotas.within_quota(len(cores), read)
    count = quotas.within_container(len(logical), read)
    if arch == "aarch64" and block and _part(info) in _QEMU_PARTS:
        return Processor(Machine(EMULATOR, arch, count), cores, threads=threads)
    flags = frozenset((info.get("flags") or info.get("Features", "")).split())
    machine = Machine(cpu_name(block, name), arch, count, _caches(read, first))
    return Processor(machine, cores, flags, threads)


def cpu_name(cpuinfo: str, otherwise: str = "") -> str:
    """The name of the first core in the text of a /proc/cpuinfo. It keys stored timings."""
    info = _fields(cpuinfo)
    name = " ".join((info.get("model name") or otherwise or "CPU").split())
    # Virtual machines give several generations one name, so the numbers belong to it.
    if "cpu family" in info:
        name += f" (family {info['cpu family']} model {info.get('model')})"
    elif "CPU part" in info:
        name += f" (implementer {info.get('CPU implementer')} part {info['CPU part']})"
    return name


def _part(info: dict[str, str]) -> tuple[str, str]:
    return info.get("CPU implementer", ""), info.get("CPU part", "")


def _frequency(read: Callable[[str], str], core: int) -> int:
    text = read(_FREQUENCY.format(core))
    return int(text) if text.isdecimal() else 0


def _caches(read: Callable[[str], str], core: int) -> tuple[int, ...]:
    sizes = {}
    for index in range(8):
        level, kind, size = (read(_CACHE.format(core, index, x)) for x in ("level", "type", "size"))
        if kind != "Instruction" and size.removesuffix("K").isdecimal() and size != "0K":
            sizes[level] = int(size.removesuffix("K")) * 1024
    return tuple(sizes[level] for level in sorted(sizes))


def _fields(cpuinfo: str) -> dict[str, str]:
    fields = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
