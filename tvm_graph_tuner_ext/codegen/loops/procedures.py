"""The ops that are no nest of loops. runtime/procedures.h has a function for each."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...graph.ops.dynamic import CACHE_SLIDE, CACHE_UPDATE, SELECTED, SUPPRESSION
from ...graph.ops.spec import Attrs, TensorType
from .source import Function

Types = Sequence[TensorType]  # of the inputs, then of the result


def _call(name: str, sizes: Sequence[int], work: int = 0) -> Function:
    return Function(f"  {name}(tensors, sizes, part, parts);", tuple(sizes), work)


def _selected(types: Types, attrs: Attrs) -> Function:
    return _call("select_true", [math.prod(types[0].shape)])


def _suppression(types: Types, attrs: Attrs) -> Function:
    return _call("suppress_boxes", [*types[1].shape, attrs["most"], int(attrs["is_centred"])])


def _cache_update(types: Types, attrs: Attrs) -> Function:
    old, new, _, result = types
    batch, heads, length, width = result.shape
    row_bytes = width * np.dtype(result.dtype).itemsize
    sizes = batch, heads, old.shape[2], new.shape[2], length, row_bytes, int(attrs["clears"])
    return _call("update_cache", sizes, math.prod(result.shape))


def _cache_slide(types: Types, attrs: Attrs) -> Function:
    old, new, *_ = types
    row_bytes = old.shape[3] * np.dtype(old.dtype).itemsize
    return _call("slide_cache", (*old.shape[:3], new.shape[2], row_bytes), math.prod(old.shape))


def sort_of(types: Types, attrs: Attrs, wanted: int | None) -> Function | None:
    """An argsort along rows of floats, of which only so many places may be `wanted`."""
    (shape, dtype), result = types
    if (dtype, result.dtype) != ("float32", "int64") or math.prod(shape[attrs["axis"] :][1:]) != 1:
        return None
    length = shape[attrs["axis"]]
    sizes = math.prod(shape[: attrs["axis"]]), length, length if wanted is None else wanted
    return _call("sort_floats", [*sizes, int(not attrs["is_ascend"])], 8 * math.prod(shape))


PROCEDURES: dict[str, Callable[[Types, Attrs], Function]] = {
    SELECTED: _selected,
    SUPPRESSION: _suppression,
    CACHE_UPDATE: _cache_update,
    CACHE_SLIDE: _cache_slide,
}
