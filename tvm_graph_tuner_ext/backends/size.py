"""Counting a module's operators, with its calls inlined, before any work that grows with them.

The module is run on its functions alone. Each is run once for each set of functions that it is
given, so the work follows the module's length and not the count. Relay and Relax give their nodes
the same names, so this serves both.
"""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..core.walks import Steps, each, unwind
from ..graph.graph import check_size


@dataclass(eq=False)
class _CountedClosure:
    function: Any
    scope: ChainMap


# What matters of a value: the closures that it may be, its fields, or None if it has no function.
_Value = frozenset[_CountedClosure] | tuple | None


def check_inlined_size(module: Any, entry: Any, *, shares: bool) -> None:
    """Refuse a module in which the function `entry` comes to too many operators.

    In an IR that `shares`, an expression runs once however many others hold it.
    """
    scope = ChainMap[Any, _Value]()
    scope.update({name: _closure(f, scope) for name, f in module.functions.items()})
    unwind(_Counter(shares).call(_closure(entry, scope), ()))


class _Counter:
    def __init__(self, shares: bool) -> None:
        self._total = 0
        self._shares = shares
        self._again: dict[
            Any, int
        ] = {}  # the operators that each further use of an expression adds
        self._calls: dict[tuple, tuple[int, _Value]] = {}  # each one's operators and result
        self._running: set[Any] = set()

    def call(self, callee: _Value, arguments: tuple) -> Steps[_Value]:
        results = []
        for closure in _closures(callee):
            results.append((yield self._inline(closure, arguments)))
        self._add(not results)
        return _either(results)

    def _add(self, operators: int) -> None:
        self._total += operators
        check_size(self._total)

    def _inline(self, closure: _CountedClosure, arguments: tuple) -> Steps[_Value]:
        key = (closure, arguments)
        function = closure.function
        if key in self._calls or function in self._running:
            operators, result = self._calls.get(key, (1, None))  # a recursive call stays a call
            self._add(operators)
            return result
        self._running.add(function)
        before = self._total
        scope = closure.scope.new_child(dict(zip(function.params, arguments)))
        result = yield self._value(function.body, scope)
        self._add(self._total == before)  # to inline nothing is work too
        self._calls[key] = self._total - before, result
        self._running.remove(function)
        return result

    def _value(self, expr: Any, scope: ChainMap) -> Steps[_Value]:
        if expr in scope:
            self._add(self._again.get(expr, 0))
        else:
            before = self._total
            scope[expr] = yield from self._new_value(expr, scope)
            self._again[expr] = 0 if self._shares else self._total - before
        return scope[expr]

    def _values(self, exprs: Iterable[Any], scope: ChainMap) -> Steps[tuple]:
        return tuple((yield from each(self._value(expr, scope) for expr in exprs)))

    def _new_value(self, expr: Any, scope: ChainMap) -> Steps[_Value]:
        while type(expr).__name__ == "Let":
            scope[expr.var] = yield self._value(expr.value, scope)
            expr = expr.body
        if expr in scope:
            return scope[expr]
        match type(expr).__name__:
            case "SeqExpr":
                check_size(sum(len(block.bindings) for block in expr.blocks))
                for binding in (binding for block in expr.blocks for binding in block.bindings):
                    scope[binding.var] = yield self._value(binding.value, scope)
                return (yield self._value(expr.body, scope))
            case "Call":
                values = yield from self._values([expr.op, *expr.args], scope)
                return (yield from self.call(values[0], values[1:]))
            case "Tuple":
                fields = yield from self._values(expr.fields, scope)
                return fields if any(fields) else None
            case "TupleGetItem":
                fields = yield self._value(expr.tuple_value, scope)
                return dict(enumerate(fields)).get(expr.index) if type(fields) is tuple else None
            case "If":
                parts = [expr.cond, expr.true_branch, expr.false_branch]
                return _either((yield from self._values(parts, scope))[1:])
            case "Match":
                parts = [expr.data, *(clause.rhs for clause in expr.clauses)]
                return _either((yield from self._values(parts, scope))[1:])
        return _closure(expr, scope)


def _closure(expr: Any, scope: ChainMap) -> _Value:
    return frozenset([_CountedClosure(expr, scope)]) if type(expr).__name__ == "Function" else None


def _closures(value: _Value) -> list[_CountedClosure]:
    if isinstance(value, tuple):
        return [closure for field in value for closure in _closures(field)]
    return list(value or ())


def _either(values: Iterable[_Value]) -> _Value:
    """A value that may be any of these."""
    known = [value for value in values if value]
    if known and all(isinstance(value, tuple) for value in known):
        return tuple(map(_either, zip(*known)))
    return frozenset(_closures(tuple(known))) or None
