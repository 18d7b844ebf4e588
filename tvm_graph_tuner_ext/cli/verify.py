"""tvm-graph-tuner verify."""

from pathlib import Path
from typing import Annotated

import typer


def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `tune` wrote.")],
    model: Annotated[str, typer.Argument(help="The ONNX file, or built-in name, that was tuned.")],
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Real inputs, by name. Default: made-up ones."),
    ] = None,
) -> None:
    """Compare a tuned model with ONNX Runtime, and exit with 1 if they differ."""
    from ..pipeline.verifying import verify_folder
    from ..report.text import check_table

    print(check_table(verify_folder(folder, model, inputs)))
