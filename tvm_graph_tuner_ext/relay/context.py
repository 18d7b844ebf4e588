"""The context in which Relay compiles for us."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import autotvm


@contextmanager
def offline() -> Iterator[None]:
    """Stop Relay from downloading TopHub's logs, and from remarking on each untuned op."""
    was_silent, autotvm.GLOBAL_SCOPE.silent = autotvm.GLOBAL_SCOPE.silent, True
    try:
        with autotvm.apply_history_best([]):
            yield
    finally:
        autotvm.GLOBAL_SCOPE.silent = was_silent
