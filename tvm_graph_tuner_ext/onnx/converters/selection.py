"""Ops that select some elements, so that the size of their results depends on the data."""

import math
from collections.abc import Sequence

import numpy as np

from ...graph.builder import Tensor, concat, stack
from ...graph.ops.dynamic import SELECTED, SUPPRESSION, SUPPRESSION_SCRATCH
from ...graph.ops.movement import Places
from ...graph.sizes import LARGEST
from ..blocks import Step, row_of, stepped
from ..draft import USUAL_COUNT, draft_of, integers, is_data
from .table import converts


def _counted(listing: Tensor, start: int, word: str, usual: int = USUAL_COUNT) -> Tensor:
    """The part of a vector that begins at `start`, and whose length is its first number."""
    count = draft_of(listing).measure(listing.slice(0, 0, 1), word, usual)
    return listing.cut(0, Places(start, count))


def true_places(flags: Tensor, usual: int = USUAL_COUNT) -> Tensor:
    flags = flags.reshape(flags.size)
    if flags.is_constant:
        return flags.builder.constant(np.flatnonzero(flags.known()), "int64")
    return _counted(flags.apply(SELECTED), 1, "found", usual)


def _coordinates(places: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Along each axis, of places in the flattened tensor."""
    draft = draft_of(places)
    found = []
    for size in reversed(shape[1:]):
        size = draft.larger(size, 1)
        found.append(places % size)
        places = places if size == 1 else places / size
    return [places, *reversed(found)]


@converts("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return stack(_coordinates(true_places(x.astype("bool")), x.shape), 0)


@converts("Compress")
def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    if axis is None:
        x = x.reshape(x.size)
    return x.take(true_places(condition.slice(0, 0, x.shape[axis or 0])), axis or 0)


def _order_of_rows(rows: Tensor) -> Tensor:
    """Equal rows keep their order, so it sorts by each column in turn, from the last."""
    draft = draft_of(rows)
    count, columns = rows.shape
    if not rows.is_float:
        is_huge = rows.dtype == "uint64"
        rows = rows.astype("int64")
        rows = rows.apply("bitwise_xor", rows.like(-(2**63))) if is_huge else rows

    def by_column(column: Tensor, states: Sequence[Tensor]) -> Step:
        (order,) = states
        keys = _at(row_of(rows, 1, column, is_backward=True), order)
        return Step([_at(order, keys.apply("argsort"))], [])

    return stepped(draft, columns, [draft.arange(count)], by_column).states[0]


def _at(x: Tensor, places: Tensor) -> Tensor:
    return x.apply("take", places, axis=0, mode="fast")


@converts("Unique")
def _unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    draft = draft_of(x)
    if axis is None:
        x = x.reshape(x.size)
    items = x.moveaxis(axis or 0, 0)
    total = items.shape[0]
    rows = items.reshape(total, math.prod(items.shape[1:]))
    order = _order_of_rows(rows)
    places = draft.arange(total)
    ranked = _at(rows, order)
    changes = (~ranked.equals(_at(ranked, (places - 1).maximum(0)))).astype("int64")
    is_first = (changes.reduce("sum", [1], False) > 0) | places.equals(0)
    starts = true_places(is_first)
    count = starts.size
    firsts = _at(order, starts)
    ends = concat([starts, draft.sizes([total])], 0).cut(0, Places(1, count))
    counts = ends - starts
    groups = _at(is_first.astype("int64").apply("cumsum") - 1, order.apply("argsort"))
    if not sorted:
        by_place = firsts.apply("argsort")
        firsts = _at(firsts, by_place)
        counts = _at(counts, by_place)
        groups = _at(by_place.apply("argsort"), groups)
    return [_at(items, firsts).moveaxis(0, axis or 0), firsts, groups, counts]


@converts("NonMaxSuppression")
def _suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    draft = draft_of(scores)
    images, _, count = scores.shape
    boxes = draft.with_shape(boxes, (images, count, 4))

    def number(given: Tensor | None, otherwise: float, dtype: str) -> Tensor:
        return (given.reshape() if given and given.size else draft.constant(otherwise)).astype(
            dtype
        )

    limit = number(limit, 0, "int64")
    most = count if is_data(limit) else draft.smaller(count, integers(limit.clip(0, LARGEST))[0])
    if not scores.size or not most:
        return draft.full((0, 3), 0, "int64")
    # With no threshold for the scores, the kernel is given NaN.
    thresholds = number(overlap, 0, "float32"), number(least, math.nan, "float32")
    inputs = boxes.astype("float32"), scores.astype("float32"), limit, *thresholds
    (listing,) = draft.apply(SUPPRESSION, *inputs, most=most, is_centred=bool(center_point_box))
    places = _counted(listing, 1 + SUPPRESSION_SCRATCH * count, "kept")
    return stack(_coordinates(places, scores.shape), 1)


@converts("AllClassNMS")
def _suppression_of_tvm(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """TVM's own name for it, with other defaults."""
    thresholds = overlap or scores.like(0.5), least or scores.like(0)
    return _suppression(boxes, scores, limit, *thresholds, center_point_box=center_point_box)
