"""What a model needs of its open sizes, and the search for sizes that it takes."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .algebra import Formula, Size, Symbol, is_never_one, lone_unknown, smaller
from .values import Point, at, symbols_in

_FARTHEST = 2048  # from a wanted value, in a search for one that is allowed


class Requirement(NamedTuple):
    gap: int  # a call is refused unless this is 0
    reason: str  # it follows the values of the gap's symbols, in an error

    def refusal(self, point: Point) -> str:
        """The error for those values, as runtime/sizes.c words it."""
        values = " and ".join(f"{s.name} = {point[s.name]}" for s in symbols_in(self.gap))
        return f"the model cannot take {values}: {self.reason}"


def equal(a: int, b: int, reason: str) -> Requirement:
    return Requirement(a - b, reason)


def at_least(size: int, least: int, reason: str) -> Requirement:
    spare = size - least
    match spare.terms if isinstance(spare, Size) else ():
        # The sizes of a picture's later layers come to a bound on the picture itself.
        case [((Formula("//", dividend, int(divisor)),), 1), *rest] if not any(p for p, _ in rest):
            return at_least(dividend, -sum(factor for _, factor in rest) * divisor, reason)
    return Requirement(smaller(spare, 0), reason)


def broadcasts(size: int, to: int, reason: str) -> Requirement:
    """The size is 1, or else the other."""
    if size == 1 or size == to:
        return Requirement(0, reason)
    return Requirement(size - to if is_never_one(size) else (size - to) * (size - 1), reason)


def shortfall(gap: int) -> int | None:
    """The size that must not be negative, if that is all that a gap says."""
    formula = lone_unknown(gap)
    if isinstance(formula, Formula) and (formula.op, formula.right) == ("min", 0):
        return formula.left
    return None


def fixed_by(requirements: Sequence[Requirement]) -> dict[str, int]:
    """The symbols for which the requirements leave one value."""
    found = {}
    for gap, _ in requirements:
        match gap.terms if isinstance(gap, Size) else ():
            case [((Symbol(name=name),), factor), ((), constant)]:
                if constant % factor == 0 and -constant // factor > 0:
                    found[name] = -constant // factor
    return found


def nearest_allowed(
    requirements: Sequence[Requirement], wanted: Point, free: Collection[str]
) -> dict[str, int] | None:
    """A point that meets all the requirements, and differs little from `wanted`, only in `free`.

    Each requirement in turn is met by moving one symbol, so a point that exists may be missed.
    """
    point = dict(wanted)
    gaps = list(dict.fromkeys(r.gap for r in requirements if isinstance(r.gap, Size)))
    for done, gap in enumerate(gaps):
        if not at(gap, point):
            continue
        names = [symbol.name for symbol in symbols_in(gap) if symbol.name in free]
        moved = (point | {name: value} for name, value in _moves(point, names))
        met = (each for each in moved if not any(at(x, each) for x in gaps[done::-1]))
        if (found := next(met, None)) is None:
            return None
        point = found
    return point


def _moves(point: Point, names: Sequence[str]) -> Iterator[tuple[str, int]]:
    for distance in range(1, _FARTHEST):
        for name in names:
            yield name, point[name] + distance
            if distance < point[name]:
                yield name, point[name] - distance
    for value in range(_FARTHEST, 0, -1):  # a size that can only be small
        yield from ((name, value) for name in names if value + _FARTHEST <= point[name])
