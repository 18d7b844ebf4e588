"""The profiles that come with the package, each with its fit."""

import math
from functools import cache
from pathlib import Path

from ..backends.toolchain import TargetInfo
from ..core.hardware import Machine, this_machine
from ..measure.samples import FILE_NAME, Setup, read_setup
from .model import CostModel

FOLDER = Path(__file__).parent / "profiles"


def shipped_model(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> CostModel | None:
    """The model measured on such hardware with that many threads under that IR, if any."""
    for folder, setup in _setups(FOLDER).items():
        if setup.suits(info, threads, ir, board):
            return _load(folder)
    return None


def nearest_model(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> CostModel:
    """The model of the CPU and thread count that are most like these."""
    machine = board or (this_machine() if info.native else None)

    def distance(setup: Setup) -> tuple[float, ...]:
        """The schedule matters most, then whether threads must meet, and then the hardware."""
        caches = zip(setup.device.caches, machine.caches if machine else ())
        return (
            ir not in (None, setup.ir),
            (setup.threads > 1) != (threads > 1),
            setup.device.arch != info.arch,
            not (machine and setup.device.same_design(machine)),
            _apart(setup.lanes, info.lanes) + _apart(setup.threads, threads),
            sum(_apart(*sizes) for sizes in caches),
        )

    cpus = {f: setup for f, setup in _setups(FOLDER).items() if setup.target.startswith("llvm")}
    return _load(min(cpus, key=lambda folder: distance(cpus[folder])))


def _apart(a: int, b: int) -> float:
    return abs(math.log(a / b))


@cache
def _setups(root: Path) -> dict[Path, Setup]:
    folders = [path.parent for path in sorted(root.glob(f"*/{FILE_NAME}"))]
    return {folder: setup for folder in folders if (setup := read_setup(folder))}


_load = cache(CostModel.load)
