"""Branches and loops as blocks of a graph. graph/ops/dynamic.py has their nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..graph.builder import Tensor, concat, stack, where
from ..graph.layouts import Shape
from ..graph.ops.dynamic import LOOP_END, LOOP_START, OPEN_IF
from ..graph.sizes import LARGEST, Requirement, Symbol, is_open, symbols_in
from .draft import USUAL_COUNT, Draft, NotStatic, draft_of, sizes_in

FEWEST_REPEATED = 4  # a loop of fewer steps is written out, so that they fuse


class Side(NamedTuple):
    results: Sequence[Tensor]
    needs: Sequence[Requirement]


def either(condition: Tensor, yes: Side, no: Side) -> list[Tensor]:
    """The results of one side. They have the same ranks and number types on both."""
    draft = draft_of(condition)
    inputs = condition.reshape(), *yes.results, *no.results
    sizes: dict[tuple[int, int], int] = {}  # a new one for each pair that differs
    types = []
    for a, b in zip(yes.results, no.results):
        for pair in zip(a.shape, b.shape):
            if pair[0] != pair[1] and pair not in sizes:
                sizes[pair] = draft.new_size("size")
        types.append((tuple(sizes.get(pair, pair[0]) for pair in zip(a.shape, b.shape)), a.dtype))
    if sizes or yes.needs or no.needs:
        attrs = dict(defines=tuple(sizes.values()), needs=(tuple(yes.needs), tuple(no.needs)))
        results = draft.apply(OPEN_IF, *inputs, types=tuple(types), **attrs)
    else:
        results = draft.apply("if", *inputs)
    return [result.declaring(like.declared) for result, like in zip(results, yes.results)]


@dataclass
class Stacked:
    """A sequence whose length depends on the data: some items, then the rows of a tensor."""

    firsts: list[Tensor]
    rows: Tensor


class Step(NamedTuple):
    """What a loop's body gives."""

    states: Sequence[Tensor]
    rows: Sequence[Tensor]
    goes_on: Tensor | None = None


Body = Callable[[Tensor, Sequence[Tensor]], Step]  # from the step's number and the states


def repeats(draft: Draft, trips: int) -> bool:
    """Whether a loop of so many steps is to be a block."""
    return is_open(trips) or (trips >= FEWEST_REPEATED and not draft.fallback.is_for_module)


def repeated(
    draft: Draft, trips: int, states: Sequence[Tensor], body: Body, begins: Tensor | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and a stack of each of the rows. Only a loop that `begins` may stop early.

    The body is read again whenever it shows that a size of a state changes from step to step.
    """
    changing: set[tuple[int, int]] = set()  # states and axes
    has_steps = draft.sizes([draft.smaller(trips, 1)]).reshape() > 0
    zero = draft.constant(0, "int64")
    while True:
        earlier = draft.own_symbols()
        shapes, defines = _with_new_sizes(draft, [x.shape for x in states], changing)
        types = ((), "int64"), *zip(shapes, (x.dtype for x in states))
        attrs = dict(types=types, defines=defines, number=draft.new_number())
        inputs = has_steps & begins.reshape() if begins else has_steps, zero, *states
        counter, *current = draft.apply(LOOP_START, *inputs, **attrs)
        start = draft.graph.nodes[-1]
        with draft.block() as needs:
            step = body(counter, [x.declaring(y.declared) for x, y in zip(current, states)])
        if (found := _changed_axes(current, step.states)) <= changing:
            break
        changing |= found
    start.attrs["needs"] = (tuple(needs),)
    inner = draft.own_symbols() - earlier
    if not inner.isdisjoint(symbols_in([row.shape for row in step.rows])):
        return _with_flat_rows(draft, trips, states, body, begins, step.rows, inner)

    may_stop = begins is not None and not (_is_true(begins) and _is_true(step.goes_on))
    shapes, defines = _with_new_sizes(draft, shapes, changing)
    count = draft.new_size("steps") if may_stop and step.rows else trips
    shapes += [(count, *row.shape) for row in step.rows]
    like = [*states, *step.rows]
    results = draft.apply(
        LOOP_END,
        step.goes_on.reshape() if may_stop and step.goes_on else draft.constant(True),
        counter,
        *step.states,
        *step.rows,
        types=tuple(zip(shapes, (x.dtype for x in like))),
        defines=defines if count == trips else (*defines, count),
        number=attrs["number"],
        trips=trips,
    )
    results = [x.declaring(y.declared) for x, y in zip(results, like)]
    return results[: len(states)], results[len(states) :]


def stepped(draft: Draft, trips: int, states: Sequence[Tensor], body: Body) -> Step:
    """The last states and the stacked rows: by a block, or for few steps, written out."""
    if not trips or repeats(draft, trips):
        return Step(*repeated(draft, trips, states, body))
    rows = []
    for number in range(trips):
        states, new, _ = body(draft.constant(number, "int64"), states)
        rows.append(new)
    return Step(states, [stack(column, 0) for column in zip(*rows)])


def row_of(x: Tensor, axis: int, counter: Tensor, is_backward: int = False) -> Tensor:
    """One step's part of a tensor that has one for each."""
    place = counter.like(x.shape[axis] - 1) - counter if is_backward else counter
    if not x.size:
        return x.builder.full(x.moveaxis(axis, 0).shape[1:], 0, x.dtype)
    return x.apply("take", place, axis=x.axis(axis), mode="fast").declaring(x.declared)


def _is_true(condition: Tensor | None) -> bool:
    return condition is None or (condition.is_constant and bool(condition.known().all()))


def most_steps(trips: Tensor | None, draft: Draft) -> int:
    if trips is None:
        return LARGEST
    return draft.measure(trips.maximum(0).minimum(LARGEST), "steps", USUAL_COUNT)


def _with_new_sizes(
    draft: Draft, shapes: Sequence[Shape], places: set[tuple[int, int]]
) -> tuple[list[Shape], tuple[int, ...]]:
    sizes = {place: draft.new_size("size") for place in sorted(places)}
    changed = [
        tuple(sizes.get((i, axis), size) for axis, size in enumerate(shape))
        for i, shape in enumerate(shapes)
    ]
    return changed, tuple(sizes.values())


def _changed_axes(before: Sequence[Tensor], after: Sequence[Tensor]) -> set[tuple[int, int]]:
    pairs = list(zip(before, after, strict=True))
    if not all(isinstance(b, Tensor) and (a.rank, a.dtype) == (b.rank, b.dtype) for a, b in pairs):
        raise NotStatic("the rank of a state changes, in steps whose number depends on the data")
    return {
        (i, axis)
        for i, (a, b) in enumerate(pairs)
        for axis in range(a.rank)
        if a.shape[axis] != b.shape[axis]
    }


def _with_flat_rows(
    draft: Draft,
    trips: int,
    states: Sequence[Tensor],
    body: Body,
    begins: Tensor | None,
    like: Sequence[Tensor],
    inner: frozenset[Symbol],
) -> tuple[list[Tensor], list[Tensor]]:
    """Where a row's shape has `inner` sizes, its flat stack and the shape of that are states."""
    count = len(states)
    varying = [i for i, row in enumerate(like) if not inner.isdisjoint(symbols_in(row.shape))]

    def carrying(counter: Tensor, carried: Sequence[Tensor]) -> Step:
        step = body(counter, carried[:count])
        more: list[Tensor] = []
        for i, flat, shape in zip(varying, carried[count::2], carried[count + 1 :: 2]):
            row = step.rows[i]
            sizes = concat([counter.reshape(1) + 1, draft.sizes(row.shape)], 0)
            # A negative size fails the call, so rows of different shapes are never stacked.
            changes = abs(shape - sizes).slice(0, 1, None).reduce("sum", [0])
            sizes = where((counter > 0) & (changes > 0), -1, sizes)
            more += concat([flat, row.reshape(row.size)], 0), sizes
        others = [row for i, row in enumerate(step.rows) if i not in varying]
        return Step([*step.states, *more], others, step.goes_on)

    firsts = list(states)
    for row in (like[i] for i in varying):
        firsts += draft.full([0], 0, row.dtype), draft.sizes([0] * (row.rank + 1))
    lasts, stacks = repeated(draft, trips, firsts, carrying, begins)
    for i, flat, shape in zip(varying, lasts[count::2], lasts[count + 1 :: 2]):
        steps, *found = sizes_in(shape)
        pairs = zip(like[i].shape, found)
        sizes = (size if inner.isdisjoint(symbols_in(size)) else last for size, last in pairs)
        stacks.insert(i, flat.reshape(steps, *sizes).declaring(like[i].declared))
    return lasts[:count], stacks
