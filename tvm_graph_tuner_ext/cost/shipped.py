"""The profiles that come with the package: raw samples, fitted when first asked for."""

from functools import cache
from pathlib import Path

from ..backends.toolchain import TargetInfo
from ..core.hardware import Machine
from ..core.samples import FILE_NAME, Samples
from .model import CostModel

FOLDER = Path(__file__).parent / "profiles"


@cache
def shipped_model(
    info: TargetInfo, threads: int, ir: str | None, board: Machine | None = None
) -> CostModel | None:
    """The model measured on such hardware with that many threads under that IR, if any."""
    for path in sorted(FOLDER.glob(f"*/{FILE_NAME}")):
        samples = Samples.load(path.parent)
        if samples.setup and samples.setup.suits(info, threads, ir, board):
            return CostModel(samples)
    return None
