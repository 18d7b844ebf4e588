"""An open size as an expression of either TVM, in 64 bits."""

from collections.abc import Callable
from typing import Any

from ...graph.layouts import Shape
from ...graph.sizes import Formula, Symbol, evaluate, is_open


class SizeExpressions:
    """`named` binds a value to a variable. Without that, nested formulas make huge expressions."""

    def __init__(
        self, tir: Any, value_of: Callable[[Symbol], Any], named: Callable[[Any], Any] = lambda x: x
    ) -> None:
        self._tir = tir
        self._value_of = value_of
        self._known: dict[Formula, Any] = {}
        self._formulas = {
            "//": lambda a, b: named(_quotient(tir, named(a), named(b))),
            "min": lambda a, b: named(tir.min(a, b)),
            "max": lambda a, b: named(tir.max(a, b)),
            "broadcast": lambda a, b: named(tir.Select(tir.EQ(a, self._leaf(1)), b, a)),
        }

    def of(self, size: int) -> Any:
        return evaluate(size, self._leaf, self._formulas, self._known)

    def _leaf(self, each: Symbol | int) -> Any:
        return self._value_of(each) if isinstance(each, Symbol) else self._tir.IntImm("int64", each)


def _quotient(tir: Any, a: Any, b: Any) -> Any:
    """TVM's own floor division may overflow where it knows no range."""
    zero = tir.IntImm("int64", 0)
    divisor = tir.max(b, tir.IntImm("int64", 1))
    floor = tir.truncdiv(a, divisor) - tir.Cast("int64", tir.truncmod(a, divisor) < zero)
    return floor if isinstance(b, tir.IntImm) else tir.Select(b > zero, floor, zero)


def declared_shape(tir: Any, shape: Shape) -> tuple[Any, ...]:
    """An argument's shape, with a variable of its own for each open size."""
    return tuple(tir.Var("open", "int64") if is_open(size) else size for size in shape)
