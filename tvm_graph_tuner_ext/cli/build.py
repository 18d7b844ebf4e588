"""tvm-graph-tuner build."""

from pathlib import Path
from typing import Annotated

import typer

from .options import JsonOption, KeyOption, QuietOption, TrackerOption, device_name
from .progress import progress_display
from .result import print_result


def build(
    model: Annotated[str, typer.Argument(help="An ONNX file with the graph that was tuned.")],
    plan: Annotated[
        Path, typer.Option(metavar="DIR", help="A folder that `tune` wrote, or its plan.json.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: the plan's folder."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Real inputs to check on.")
    ] = None,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Compile and check a retrained model with the plan of an earlier one, with no search."""
    from ..pipeline.rebuilding import rebuild

    device = device_name(tracker, key)
    with progress_display(quiet) as progress:
        built, folder = rebuild(model, plan, output, device, inputs, progress)
    print_result(built, folder, as_json)
