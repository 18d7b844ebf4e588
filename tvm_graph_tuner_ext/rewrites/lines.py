"""Sorts, scans and scatters, in each TVM's spellings, as ops on the lines of a stack."""

import math

import numpy as np

from ..graph.graph import Node
from ..graph.layouts import Shape, as_stack
from ..graph.ops.composites import SCATTER, TOP
from ..graph.ops.reductions import reduced_axes
from ..graph.strided import Strided, repeats
from ..graph.workloads import NUMBERS, SCANS, SCATTERS
from .patterns import Call
from .rewriter import Rewriter, Table
from .shapes import WORTH_A_KERNEL
from .views import views_of


def _is_worth_it(r: Rewriter, node: Node, least: int = WORTH_A_KERNEL) -> bool:
    x, sizes = node.inputs[0], [math.prod(r.shape(v)) for v in node.inputs + node.outputs]
    return r.dtype(x) in NUMBERS and 0 not in sizes and max(sizes) >= least


def _scan(r: Rewriter, node: Node, x: int) -> int | None:
    """With an axis, in the number type of its result, and with each element in its own sum."""
    attrs, shape, dtype = node.attrs, r.shape(node), r.dtype(node.outputs[0])
    if (node.spec and attrs["axis"] is not None) or math.prod(shape) < WORTH_A_KERNEL:
        return None
    stack = as_stack(shape, [attrs["axis"] or 0])
    x = r.reshape(r.cast(x, dtype), stack)
    if attrs.get("exclusive"):
        first = r.graph.add_array(np.full((stack[0], 1, stack[2]), node.op == "cumprod", dtype))
        x = _first_rows(r, r.make("concatenate", first, x, axis=1), stack[1])
    return r.reshape(r.make(node.op, x, name=node.name, axis=1), shape)


def _first_rows(r: Rewriter, stack: int, count: int, axis: int = 1) -> int:
    return r.make("strided_slice", stack, begin=(0,), end=(count,), strides=(1,), axes=(axis,))


def _top(r: Rewriter, node: Node, stack: Shape, count: int, largest: bool, dtype: str) -> int:
    attrs = dict(count=count, largest=largest, dtype=dtype if dtype == "int32" else "int64")
    return r.make(TOP, r.reshape(node.inputs[0], stack), name=node.name, **attrs)


def _sorted(r: Rewriter, node: Node, x: int) -> list[int] | None:
    """Relay's and Relax's argsort, sort and topk."""
    attrs, shape = node.attrs, r.shape(node)
    if not _is_worth_it(r, node, least=1):  # TVM's own sort is in its runtime
        return None
    largest = attrs.get("largest") or attrs.get("descending") or not attrs.get("is_ascend", True)
    gives = attrs.get("ret_type", "values" if node.op == "sort" else "indices")
    batch, length, columns = stack = as_stack(r.shape(x), [attrs["axis"]])
    dtype = r.dtype(node.outputs[-1])
    places = _top(r, node, stack, shape[attrs["axis"]], bool(largest), dtype)
    starts = np.add.outer(np.arange(batch)[:, None] * (length * columns), np.arange(columns))
    offsets = r.make("multiply", r.cast(places, "int64"), r.graph.add_array(np.array(columns)))
    offsets = r.make("add", offsets, r.graph.add_array(starts))
    values = r.make("take", r.reshape(x, (math.prod(stack),)), offsets, mode="fast")
    results = {"values": values, "indices": r.cast(places, dtype)}
    return [r.reshape(value, shape) for name, value in results.items() if gives in (name, "both")]


def _extreme(r: Rewriter, node: Node, x: int) -> int | None:
    """Relay's and Relax's argmax and argmin."""
    attrs, dtype = node.attrs, r.dtype(node.outputs[0])
    listed = [attrs["axis"]] if isinstance(attrs["axis"], int) else attrs["axis"]
    axes = reduced_axes(len(r.shape(x)), listed, attrs.get("exclude", False))
    are_neighbours = bool(axes) and axes[-1] - axes[0] + 1 == len(axes)
    if not (_is_worth_it(r, node) and are_neighbours) or attrs.get("select_last_index"):
        return None
    places = _top(r, node, as_stack(r.shape(x), axes), 1, node.op == "argmax", dtype)
    return r.reshape(r.cast(places, dtype), r.shape(node))


def _fewer(r: Rewriter, node: Node, x: int) -> int | None:
    """Only the places that are read need be found."""
    source = r.producer(places := r.unshaped(x))
    if not source or source.op != TOP or not r.is_private(x) or not r.is_private(places):
        return None
    stack = r.shape(places)
    count = math.prod(r.shape(node)) // (stack[0] * stack[2])
    first = Strided.whole(math.prod(stack)).sliced(stack, 1, range(count))
    if not count or not first or (places, first) not in views_of(r, node.outputs[0]):
        return None
    attrs = source.node.attrs | {"count": count}
    return r.reshape(r.make(TOP, *source.operands, name=source.node.name, **attrs), r.shape(node))


def _fills_rows(r: Rewriter, indices: int, stack: Shape) -> bool:
    """Whether the indices are the same all along each row."""
    if (array := r.array(indices)) is not None:
        return not np.ptp(array.reshape(stack), 2).any()
    source = r.producer(r.unshaped(indices))
    if source and source.op == "take" and len(r.shape(source.operands[0])) == 1:
        indices = source.operands[1]  # as when they were brought within the axis
    loops = (view.axes(stack) for _, view in views_of(r, indices))
    return any(axes and repeats(axes[2]) for axes in loops)


def _scatter(r: Rewriter, node: Node, x: int, indices: int, updates: int) -> int | None:
    axes, way = [node.attrs["axis"]], node.attrs["reduction"]
    if not _is_worth_it(r, node) or way not in SCATTERS or r.shape(indices) != r.shape(updates):
        return None
    axis, shape, given = axes[0] % len(r.shape(x)), r.shape(x), r.shape(updates)
    if shape[:axis] + shape[axis + 1 :] != given[:axis] + given[axis + 1 :]:
        return None
    stack = as_stack(given, axes)
    places = r.reshape(indices, stack)
    if stack[2] > 1 and _fills_rows(r, indices, stack):
        places = _first_rows(r, places, 1, axis=2)
    inputs = r.reshape(x, as_stack(shape, axes)), r.cast(places, "int64"), r.reshape(updates, stack)
    return r.reshape(r.make(SCATTER, *inputs, name=node.name, way=way), shape)


def _scatter_nd(r: Rewriter, node: Node, x: int, indices: int, updates: int) -> int | None:
    """Relay's indices begin with the axis of their coordinates, and Relax's end with it."""
    way, axis = (node.attrs["mode"], 0) if "mode" in node.attrs else (node.attrs["reduction"], -1)
    if not _is_worth_it(r, node) or way not in SCATTERS or not r.shape(indices):
        return None
    shape, depth = r.shape(x), r.shape(indices)[axis]
    count, length = math.prod(r.shape(indices)) // depth, math.prod(shape[depth:])
    if math.prod(r.shape(updates)) != count * length:
        return None
    sizes, indices = np.array(shape[:depth]), r.cast(indices, "int64")
    strides = math.prod(shape[:depth]) // np.cumprod(sizes)
    sizes_, strides_ = (
        r.along(r.graph.add_array(array), axis, len(r.shape(indices))) for array in (sizes, strides)
    )
    # A coordinate that is outside its axis gives a row that is outside the stack.
    within = r.make("floor_mod", indices, sizes_)
    turns = r.make("floor_divide", indices, sizes_)
    is_inside = r.make(
        "equal",
        turns,
        r.make("minimum", r.make("maximum", turns, r.scalar(-1, turns)), r.scalar(0, turns)),
    )
    outside = r.scalar(math.prod(shape[:depth]), indices)
    offsets = r.make("where", is_inside, r.make("multiply", within, strides_), outside)
    rows = r.reshape(r.make("sum", offsets, axis=(axis,)), (1, count, 1))
    data = r.reshape(x, (1, math.prod(shape[:depth]), length))
    updates = r.reshape(updates, (1, count, length))
    return r.reshape(r.make(SCATTER, data, rows, updates, name=node.name, way=way), shape)


def _known_places(r: Rewriter, node: Node, x: int, indices: int) -> int | None:
    """Constant indices are wrapped once, where TVM would divide for each element in each run."""
    array, axis = r.array(indices), node.attrs["axis"]
    if array is None or not array.ndim or axis is None or not node.spec:
        return None
    if node.attrs["mode"] != "wrap" or not _is_worth_it(r, node) or array.dtype.kind != "i":
        return None
    places = array.reshape(r.shape(indices)).astype("int64") % r.shape(x)[axis]
    return r.make("take", x, r.graph.add_array(places), name=node.name, axis=axis, mode="fast")


TABLE: Table = [
    (Call(" ".join(SCANS), "x"), _scan),
    (Call("argsort sort topk", "x"), _sorted),
    (Call("argmax argmin", "x"), _extreme),
    (Call("strided_slice", "x"), _fewer),
    (Call("scatter_elements", "x", "indices", "updates"), _scatter),
    (Call("scatter_nd", "x", "indices", "updates"), _scatter_nd),
    (Call("take", "x", "indices"), _known_places),
]
