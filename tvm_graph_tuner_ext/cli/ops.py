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
    from ..core.hardware import this_machine
    from ..devices.models import profile_ops
    from ..devices.transforms import require_native
    from ..plan.plan import Plan
    from ..report.text import ops_table

    plan, library = Plan.load(folder / "plan.json"), folder / "model.so"
    if not library.is_file():
        raise TunerError(f"{folder} has no model.so; give the folder that `tune` wrote")
    require_native(plan.target_here())
    print(ops_table(profile_ops(library.resolve(), plan.inputs, plan.cpu.threads, runs), plan))
    print(f"measured on {this_machine()}; threads: {plan.cpu.threads}")
