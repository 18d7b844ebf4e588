"""Gathers, scatters and sorts. Every index is brought within its axis before it is used."""

import math
from collections.abc import Sequence

from ...graph.builder import Tensor, where
from ...graph.ops.dynamic import CACHE_UPDATE
from ...graph.sizes import at_least, equal
from ..draft import draft_of, sizes_in
from .table import NodeView, choose, converts


def wrapped(indices: Tensor, size: int) -> Tensor:
    """Wrap negative indices by a lookup, which a library checks and a plan reads a range from."""
    return indices.builder.arange(size).take(indices, 0)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@converts("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.take(indices, axis)


def _element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in the flattened `x` each index points."""
    axis = x.axis(axis)
    strides = _strides(x.shape)
    others = indices.builder.constant(0, "int64")
    for i, (size, most) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if i != axis:
            reason = f"indices of shape {indices.shape} do not fit in {x.shape}"
            draft_of(x).require(at_least(most, size, reason))
            others += (x.builder.arange(size) * strides[i]).along(i, x.rank)
    return wrapped(indices, x.shape[axis]) * strides[axis] + others


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.reshape(-1).take(_element_offsets(x, indices, axis), 0)


def _row_numbers(sizes: Sequence[int], indices: Tensor) -> Tensor:
    """The last axis of `indices` holds places in a tensor of `sizes`. Gives them flattened."""
    total = indices.builder.full(indices.shape[:-1], 0, "int64")
    columns = indices.unstack(-1) if sizes else []
    for column, size, stride in zip(columns, sizes, _strides(sizes)):
        total += wrapped(column, size) * stride
    return total


@converts("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = x.shape[:batch_dims]
    end = batch_dims + indices.shape[-1]
    if end > x.rank:
        raise ValueError(f"indices of shape {indices.shape} do not suit {x.shape}")
    indices = draft_of(x).with_shape(indices, (*batch, *indices.shape[batch_dims:]))
    rows = _row_numbers(x.shape[batch_dims:end], indices)
    each = math.prod(x.shape[batch_dims:end])
    firsts = x.builder.arange(math.prod(batch)) * each
    firsts = firsts.reshape(*batch, *(1,) * (rows.rank - batch_dims))
    return x.resized(0, end, math.prod(x.shape[:end])).take(rows + firsts, 0)


def _scatter_along(x: Tensor, places: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """`places` lie within the axis and broadcast to the updates. Later updates prevail."""
    ways = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}
    way = choose("reduction", reduction, ways)
    if not updates.size:
        return x
    working = "int32" if x.dtype == "bool" else x.dtype
    inputs = places.broadcast_to(updates.shape), updates.astype(working)
    result = x.astype(working).apply("scatter_elements", *inputs, axis=axis, reduction=way)
    return result.astype(x.dtype)


def scatter(
    x: Tensor, offsets: Tensor, updates: Tensor, reduction: str = "none", length: int = 1
) -> Tensor:
    """`offsets` count rows of `length` elements, and lie within `x`."""
    reason = f"it has {updates.size} updates for {offsets.size * length} places"
    draft_of(x).require(equal(offsets.size * length, updates.size, reason))
    if not updates.size:
        return x
    rows = x.reshape(-1, length)
    new = updates.reshape(offsets.size, length)
    return _scatter_along(rows, offsets.reshape(-1, 1), new, 0, reduction).reshape(*x.shape)


def _spans(x: Tensor, updates: Tensor, axis: int) -> bool:
    """Whether the updates are as large as `x` in all the other axes."""
    own, new = ((*y.shape[:axis], *y.shape[axis + 1 :]) for y in (x, updates))
    return x.rank == updates.rank and own == new


@converts("Scatter ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none"
) -> Tensor:
    if _spans(x, updates, axis := x.axis(axis)) and indices.shape == updates.shape:
        return _scatter_along(x, wrapped(indices, x.shape[axis]), updates, axis, reduction)
    return scatter(x, _element_offsets(x, indices, axis), updates, reduction)


@converts("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = _row_numbers(x.shape[:depth], indices)
    return scatter(x, rows, updates, reduction, math.prod(x.shape[depth:]))


def updated_cache(
    old: Tensor, new: Tensor, starts: Tensor, length: int, clears: bool = False
) -> Tensor:
    """A cache of batch, heads, positions and features, with the new positions at their `starts`."""
    draft = draft_of(old)
    batch, heads, added, width = new.shape
    old = draft.with_shape(old, (batch, heads, old.shape[2], width)) if clears else old
    draft.require_at_least(length, added)
    room = draft.smaller(length - added, old.shape[2]) + 1
    starts = draft.with_shape(starts.reshape(starts.size), [batch]).astype("int64")
    starts = wrapped(where(starts < 0, room, starts), room)
    return old.apply(CACHE_UPDATE, new, starts, length=length, clears=clears)


@converts("TensorScatter")
def _update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    is_circular = choose("mode", mode, {"linear": False, "circular": True})
    if not _spans(cache, update, axis := cache.axis(axis)):
        raise ValueError(f"an update of shape {update.shape} does not suit {cache.shape}")
    if (
        (cache.rank, axis) == (4, 2)
        and not is_circular
        and not draft_of(cache).fallback.is_for_module
    ):
        firsts = starts or cache.builder.full(cache.shape[:1], 0, "int64")
        return updated_cache(cache, update, firsts, cache.shape[2])
    first = cache.builder.constant(0, "int64") if starts is None else starts.along(0, cache.rank)
    places = first + cache.builder.arange(update.shape[axis]).along(axis, cache.rank)
    places = places % cache.shape[axis] if is_circular else wrapped(places, cache.shape[axis])
    return _scatter_along(cache, places, update, axis, "none")


@converts("OneHot")
def _one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, node: NodeView
) -> Tensor:
    (count,) = sizes_in(depth)
    axis = axis % (indices.rank + 1)
    indices = indices.astype("int64").resized(axis, axis, 1)
    if node.opset > 10:
        indices = where(indices < 0, indices + count, indices)
    off, on = values.unstack(0)
    return where(indices.equals(indices.builder.arange(count).along(axis, indices.rank)), on, off)


@converts("ReverseSequence")
def reverse_sequences(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    steps = x.builder.arange(x.shape[time_axis]).astype(lengths.dtype).along(time_axis, x.rank)
    ends = lengths.along(batch_axis, x.rank)
    places = where(steps < ends, ends - 1 - steps, steps)
    return gather_elements(x, places.broadcast_to(x.shape), time_axis)


@converts("TopK")
def _top_k(
    x: Tensor, k: Tensor | int, axis: int, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """Sorted results are right whether or not they were asked for."""
    (count,) = sizes_in(k)
    axis = x.axis(axis)
    reason = f"it takes {count} of {x.shape[axis]} elements"
    draft_of(x).require(at_least(count, 0, reason))
    draft_of(x).require(at_least(x.shape[axis], count, reason))
    keys = x if x.is_float else x.astype("int64")
    if x.dtype == "uint64":
        keys = keys.apply("bitwise_xor", keys.like(-(2**63)))  # so that the order is kept
    indices = keys.apply("argsort", axis=axis, is_ascend=not largest).slice(axis, 0, count)
    return [gather_elements(x, indices, axis), indices]
