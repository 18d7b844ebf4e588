"""Convs, dense layers, products and average pools of dequantized bytes, run on the bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.graph import Node
from ..graph.layouts import PLAIN
from ..graph.ops import CONV, DENSE
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE, INTEGER_POOL
from ..graph.strided import repeats
from ..graph.workloads import BYTES
from .patterns import Call, Found, constant, matches
from .rewriter import Rewriter, Table
from .views import moves_before, views_of

_WIDENED = Call("cast", "data")
_CENTRED = [_WIDENED, Call("subtract", _WIDENED, "zero")]
_FORMS = {
    "int16": _CENTRED,
    "int32": _CENTRED,
    "float32": [*(Call("multiply", form, "scale") for form in _CENTRED), *_CENTRED],
}
_MOST_PRODUCTS = (1 << 31) // 255**2  # that always sum in 32 bits
_MOST_BYTES = (1 << 24) // 255  # that float32 sums exactly


class Dequantized(NamedTuple):
    """(data - zero) * scale, and then some ops that only move it."""

    data: int
    zero: int | None = None
    scale: int | None = None
    moves: Sequence[tuple[Node, int]] = ()

    def is_per_tensor(self, r: Rewriter) -> bool:
        return all(v is None or math.prod(r.shape(v)) == 1 for v in (self.zero, self.scale))

    def moved(self, r: Rewriter, value: int) -> int:
        """Another tensor of the data's shape, after the same moves."""
        for node, result in reversed(self.moves):
            first = r.producer(r.make(node.op, value, *node.inputs[1:], **node.attrs))
            assert first is not None
            value = first.node.outputs[node.outputs.index(result)]
        return value

    def centred(self, r: Rewriter) -> int:
        """Any byte less any other fits in 16 bits."""
        wide = r.make("cast", self.data, dtype="int16")
        if self.zero is None:
            return wide
        return r.make("subtract", wide, r.make("cast", self.zero, dtype="int16"))


def dequantized(r: Rewriter, value: int) -> Dequantized | None:
    moves = moves_before(r, value)
    source = moves[-1][0].inputs[0] if moves else value
    forms = _FORMS.get(r.dtype(value), ())
    found: Found
    for found in (found for form in forms for found in matches(form, source, r, {})):
        x = Dequantized(**found, moves=moves)
        is_whole = r.dtype(x.data) in BYTES and r.shape(x.data) == r.shape(source)
        if is_whole and (x.zero is None or _holds_bytes(r, x.zero, r.dtype(x.data))):
            return x._replace(zero=None) if everywhere(r, x.zero) == 0 else x
    return None


def _uncast(r: Rewriter, value: int) -> int:
    source = r.producer(r.unshaped(value))
    widens = source and source.op == "cast" and r.dtype(source.operands[0]) in (*BYTES, "int32")
    return source.operands[0] if source and widens else value


def _holds_bytes(r: Rewriter, zero: int, dtype: str) -> bool:
    if r.dtype(zero := _uncast(r, zero)) == dtype:
        return True
    array, ends = r.array(zero), np.iinfo(dtype)
    return array is not None and np.array_equal(array, np.rint(array).clip(ends.min, ends.max))


def everywhere(r: Rewriter, zero: int | None) -> float | None:
    """A zero point that is the same for all channels, and written in the model."""
    array = np.zeros(1) if zero is None else r.array(_uncast(r, zero))
    return None if array is None or array.min() != array.max() else float(array.min())


def same_grid(r: Rewriter, x: Dequantized, scale: int, zero: int | None) -> bool:
    scales = [everywhere(r, value) for value in (x.scale, scale) if value is not None]
    zeros = [everywhere(r, value) for value in (x.zero, zero)]
    return all(len(p) == 2 and p[0] == p[1] and p[0] is not None for p in (scales, zeros))


def _weight(r: Rewriter, w: Dequantized) -> int:
    """With no zero point, in the narrowest type. Only int8 has instructions for four at once."""
    if w.zero is None:
        return w.moved(r, w.data)
    fits = (r.dtype(w.data), everywhere(r, w.zero)) == ("uint8", 128)
    return w.moved(r, r.make("cast", w.centred(r), dtype="int8") if fits else w.centred(r))


def _output_scales(r: Rewriter, w: Dequantized) -> int | None:
    """The weight's scale for each output channel, unless it varies within one."""
    if w.scale is None or math.prod(r.shape(w.scale)) == 1:
        return r.graph.add_array(np.ones((), "float32")) if w.scale is None else w.scale
    spread = w.moved(r, r.make("broadcast_to", w.scale, shape=r.shape(w.data)))
    shape, (holder, view) = r.shape(spread), next(views_of(r, spread))
    if (axes := view.axes(shape)) is None or not all(map(repeats, axes[1:])):
        return None
    places = r.graph.add_array(view.indices(shape).ravel())
    return r.make("take", r.reshape(holder, (view.size,)), places)


def _scaled(r: Rewriter, sums: int, *scales: int | None) -> int:
    """The sums as real numbers."""
    result, factor = r.make("cast", sums, dtype="float32"), None
    for scale in (scale for scale in scales if scale is not None):
        scale = r.reshape(scale, ()) if math.prod(r.shape(scale)) == 1 else scale
        factor = scale if factor is None else r.make("multiply", factor, scale)
    return result if factor is None else r.make("multiply", result, factor)


def _layer(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    data, w, result = dequantized(r, x), dequantized(r, weight), r.dtype(node.outputs[0])
    if not (data and w and node.spec and data.is_per_tensor(r)) or 0 in r.shape(x):
        return None
    is_real, rank = r.dtype(x) == "float32", len(r.shape(x))
    if result != ("float32" if is_real else "int32") or r.dtype(x) != r.dtype(weight):
        return None
    if is_real and math.prod(r.shape(weight)[1:]) > _MOST_PRODUCTS:
        return None
    layout = node.attrs.get("data_layout", "NC")
    is_plain = node.attrs.get("kernel_layout", "OIHW") == "OIHW" and len(layout) == rank
    scales = _output_scales(r, w) if is_plain else None
    if scales is None or node.attrs.get("out_layout") not in (None, "", layout):
        return None
    zero = r.graph.add_array(np.zeros((), "int32")) if data.zero is None else data.zero
    inputs = data.moved(r, data.data), _weight(r, w), r.make("cast", zero, dtype="int32")
    op, attrs = INTEGER_CONV if node.op == CONV else INTEGER_DENSE, {"out_dtype": "int32"}
    sums = r.make(op, *inputs[:2], r.reshape(inputs[2], (1,)), name=node.name, **node.attrs | attrs)
    return (
        _scaled(r, sums, data.scale, r.along(scales, layout.index("C"), rank)) if is_real else sums
    )


def _matmul(r: Rewriter, node: Node, x: int, y: int) -> int | None:
    """With the moves after the centring, where a kernel can read through them."""
    a, b, result = dequantized(r, x), dequantized(r, y), r.dtype(node.outputs[0])
    if not (a and b and node.spec) or len(r.shape(node)) != 3 or r.shape(x)[-1] > _MOST_PRODUCTS:
        return None
    if not (result == r.dtype(x) == "float32" and a.is_per_tensor(r) and b.is_per_tensor(r)):
        return None
    stacks = (each.moved(r, each.centred(r)) for each in (a, b))
    return _scaled(
        r, r.make("matmul", *stacks, name=node.name, out_dtype="int32"), a.scale, b.scale
    )


def _average(r: Rewriter, node: Node, x: int) -> int | None:
    data, attrs = dequantized(r, x), node.attrs
    if not (data and node.spec and data.is_per_tensor(r)) or r.dtype(x) != "float32":
        return None
    counts_padding = attrs.get("count_include_pad") and any(attrs["padding"])
    if attrs["layout"] not in (PLAIN, "NHWC") or (counts_padding and data.zero is not None):
        return None
    plane = tuple(r.shape(x)[attrs["layout"].index(axis)] for axis in "HW")
    if math.prod(attrs.get("pool_size", plane)) > _MOST_BYTES:
        return None
    y = r.make(
        INTEGER_POOL, data.moved(r, data.data), name=node.name, **{"pool_size": plane} | attrs
    )
    for op, operand in (("subtract", data.zero), ("multiply", data.scale)):
        y = y if operand is None else r.make(op, y, r.reshape(operand, ()))
    return y


MATMULS: Table = [(Call("matmul", "x", "y"), _matmul)]
TABLE: Table = [
    (Call(f"{CONV} {DENSE}", "x", constant("weight")), _layer),
    (Call("nn.avg_pool2d nn.global_avg_pool2d", "x"), _average),
]
