"""An open size as a polynomial with whole coefficients, in one canonical form.

Its unknowns are symbols, and formulas such as a quotient. Whatever comes to a constant is an int.
"""

import keyword
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

LARGEST = 1 << 30  # of a symbol, and of the elements of a tensor that has an open size
_DEEPEST_PROOF = 4
_SMALL = 32


class Undecided(Exception):
    """What was asked depends on the value of an open size."""

    def __init__(self, size: int) -> None:
        super().__init__(f"{size} is open")
        self.size = size


@dataclass(frozen=True)
class Symbol:
    """A size that the caller chooses, from 0 to LARGEST."""

    name: str
    usual: tuple[int, ...] = (1,)  # the values to tune for, in rising order

    @cached_property
    def text(self) -> str:
        is_plain = self.name.isascii() and self.name.isidentifier() and self.name not in _RESERVED
        return self.name if is_plain else repr(self.name)

    @property
    def size(self) -> int:
        return _of_terms({(self,): 1})


@dataclass(frozen=True)
class Formula:
    """A floor quotient ("//"), or the "min", the "max" or the "broadcast" of two sizes.

    A quotient by 0 is 0. A broadcast is its first operand, unless that is 1.
    """

    op: str
    left: int
    right: int

    @cached_property
    def text(self) -> str:
        if self.op != "//":
            return f"{self.op}({self.left!r}, {self.right!r})"
        return f"({_bracketed(self.left)}//{_bracketed(self.right)})"


Unknown = Symbol | Formula
Product = tuple[Unknown, ...]  # in the order of their texts
Terms = Mapping[Product, int]

# Python's keywords, and the names of formulas.
_RESERVED = {*keyword.kwlist, "min", "max", "broadcast"}

# It stands wherever an int may, so a type checker takes it for one.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class Size(_Number):
    """`==` tells whether two are known to be equal, so an open size is never equal to a number.

    An order that cannot be proved, and any use as a plain number, raises Undecided.
    """

    terms: tuple[tuple[Product, int], ...]  # the highest first

    def __add__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._mixed(other)
        total = dict(self.terms)
        for product, factor in _terms(other):
            total[product] = total.get(product, 0) + factor
        return _of_terms(total)

    def __mul__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._mixed(other)
        total: Counter[Product] = Counter()
        for product, factor in self.terms:
            for others, by in _terms(other):
                total[_sorted(product + others)] += factor * by
        return _of_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -int_or_size(other) if _is_size(other) else self._mixed(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, int_or_size(other)) if _is_size(other) else self._mixed(other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(int_or_size(other), self) if _is_size(other) else self._mixed(other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return self._mixed(other)

    __rtruediv__ = __truediv__

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return self._mixed(other)

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __ge__(self, other: Any) -> bool:
        if not _is_size(other):
            return self._mixed(other)
        if surely(self - other):
            return True
        if surely(other - self - 1):
            return False
        raise Undecided(self - other)

    def __gt__(self, other: Any) -> bool:
        return self - 1 >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return True

    def __index__(self) -> NoReturn:
        raise Undecided(self)

    def __deepcopy__(self, memo: Any) -> "Size":
        return self

    def __repr__(self) -> str:
        return self._text

    def __str__(self) -> str:
        return self.symbol.name if self.symbol else repr(self)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if it is nothing more."""
        unknown = lone_unknown(self)
        return unknown if isinstance(unknown, Symbol) else None

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for unknown in (unknown for product, _ in self.terms for unknown in product):
            if isinstance(unknown, Symbol):
                found.add(unknown)
            else:
                sides = unknown.left, unknown.right
                found.update(*(side.symbols for side in sides if isinstance(side, Size)))
        return frozenset(found)

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @cached_property
    def _text(self) -> str:
        if isinstance(unknown := lone_unknown(self), Formula) and unknown.op == "//":
            return unknown.text[1:-1]
        text = ""
        for product, factor in self.terms:
            factors = [str(abs(factor))] if abs(factor) != 1 or not product else []
            sign = " - " if factor < 0 else " + "
            text += sign + "*".join(factors + [unknown.text for unknown in product])
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"

    def _mixed(self, other: Any) -> Any:
        if isinstance(other, Real | Size):
            raise Undecided(self)
        return NotImplemented


def int_or_size(number: Any) -> int:
    return number if isinstance(number, Size) else int(number)


def _is_size(thing: Any) -> bool:
    return isinstance(thing, Size | Integral)


def _terms(size: int) -> Iterable[tuple[Product, int]]:
    return size.terms if isinstance(size, Size) else [((), int(size))]


def _sorted(unknowns: Iterable[Unknown]) -> Product:
    return tuple(sorted(unknowns, key=lambda unknown: unknown.text))


def _of_terms(terms: Terms) -> int:
    kept = [(product, factor) for product, factor in terms.items() if factor]
    if not any(product for product, _ in kept):
        return terms.get((), 0)
    size = object.__new__(Size)
    size.terms = tuple(sorted(kept, key=lambda t: (-len(t[0]), [each.text for each in t[0]])))
    return size


def _of_formula(op: str, left: int, right: int) -> int:
    return _of_terms({(Formula(op, left, right),): 1})


def lone_unknown(size: int) -> Unknown | None:
    (product, factor), *others = _terms(size)
    return product[0] if len(product) == 1 and factor == 1 and not others else None


def _bracketed(size: int) -> str:
    is_simple = size.symbol is not None if isinstance(size, Size) else size >= 0
    return repr(size) if is_simple else f"({size!r})"


# Proofs.


def surely(size: int) -> bool:
    """Whether it is at least 0 for all values of its symbols. False if that cannot be shown."""
    return _is_never_negative(size, _DEEPEST_PROOF) if isinstance(size, Size) else size >= 0


def may_reach(size: int, threshold: int) -> bool:
    """Whether it is `threshold` or more, or open and not known to be less."""
    return not surely(threshold - 1 - size)


def at_most(size: int) -> int:
    """The least bound that can be proved of a size that is small, such as a padding."""
    for bound in range(_SMALL):
        if surely(bound - size):
            return bound
    return _bounds(size)[1]


def known_factor(size: int) -> int:
    """The largest number that is known to divide it."""
    return math.gcd(*(factor for _, factor in _terms(size)))


@lru_cache(maxsize=1 << 14)
def _is_never_negative(size: int, depth: int) -> bool:
    if _bounds(size)[0] >= 0:
        return True
    if not depth or not isinstance(size, Size):
        return False
    return any(
        all(_is_never_negative(each, depth - 1) for each in enough) for enough in _reasons(size)
    )


def _reasons(size: Size) -> Iterator[list[int]]:
    """Lists of sizes with one formula less. If none in a list is negative, `size` is not."""
    for product, factor in size.terms:
        formula = product[0] if len(product) == 1 else None
        if not isinstance(formula, Formula):
            continue
        rest = size - _of_terms({product: factor})
        sides = [rest + factor * formula.left, rest + factor * formula.right]
        if formula.op == "//":
            divisor = formula.right
            if not isinstance(divisor, Size):
                yield [
                    rest * divisor + factor * (formula.left - (divisor - 1 if factor > 0 else 0))
                ]
        elif formula.op == ("max" if factor > 0 else "min"):
            yield from ([side] for side in sides)
        else:
            yield sides


@lru_cache(maxsize=1 << 14)
def _bounds(size: int) -> tuple[int, int]:
    low = high = 0
    for product, factor in _terms(size):
        ends = [factor]
        for unknown in product:
            ends = [end * bound for end in (min(ends), max(ends)) for bound in _range_of(unknown)]
        low += min(ends)
        high += max(ends)
    return low, high


def _range_of(unknown: Unknown) -> tuple[int, int]:
    if isinstance(unknown, Symbol):
        return 0, LARGEST
    low, high = _bounds(unknown.left)
    other_low, other_high = _bounds(unknown.right)
    if unknown.op == "min":
        return min(low, other_low), min(high, other_high)
    if unknown.op == "max":
        return max(low, other_low), max(high, other_high)
    if unknown.op == "broadcast":
        return min(low, other_low), max(high, other_high)
    if other_low == other_high:
        return low // other_low, high // other_low
    most = max(-low, high)
    return (0 if min(low, other_low) >= 0 else -most), most


# Formulas.


def smaller(a: int, b: int) -> int:
    if surely(b - a):
        return a
    return b if surely(a - b) else _of_formula("min", *_in_order(a, b))


def larger(a: int, b: int) -> int:
    if surely(a - b):
        return a
    return b if surely(b - a) else _of_formula("max", *_in_order(a, b))


def one_if_negative(size: int) -> int:
    return smaller(larger(-size, 0), 1)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def broadcast(a: int, b: int) -> int:
    """What two sizes broadcast to, provided that they do."""
    for one, other in (a, b), (b, a):
        if other == 1 or one == other or _parts(other) <= _parts(one):
            return one
    for one in sorted((a, b), key=lambda size: isinstance(size, Size)):
        if is_never_one(one):
            return one
    for one, other in (a, b), (b, a):
        # Such as the positions of a sequence, cut from a table. They are 1 only when it is.
        cut = lone_unknown(other)
        if (
            isinstance(cut, Formula)
            and (cut.op, cut.left) == ("min", one)
            and surely(cut.right - 2)
        ):
            return one
    return _of_formula("broadcast", *_in_order(a, b))


def _parts(size: int) -> set[int]:
    formula = lone_unknown(size)
    if isinstance(formula, Formula) and formula.op == "broadcast":
        return _parts(formula.left) | _parts(formula.right)
    return {size}


def is_never_one(size: int) -> bool:
    step = math.gcd(*(factor for product, factor in _terms(size - 1) if product))
    constant = dict(_terms(size - 1)).get((), 0)
    return surely(size - 2) or bool(constant % step if step else constant)


def _in_order(a: int, b: int) -> list[int]:
    return sorted((a, b), key=lambda size: (not isinstance(size, Size), repr(size)))


def exact_quotient(total: int, part: int) -> int | None:
    """The size that gives `total` when it is multiplied by `part`, if there is one."""
    if part == 0:
        return None
    if not isinstance(total, Size) and not isinstance(part, Size):
        return None if total % part else total // part
    (leading, by), *_ = _terms(part)
    result = 0
    while total != 0:
        (product, factor), *_ = _terms(total)
        if factor % by or Counter(leading) - Counter(product):
            return None
        term = _of_terms({_sorted((Counter(product) - Counter(leading)).elements()): factor // by})
        result += term
        total -= term * part
    return result


@lru_cache(maxsize=1 << 14)
def _quotient(dividend: int, divisor: int) -> int:
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, Size):
        return _over_number(dividend, divisor)
    terms = [*_terms(dividend), *divisor.terms]
    shared = Counter(terms[0][0])
    for product, _ in terms:
        shared &= Counter(product)
    common = _of_terms({_sorted(shared.elements()): math.gcd(*(factor for _, factor in terms))})
    if common == 1:
        return _of_formula("//", dividend, divisor)
    return dividend // common // (divisor // common)


def _over_number(dividend: int, divisor: int) -> int:
    if not isinstance(dividend, Size) or divisor == 0:
        return dividend // divisor if divisor else 0
    if divisor < 0:
        return -dividend // -divisor
    if dividend.terms[0][1] < 0:
        return -ceil_div(-dividend, divisor)
    whole = _of_terms({product: factor // divisor for product, factor in dividend.terms})
    rest = dividend - whole * divisor
    low, high = _bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor
    step = math.gcd(divisor, *(factor for product, factor in _terms(rest) if product))
    if step > 1:
        rest = _of_terms({product: factor // step for product, factor in _terms(rest)})
        return whole + rest // (divisor // step)
    for product, factor in _terms(rest):
        inner = lone_unknown(_of_terms({product: factor}))
        if isinstance(inner, Formula) and inner.op == "//" and not isinstance(inner.right, Size):
            others = rest - _of_terms({product: 1})
            return whole + (inner.left + others * inner.right) // (inner.right * divisor)
    return whole + _of_formula("//", rest, divisor)
