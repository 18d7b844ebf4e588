"""Ops on tensors that have a layout: convs, pools, resize and LRN."""

from collections.abc import Sequence
from typing import Any

from ..layouts import PLAIN, Shape, logical_shape, physical_shape
from ..sizes import surely
from .spec import (
    FIRST,
    REQUIRED,
    Attrs,
    LayoutRule,
    Move,
    OpCall,
    OpSpec,
    TensorType,
    read_only,
    unchanged,
)

CONV = "nn.conv2d"
Types = Sequence[TensorType]


def four_sides(padding: Sequence[int]) -> Shape:
    """Top, left, bottom and right, from one, two or four numbers."""
    return tuple(padding) * (4 // len(padding))


def _named_layout(m: Move) -> Attrs | None:
    if m.layout[:4] != PLAIN and m.layout != "NHWC":
        return None
    return {"layout": m.layout} | ({"out_layout": ""} if m.attrs.get("out_layout") else {})


BY_NAME = LayoutRule(_named_layout, FIRST, counts_axes=False)


def _windows(sizes: Shape, window: Shape, attrs: Attrs) -> Shape:
    padding = four_sides(attrs["padding"])
    counts = []
    for i, (size, stride) in enumerate(zip(sizes, attrs["strides"])):
        room = size + padding[i] + padding[i + 2] - (window[i] - 1) * attrs["dilation"][i] - 1
        if surely(-1 - room):
            raise ValueError(f"a window of {window} does not fit in {sizes}")
        counts.append((-(-room // stride) if attrs.get("ceil_mode") else room // stride) + 1)
    return tuple(counts)


def _weight_sizes(types: Types, attrs: Attrs) -> Shape:
    return tuple(types[1].shape[attrs["kernel_layout"].index(axis)] for axis in "OIHW")


def conv_type(types: Types, attrs: Attrs) -> TensorType:
    data = logical_shape(types[0].shape, attrs["data_layout"])
    weight = _weight_sizes(types, attrs)
    if data[1] != weight[1] * attrs["groups"] or weight[0] % attrs["groups"]:
        raise ValueError(f"a weight of {weight} does not suit {data[1]} channels in those groups")
    out = data[0], weight[0], *_windows(data[2:], weight[2:], attrs)
    shape = physical_shape(out, attrs["out_layout"] or attrs["data_layout"])
    return TensorType(shape, attrs["out_dtype"] or types[0].dtype)


def _relay_conv(c: OpCall) -> Any:
    weight = _weight_sizes(c.types, c.attrs)
    return c.ops.nn.conv2d(*c.inputs, channels=weight[0], kernel_size=weight[2:], **c.attrs)


def _with_plane(types: Types, attrs: Attrs, plane: Sequence[int]) -> TensorType:
    data = logical_shape(types[0].shape, attrs["layout"])
    return types[0]._replace(shape=physical_shape((*data[:2], *plane), attrs["layout"]))


def pool_type(types: Types, attrs: Attrs) -> TensorType:
    plane = logical_shape(types[0].shape, attrs["layout"])[2:]
    return _with_plane(types, attrs, _windows(plane, attrs["pool_size"], attrs))


def _relax_lrn(c: OpCall) -> Any:
    """An LRN of an odd size on axis 1, spelled in other ops. A rewrite reads this form back."""
    (x,) = c.inputs
    op = c.ops
    size = c.attrs["size"]
    window = dict(pool_size=(size, 1, 1), padding=(size // 2, 0, 0) * 2, count_include_pad=True)
    mean = op.squeeze(op.nn.avg_pool3d(op.expand_dims(op.multiply(x, x), 1), **window), 1)
    alpha, bias, beta = (c.tvm.relax.const(c.attrs[name]) for name in ("alpha", "bias", "beta"))
    return op.divide(x, op.power(op.add(op.multiply(mean, alpha), bias), beta))


_WINDOW = {"strides": (1, 1), "padding": (0, 0, 0, 0), "dilation": (1, 1), "out_layout": ""}
POOL_ATTRS = {"pool_size": REQUIRED, **_WINDOW, "layout": PLAIN, "ceil_mode": False}
CONV_ATTRS = {
    **_WINDOW,
    "groups": 1,
    "data_layout": PLAIN,
    "kernel_layout": "OIHW",
    "out_dtype": "",
}

OPS = [
    OpSpec(CONV, conv_type, CONV_ATTRS, relay=_relay_conv),
    OpSpec("nn.max_pool2d", pool_type, POOL_ATTRS, BY_NAME),
    OpSpec("nn.avg_pool2d", pool_type, {**POOL_ATTRS, "count_include_pad": False}, BY_NAME),
    OpSpec(
        "nn.global_avg_pool2d",
        lambda types, attrs: _with_plane(types, attrs, (1, 1)),
        {"layout": PLAIN, "out_layout": ""},
        BY_NAME,
        relax=lambda c: c.ops.nn.adaptive_avg_pool2d(*c.inputs, 1, **c.attrs),
    ),
    OpSpec(
        "image.resize2d",
        lambda types, attrs: _with_plane(types, attrs, attrs["size"]),
        {
            "size": REQUIRED,
            "layout": PLAIN,
            "method": "linear",  # or nearest_neighbor
            "coordinate_transformation_mode": "half_pixel",  # or align_corners, or asymmetric
            "rounding_method": "floor",
        },
        BY_NAME,
    ),
    OpSpec(
        "nn.lrn",
        unchanged,
        {"size": 5, "axis": 1, "bias": 2.0, "alpha": 1e-5, "beta": 0.75},
        relax=_relax_lrn,
    ),
    *read_only(
        "nn.global_max_pool2d nn.adaptive_max_pool2d nn.adaptive_avg_pool2d nn.upsampling", BY_NAME
    ),
]
