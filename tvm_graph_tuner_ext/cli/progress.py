"""Progress on stderr: a live bar with the time left on a terminal, plain lines elsewhere."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[str, float | None], None]

_LINE_SECONDS = 5


@contextmanager
def progress_display(quiet: bool = False) -> Iterator[Report]:
    """Yield `report(message, seconds_left)`, where None is for an unknown time."""
    if quiet:
        yield lambda message, seconds_left: None
    elif sys.stderr.isatty():
        with _bar() as report:
            yield report
    else:
        yield _Lines()


def _time_left(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(max(seconds, 0)), 60)
    return f"{minutes}:{rest:02} left"


class _Lines:
    """Logs each new step, and a step that counts down once every few seconds."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._due = 0.0
        self._last = ""

    def __call__(self, message: str, seconds_left: float | None) -> None:
        now = time.monotonic() - self._started
        step = re.sub(r"[0-9.]+", "", message)
        if step == self._last and (seconds_left is None or now < self._due):
            return
        line = message if seconds_left is None else f"{message} ({_time_left(seconds_left)})"
        self._last = step
        self._due = now + _LINE_SECONDS
        print(f"[{now:4.0f} s] {line}", file=sys.stderr, flush=True)


@contextmanager
def _bar() -> Iterator[Report]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    spinner = Spinner("dots")
    text = "Starting"
    since = time.monotonic()
    deadline = None

    def report(message: str, seconds_left: float | None) -> None:
        nonlocal text, since, deadline
        if deadline is None:
            since = time.monotonic()
        text = message
        deadline = None if seconds_left is None else time.monotonic() + seconds_left

    def render() -> Table:
        row = Table.grid(padding=(0, 1))
        now = time.monotonic()
        end = deadline
        bar = [] if end is None else [ProgressBar(end - since, now - since, width=20)]
        left = [] if end is None else [_time_left(end - now)]
        row.add_row(spinner, *bar, *left, Text(text))
        return row

    # Drawing takes a core from whatever is being timed, so it is rare.
    with Live(
        get_renderable=render,
        console=Console(stderr=True),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield report
