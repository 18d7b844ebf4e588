"""Convs, dense layers, products and average pools of dequantized bytes, run on the bytes."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..graph.builder import Tensor
from ..graph.layouts import PLAIN
from ..graph.ops import CONV, DENSE
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE, INTEGER_POOL
from ..graph.strided import repeats
from ..graph.workloads import BYTES
from .patterns import Call, constant, matches
from .rewriter import Operation, Rewriter, Table
from .views import Movement, before_moves, moves_before, views_of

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

    data: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None
    moves: Sequence[Movement] = ()

    @property
    def is_per_tensor(self) -> bool:
        return all(x is None or x.size == 1 for x in (self.zero, self.scale))

    def moved(self, x: Tensor) -> Tensor:
        """Another tensor of the data's shape, after the same moves."""
        for node, result in reversed(self.moves):
            results = x.builder.apply(node.op, x, *node.inputs[1:], **node.attrs)
            x = results[node.outputs.index(result)]
        return x

    def centred(self) -> Tensor:
        """Any byte less any other fits in 16 bits."""
        wide = self.data.astype("int16")
        return wide if self.zero is None else wide - self.zero.astype("int16")


def dequantized(r: Rewriter, value: Tensor) -> Dequantized | None:
    moves = moves_before(r, value)
    source = before_moves(value, moves)
    for form in _FORMS.get(value.dtype, ()):
        for found in matches(form, source, r, {}):
            x = Dequantized(**found, moves=moves)
            is_whole = x.data.dtype in BYTES and x.data.shape == source.shape
            if is_whole and (x.zero is None or _holds_bytes(r, x.zero, x.data.dtype)):
                return x._replace(zero=None) if everywhere(r, x.zero) == 0 else x
    return None


def _uncast(r: Rewriter, x: Tensor) -> Tensor:
    source = r.source(r.unshaped(x))
    if source and source.op == "cast" and source.inputs[0].dtype in (*BYTES, "int32"):
        return source.inputs[0]
    return x


def _holds_bytes(r: Rewriter, zero: Tensor, dtype: str) -> bool:
    zero = _uncast(r, zero)
    if zero.dtype == dtype:
        return True
    array = r.array(zero)
    ends = np.iinfo(dtype)
    return array is not None and np.array_equal(array, np.rint(array).clip(ends.min, ends.max))


def everywhere(r: Rewriter, zero: Tensor | None) -> float | None:
    """A zero point that is the same for all channels, and written in the model."""
    array = np.zeros(1) if zero is None else r.array(_uncast(r, zero))
    return None if array is None or array.min() != array.max() else float(array.min())


def same_grid(r: Rewriter, x: Dequantized, scale: Tensor, zero: Tensor | None) -> bool:
    scales = [everywhere(r, value) for value in (x.scale, scale) if value is not None]
    zeros = [everywhere(r, value) for value in (x.zero, zero)]
    return all(len(p) == 2 and p[0] == p[1] and p[0] is not None for p in (scales, zeros))


def _weight(r: Rewriter, w: Dequantized) -> Tensor:
    """The weight less its zero point, in the narrowest type. Only int8 goes four at a time."""
    if w.zero is None:
        return w.moved(w.data)
    fits = w.data.dtype == "uint8" and everywhere(r, w.zero) == 128
    return w.moved(w.centred().astype("int8") if fits else w.centred())


def _output_scales(r: Rewriter, w: Dequantized) -> Tensor | None:
    """The weight's scale for each output channel, unless it varies within one."""
    if w.scale is None:
        return r.constant(1, "float32")
    if w.scale.size == 1:
        return w.scale
    spread = w.moved(w.scale.broadcast_to(w.data.shape))
    holder, view = next(views_of(r, spread))
    if (axes := view.axes(spread.shape)) is None or not all(map(repeats, axes[1:])):
        return None
    return holder.reshape(view.size).take(view.indices(spread.shape).ravel(), 0)


def _scaled(sums: Tensor, *scales: Tensor | None) -> Tensor:
    """The sums as real numbers."""
    result = sums.astype("float32")
    factors = [x.reshape() if x.size == 1 else x for x in scales if x is not None]
    return result * reduce(operator.mul, factors) if factors else result


def _layer(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    data = dequantized(r, x)
    w = dequantized(r, weight)
    if not (data and w and node.spec and data.is_per_tensor and x.size):
        return None
    is_real = x.dtype == "float32"
    if node.result.dtype != ("float32" if is_real else "int32") or x.dtype != weight.dtype:
        return None
    if is_real and math.prod(weight.shape[1:]) > _MOST_PRODUCTS:
        return None
    layout = node.attrs.get("data_layout", "NC")
    is_plain = node.attrs.get("kernel_layout", "OIHW") == "OIHW" and len(layout) == x.rank
    scales = _output_scales(r, w) if is_plain else None
    if scales is None or node.attrs.get("out_layout") not in (None, "", layout):
        return None
    zero = r.constant(0, "int32") if data.zero is None else data.zero
    sums = data.moved(data.data).apply(
        INTEGER_CONV if node.op == CONV else INTEGER_DENSE,
        _weight(r, w),
        zero.astype("int32").reshape(1),
        name=node.name,
        **node.attrs | {"out_dtype": "int32"},
    )
    return _scaled(sums, data.scale, scales.along(layout.index("C"), x.rank)) if is_real else sums


def _matmul(r: Rewriter, node: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    """The moves come after the centring, where a kernel can read through them."""
    a = dequantized(r, x)
    b = dequantized(r, y)
    if not (a and b and node.spec) or len(node.shape) != 3 or x.shape[-1] > _MOST_PRODUCTS:
        return None
    if not (node.result.dtype == x.dtype == "float32" and a.is_per_tensor and b.is_per_tensor):
        return None
    left = a.moved(a.centred())
    right = b.moved(b.centred())
    return _scaled(left.apply("matmul", right, name=node.name, out_dtype="int32"), a.scale, b.scale)


def _average(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    data = dequantized(r, x)
    attrs = node.attrs
    if not (data and node.spec and data.is_per_tensor) or x.dtype != "float32":
        return None
    counts_padding = attrs.get("count_include_pad") and any(attrs["padding"])
    if attrs["layout"] not in (PLAIN, "NHWC") or (counts_padding and data.zero is not None):
        return None
    plane = tuple(x.shape[attrs["layout"].index(axis)] for axis in "HW")
    if math.prod(attrs.get("pool_size", plane)) > _MOST_BYTES:
        return None
    y = data.moved(data.data).apply(INTEGER_POOL, name=node.name, **{"pool_size": plane} | attrs)
    if data.zero is not None:
        y = y - data.zero.reshape()
    return y if data.scale is None else y * data.scale.reshape()


MATMULS: Table = [(Call("matmul", "x", "y"), _matmul)]
TABLE: Table = [
    (Call(f"{CONV} {DENSE}", "x", constant("weight")), _layer),
    (Call("nn.avg_pool2d nn.global_avg_pool2d", "x"), _average),
]
