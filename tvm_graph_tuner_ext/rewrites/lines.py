"""Sorts, scans and scatters, in each TVM's spellings, as ops on a batch of matrices."""

import math

import numpy as np

from ..graph.builder import Tensor, concat, where
from ..graph.layouts import Shape, are_neighbours, as_batch
from ..graph.ops.composites import SCATTER, TOP
from ..graph.ops.movement import Places
from ..graph.ops.reductions import reduced_axes
from ..graph.sizes import is_open
from ..graph.strided import Strided, repeats
from ..graph.workloads import NUMBERS, SCANS, SCATTERS
from .patterns import Call
from .rewriter import Operation, Rewriter, Table
from .shapes import WORTH_A_KERNEL
from .views import views_of


def _is_worth_it(node: Operation, least: int = WORTH_A_KERNEL) -> bool:
    sizes = [x.size for x in node.inputs + node.outputs]
    if is_open(sizes):  # these kernels take no open sizes
        return False
    return node.inputs[0].dtype in NUMBERS and 0 not in sizes and max(sizes) >= least


def _scan(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """Give a scan an axis, the number type of its result, and each element in its own sum."""
    attrs = node.attrs
    if (node.spec and attrs["axis"] is not None) or node.result.size < WORTH_A_KERNEL:
        return None
    batch, length, columns = as_batch(node.shape, [attrs["axis"] or 0])
    x = x.astype(node.result.dtype).reshape(batch, length, columns)
    if attrs.get("exclusive"):
        first = x.like(np.full((batch, 1, columns), 1 if node.op == "cumprod" else 0))
        x = concat([first, x], 1).slice(1, 0, length)
    return x.apply(node.op, name=node.name, axis=1).reshape(*node.shape)


def _top(node: Operation, lines: Shape, count: int, largest: bool, dtype: str) -> Tensor:
    dtype = dtype if dtype == "int32" else "int64"
    x = node.inputs[0].reshape(*lines)
    return x.apply(TOP, name=node.name, count=count, largest=largest, dtype=dtype)


def _sorted(r: Rewriter, node: Operation, x: Tensor) -> list[Tensor] | None:
    """Relay's and Relax's argsort, sort and topk."""
    attrs = node.attrs
    if not _is_worth_it(node, least=1):  # TVM's own sort is in its runtime
        return None
    largest = attrs.get("largest") or attrs.get("descending") or not attrs.get("is_ascend", True)
    gives = attrs.get("ret_type", "values" if node.op == "sort" else "indices")
    batch, length, columns = lines = as_batch(x.shape, [attrs["axis"]])
    dtype = node.outputs[-1].dtype
    places = _top(node, lines, node.shape[attrs["axis"]], bool(largest), dtype)
    starts = np.add.outer(np.arange(batch)[:, None] * (length * columns), np.arange(columns))
    offsets = places.astype("int64") * columns + starts
    values = x.reshape(-1).apply("take", offsets, mode="fast")
    results = {"values": values, "indices": places.astype(dtype)}
    return [y.reshape(*node.shape) for name, y in results.items() if gives in (name, "both")]


def _extreme(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """Relay's and Relax's argmax and argmin."""
    attrs = node.attrs
    listed = [attrs["axis"]] if isinstance(attrs["axis"], int) else attrs["axis"]
    axes = reduced_axes(x.rank, listed, attrs.get("exclude", False))
    if not (_is_worth_it(node) and are_neighbours(axes)) or attrs.get("select_last_index"):
        return None
    places = _top(node, as_batch(x.shape, axes), 1, node.op == "argmax", node.result.dtype)
    return places.astype(node.result.dtype).reshape(*node.shape)


def _fewer(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """Only the places that are read need be found."""
    places = r.unshaped(x)
    source = r.source(places)
    if not source or source.op != TOP or not r.is_private(x) or not r.is_private(places):
        return None
    count = node.result.size // (places.shape[0] * places.shape[2])
    first = Strided.whole(places.size).sliced(places.shape, 1, Places(0, count))
    if not count or is_open(count) or not first or (places, first) not in views_of(r, node.result):
        return None
    attrs = source.attrs | {"count": count}
    return source.inputs[0].apply(TOP, name=source.name, **attrs).reshape(*node.shape)


def _fills_rows(r: Rewriter, indices: Tensor, lines: Shape) -> bool:
    """Whether the indices are the same all along each row."""
    if (array := r.array(indices)) is not None:
        return not np.ptp(array.reshape(lines), 2).any()
    source = r.source(r.unshaped(indices))
    if source and source.op == "take" and source.inputs[0].rank == 1:
        indices = source.inputs[1]  # as when they were brought within the axis
    loops = (view.axes(lines) for _, view in views_of(r, indices))
    return any(axes and repeats(axes[2]) for axes in loops)


def _scatter(
    r: Rewriter, node: Operation, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor | None:
    way = node.attrs["reduction"]
    if not _is_worth_it(node) or way not in SCATTERS or indices.shape != updates.shape:
        return None
    axis = x.axis(node.attrs["axis"])
    if x.shape[:axis] + x.shape[axis + 1 :] != updates.shape[:axis] + updates.shape[axis + 1 :]:
        return None
    lines = as_batch(updates.shape, [axis])
    places = indices.reshape(*lines)
    if lines[2] > 1 and _fills_rows(r, indices, lines):
        places = places.slice(2, 0, 1)
    data = x.reshape(*as_batch(x.shape, [axis]))
    y = data.apply(
        SCATTER, places.astype("int64"), updates.reshape(*lines), name=node.name, way=way
    )
    return y.reshape(*x.shape)


def _scatter_nd(
    r: Rewriter, node: Operation, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor | None:
    """Relay's indices begin with the axis of their coordinates, and Relax's end with it."""
    way, axis = (node.attrs["mode"], 0) if "mode" in node.attrs else (node.attrs["reduction"], -1)
    if not _is_worth_it(node) or way not in SCATTERS or not indices.rank:
        return None
    depth = indices.shape[axis]
    count = indices.size // depth
    rows = math.prod(x.shape[:depth])
    length = math.prod(x.shape[depth:])
    if updates.size != count * length:
        return None
    indices = indices.astype("int64")
    sizes = indices.like(x.shape[:depth]).along(axis, indices.rank)
    strides = indices.like(rows // np.cumprod(x.shape[:depth])).along(axis, indices.rank)
    # A coordinate that is outside its axis gives a row that is outside the matrix.
    wraps = indices.apply("floor_divide", sizes)
    is_inside = wraps.equals(wraps.maximum(-1).minimum(0))
    offsets = where(is_inside, indices % sizes * strides, rows)
    places = offsets.apply("sum", axis=(axis,)).reshape(1, count, 1)
    updates = updates.reshape(1, count, length)
    y = x.reshape(1, rows, length).apply(SCATTER, places, updates, name=node.name, way=way)
    return y.reshape(*x.shape)


def _known_places(r: Rewriter, node: Operation, x: Tensor, indices: Tensor) -> Tensor | None:
    """Constant indices are wrapped once, where TVM would divide for each element in each run."""
    array = r.array(indices)
    axis = node.attrs["axis"]
    if array is None or not array.ndim or axis is None or not node.spec:
        return None
    if node.attrs["mode"] != "wrap" or not _is_worth_it(node) or array.dtype.kind != "i":
        return None
    places = array.reshape(indices.shape).astype("int64") % x.shape[axis]
    return x.apply("take", r.constant(places), name=node.name, axis=axis, mode="fast")


TABLE: Table = [
    (Call(" ".join(SCANS), "x"), _scan),
    (Call("argsort sort topk", "x"), _sorted),
    (Call("argmax argmin", "x"), _extreme),
    (Call("strided_slice", "x"), _fewer),
    (Call("scatter_elements", "x", "indices", "updates"), _scatter),
    (Call("scatter_nd", "x", "indices", "updates"), _scatter_nd),
    (Call("take", "x", "indices"), _known_places),
]
