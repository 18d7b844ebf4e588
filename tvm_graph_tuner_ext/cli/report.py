"""tvm-graph-tuner report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import TunerError
from ..core.files import write_text


def report(
    source: Annotated[
        Path, typer.Argument(help="A plan.json, or a folder that `tune` or `profile` wrote.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: report.html beside it."),
    ] = None,
) -> None:
    """Make the HTML page of a plan or a profile again. It needs no TVM."""
    from ..report import FILE_NAME, page_of

    subject, folder = _load(source)
    path = output or folder / FILE_NAME
    if path.is_dir():
        path /= FILE_NAME
    if path.suffix == ".json" or path.resolve() == source.resolve():
        raise TunerError(f"{path} is no place for a page; give -o a name that ends in .html")
    write_text(path, page_of(subject))
    print(f"wrote {path}")


def _load(source: Path) -> tuple[Any, Path]:
    from ..cost import model
    from ..measure import samples
    from ..pipeline.plan import Plan

    if source.is_dir():
        held = (source / name for name in ("plan.json", samples.FILE_NAME))
        found = next((path for path in held if path.exists()), None)
        if found is None:
            raise TunerError(
                f"{source} holds no plan.json or {samples.FILE_NAME}; "
                "give a folder that `tune` or `profile` wrote"
            )
        source = found
    if source.name in (samples.FILE_NAME, model.FILE_NAME):
        return model.CostModel.load(source.parent), source.parent
    return Plan.load(source), source.parent
