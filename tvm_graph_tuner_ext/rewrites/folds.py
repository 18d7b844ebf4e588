"""Batch norm, bias and per-channel scales fold into the weights before them, zero padding folds
into the conv after it, and a channel shuffle becomes one node."""

import math
from collections.abc import Sequence

import numpy as np

from ..graph.graph import Node
from ..graph.layouts import PLAIN
from ..graph.ops import CONV, DENSE, SHUFFLE, four_sides
from .patterns import Call, constant
from .rewriter import Rewriter, Table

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
            return parts[at] or 1, layout
    return None


def _shuffle(r: Rewriter, node: Node, x: int, split: Node, swap: Node) -> int | None:
    found = shuffle_of(r.shape(x), r.shape(split), swap.attrs["axes"] or ())
    if found is None or r.shape(node) != r.shape(x):
        return None
    return r.make(SHUFFLE, x, groups=found[0], layout=found[1])


def _batch_norm(r: Rewriter, node: Node) -> int:
    x, gamma, beta, mean, variance = node.inputs
    scale = r.make("rsqrt", r.make("add", variance, r.scalar(node.attrs["epsilon"], variance)))
    if node.attrs["scale"]:
        scale = r.make("multiply", scale, gamma)
    shift = r.make("negative", r.make("multiply", mean, scale))
    if node.attrs["center"]:
        shift = r.make("add", shift, beta)
    scale, shift = (r.along(v, node.attrs["axis"], len(r.shape(x))) for v in (scale, shift))
    return r.make("add", r.make("multiply", x, scale), shift)


def _bias_add(r: Rewriter, node: Node, x: int, bias: int) -> int:
    return r.make("add", x, r.along(bias, node.attrs["axis"], len(r.shape(x))))


def _prelu(r: Rewriter, node: Node, x: int, slope: int) -> int:
    slopes = r.array(slope)
    zero, slope = r.scalar(0, x), r.along(slope, node.attrs["axis"], len(r.shape(x)))
    if slopes is None or not np.isfinite(slopes).all():
        return r.make("where", r.make("less", x, zero), r.make("multiply", x, slope), x)
    below = r.make("multiply", r.make("minimum", x, zero), slope)
    return r.make("add", r.make("maximum", x, zero), below)


def _spatial_mean(r: Rewriter, node: Node, x: int) -> int | None:
    axes = tuple(sorted(axis % 4 for axis in node.attrs["axis"] or ()))
    layout = {(2, 3): PLAIN, (1, 2): "NHWC"}.get(axes)
    if len(r.shape(x)) != 4 or layout is None or node.attrs["exclude"] or r.dtype(x) != "float32":
        return None
    return r.reshape(r.make("nn.global_avg_pool2d", x, layout=layout), r.shape(node))


def _conv(r: Rewriter, node: Node, x: int, weight: int, pad: Node | None = None) -> int | None:
    """Weights in OIHW order, and no separate zero padding."""
    attrs, changes = node.attrs, dict[str, object]()
    order, layout = attrs["kernel_layout"], attrs["data_layout"]
    if sorted(order) != sorted("OIHW") or len(layout) != 4:
        return None
    axes = tuple(order.index(axis) for axis in "OIHW")
    shape = tuple(r.shape(weight)[axis] for axis in axes)
    channels_in, channels_out = (r.shape(v)[layout.index("C")] for v in (x, node))
    packed = (channels_out, channels_in // attrs["groups"], *shape[2:])
    if math.prod(packed) != math.prod(shape) or attrs["out_layout"] not in ("", layout):
        return None
    if pad:
        n, c, h, w = (pad.attrs["pad_width"][layout.index(axis)] for axis in PLAIN)
        is_zeros = (pad.attrs["pad_mode"], pad.attrs["pad_value"]) == ("constant", 0)
        if not is_zeros or not n == c == (0, 0) or min(h + w) < 0:
            return None
        sides = zip(four_sides(attrs["padding"]), (h[0], w[0], h[1], w[1]))
        changes["padding"] = tuple(a + b for a, b in sides)
    if order != "OIHW" or shape != packed:  # a depthwise multiplier may be the second axis
        weight = r.reshape(r.make("transpose", weight, axes=axes), packed)
        changes["kernel_layout"] = "OIHW"
    return r.remake(node, x, weight, **changes) if changes else None


def _is_foldable(r: Rewriter, node: Node, layer: Node) -> bool:
    return r.dtype(node.outputs[0]).startswith("float") and r.shape(layer) == r.shape(node)


def _shift(r: Rewriter, node: Node, layer: Node, bias: int, shift: int, **_: int) -> int | None:
    if not _is_foldable(r, node, layer):
        return None
    return r.make("add", layer.outputs[0], r.make("add", shift, bias))


def _scale(
    r: Rewriter, node: Node, layer: Node, x: int, weight: int, scale: int, bias: int | None = None
) -> int | None:
    shape = r.shape(node)
    axis = len(shape) - 1
    if not _is_foldable(r, node, layer) or r.dtype(weight) != r.dtype(scale):
        return None
    if layer.op == CONV:
        axis = (layer.attrs["out_layout"] or layer.attrs["data_layout"]).index("C")
        if layer.attrs["kernel_layout"] != "OIHW" or len(shape) != 4:
            return None
    sizes = (1,) * (len(shape) - len(r.shape(scale))) + r.shape(scale)
    if math.prod(sizes) != sizes[axis]:
        return None
    scaled = r.remake(layer, x, r.make("multiply", weight, r.along(scale, 0, len(r.shape(weight)))))
    return scaled if bias is None else r.make("add", scaled, r.make("multiply", scale, bias))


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
    (Call("reshape", Call("reshape", "x")), lambda r, node, x: r.reshape(x, r.shape(node))),
]
