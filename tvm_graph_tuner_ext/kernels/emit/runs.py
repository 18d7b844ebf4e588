"""Sums and maxima over a run of floats, and the softmax that is made of them."""

import operator
from collections.abc import Callable
from functools import reduce

from ...graph.sizes import is_open
from .builder import Array, Builder, Expr
from .functions import exp_of_negative

LOWEST = -3.4028234663852886e38
Loader = Callable[[Expr], Expr]  # from an offset in the run to the vector there
Fold = tuple[Callable[[Expr, Expr], Expr], Expr]  # what joins two vectors, and the first one


def largest(b: Builder, lanes: int) -> Fold:
    return b.max, b.splat(LOWEST, lanes)


def folded(
    b: Builder,
    count: int,
    value_at: Loader,
    start: Expr,
    combine: Callable[[Expr, Expr], Expr] = operator.add,
    ways: int = 4,
) -> Expr:
    """`count` vectors as one. Several `ways` hide the latency of a step."""
    ways = ways if is_open(count) else min(ways, count)
    totals = [b.register(start) for _ in range(ways)]
    with b.loop(count // ways) as i:
        for way, total in enumerate(totals):
            b.assign(total, combine(total.value, value_at(i * ways + way)))
    if is_open(count % ways):
        with b.loop(count % ways, count - count % ways) as i:
            b.assign(totals[0], combine(totals[0].value, value_at(i)))
    else:
        for way, total in enumerate(totals[: count % ways]):
            b.assign(total, combine(total.value, value_at(b.size(count - count % ways + way))))
    return b.let(reduce(combine, (total.value for total in totals)))


def reduced(
    b: Builder,
    size: int,
    lanes: int,
    value_at: Loader,
    fold: Fold | None = None,
    keep: tuple[Array, Expr] | None = None,
    ways: int = 4,
) -> Expr:
    """The sum of a run, or another `fold`, in every lane. The run is also written to `keep`.

    It is a whole number of vectors, or else longer than one.
    """
    combine, start = fold or (operator.add, b.splat(0, lanes))

    def kept(offset: Expr, value: Expr) -> Expr:
        if keep:
            b.store(keep[0], keep[1] + offset, value, lanes)
        return value

    def whole(i: Expr) -> Expr:
        return kept(i * lanes, b.let(value_at(i * lanes)))

    # The last vector overlaps the one before, so it is read before that is written.
    last = b.let(value_at(b.size(size - lanes))) if size % lanes else None
    total = folded(b, size // lanes, whole, start, combine, ways)
    if last is not None and is_open(size):
        is_counted = b.lanes_below(lanes - size % lanes, lanes)
        rest = b.tir.Select(is_counted, start, kept(b.size(size - lanes), last))
        total = b.let(combine(total, b.let(rest)))
    elif last is not None:
        new = [lane if lane >= lanes - size % lanes else lanes for lane in range(lanes)]
        total = b.let(combine(total, b.shuffle([kept(size - lanes, last), start], new)))
    return b.across(total, lanes, combine)


def exponentials(
    b: Builder,
    size: int,
    lanes: int,
    value_at: Loader,
    top: Expr,
    to: tuple[Array, Expr],
    lift: int = 0,
) -> Expr:
    """Write exp(value - top) * 2 ** lift for a run, and give the sum."""

    def power(offset: Expr) -> Expr:
        return exp_of_negative(b, lanes, b.let(value_at(offset) - top), lift)

    return reduced(b, size, lanes, power, keep=to, ways=2)


def each_vector(b: Builder, size: int, lanes: int, write: Callable[[Expr], None]) -> None:
    """Visit the offsets of vectors that cover a run. The last may overlap the one before."""
    with b.loop(-(-size // lanes)) as i:
        write(b.index(b.min(i * lanes, size - lanes)) if size % lanes else i * lanes)
