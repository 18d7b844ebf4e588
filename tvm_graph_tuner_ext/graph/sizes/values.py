"""Putting values in place of symbols: in a size, or in any plain data that holds sizes."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from .algebra import Formula, Size, Symbol, broadcast, larger, smaller

T = TypeVar("T")
Point = Mapping[str, int]  # a value for each symbol, by its name
Formulas = Mapping[str, Callable[[Any, Any], Any]]

_MOST_POINTS = 8
_LARGE = 1 << 12


def _quotient(dividend: int, divisor: int) -> int:
    return dividend // divisor if divisor else 0


FORMULAS: Formulas = {"//": _quotient, "min": smaller, "max": larger, "broadcast": broadcast}


def evaluate(
    size: int,
    value_of: Callable[[Any], T],
    formulas: Formulas = FORMULAS,
    known: dict[Formula, T] | None = None,
) -> T:
    """The size in any kind of number that adds and multiplies, such as a compiler's expressions.

    `value_of` gives such a number for a Symbol, and for an int. `known` gains each formula's.
    """
    if not isinstance(size, Size):
        return value_of(size)
    done = {} if known is None else known

    def unknown(each: Symbol | Formula) -> T:
        if isinstance(each, Symbol):
            return value_of(each)
        if each not in done:
            sides = (evaluate(side, value_of, formulas, done) for side in (each.left, each.right))
            done[each] = formulas[each.op](*sides)
        return done[each]

    def term(product: Any, factor: int) -> T:
        coefficient = [value_of(factor)] if factor != 1 or not product else []
        return reduce(operator.mul, [*map(unknown, product), *coefficient])

    return reduce(operator.add, itertools.starmap(term, size.terms))


def substituted(thing: T, value_of: Callable[[Symbol], int]) -> T:
    """A copy with other sizes for its symbols."""
    found: Any = thing
    if not is_open(found):
        return thing
    if isinstance(found, Size):
        found = evaluate(found, lambda each: value_of(each) if isinstance(each, Symbol) else each)
    elif isinstance(found, Mapping):
        found = {key: substituted(item, value_of) for key, item in found.items()}
    elif isinstance(found, tuple | list):
        items = [substituted(item, value_of) for item in found]
        found = getattr(found, "_make", type(found))(items)
    else:
        parts = {each.name: getattr(found, each.name) for each in fields(found)}
        found = replace(found, **substituted(parts, value_of))
    return found


def at(thing: T, point: Point) -> T:
    """A copy in which the symbols that `point` names have those values."""
    return substituted(thing, lambda symbol: point.get(symbol.name, symbol.size))


def usual(thing: T) -> T:
    """A copy in which each symbol has the middle one of its usual values."""
    return substituted(thing, _middle)


def least_usual(thing: T) -> T:
    return substituted(thing, lambda symbol: symbol.usual[0])


def most_usual(thing: T) -> T:
    return substituted(thing, lambda symbol: symbol.usual[-1])


def at_large(thing: T) -> T:
    """A copy in which every symbol is large. It ranks sizes, whatever their usual values are."""
    return substituted(thing, lambda symbol: _LARGE)


def usual_point(thing: Any) -> dict[str, int]:
    return {symbol.name: _middle(symbol) for symbol in symbols_in(thing)}


def _middle(symbol: Symbol) -> int:
    return symbol.usual[len(symbol.usual) // 2]


def usual_points(thing: Any) -> list[dict[str, int]]:
    """Each combination of its symbols' usual values, or an even sample of them."""
    symbols = symbols_in(thing)
    total = math.prod(len(symbol.usual) for symbol in symbols)
    count = min(total, _MOST_POINTS)
    points = []
    for i in range(count):
        number = i * (total - 1) // max(count - 1, 1)
        point = {}
        for symbol in symbols:
            number, place = divmod(number, len(symbol.usual))
            point[symbol.name] = symbol.usual[place]
        points.append(point)
    return points


def is_open(thing: Any) -> bool:
    return any(_sizes_in(thing))


def symbols_in(thing: Any) -> list[Symbol]:
    """In the order of their names."""
    found = {symbol for size in _sizes_in(thing) for symbol in size.symbols}
    return sorted(found, key=lambda symbol: symbol.name)


def _sizes_in(thing: Any) -> Iterator[Size]:
    if isinstance(thing, Size):
        yield thing
    elif isinstance(thing, tuple | list):
        for item in thing:
            if type(item) not in (int, str):
                yield from _sizes_in(item)
    elif isinstance(thing, Mapping):
        yield from _sizes_in(list(thing.values()))
    elif is_dataclass(thing):
        yield from _sizes_in([getattr(thing, each.name) for each in fields(thing)])
