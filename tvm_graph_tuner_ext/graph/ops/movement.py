"""Ops that move elements and compute nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layouts import (
    PLAIN,
    Shape,
    block_of,
    broadcast_shapes,
    logical_shape,
    physical_shape,
    transposed_axes,
)
from ..sizes import ceil_div, is_open
from .spec import (
    FIRST,
    REQUIRED,
    Attrs,
    LayoutRule,
    Move,
    Native,
    OpCall,
    OpSpec,
    TensorType,
    unchanged,
)

SHUFFLE = "graph_tuner.channel_shuffle"
Types = Sequence[TensorType]


def _with_size(type_: TensorType, axis: int, *sizes: int) -> TensorType:
    axis %= len(type_.shape)
    return type_._replace(shape=(*type_.shape[:axis], *sizes, *type_.shape[axis + 1 :]))


def along_axis(m: Move) -> Attrs:
    return {"axis": m.axis(m.attrs["axis"])}


def _reshaped(types: Types, attrs: Attrs) -> TensorType:
    gap = math.prod(attrs["newshape"]) - math.prod(types[0].shape)
    if (gap and not is_open(gap)) or -1 in attrs["newshape"]:
        raise ValueError(f"{types[0].shape} cannot be reshaped to {attrs['newshape']}")
    return types[0]._replace(shape=attrs["newshape"])


def _broadcast(types: Types, attrs: Attrs) -> TensorType:
    if broadcast_shapes(types[0].shape, attrs["shape"]) != attrs["shape"]:
        raise ValueError(f"{types[0].shape} cannot be broadcast to {attrs['shape']}")
    return types[0]._replace(shape=attrs["shape"])


def _transposed(types: Types, attrs: Attrs) -> TensorType:
    shape = types[0].shape
    order = transposed_axes(len(shape), attrs["axes"])
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{attrs['axes']} is no order of {len(shape)} axes")
    return types[0]._replace(shape=tuple(shape[axis] for axis in order))


def _joined(types: Types, attrs: Attrs) -> TensorType:
    axis = attrs["axis"]
    if len({_with_size(type_, axis, 0) for type_ in types}) > 1:
        raise ValueError(f"tensors of {[t.shape for t in types]} cannot be joined on axis {axis}")
    return _with_size(types[0], axis, sum(type_.shape[axis] for type_ in types))


def _split_types(types: Types, attrs: Attrs) -> list[TensorType]:
    size = types[0].shape[attrs["axis"]]
    cuts = attrs["indices_or_sections"]
    ends = range(0, size + 1, size // cuts) if isinstance(cuts, int) else (0, *cuts, size)
    return [_with_size(types[0], attrs["axis"], b - a) for a, b in itertools.pairwise(ends)]


def _move_split(m: Move) -> Attrs | None:
    cuts = m.attrs["indices_or_sections"]
    if m.block and m.letter(m.attrs["axis"]) == "C" and isinstance(cuts, tuple):
        cuts = tuple(cut // m.block for cut in cuts)
    return along_axis(m) | {"indices_or_sections": cuts}


class Places(NamedTuple):
    """Those of an axis that a slice keeps."""

    start: int
    length: int
    step: int = 1


def slice_places(shape: Shape, attrs: Attrs) -> dict[int, Places]:
    """By axis. Where a size is open, the ends already lie within the axis, and in order."""
    found = {}
    steps = itertools.chain(attrs["strides"] or (), itertools.repeat(1))
    cuts = zip(attrs["axes"] or range(len(shape)), attrs["begin"], attrs["end"], steps)
    for axis, begin, end, step in cuts:
        if is_open((shape[axis], begin, end)):
            found[axis % len(shape)] = Places(begin, ceil_div(end - begin, step), step)
        else:
            kept = range(shape[axis])[begin:end:step]
            found[axis % len(shape)] = Places(kept.start, len(kept), kept.step)
    return found


def _sliced(types: Types, attrs: Attrs) -> TensorType:
    shape = list(types[0].shape)
    for axis, places in slice_places(types[0].shape, attrs).items():
        shape[axis] = places.length
    return types[0]._replace(shape=tuple(shape))


def _slice(x: np.ndarray, begin: Shape, end: Shape, strides: Any, axes: Any) -> np.ndarray:
    cuts = dict(zip(axes or range(x.ndim), map(slice, begin, end, strides or itertools.repeat(1))))
    return x[tuple(cuts.get(i, cuts.get(i - x.ndim, slice(None))) for i in range(x.ndim))]


def _move_slice(m: Move) -> Attrs | None:
    begin = list(m.attrs["begin"])
    end = list(m.attrs["end"])
    axes = m.attrs["axes"] or range(len(begin))
    strides = m.attrs["strides"] or ()
    strides = (*strides, *[1] * (len(begin) - len(strides)))
    if "slice_mode" in m.attrs or not len(axes) == len(begin) == len(end) == len(strides):
        return None
    for i, axis in enumerate(axes):
        if m.block and m.letter(axis) == "C":
            if is_open((begin[i], end[i])):
                return None
            first, last, step = slice(begin[i], end[i], strides[i]).indices(m.channels)
            if step != 1 or first % m.block:
                return None
            begin[i] = first // m.block
            end[i] = last // m.block
    moved = tuple(map(m.axis, axes))
    return {"begin": tuple(begin), "end": tuple(end), "strides": strides, "axes": moved}


def _relax_slice(c: OpCall) -> Any:
    axes = c.attrs["axes"] or tuple(range(len(c.attrs["begin"])))
    is_within = is_open([c.types[0].shape[axis] for axis in axes]) or any(
        not isinstance(end, int) for end in (*c.attrs["begin"], *c.attrs["end"])
    )
    return c.ops.strided_slice(*c.inputs, **c.attrs | {"axes": axes}, assume_inbound=is_within)


def _padded(types: Types, attrs: Attrs) -> TensorType:
    sizes = zip(types[0].shape, attrs["pad_width"], strict=True)
    return types[0]._replace(shape=tuple(size + sum(widths) for size, widths in sizes))


def _move_pad(m: Move) -> Attrs | None:
    widths = dict(zip(m.written, m.attrs["pad_width"]))
    if m.block and any(widths["C"]):
        return None
    inner = ((0, 0),) if m.block else ()
    return {"pad_width": tuple(widths[letter] for letter in m.layout[:4]) + inner}


def _relay_pad(c: OpCall) -> Any:
    """A fill that is no plain number is a second input."""
    x, *given = c.inputs
    fill = given[0] if given else c.ops.const(c.attrs["pad_value"], c.types[0].dtype)
    return c.ops.nn.pad(x, c.attrs["pad_width"], fill, c.attrs["pad_mode"])


def _relax_pad(c: OpCall) -> Any:
    widths = [width for pair in c.attrs["pad_width"] for width in pair]
    return c.ops.nn.pad(*c.inputs, **c.attrs | {"pad_width": widths})


def _relaid(types: Types, attrs: Attrs) -> TensorType:
    logical = logical_shape(types[0].shape, attrs["src_layout"])
    return types[0]._replace(shape=physical_shape(logical, attrs["dst_layout"]))


def _shuffle_by_reshapes(c: OpCall, transpose: Any) -> Any:
    (x,) = c.inputs
    shape = c.types[0].shape
    layout = c.attrs["layout"]
    at = layout.index("C")
    groups = c.attrs["groups"]
    order = [*range(at + 1), *range(4, len(shape)), *range(at + 1, 4)]  # a block beside its axis
    x = transpose(x, order) if block_of(layout) else x
    channels = logical_shape(shape, layout)[1]
    x = c.ops.reshape(x, (*shape[:at], groups, channels // groups, *shape[at + 1 : 4]))
    x = transpose(x, (*range(at), at + 1, at, *range(at + 2, 5)))
    x = c.ops.reshape(x, tuple(shape[axis] for axis in order))
    return transpose(x, np.argsort(order).tolist()) if block_of(layout) else x


def _relay_shuffle(c: OpCall) -> Any:
    if not block_of(c.attrs["layout"]):
        return _shuffle_by_reshapes(c, c.ops.transpose)
    attrs = c.tvm.ir.make_node("DictAttrs", **c.attrs)
    return c.ops.Call(c.ops.op.get(SHUFFLE), c.inputs, attrs)


OPS = [
    OpSpec(
        "reshape",
        _reshaped,
        {"newshape": REQUIRED},
        relay=lambda c: c.ops.reshape(*c.inputs, **c.attrs, allowzero=0 in c.attrs["newshape"]),
        relax=lambda c: c.ops.reshape(*c.inputs, c.tvm.relax.ShapeExpr(c.attrs["newshape"])),
        numpy=lambda x, newshape: x.reshape(newshape),
    ),
    OpSpec("broadcast_to", _broadcast, {"shape": REQUIRED}, numpy=np.broadcast_to),
    OpSpec(
        "transpose", _transposed, {"axes": None}, relax=Native("permute_dims"), numpy=np.transpose
    ),
    OpSpec(
        "concatenate",
        _joined,
        {"axis": 0},
        LayoutRule(along_axis),
        relay=lambda c: c.ops.concatenate(c.inputs, **c.attrs),
        relax=lambda c: c.ops.concat(c.inputs, **c.attrs),
        numpy=lambda *arrays, axis: np.concatenate(arrays, axis),
    ),
    OpSpec(
        "split",
        _split_types,
        {"indices_or_sections": REQUIRED, "axis": 0},
        LayoutRule(_move_split),
        relay=lambda c: c.ops.split(*c.inputs, **c.attrs).astuple(),
        numpy=np.split,
    ),
    OpSpec(
        "strided_slice",
        _sliced,
        {"begin": REQUIRED, "end": REQUIRED, "strides": None, "axes": None},
        LayoutRule(_move_slice),
        relax=_relax_slice,
        numpy=_slice,
    ),
    OpSpec(
        "nn.pad",
        _padded,
        {"pad_width": REQUIRED, "pad_mode": "constant", "pad_value": 0.0},
        LayoutRule(_move_pad, FIRST),
        relay=_relay_pad,
        relax=_relax_pad,
    ),
    # "wrap" takes a negative index from the end, and no index reads outside the tensor.
    OpSpec(
        "take",
        lambda types, attrs: _with_size(types[0], attrs["axis"], *types[1].shape),
        {"axis": 0, "mode": "wrap"},
        numpy=lambda x, i, axis, mode: np.take(x, i, axis, mode=mode.replace("fast", "clip")),
    ),
    # Its indices must lie within the tensor. Reductions: update, add, mul, min and max.
    OpSpec("scatter_elements", unchanged, {"axis": 0, "reduction": "update"}),
    # The backends write these two themselves.
    OpSpec("layout_transform", _relaid, {"src_layout": REQUIRED, "dst_layout": REQUIRED}),
    OpSpec(
        "if",
        lambda types, attrs: list(types[1 : 1 + len(types) // 2]),
        role=LayoutRule(lambda m: {}, slice(1, None), counts_axes=False),
    ),
    OpSpec(
        SHUFFLE,
        unchanged,
        {"groups": REQUIRED, "layout": PLAIN},
        LayoutRule(lambda m: {"layout": m.layout}, counts_axes=False),
        relay=_relay_shuffle,
        relax=lambda c: _shuffle_by_reshapes(c, c.ops.permute_dims),
    ),
]
