"""Each op of the table as a Lazy tensor, or as the Stores that write its result."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...graph.layouts import Shape, transposed_axes
from ...graph.ops import CONV, four_sides
from ...graph.ops.movement import slice_places
from ...graph.ops.open_sizes import ARANGE, SIZES, STRETCH
from ...graph.ops.reductions import reduced_axes
from ...graph.ops.spec import Attrs, TensorType
from ...graph.sizes import smaller
from ...graph.workloads import REDUCTIONS, SCANS
from .terms import Lazy, Linear, Store, Term, along, linear, position, read

# Each takes the op, its operands, its attributes and its result's type.
LazyRule = Callable[[str, Sequence[Lazy], Attrs, TensorType], Lazy]
StoreRule = Callable[[str, Sequence[Lazy], Attrs, TensorType], list[Store]]


def elementwise(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> Lazy:
    terms = tuple(x.broadcast(result.shape).term for x in inputs)
    return Lazy(result.shape, Term(op, result.dtype, terms, tuple(attrs.items())))


def _size(size: int, rank: int) -> Term:
    return linear(size, [0] * rank)


def _stretch(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> Lazy:
    (x,) = inputs
    # Nothing runs for an empty result, so no size here is 0.
    steps = (1 if a == b else smaller(a - 1, 1) for a, b in zip(x.shape, result.shape))
    return x.seen(result.shape, [along(axis, x.rank, step) for axis, step in enumerate(steps)])


def _slice(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> Lazy:
    (x,) = inputs
    places = [along(axis, x.rank) for axis in range(x.rank)]
    for axis, cut in slice_places(x.shape, attrs).items():
        places[axis] = along(axis, x.rank, cut.step, cut.start)
    return x.seen(result.shape, places)


def part_of(x: Lazy, axis: int, start: int, shape: Shape) -> Lazy:
    return x.seen(shape, [along(i, x.rank, 1, start if i == axis else 0) for i in range(x.rank)])


def _is_within(shape: Shape, starts: Sequence[int], sizes: Shape) -> Term:
    """Whether an element of `shape` lies in the box of those `sizes`."""
    test = Term("number", "bool", detail=True)
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        if start or size != shape[axis]:
            place = position(axis, len(shape), -start)
            inside = Term("inside", "bool", (place, _size(size, len(shape))))
            test = Term("logical_and", "bool", (test, inside), ())
    return test


def _padded(x: Lazy, starts: Sequence[int], shape: Shape, fill: float) -> Lazy:
    if shape == x.shape:
        return x
    moved = x.seen(shape, [along(axis, x.rank, 1, -start) for axis, start in enumerate(starts)])
    sides = moved.term, Term("number", x.term.dtype, detail=fill)
    return Lazy(
        shape, Term("guarded", x.term.dtype, (_is_within(shape, starts, x.shape), *sides), ())
    )


def _pad(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> Lazy:
    starts = [before for before, _ in attrs["pad_width"]]
    return _padded(inputs[0], starts, result.shape, attrs["pad_value"])


def _brought_within(index: Term, size: int, rank: int, mode: str = "wrap") -> Term:
    wide = Term("cast", "int64", (index,), ())
    return Term("wrap" if mode == "wrap" else "clamp", "int64", (wide, _size(size, rank)))


def _offset(first: Term, index: Term, stride: int, rank: int) -> Term:
    product = Term("multiply", "int64", (index, _size(stride, rank)), ())
    return Term("add", "int64", (first, product), ())


def _take(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> Lazy:
    """The table is stored."""
    table, indices = inputs
    axis = attrs["axis"] % table.rank
    rank = len(result.shape)
    strides = Linear.row_major(table.shape).strides
    others = linear(0, [*strides[:axis], *[0] * indices.rank, *strides[axis + 1 :]])
    index = indices.broadcast(result.shape, axis).term
    index = _brought_within(index, table.shape[axis], rank, attrs["mode"])
    place = _offset(others, index, strides[axis], rank)
    return Lazy(result.shape, read(table.term.detail, result.dtype, place))


LAZY: dict[str, LazyRule] = {
    ARANGE: lambda op, inputs, attrs, result: Lazy(result.shape, position(0, 1)),
    STRETCH: _stretch,
    "broadcast_to": lambda op, inputs, attrs, result: inputs[0].broadcast(result.shape),
    "transpose": lambda op, inputs, attrs, result: inputs[0].transposed(
        transposed_axes(inputs[0].rank, attrs["axes"])
    ),
    "strided_slice": _slice,
    "nn.pad": _pad,
    "take": _take,
}


def assigned(x: Lazy) -> Store:
    return Store(x, linear(*Linear.row_major(x.shape)))


def _sizes(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    return [Store(Lazy((), _size(n, 0)), _size(i, 0)) for i, n in enumerate(attrs["sizes"])]


def _concat(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    strides = Linear.row_major(result.shape).strides
    stores = []
    start = 0
    for x in inputs:
        stores.append(Store(x, linear(start * strides[attrs["axis"]], strides)))
        start += x.shape[attrs["axis"]]
    return stores


def _folded(x: Lazy, inner: int, way: str, counted: Term | None = None) -> list[Store]:
    """A reduction along the last axes."""
    strides = Linear.row_major(x.shape[: x.rank - inner]).strides
    return [Store(x, linear(0, (*strides, *[0] * inner)), way, inner, counted)]


def _reduction(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    (x,) = inputs
    axes = reduced_axes(x.rank, attrs["axis"], attrs["exclude"])
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    return _folded(x.transposed(order), len(axes), op)


def _along_lines(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    (x,) = inputs
    line = attrs["axis"] % x.rank
    order = [*(axis for axis in range(x.rank) if axis != line), line]
    target = Lazy(x.shape, assigned(x).target).transposed(order).term
    way = op if attrs.get("is_ascend", True) else "argsort_down"
    return [Store(x.transposed(order), target, way, 1)]


def _scatter(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    x, indices, updates = inputs
    axis = attrs["axis"] % x.rank
    strides = Linear.row_major(x.shape).strides
    others = linear(0, [0 if i == axis else stride for i, stride in enumerate(strides)])
    index = _brought_within(indices.term, x.shape[axis], x.rank)
    target = _offset(others, index, strides[axis], x.rank)
    source = Lazy(indices.shape, updates.term)
    return [assigned(x), Store(source, target, f"scatter_{attrs['reduction']}")]


def _windows(
    x: Lazy, layout: str, attrs: Attrs, taps: Shape, result: Shape, fill: float
) -> tuple[Lazy, Term]:
    """Each output's window along two more axes, and whether an average counts an element."""
    padding = four_sides(attrs["padding"])
    rank = x.rank + 2
    shape = [*x.shape, *taps]
    places = [along(axis, rank) for axis in range(x.rank)]
    starts = [0] * x.rank
    padded = list(x.shape)
    reached = list(x.shape)  # rounding up takes the last window past the padding
    for i, axis in enumerate(map(layout.index, "HW")):
        stride = attrs["strides"][i]
        steps = zip(along(axis, rank, stride).strides, along(x.rank + i, rank).strides)
        places[axis] = Linear(0, tuple(a + tap * attrs["dilation"][i] for a, tap in steps))
        shape[axis] = result[axis]
        starts[axis] = padding[i]
        padded[axis] += padding[i] + padding[i + 2]
        reached[axis] = padded[axis] + (stride if attrs.get("ceil_mode") else 0)
    box = ([0] * x.rank, padded) if attrs.get("count_include_pad") else (starts, x.shape)
    counted = Lazy(tuple(reached), _is_within(tuple(reached), box[0], tuple(box[1])))
    windows = _padded(x, starts, tuple(reached), fill).seen(tuple(shape), places)
    return windows, counted.seen(tuple(shape), places).term


def _pool(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    is_max = op == "nn.max_pool2d"
    least = -math.inf if "float" in result.dtype else np.iinfo(result.dtype).min
    windows, counted = _windows(
        inputs[0], attrs["layout"], attrs, attrs["pool_size"], result.shape, least if is_max else 0
    )
    return _folded(windows, 2, "max") if is_max else _folded(windows, 2, "mean", counted)


def _conv(op: str, inputs: Sequence[Lazy], attrs: Attrs, result: TensorType) -> list[Store]:
    """The loops go over images, groups, their outputs, pixels, their inputs, and taps."""
    x = inputs[0].transposed(list(map(attrs["data_layout"].index, "NCHW")))
    weight = inputs[1].transposed(list(map(attrs["kernel_layout"].index, "OIHW")))
    order = list(map((attrs["out_layout"] or attrs["data_layout"]).index, "NCHW"))
    target = Lazy(result.shape, linear(*Linear.row_major(result.shape))).transposed(order)
    windows, _ = _windows(x, "NCHW", attrs, weight.shape[2:], target.shape, 0)
    groups = attrs["groups"]
    outputs = weight.shape[0] // groups
    depth = weight.shape[1]
    shape = x.shape[0], groups, outputs, *target.shape[2:], depth, *weight.shape[2:]
    image, _, _, row, column, within, *taps = (along(axis, 8) for axis in range(8))
    output = Linear(0, (0, outputs, 1, 0, 0, 0, 0, 0))
    channel = Linear(0, (0, depth, 0, 0, 0, 1, 0, 0))
    sides = (
        windows.seen(shape, [image, channel, row, column, *taps]),
        weight.seen(shape, [output, within, *taps]),
    )
    terms = tuple(Term("cast", result.dtype, (side.term,), ()) for side in sides)
    products = Lazy(shape, Term("multiply", result.dtype, terms, ()))
    return [Store(products, target.seen(shape, [image, output, row, column]).term, "sum", 3)]


STORED: dict[str, StoreRule] = {
    SIZES: _sizes,
    "concatenate": _concat,
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys((*SCANS, "argsort"), _along_lines),
    "scatter_elements": _scatter,
    "nn.max_pool2d": _pool,
    "nn.avg_pool2d": _pool,
    CONV: _conv,
}
