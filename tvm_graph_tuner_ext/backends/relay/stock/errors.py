"""How the stand-ins for the stock tuner fail."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from numbers import Integral
from typing import Any, TypeVar, cast

import tvm
from tvm import relay

from ....core import arguments
from ....core.errors import TunerError, one_line

F = TypeVar("F", bound=Callable[..., Any])

# The helpers' parameters, which mean the same in each.
_PARAMETERS: dict[str, tuple[Any, str]] = {
    "expr": (relay.Expr, "a Relay expression, such as mod['main']"),
    "input_shapes": (Mapping | None, "a dict from input names to shapes"),
    "input_dtypes": (Mapping | str, "a type's name, or a dict from input names to them"),
    "input_names": (Container, "the names of the graph's inputs"),
    "node_list": (Sequence, "the list that expr2graph fills"),
    "node_entry": (Mapping, "an item of the list that expr2graph fills"),
    "node_idx": (Integral, "an index into node_list"),
    "node_dict": (Mapping, "a dict to fill"),
    "visited_dict": (Mapping, "a dict to fill"),
    "in_node_dict": (Mapping, "what get_in_nodes returns"),
}


class StockError(TunerError, RuntimeError):
    """Scripts written for the stock tuner catch RuntimeError."""


@contextmanager
def as_stock_errors() -> Iterator[None]:
    try:
        yield
    except TunerError as error:
        raise StockError(str(error)) from error.__cause__


def parsed_target(name: str, value: Any) -> tvm.target.Target:
    try:
        return tvm.target.Target(value)
    except (ValueError, TypeError, tvm.TVMError) as error:
        raise TunerError(f"bad {name} {value!r}: {one_line(error)}; write one like llvm") from error


def stock_helper(function: F) -> F:
    """Check the arguments of one of the functions in `utils`."""
    signature = inspect.signature(function)

    @as_stock_errors()
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        for name in filter(_PARAMETERS.__contains__, given):
            arguments.instance(name, given[name], *_PARAMETERS[name])
        if (
            "node_idx" in given
            and not -(size := len(given["node_list"])) <= given["node_idx"] < size
        ):
            raise arguments.wrong("node_idx", given["node_idx"], f"an index below {size}")
        return function(*args, **kwargs)

    return cast(F, checked)
