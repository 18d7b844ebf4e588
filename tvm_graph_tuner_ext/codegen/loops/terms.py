"""A tensor that is not stored: a term for each of its elements.

An op that only moves elements changes the linear functions by which a term reads memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...graph.layouts import Shape
from ...graph.strided import Strided


class Linear(NamedTuple):
    """An integer: the offset, plus each axis's position times its stride."""

    offset: int
    strides: Shape

    @staticmethod
    def row_major(shape: Shape) -> "Linear":
        return Linear(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


class Term(NamedTuple):
    """An element-wise op of the table with its attributes, or one of these:

    "linear": the Linear in `detail`.
    "number": the number in `detail`.
    "read": the element of the graph's value `detail` that its operand tells.
    "local": the one of its Store's `earlier` elements whose number is in `detail`.
    "inside": whether its first operand is at least 0, and less than its second.
    "guarded": a "where" whose second operand must not be read unless it is chosen.
    "wrap", "clamp": its first operand, brought within an axis of the size of its second.
    """

    op: str
    dtype: str
    operands: tuple["Term", ...] = ()
    detail: Any = None

    def walk(self) -> Iterator["Term"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def with_linears(self, change: Callable[[Linear], Linear]) -> "Term":
        if self.op == "linear":
            return self._replace(detail=change(self.detail))
        return self._replace(operands=tuple(each.with_linears(change) for each in self.operands))


def linear(offset: int, strides: Sequence[int]) -> Term:
    return Term("linear", "int64", detail=Linear(offset, tuple(strides)))


def position(axis: int, rank: int, start: int = 0) -> Term:
    return linear(start, [int(each == axis) for each in range(rank)])


def read(value: int, dtype: str, place: Term) -> Term:
    return Term("read", dtype, (place,), value)


class Lazy(NamedTuple):
    shape: Shape
    term: Term

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether an element costs no more than one that is stored."""
        term = self.term.operands[0] if self.term.op in ("read", "cast") else self.term
        term = term.operands[0] if term.op == "read" and self.term.op == "cast" else term
        return term.op in ("linear", "number")

    def seen(self, shape: Shape, places: Sequence[Linear]) -> "Lazy":
        """A tensor of `shape`. `places` tell the position along each axis of this one."""

        def change(old: Linear) -> Linear:
            pairs = list(zip(old.strides, places, strict=True))
            offset = old.offset + sum(stride * place.offset for stride, place in pairs)
            axes = range(len(shape))
            return Linear(offset, tuple(sum(s * p.strides[i] for s, p in pairs) for i in axes))

        return Lazy(shape, self.term.with_linears(change))

    def transposed(self, order: Sequence[int]) -> "Lazy":
        places = [along(order.index(axis), self.rank) for axis in range(self.rank)]
        return self.seen(tuple(self.shape[axis] for axis in order), places)

    def broadcast(self, shape: Shape, first: int | None = None) -> "Lazy":
        """Its axes become those from `first` on, by default the last."""
        first = len(shape) - self.rank if first is None else first
        axes = enumerate(self.shape, first)
        return self.seen(shape, [along(axis, len(shape), int(size != 1)) for axis, size in axes])

    def reshaped(self, shape: Shape) -> "Lazy | None":
        """None if some function would no longer be linear."""
        changed: dict[Linear, Linear] = {}
        for old in (term.detail for term in self.term.walk() if term.op == "linear"):
            axes = Strided.of(self.shape, old.strides).axes(shape)
            if axes is None or any(len(steps) > 1 for steps in axes):
                return None
            changed[old] = Linear(old.offset, tuple(steps[0][1] if steps else 0 for steps in axes))
        return Lazy(shape, self.term.with_linears(changed.__getitem__))


def along(axis: int, rank: int, step: int = 1, start: int = 0) -> Linear:
    return Linear(start, tuple(step if each == axis else 0 for each in range(rank)))


class Local(NamedTuple):
    """An element of another tensor, which a Store works out on the way to its own."""

    term: Term
    is_stored: bool  # if so, that tensor is one more result


class Store(NamedTuple):
    """A nest of loops over the shape of `source`, which writes to the result.

    Its `way` is "assign", or one of these, which work along the last `inner` axes:
    a reduction or a scan by its name, "argsort", or "argsort_down". "scatter_" and a way to
    update takes the elements strictly in order.
    """

    source: Lazy
    target: Term
    way: str = "assign"
    inner: int = 0
    counted: Term | None = None  # for a mean: whether the element is in its divisor
    earlier: tuple[Local, ...] = ()  # for "assign"
