"""What the package raises and warns with. A message is one line: the cause, then the cure."""

import difflib
import warnings
from collections.abc import Iterable


class TunerError(ValueError):
    """Input or set-up that the tuner cannot work with."""


class WrongTVM(TunerError, ImportError):
    """TVM is missing, or is not the one that the request needs."""


class TunerWarning(UserWarning):
    """The work goes on, but not quite as asked."""


def warn(message: str) -> None:
    warnings.warn(message, TunerWarning, stacklevel=3)


def counted(count: int, noun: str) -> str:
    """Such as "1 thread" or "2 threads"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def one_line(error: BaseException) -> str:
    """The telling line of a foreign error. TVM puts it last, after a stack trace."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(error).__name__
