"""A product of one row waits for its weights, and a core reads several streams faster than one."""

from collections.abc import Callable

from ..graph.sizes import is_open
from .emit.builder import Builder, Expr
from .emit.gemm import may_be_few
from .family import in_neon_form
from .spec import Config

_MOST_STREAMS = 4
_SPARE_REGISTERS = 4


def stream_count(rows: int, panels: int, registers_each: int, config: Config) -> int:
    """How many panels are multiplied side by side, if there is one row."""
    if not (may_be_few(rows) if is_open(rows) else rows == 1):
        return 1
    # Code follows from its config alone, which names no CPU.
    registers = 32 if config["lanes"] == 16 or in_neon_form(config) else 16
    fitting = (registers - _SPARE_REGISTERS) // registers_each
    return max(min(_MOST_STREAMS, fitting, panels), 1)


def side_by_side(
    b: Builder,
    rows: int,
    streams: int,
    run: tuple[Expr, Expr],
    multiply: Callable[[list[Expr]], None],
) -> tuple[Expr, Expr]:
    """With one row, cut a `run` of panels into streams, and `multiply` one of each at a time.

    A run is its first panel and its length. Returns the run that is left.
    """
    if streams == 1:
        return run
    first, count = run
    length = b.index(b.div(count, streams))
    if is_open(rows):
        length = b.index(b.select(b.tir.EQ(b.size(rows), b.integer(1)), length, 0))
    with b.loop(length, first) as panel:
        multiply([b.index(panel + stream * length) for stream in range(streams)])
    return b.index(first + streams * length), b.index(count - streams * length)
