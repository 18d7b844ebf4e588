"""Batch norm, bias and per-channel scales fold into the weights before them, zero padding folds
into the conv after it, and a channel shuffle becomes one node."""

import math
from collections.abc import Sequence

import numpy as np

from ..graph.builder import Tensor, where
from ..graph.layouts import PLAIN
from ..graph.ops import CONV, DENSE, SHUFFLE, four_sides
from ..graph.sizes import is_open, surely
from .narrow_weights import is_narrow
from .patterns import Call, constant
from .rewriter import Operation, Rewriter, Table

# A reshape that splits the channels, a transpose, and a reshape.
SPELLED_SHUFFLE = Call(
    "reshape",
    Call("transpose", Call("reshape", "x", name="split", private=True), name="swap", private=True),
)


def shuffle_of(
    shape: Sequence[int | None], parts: Sequence[int | None], axes: Sequence[int]
) -> tuple[int, str] | None:
    """The groups and the layout, if `parts` splits the channels and `axes` swaps the halves."""
    if len(shape) != 4 or len(parts) != 5:
        return None
    for layout, at in ((PLAIN, 1), ("NHWC", 3)):
        swaps = [axis % 5 for axis in axes] == [*range(at), at + 1, at, *range(at + 2, 5)]
        others = [*parts[:at], *parts[at + 2 :]] == [*shape[:at], *shape[at + 1 :]]
        if swaps and others and None not in parts:
            return None if is_open(parts[at]) else (parts[at] or 1, layout)
    return None


def _shuffle(
    r: Rewriter, node: Operation, x: Tensor, split: Operation, swap: Operation
) -> Tensor | None:
    found = shuffle_of(x.shape, split.shape, swap.attrs["axes"] or ())
    if found is None or node.shape != x.shape:
        return None
    return x.apply(SHUFFLE, groups=found[0], layout=found[1])


def _batch_norm(r: Rewriter, node: Operation) -> Tensor:
    x, gamma, beta, mean, variance = node.inputs
    scale = (variance + node.attrs["epsilon"]).apply("rsqrt")
    if node.attrs["scale"]:
        scale = scale * gamma
    shift = -(mean * scale)
    if node.attrs["center"]:
        shift = shift + beta
    axis = node.attrs["axis"]
    return x * scale.along(axis, x.rank) + shift.along(axis, x.rank)


def _bias_add(r: Rewriter, node: Operation, x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.along(node.attrs["axis"], x.rank)


def _prelu(r: Rewriter, node: Operation, x: Tensor, slope: Tensor) -> Tensor:
    slopes = r.array(slope)
    slope = slope.along(node.attrs["axis"], x.rank)
    if slopes is None or not np.isfinite(slopes).all():
        return where(x < 0, x * slope, x)
    below = x.minimum(0) * slope
    return x.maximum(0) + below


def _spatial_mean(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    axes = tuple(sorted(axis % 4 for axis in node.attrs["axis"] or ()))
    layout = {(2, 3): PLAIN, (1, 2): "NHWC"}.get(axes)
    if x.rank != 4 or layout is None or node.attrs["exclude"] or x.dtype != "float32":
        return None
    return x.apply("nn.global_avg_pool2d", layout=layout).reshape(*node.shape)


def _conv(
    r: Rewriter, node: Operation, x: Tensor, weight: Tensor, pad: Operation | None = None
) -> Tensor | None:
    """Put the weight in OIHW order, and take in a padding of zeros."""
    attrs = node.attrs
    order = attrs["kernel_layout"]
    layout = attrs["data_layout"]
    if sorted(order) != sorted("OIHW") or len(layout) != 4:
        return None
    axes = tuple(order.index(axis) for axis in "OIHW")
    shape = tuple(weight.shape[axis] for axis in axes)
    channels = layout.index("C")
    packed = (node.shape[channels], x.shape[channels] // attrs["groups"], *shape[2:])
    if math.prod(packed) != weight.size or attrs["out_layout"] not in ("", layout):
        return None
    changes: dict[str, object] = {}
    if pad:
        n, c, h, w = (pad.attrs["pad_width"][layout.index(axis)] for axis in PLAIN)
        is_zeros = (pad.attrs["pad_mode"], pad.attrs["pad_value"]) == ("constant", 0)
        if not is_zeros or not n == c == (0, 0) or not all(map(surely, h + w)):
            return None
        sides = zip(four_sides(attrs["padding"]), (h[0], w[0], h[1], w[1]))
        changes["padding"] = tuple(a + b for a, b in sides)
    if order != "OIHW" or shape != packed:  # a depthwise multiplier may be the second axis
        weight = weight.transpose(*axes).reshape(*packed)
        changes["kernel_layout"] = "OIHW"
    return r.remake(node, x, weight, **changes) if changes else None


def _is_foldable(node: Operation, layer: Operation) -> bool:
    return node.result.is_float and layer.shape == node.shape


def _shift(
    r: Rewriter, node: Operation, layer: Operation, bias: Tensor, shift: Tensor, **_: Tensor
) -> Tensor | None:
    return layer.result + (shift + bias) if _is_foldable(node, layer) else None


def _scale(
    r: Rewriter,
    node: Operation,
    layer: Operation,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
) -> Tensor | None:
    if not _is_foldable(node, layer) or weight.dtype != scale.dtype or is_narrow(r, weight):
        return None
    rank = len(node.shape)
    axis = rank - 1
    if layer.op == CONV:
        axis = (layer.attrs["out_layout"] or layer.attrs["data_layout"]).index("C")
        if layer.attrs["kernel_layout"] != "OIHW" or rank != 4:
            return None
    sizes = (1,) * (rank - scale.rank) + scale.shape
    if scale.size != sizes[axis]:
        return None
    scaled = r.remake(layer, x, weight * scale.along(0, weight.rank))
    return scaled if bias is None else scaled + scale * bias


EXPANSIONS: Table = [
    (Call("nn.batch_norm"), _batch_norm),
    (Call("nn.bias_add", "x", "bias"), _bias_add),
    (Call("nn.prelu", "x", "slope"), _prelu),
    (Call("mean", "x"), _spatial_mean),
    (SPELLED_SHUFFLE, _shuffle),
    (Call(CONV, Call("nn.pad", "x", name="pad", private=True), constant("weight")), _conv),
    (Call(CONV, "x", constant("weight")), _conv),
]

_LAYER = Call(f"{CONV} {DENSE}", "x", constant("weight"), name="layer", private=True)
_BIASED = Call("add", _LAYER, constant("bias"), private=True)

TABLE: Table = [
    (Call("add", _BIASED, constant("shift")), _shift),
    (Call("multiply", _BIASED, constant("scale")), _scale),
    (Call("multiply", _LAYER, constant("scale")), _scale),
    (SPELLED_SHUFFLE, _shuffle),  # again, now that no rounding stands between its steps
    (Call("reshape", Call("reshape", "x")), lambda r, node, x: x.reshape(*node.shape)),
]
