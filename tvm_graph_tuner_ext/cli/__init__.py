"""The tvm-graph-tuner command. Each subcommand imports what it needs only when it runs."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from .. import __version__
from ..core.errors import TunerError, TunerWarning, one_line
from .build import build
from .doctor import doctor
from .ops import ops
from .profile import profile
from .report import report
from .store import store
from .tune import tune
from .verify import verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (tune, build, verify, ops, profile, report, doctor):
    app.command()(command)
app.add_typer(store, name="store")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tvm-graph-tuner {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Pick every kernel and place every layout transform, so that a model is fastest in TVM."""


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, TunerWarning):
        print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    """Exits with 1 for input that cannot be used, 2 for a wrong command line, 130 on Ctrl-C."""
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from files
    try:
        app(prog_name="tvm-graph-tuner")
    except (TunerError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines()) or one_line(error)}")
