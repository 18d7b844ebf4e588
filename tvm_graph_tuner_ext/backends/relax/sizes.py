"""Open sizes as Relax's symbolic ones, and back."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from ...graph.graph import Type
from ...graph.sizes import (
    Requirement,
    Size,
    Symbol,
    at,
    broadcast,
    evaluate,
    is_open,
    larger,
    parsed,
    smaller,
    stored,
    symbols_in,
)

# The attribute in which a function lists the requirements that it tests, as JSON.
_REQUIREMENTS = "graph_tuner.requirements"

_OPERATORS = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}
_FORMULAS = {
    "//": lambda a, b: tirx.floordiv(a, b if isinstance(b, tirx.IntImm) else tirx.max(b, 1)),
    "min": tirx.min,
    "max": tirx.max,
    "broadcast": lambda a, b: tirx.Select(tirx.EQ(a, tirx.IntImm("int64", 1)), b, a),
}


class NoSize(Exception):
    """An expression is no formula of the sizes of the function's inputs."""


class SizeVariables:
    """The symbols of a function: each variable that is an axis of one of its `parameters`."""

    def __init__(self, parameters: Iterable[Any] = ()) -> None:
        self._variables: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        for parameter in parameters:
            self._add_axes(parameter.ty)

    def _add_axes(self, type_: Any) -> None:
        for field in type_.fields if isinstance(type_, relax.TupleType) else ():
            self._add_axes(field)
        shape = type_.shape if isinstance(type_, relax.TensorType) else None
        for size in shape.values if isinstance(shape, relax.ShapeExpr) else ():
            if isinstance(size, tirx.Var) and size not in self._names:
                name = str(size.name)
                while name in self._variables:
                    name += "'"
                self._variables[name] = size
                self._names[size] = name

    def _leaf(self, each: Symbol | int) -> Any:
        if not isinstance(each, Symbol):
            return tirx.IntImm("int64", each)
        if each.name not in self._variables:
            self._variables[each.name] = tirx.Var(each.name, "int64")
        return self._variables[each.name]

    def within(self, thing: Any) -> Any:
        """Attributes or a shape, with expressions for the open sizes."""
        if not is_open(thing):
            return thing
        if isinstance(thing, Size):
            return evaluate(thing, self._leaf, _FORMULAS)
        if isinstance(thing, Mapping):
            return {name: self.within(value) for name, value in thing.items()}
        return tuple(map(self.within, thing))

    def tensor_type(self, type_: Type) -> Any:
        return relax.TensorType(self.within(type_[0]), type_[1])

    def size_of(self, expr: Any) -> int:
        """The inverse of `within`. Raises NoSize."""
        if isinstance(expr, tirx.IntImm):
            return int(expr.value)
        if isinstance(expr, tirx.Var) and expr in self._names:
            return Symbol(self._names[expr]).size
        if combine := _OPERATORS.get(type(expr)):
            return combine(self.size_of(expr.a), self.size_of(expr.b))
        if isinstance(expr, tirx.Select) and isinstance(expr.condition, tirx.EQ):
            parts = expr.condition.a, expr.condition.b, expr.false_value, expr.true_value
            tested, one, first, second = map(self.size_of, parts)
            if (tested, one) == (first, 1):
                return broadcast(first, second)
        raise NoSize

    def check_of(self, requirements: Sequence[Requirement]) -> tuple[Any, list[Any]]:
        """A function that raises unless the sizes meet them, and the arguments to call it with."""
        symbols = symbols_in(requirements)
        own = SizeVariables()
        # Relax would drop the call of a function that it takes for pure.
        tests = [tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))]
        for gap, reason in requirements:
            names = " and ".join(symbol.name for symbol in symbols_in(gap))
            texts = "ValueError", f"the model cannot take this {names}: {reason}"
            kind, message = map(tvm.ir.StringImm, texts)
            is_met = tirx.EQ(own.within(gap), own._leaf(0))
            tests.append(tirx.AssertStmt(is_met, kind, [message]))  # not in the order of its names
        rows = [(stored(gap), reason) for gap, reason in requirements]
        listing = json.dumps([[symbol.name for symbol in symbols], rows])
        attrs = {_REQUIREMENTS: listing, "tirx.is_scheduled": True, "tirx.is_host_func": True}
        function = tirx.PrimFunc(list(map(own._leaf, symbols)), tirx.stmt_seq(*tests))
        return function.with_attr(attrs), list(map(self._leaf, symbols))


def is_check(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc) and _REQUIREMENTS in function.attrs


def requirements_of(function: Any, sizes: Sequence[int]) -> list[Requirement]:
    """What a function from `check_of` requires when it is called with those sizes."""
    names, rows = json.loads(str(function.attrs[_REQUIREMENTS]))
    given = dict(zip(names, sizes, strict=True))
    usual = dict.fromkeys(names, (1,))
    return [Requirement(at(parsed(gap, usual), given), reason) for gap, reason in rows]
