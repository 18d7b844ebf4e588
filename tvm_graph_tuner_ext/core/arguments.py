"""Checks of what callers pass to public functions.

Each takes the argument's name and its value. It returns the value in its plain form, or raises a
TunerError that names the argument.
"""

import math
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from .errors import TunerError, suggest


def wrong(name: str, value: object, wanted: str) -> TunerError:
    """The error to raise. `wanted` follows the word "give"."""
    plain = isinstance(value, str | bytes | Real | list | tuple | dict | set | None)
    shown = " ".join(reprlib.repr(value).split()) if plain else f"a {type(value).__name__}"
    return TunerError(f"{name} is {shown}; give {wanted}")


def instance(name: str, value: Any, kind: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise wrong(name, value, wanted)
    return value


def text(name: str, value: Any, wanted: str = "a string") -> str:
    return str(instance(name, value, str, wanted))


def flag(name: str, value: Any) -> bool:
    """0 and 1 will do. A string will not, since "no" is true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise wrong(name, value, "True or False")
    return bool(value)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise wrong(name, value, "a positive integer")
    return int(value)


def seconds(name: str, value: Any, *, endless: bool = False) -> float:
    """Zero or more, and finite unless `endless`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not number >= 0 or (number == math.inf and not endless):
        raise wrong(name, value, "seconds, zero or more")
    return number


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise wrong(name, value, "a number above 0, such as 0.01")
    return float(value)


def one_of(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        hint = suggest(value, known) if isinstance(value, str) else ""
        raise wrong(name, value, f"one of {', '.join(known)}{hint}")
    return value


def path(name: str, value: Any) -> Path:
    spelled = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(spelled, str) or "\0" in spelled:
        raise wrong(name, value, "a path")
    return Path(spelled)


def function(name: str, value: Any, wanted: str = "a function") -> Callable[..., Any]:
    if not callable(value):
        raise wrong(name, value, wanted)
    return value


def items(name: str, value: Any, wanted: str, kind: Any = object) -> list[Any]:
    """Any iterable but a string, with every item a `kind`."""
    try:
        each = None if isinstance(value, str | bytes) else iter(value)
    except TypeError:
        each = None
    if each is None:
        raise wrong(name, value, wanted)
    found = list(each)
    for item in found:
        instance(f"an item of {name}", item, kind, wanted)
    return found


def by_name(name: str, value: Any, wanted: str) -> Mapping[str, Any]:
    """A mapping whose keys are strings, such as a Python dict or a TVM Map. None is empty."""
    if value is None:
        return {}
    if not hasattr(value, "items"):
        raise wrong(name, value, wanted)
    for key, _ in value.items():
        instance(f"a key of {name}", key, str, wanted)
    return value


def params(value: Any) -> Mapping[str, Any]:
    """A model's parameters. Each IR's reader checks the arrays, as it knows their types."""
    return by_name("params", value, "a dict from parameter names to arrays")


def records(name: str, value: Any) -> None:
    wanted = "an autotvm log's path, (MeasureInput, MeasureResult) pairs, or a list of them"
    instance(name, value, str | os.PathLike | Iterable | None, wanted)


def op_names(name: str, value: Any) -> list[str]:
    """The names of one operator or several, each given as TVM's object or by its name."""
    single = isinstance(value, str) or hasattr(value, "name")
    ops = [value] if single else items(name, value, "a list of operators, or of their names")
    return [str(getattr(op, "name", op)) for op in ops]
