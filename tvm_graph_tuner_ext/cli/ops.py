"""tvm-graph-tuner ops."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import TunerError


def ops(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `tune` wrote.")],
    runs: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 20,
) -> None:
    """Time each kernel of a tuned model as it runs in the whole model."""
    from ..graph.sizes import usual
    from ..measure.device import ThisMachine
    from ..measure.models import profile_ops
    from ..pipeline.plan import Plan
    from ..planning.plan import FOR_GPU
    from ..report.text import ops_table

    plan = Plan.load(folder / "plan.json")
    if plan.is_for_gpu:
        raise TunerError(f"{folder} holds {FOR_GPU}")
    library = folder / "model.so"
    if not library.is_file():
        raise TunerError(f"{folder} has no model.so; give the folder that `tune` wrote")
    with ThisMachine(plan.target_here(), plan.cpu.threads) as device:
        print(ops_table(profile_ops(device, library.resolve(), usual(plan.inputs), runs), plan))
    print(f"measured on {device.machine}; threads: {device.threads}")
