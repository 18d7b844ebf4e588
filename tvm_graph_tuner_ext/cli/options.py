"""Options that several commands share."""

from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
TrackerOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Measure through this RPC tracker.")
]
KeyOption = Annotated[
    str | None, typer.Option("--key", metavar="KEY", help="The boards' key at the tracker.")
]


def device_name(tracker: str | None, key: str | None) -> str | None:
    if (tracker is None) != (key is None):
        raise typer.BadParameter("--tracker and --key go together")
    return None if tracker is None else f"{tracker}/{key}"
