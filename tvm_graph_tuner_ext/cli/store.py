"""tvm-graph-tuner store."""

from pathlib import Path
from typing import Annotated, Any

import typer

store = typer.Typer()

MatchOption = Annotated[
    str, typer.Option(metavar="TEXT", help="Only rows that `store show` prints with TEXT in them.")
]


@store.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    """Show, export, import or clear the stored timings. It needs no TVM."""
    if context.invoked_subcommand is None:
        show()


@store.command()
def show(match: MatchOption = "") -> None:
    """Count the timings for each CPU, target, thread count and TVM."""
    from ..core import kept
    from ..measure import store_admin

    held = store_admin.contents(match)
    builds = kept.kept_files("untuned")
    print(f"{store_admin.cache_folder()} holds{'' if held else ' no timings'}")
    for key, lines in held.items():
        print(_row(key, lines))
    if builds and not match:
        size = sum(path.stat().st_size for path in builds)
        print(f"  untuned builds: {len(builds)} ({size / 1e6:.0f} MB)")


@store.command()
def export(
    file: Annotated[Path, typer.Argument(help="The JSON file to write.")], match: MatchOption = ""
) -> None:
    """Write the timings to one file, for other machines to import."""
    from ..measure import store_admin

    held = store_admin.export(file, match)
    print("\n".join([f"wrote {file}", *(_row(*item) for item in held.items())]))


@store.command("import")
def import_(
    files: Annotated[list[Path], typer.Argument(help="Files that `export` wrote.")],
) -> None:
    """Add exported timings. Those that the store has already are left out."""
    from ..measure import store_admin

    devices = [device for file in files for device in store_admin.read_export(file)]
    rows = [_row(key, store_admin.add(key, lines)) for key, lines in devices]
    print("\n".join([f"new in {store_admin.cache_folder()}", *rows]))


@store.command()
def clear(
    match: MatchOption = "",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete the timings and the kept builds."""
    from ..measure import store_admin

    show(match)
    if not yes:
        typer.confirm("Delete these?", abort=True)
    store_admin.clear(match)
    print("deleted")


def _row(key: Any, lines: list[Any]) -> str:
    from ..measure.store import KernelLine
    from ..measure.store_admin import label

    kernels = sum(isinstance(line, KernelLine) for line in lines)
    return f"  {label(key)}: kernels {kernels}, transforms {len(lines) - kernels}"
