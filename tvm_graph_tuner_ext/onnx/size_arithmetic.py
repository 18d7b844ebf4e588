"""The arithmetic that exporters write on shapes, worked out on open sizes while reading.

An entry of an integer or boolean tensor is an int or a Size, and one of a float tensor a Ratio.
Where a shape is partly data, the entries that are so are Elements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..graph.ops import OPS
from ..graph.ops.reductions import reduced_axes
from ..graph.ops.spec import Attrs
from ..graph.sizes import ceil_div, is_open

MOST_ENTRIES = 64
_MOVES = ("reshape", "transpose", "broadcast_to", "concatenate", "split", "strided_slice")
_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")
_FINEST = 1 << 10  # the largest denominator


class Prover(Protocol):
    """What is known of the open sizes where the arithmetic stands."""

    def surely(self, size: int) -> bool: ...

    def larger(self, a: int, b: int) -> int: ...

    def smaller(self, a: int, b: int) -> int: ...

    def one_if_negative(self, size: int) -> int: ...

    def require_at_least(self, size: int, least: int) -> None: ...


class Ratio(NamedTuple):
    numerator: int
    denominator: int = 1


@dataclass(frozen=True)
class Element:
    """A number that only a run tells: that place of that value of the graph."""

    value: int
    place: int


def elements_of(value: int, shape: Sequence[int]) -> np.ndarray:
    return _each(
        lambda place: Element(value, int(place)), np.arange(math.prod(shape)).reshape(shape)
    )


def _has_elements(*entries: Any) -> bool:
    return any(isinstance(entry, Element) for entry in entries)


class _Inexact(Exception):
    """Floats would round where whole numbers cannot follow."""


def entries_of(array: np.ndarray) -> np.ndarray | None:
    """A constant as an array of entries, unless it holds floats that are no simple ratios."""
    if array.dtype.kind != "f":
        return _each(int, array)
    if not np.isfinite(array).all() or (array % (1 / _FINEST)).any():
        return None
    return _each(lambda number: Ratio(*Fraction(float(number)).as_integer_ratio()), array)


def as_array(entries: np.ndarray, dtype: str) -> np.ndarray | None:
    """The inverse, if no entry is open."""
    if is_open(list(entries.flat)):
        return None
    numbers = [x.numerator / x.denominator if isinstance(x, Ratio) else x for x in entries.flat]
    return np.array(numbers).astype(dtype).reshape(entries.shape)


def worked_out(
    b: Prover, op: str, inputs: Sequence[np.ndarray], attrs: Attrs, dtypes: tuple[str, str]
) -> list[np.ndarray] | None:
    """The entries of an op's results, if they can be told. `dtypes` are its first and its last."""
    is_mixed = any(_has_elements(*x.flat) for x in inputs)
    if op in _MOVES or (op == "take" and all(type(n) is int for n in inputs[1].flat)):
        if op == "take":
            inputs = [inputs[0], inputs[1].astype("int64")]
        numbers = np.arange(sum(x.size for x in inputs))
        ends = np.cumsum([x.size for x in inputs])
        places = [part.reshape(x.shape) for x, part in zip(inputs, np.split(numbers, ends))]
        moved = OPS[op].evaluate([places[0], inputs[1]] if op == "take" else places, attrs, "int64")
        flat = [entry for x in inputs for entry in x.flat]
        return [_each(flat.__getitem__, each) for each in moved]
    if op in ("sum", "prod", "max", "min") and dtypes[0] in _WIDE_INTEGERS and not is_mixed:
        return [_reduced(_on_integers(b)[op], inputs[0], attrs)]
    if op == "cast":
        function = _cast(b, *dtypes)
    else:
        function = (_ON_FLOATS if "float" in dtypes[0] else _on_integers(b)).get(op)
    if is_mixed and function:
        if op in ("sum", "prod", "max", "min"):
            return None
        function = partial(_unless_data, function, op, dtypes)
    try:
        return [_each(function, *inputs)] if function else None
    except _Inexact:
        return None


def _unless_data(
    function: Callable[..., Any], op: str, dtypes: tuple[str, str], *entries: Any
) -> Any:
    """None stands for a new Element."""
    is_passed_on = (
        dtypes == ("int32", "int64") if op == "cast" else op == "where" and type(entries[0]) is int
    )
    return function(*entries) if is_passed_on or not _has_elements(*entries) else None


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    result = np.empty(spread[0].shape, object)
    for place in np.ndindex(result.shape):
        result[place] = function(*(array[place] for array in spread))
    return result


def _reduced(combine: Callable[[int, int], int], x: np.ndarray, attrs: Attrs) -> np.ndarray:
    axes = reduced_axes(x.ndim, attrs["axis"], attrs["exclude"])
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*kept, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))
    return _each(lambda i: reduce(combine, rows[i]), np.arange(len(rows)))


def _on_integers(b: Prover) -> dict[str, Callable[..., int]]:
    def divide(x: int, y: int) -> int:
        """It rounds toward zero. A divisor that may be negative is left to the library."""
        if not y or not b.surely(y):
            raise _Inexact
        b.require_at_least(y, 1)
        return b.larger(x, 0) // y - b.larger(-x, 0) // y

    def differs(x: int, y: int) -> int:
        return b.one_if_negative(x - y) + b.one_if_negative(y - x)

    return {
        "add": lambda x, y: x + y,
        "sum": lambda x, y: x + y,
        "subtract": lambda x, y: x - y,
        "multiply": lambda x, y: x * y,
        "prod": lambda x, y: x * y,
        "divide": divide,
        "mod": lambda x, y: x - divide(x, y) * y,
        "negative": lambda x: -x,
        "abs": lambda x: b.larger(x, -x),
        "maximum": b.larger,
        "max": b.larger,
        "minimum": b.smaller,
        "min": b.smaller,
        "less": lambda x, y: b.one_if_negative(x - y),
        "less_equal": lambda x, y: b.one_if_negative(x - y - 1),
        "greater": lambda x, y: b.one_if_negative(y - x),
        "greater_equal": lambda x, y: b.one_if_negative(y - x - 1),
        "equal": lambda x, y: 1 - differs(x, y),
        "logical_not": lambda x: 1 - x,
        "logical_and": b.smaller,
        "logical_or": b.larger,
        "logical_xor": differs,
        "where": _chosen,
    }


def _chosen(test: int, yes: Any, no: Any) -> Any:
    if not is_open(test):
        return yes if test else no
    if isinstance(yes, Ratio):
        raise _Inexact
    return no + test * (yes - no)


def _cast(b: Prover, source: str, target: str) -> Callable[[Any], Any] | None:
    if target in ("float32", "float64"):
        return (lambda x: x) if "float" in source else Ratio
    if target in _WIDE_INTEGERS:
        return (lambda x: _on_integers(b)["divide"](*x)) if "float" in source else (lambda x: x)
    if target == "bool" and "float" not in source:
        return lambda x: 1 - _on_integers(b)["equal"](x, 0)
    return None


def _exact(*ratios: Ratio) -> None:
    """A float holds only halves, quarters and so on. Any other quotient can only be rounded."""
    if any(ratio.denominator.bit_count() != 1 for ratio in ratios):
        raise _Inexact


def _sum(x: Ratio, y: Ratio, sign: int = 1) -> Ratio:
    _exact(x, y)
    unit = max(x.denominator, y.denominator)
    terms = (ratio.numerator * (unit // ratio.denominator) for ratio in (x, y))
    return Ratio(next(terms) + sign * next(terms), unit)


def _product(x: Ratio, y: Ratio) -> Ratio:
    _exact(x, y)
    return Ratio(x.numerator * y.numerator, x.denominator * y.denominator)


def _quotient(x: Ratio, y: Ratio) -> Ratio:
    _exact(x, y)
    if is_open(y) or y.numerator <= 0:
        raise _Inexact
    return Ratio(x.numerator * y.denominator, x.denominator * y.numerator)


_ON_FLOATS: dict[str, Callable[..., Ratio]] = {
    "add": _sum,
    "subtract": lambda x, y: _sum(x, y, -1),
    "multiply": _product,
    "divide": _quotient,
    "negative": lambda x: Ratio(-x.numerator, x.denominator),
    "floor": lambda x: Ratio(x.numerator // x.denominator),
    "ceil": lambda x: Ratio(ceil_div(*x)),
}
