"""Ops that make constants, or reshape, join, cut and pad tensors."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...graph.builder import Tensor, concat, where
from ...graph.ops.movement import Places
from ...graph.sizes import LARGEST, Undecided, ceil_div, equal, is_open, larger
from ..draft import draft_of, integers, is_data, sizes_in
from ..number_types import cast, type_name
from .table import NodeView, add_converters, choose, converts

Integers = Tensor | Sequence[int]

add_converters(
    {
        "Shape": lambda x, start=0, end=None: x.builder.sizes(x.shape[start:end]),
        "Size": lambda x: x.builder.sizes([x.size]).reshape(),
        "Concat": lambda *parts, axis: concat(parts, axis),
        "Transpose": lambda x, perm=None: x.transpose(*(perm or range(x.rank)[::-1])),
        "Expand": lambda x, to: x.broadcast_to(draft_of(x).broadcast_shapes(x.shape, sizes_in(to))),
    }
)


@converts("Constant")
def _constant(
    node: NodeView,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    for numbers, dtype in zip((value_float, value_floats, value_int, value_ints), "ffqq"):
        if numbers is not None:
            return node.draft.constant(numbers, dtype)
    if tensor := value or sparse_value:
        return tensor
    raise ValueError("it has no value")


@converts("ConstantOfShape")
def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    value = value or shape.builder.constant(0, "float32")
    return value.reshape().broadcast_to(sizes_in(shape)).declaring(value.declared)


@converts("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    if not (start.is_constant and limit.is_constant and delta.is_constant):
        return _open_range(start, limit, delta)
    first, end, step = (x.known().item() for x in (start, limit, delta))
    count = math.ceil(
        np.float32(end - first) / np.float32(step)
        if start.dtype == "float32"
        else (end - first) / step
    )
    return start.like(first + np.arange(max(count, 0)) * step)


def _open_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    draft = draft_of(start)
    if delta.is_constant:
        step = delta.known().item()
        distance = (limit - start if step > 0 else start - limit).reshape()
    else:
        step = delta.reshape()
        distance = where(step > 0, limit - start, start - limit).reshape()
    if start.is_float:
        steps = (distance / abs(step)).apply("ceil")
    else:
        steps = distance if abs(step) == 1 else (distance + (abs(step) - 1)) / abs(step)
    if is_data(steps):
        count = draft.measure(steps.maximum(0))
    else:
        count = integers(steps)[0] if start.is_float else ceil_div(integers(distance)[0], abs(step))
    places = draft.arange(draft.larger(count, 0)).astype(start.dtype)
    places = places if step == 1 else places * step
    return places if start.is_constant and not start.known().any() else places + start.reshape()


@converts("EyeLike")
def _eye(x: Tensor, k: int, dtype: int | None = None) -> Tensor:
    name = x.declared or x.dtype if dtype is None else type_name(dtype)
    rows, columns = map(x.builder.arange, x.shape)
    return cast(columns.equals(rows.along(0, 2) + k), name)


@converts("Reshape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    draft = draft_of(x)
    elements = draft.elements(shape)
    sizes = _measured_shape(x, elements, allowzero)
    for axis, size in enumerate(sizes):
        if is_open(size):
            draft.require_at_least(size, 0)
        if allowzero or isinstance(elements[axis], Tensor):
            continue
        if size == 0:
            sizes[axis] = x.shape[axis]
        elif is_open(size) and axis < x.rank and size != x.shape[axis]:
            # Where it comes to 0 it stands for the operand's size, which must then be 0 too.
            reason = f"{draft.label} takes {size} = 0 for the size {x.shape[axis]}"
            draft.require(equal(draft.one_if_negative(size - 1) * x.shape[axis], 0, reason))
    return x.reshape(*sizes)


def _measured_shape(x: Tensor, elements: list[Any], allowzero: int) -> list[int]:
    """Where a size is data, so is whether it is 0 for the operand's, or -1 for the rest."""
    draft = draft_of(x)
    if not any(isinstance(size, Tensor) for size in elements):
        return list(elements)
    one = draft.constant(1, "int64")
    meant = [one.like(size) for size in elements]
    for axis, own in enumerate(() if allowzero else x.shape[: len(meant)]):
        meant[axis] = where(meant[axis].equals(0), own, meant[axis])
    rest = one.like(x.size) / abs(reduce(operator.mul, meant)).maximum(1)
    if -1 not in elements:
        meant = [where(size.equals(-1), rest, size) for size in meant]
    pairs = zip(elements, meant)
    return [draft.measure(size) if isinstance(given, Tensor) else given for given, size in pairs]


@converts("Flatten")
def flatten(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*(math.prod(part) for part in (x.shape[:axis], x.shape[axis:])))


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    chosen = {x.axis(axis) for axis in integers(() if axes is None else axes)}
    if not chosen and is_open(x.shape):  # the rank would depend on them
        raise Undecided(x.size)
    chosen = chosen or {axis for axis, size in enumerate(x.shape) if size == 1}
    for axis in chosen:
        draft_of(x).require_equal(x.shape[axis], 1)
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in chosen))


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    marks = np.expand_dims(np.empty([0] * x.rank), tuple(integers(axes))).shape
    sizes = iter(x.shape)
    return x.reshape(*(mark or next(sizes) for mark in marks))


@converts("Split")
def _split(
    x: Tensor, split: Integers | None = None, *, axis: int, num_outputs: int = 0, node: NodeView
) -> list[Tensor]:
    size = x.shape[x.axis(axis)]
    count = num_outputs or len(node.outputs)
    most = ceil_div(size, count)
    draft = node.draft
    if not (sizes := sizes_in(split or ())):
        # Exporters write an even split, and the same formula for each part keeps them alike.
        if is_open(size) and not num_outputs:
            draft.require_equal(size % count, 0)
            sizes = [size // count] * count
        else:
            sizes = [draft.smaller(most, draft.larger(size - i * most, 0)) for i in range(count)]
    if is_open((size, sizes)):
        x = draft.with_shape(
            x, (*x.shape[: x.axis(axis)], sum(sizes), *x.shape[x.axis(axis) + 1 :])
        )
    return x.split(sizes, axis)


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    draft = draft_of(x)
    firsts, lasts = (draft.elements(n) if isinstance(n, Tensor) else n for n in (starts, ends))
    along = range(len(firsts)) if axes is None else integers(axes)
    strides = draft.elements(steps) if isinstance(steps, Tensor) else [1] * len(firsts)
    for axis, *cut in zip(along, firsts, lasts, strides, strict=True):
        start: Any = cut[0]
        end: Any = cut[1]
        step: Any = cut[2]
        if any(isinstance(n, Tensor) for n in cut) or is_open(step):
            x = _slice_by_data(x, x.axis(axis), start, end, step)
        else:  # going backward, ONNX starts at the first element where Python would give nothing
            x = x.slice(
                x.axis(axis), start if step > 0 else larger(start, -x.shape[axis]), end, step
            )
    return x


def _slice_by_data(x: Tensor, axis: int, start: Any, end: Any, step: Any) -> Tensor:
    draft = draft_of(x)
    size = draft.constant(0, "int64").like(x.shape[axis])
    first, last, stride = map(size.like, (start, end, step))
    stride = stride.clip(-LARGEST, LARGEST)
    back = (stride < 0).astype("int64")
    first, last = (where(n < 0, n + size, n) for n in (first, last))
    first = first.maximum(0).minimum(size - back)
    last = last.maximum(-back).minimum(size - back)
    distance = where(stride < 0, first - last, last - first).maximum(0)
    count = draft.measure((distance + abs(stride) - 1) / abs(stride))
    if (start, step) == (0, 1):
        draft.require_at_least(x.shape[axis], count)
        return x.cut(axis, Places(0, count))
    return x.apply("take", draft.arange(count) * stride + first, axis=axis, mode="fast")


@converts("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(sizes_in(repeats), x.shape, strict=True))
    own = [n for count, size in pairs for n in (1, size)[count == 1 :]]
    copies = [n for count, size in pairs for n in (count, size)[count == 1 :]]
    return x.reshape(*own).broadcast_to(copies).reshape(*map(math.prod, pairs))


@converts("Pad")
def _pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    choose("mode", mode, dict.fromkeys(("constant", "reflect", "edge", "wrap")))
    numbers = _widths(pads) if isinstance(pads, Tensor) else integers(pads)
    along = range(x.rank) if axes is None else integers(axes)
    if len(numbers) != 2 * len(along):
        raise ValueError(f"it has {len(numbers)} pads for {len(along)} axes")
    given = dict(zip(map(x.axis, along), zip(numbers, numbers[len(along) :])))
    widths = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        fill = x.like(0 if value is None else value)
        fill = fill.reshape() if fill.size else x.like(0)
        if fill.array is not None and x.is_float and np.isfinite(fill.array):
            return x.pad(widths, fill.array.item())
        return where(x.builder.full(x.shape, True, "bool").pad(widths), x.pad(widths), fill)
    for axis, (before, after) in enumerate(widths):
        if is_open((x.shape[axis], before, after)):
            x = _padded_from_itself(x, axis, before, after, mode) if before or after else x
        elif before or after:
            kept = np.arange(x.shape[axis])[max(-before, 0) : x.shape[axis] + min(after, 0)]
            x = x.take(np.pad(kept, (max(before, 0), max(after, 0)), mode), axis)  # type: ignore
    return x


def _widths(pads: Tensor) -> list[int]:
    draft = draft_of(pads)
    return [
        draft.measure(n.maximum(0), "pad", 1) - draft.measure((-n).maximum(0), "crop", 0)
        if isinstance(n, Tensor)
        else n
        for n in draft.elements(pads)
    ]


def _padded_from_itself(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Along an axis whose size or padding is open."""
    draft = draft_of(x)
    x = x.slice(axis, draft.larger(-before, 0), x.shape[axis] + draft.smaller(after, 0))
    size = x.shape[axis]
    draft.require_at_least(size, 1)
    before = draft.larger(before, 0)
    places = draft.arange(before + size + draft.larger(after, 0)) - before
    if mode == "edge":
        places = places.clip(0, size - 1)
    elif mode == "wrap":
        places = places % size
    else:
        turned = places % larger(2 * size - 2, 1)
        places = turned.minimum(2 * size - 2 - turned).maximum(0)
    return x.apply("take", places, axis=axis, mode="fast")


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    n, channels, h, w = x.shape
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.resized(1, 2, blocksize, blocksize, -1).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.resized(1, 2, -1, blocksize, blocksize).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, channels // blocksize**2, h * blocksize, w * blocksize)


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    x = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    return x.transpose(*order).resized(1, 4, -1)


@converts("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonals = x.builder.arange(columns) - x.builder.arange(rows).along(0, 2)
    first = diagonals.like(k or 0).reshape()
    return where(diagonals >= first if upper else diagonals <= first, x, 0)
