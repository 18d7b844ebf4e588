"""The profiles that come with the package, each with its fit."""

import math
from functools import cache
from pathlib import Path
from typing import Any

from ..backends.toolchain import TargetInfo
from ..core.hardware import Machine, this_machine
from ..measure.samples import FILE_NAME, Setup, read_setup
from .caches import Caches
from .features import Platform
from .model import CostModel
from .scaling import Relatives

FOLDER = Path(__file__).parent / "profiles"


def shipped_model(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> CostModel | None:
    """The model measured on such hardware with that many threads under that IR, if any."""
    for folder, setup in _setups(FOLDER).items():
        # A GPU's profile from Relax has a model for each.
        if setup.suits(info, threads, "relax" if info.kind == "cuda" else ir, board):
            return _load(folder).under(ir)
    return None


def nearest_models(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> list[CostModel]:
    """The models of all the CPUs that are as like this one as any is."""
    machine = _machine(info, board)

    def distance(setup: Setup) -> tuple[Any, ...]:
        """The schedule matters most, then whether threads must meet, and then the hardware."""
        return (
            ir not in (None, setup.ir),
            (setup.threads > 1) != (threads > 1),
            setup.device.arch != info.arch,
            not (machine and setup.device.same_design(machine)),
            abs(math.log(setup.threads / threads)),
            setup.ir,  # these two only part what cannot be blended
            setup.threads,
        )

    cpus = {f: distance(x) for f, x in _setups(FOLDER).items() if x.target.startswith("llvm")}
    least = min(cpus.values())
    return [_load(folder) for folder in cpus if cpus[folder] == least]


def relatives(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> Relatives:
    models = nearest_models(info, threads, ir, board)
    machine = _machine(info, board)
    caches = Caches.of(machine.caches if machine else ())
    platform = Platform.of(models[0].setup)._replace(caches=caches, lanes=info.lanes)
    return Relatives([model.regression for model in models], platform)


def _machine(info: TargetInfo, board: Machine | None) -> Machine | None:
    return board or (this_machine() if info.native else None)


@cache
def _setups(root: Path) -> dict[Path, Setup]:
    folders = [path.parent for path in sorted(root.glob(f"*/{FILE_NAME}"))]
    return {folder: setup for folder in folders if (setup := read_setup(folder))}


_load = cache(CostModel.load)
