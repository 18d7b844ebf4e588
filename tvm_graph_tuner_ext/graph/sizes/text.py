"""Sizes as files hold them: a number, or a formula in Python's syntax.

A name that is no identifier stands in quotes, as in "2*(('image:0' + 1)//2)".
"""

import ast
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from .algebra import LARGEST, Size, Symbol
from .values import FORMULAS

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: FORMULAS["//"],
}


def stored(thing: Any) -> Any:
    """Tuples of sizes, however deep, with text for those that are open."""
    if isinstance(thing, tuple | list):
        return tuple(map(stored, thing))
    return repr(thing) if isinstance(thing, Size) else thing


def named_sizes(shape: Sequence[int]) -> list[int | str]:
    """A shape as users see it, with a name or a formula for each open size."""
    return [str(size) if isinstance(size, Size) else size for size in shape]


def parsed(thing: Any, usual: Mapping[str, Sequence[int]]) -> Any:
    """The inverse of `stored`. `usual` has each symbol's values. Raises ValueError."""
    if isinstance(thing, tuple | list):
        return tuple(parsed(item, usual) for item in thing)
    if not isinstance(thing, str):
        return thing
    try:
        size = _size_of(ast.parse(thing, mode="eval").body, usual)
    except (SyntaxError, LookupError, TypeError, RecursionError):
        size = 0
    if not isinstance(size, Size):
        raise ValueError(f"{thing!r} is no formula of the open sizes")
    return size


def _size_of(node: ast.expr, usual: Mapping[str, Sequence[int]]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            values = tuple(usual[name])
            if not values or not all(type(n) is int and 0 <= n <= LARGEST for n in values):
                raise ValueError(f"{name} cannot have the usual values {values}")
            return Symbol(name, values).size
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_size_of(operand, usual)
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_size_of(left, usual), _size_of(right, usual))
        case ast.Call(func=ast.Name(id=name), args=[left, right]):
            return FORMULAS[name](_size_of(left, usual), _size_of(right, usual))
    raise SyntaxError
