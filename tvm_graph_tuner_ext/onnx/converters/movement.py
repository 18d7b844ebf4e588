"""Ops that make constants, or reshape, join, cut and pad tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.builder import Tensor, concat, where
from ..draft import integers
from ..number_types import cast, type_name
from .table import NodeView, add_converters, choose, converts

Integers = Tensor | Sequence[int]

add_converters(
    {
        "Shape": lambda x, start=0, end=None: x.builder.constant(x.shape[start:end], "int64"),
        "Size": lambda x: x.builder.constant(x.size, "int64"),
        "Concat": lambda *parts, axis: concat(parts, axis),
        "Transpose": lambda x, perm=None: x.transpose(*(perm or range(x.rank)[::-1])),
        "Expand": lambda x, to: x.broadcast_to(np.broadcast_shapes(x.shape, tuple(integers(to)))),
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
    return value.reshape().broadcast_to(integers(shape)).declaring(value.declared)


@converts("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, end, step = (x.known().item() for x in (start, limit, delta))
    count = math.ceil(
        np.float32(end - first) / np.float32(step)
        if start.dtype == "float32"
        else (end - first) / step
    )
    return start.like(first + np.arange(max(count, 0)) * step)


@converts("EyeLike")
def _eye(x: Tensor, k: int, dtype: int | None = None) -> Tensor:
    name = x.declared or x.dtype if dtype is None else type_name(dtype)
    return cast(x.builder.constant(np.eye(x.shape[0], x.shape[1], k)), name)


@converts("Reshape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape(*(n if n or allowzero else x.shape[i] for i, n in enumerate(integers(shape))))


@converts("Flatten")
def flatten(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*(int(np.prod(part)) for part in (x.shape[:axis], x.shape[axis:])))


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    chosen = None if axes is None else tuple(integers(axes)) or None
    return x.reshape(*np.broadcast_to(0, x.shape).squeeze(chosen).shape)


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    return x.reshape(*np.expand_dims(np.broadcast_to(0, x.shape), tuple(integers(axes))).shape)


@converts("Split")
def _split(
    x: Tensor, split: Integers | None = None, *, axis: int, num_outputs: int = 0, node: NodeView
) -> list[Tensor]:
    size = x.shape[x.axis(axis)]
    count = num_outputs or len(node.outputs)
    most = -(-size // count)
    even = [min(most, max(size - i * most, 0)) for i in range(count)]
    return x.split(integers(split or ()) or even, axis)


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts = integers(starts)
    along = range(len(firsts)) if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    for axis, start, end, step in zip(along, firsts, integers(ends), strides, strict=True):
        # Going backward, ONNX starts at the first element where Python would give nothing.
        x = x.slice(x.axis(axis), max(start, -x.shape[axis]), end, step)
    return x


@converts("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(integers(repeats), x.shape, strict=True))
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
    numbers = integers(pads)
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
        return where(x.builder.constant(np.ones(x.shape, bool)).pad(widths), x.pad(widths), fill)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            kept = np.arange(x.shape[axis])[max(-before, 0) : x.shape[axis] + min(after, 0)]
            x = x.take(np.pad(kept, (max(before, 0), max(after, 0)), mode), axis)  # type: ignore
    return x


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    n, _, h, w = x.shape
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.resized(1, 2, blocksize, blocksize, -1).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.resized(1, 2, -1, blocksize, blocksize).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, -1, h * blocksize, w * blocksize)


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    x = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    return x.transpose(*order).resized(1, 4, -1)


@converts("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonals = x.builder.constant(np.arange(columns) - np.arange(rows)[:, None], "int64")
    first = diagonals.like(k or 0).reshape()
    return where(diagonals >= first if upper else diagonals <= first, x, 0)
