"""Relay's QNN ops, spelled as the ONNX reader spells its own. The rarer ones stay with TVM."""

import numpy as np

from ..graph.builder import Tensor
from ..graph.ops import CONV, DENSE, OPS
from ..graph.workloads import BYTES
from .patterns import Call
from .rewriter import Operation, Rewriter, Table

# TVM's requantize takes halves up. This much of a step does the same, and changes little else.
_UPWARD = 2.0**-14
_BINARY = {"qnn.add": "add", "qnn.subtract": "subtract", "qnn.mul": "multiply"}


def _spread(grid: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast over `x`."""
    return grid.reshape() if grid.size == 1 else grid.along(axis, x.rank)


def _centred(x: Tensor, zero: Tensor, axis: int, dtype: str = "int16") -> Tensor:
    return x.astype(dtype) - _spread(zero, x, axis).astype(dtype)


def _real(x: Tensor, scale: Tensor, zero: Tensor, axis: int = -1) -> Tensor:
    return _centred(x, zero, axis, "float32") * _spread(scale, x, axis)


def _rounded(y: Tensor, scale: Tensor, zero: Tensor, dtype: str, axis: int = -1) -> Tensor:
    steps = (y / _spread(scale, y, axis)).apply("round_even")
    ends = np.iinfo(dtype)
    return (steps + _spread(zero, y, axis).astype("float32")).clip(ends.min, ends.max).astype(dtype)


def _nudged(y: Tensor, scale: Tensor) -> Tensor:
    return y + scale.reshape() * _UPWARD


def _takes_bytes(node: Operation) -> bool:
    return all(x.dtype in BYTES for x in node.inputs[:2]) and node.result.dtype == "int32"


def _conv(r: Rewriter, node: Operation) -> Tensor | None:
    x, weight, x_zero, weight_zero, *_ = node.inputs
    attrs = node.attrs
    layout = attrs["data_layout"]
    order = attrs["kernel_layout"]
    if not _takes_bytes(node) or len(layout) != 4 or sorted(order) != sorted("OIHW"):
        return None
    # A depthwise conv may have its multiplier on the weight's axis of inputs.
    if weight.shape[order.index("I")] * attrs["groups"] != x.shape[layout.index("C")]:
        return None
    x = _centred(x, x_zero, layout.index("C"))
    weight = _centred(weight, weight_zero, order.index("O"))
    return x.apply(CONV, weight, name=node.name, **{key: attrs[key] for key in OPS[CONV].attrs})


def _dense(r: Rewriter, node: Operation) -> Tensor | None:
    x, weight, x_zero, weight_zero, *_ = node.inputs
    if not _takes_bytes(node) or x.rank != 2:
        return None
    weight = _centred(weight, weight_zero, 0)
    return _centred(x, x_zero, 1).apply(DENSE, weight, name=node.name, out_dtype="int32")


def _batch_matmul(r: Rewriter, node: Operation) -> Tensor | None:
    x, y, x_zero, y_zero, *_ = node.inputs
    if not _takes_bytes(node) or x.shape[0] != y.shape[0]:
        return None
    y = _centred(y, y_zero, 1).transpose(0, 2, 1)
    return _centred(x, x_zero, 1).apply("matmul", y, name=node.name, out_dtype="int32")


def _requantize(r: Rewriter, node: Operation, dtype: str = "") -> Tensor | None:
    x, scale, zero, new_scale, new_zero = node.inputs
    dtype = dtype or node.attrs["out_dtype"]
    if dtype not in BYTES or x.dtype not in (*BYTES, "int32"):
        return None
    if node.attrs["rounding"] == "TONEAREST":
        return None
    y = _nudged(_real(x, scale, zero, node.attrs["axis"]), new_scale)
    return _rounded(y, new_scale, new_zero, dtype)


def _narrowed(r: Rewriter, node: Operation, clip: Operation, wide: Operation) -> Tensor | None:
    """A requantize to 32 bits, a clip and a cast, as PyTorch's importer writes it."""
    if (dtype := node.attrs["dtype"]) not in BYTES:
        return None
    fits = np.iinfo(dtype).min <= clip.attrs["a_min"] <= clip.attrs["a_max"] <= np.iinfo(dtype).max
    result = _requantize(r, wide, dtype) if fits else None
    return None if result is None else result.apply("clip", **clip.attrs)


def _quantize(r: Rewriter, node: Operation) -> Tensor | None:
    x, scale, zero = node.inputs
    dtype = node.attrs["out_dtype"]
    if dtype not in BYTES or x.dtype != "float32":
        return None
    return _rounded(x, scale, zero, dtype, node.attrs["axis"])


def _dequantize(r: Rewriter, node: Operation) -> Tensor | None:
    x, scale, zero = node.inputs
    is_plain = node.result.dtype == "float32" and x.dtype in (*BYTES, "int32")
    return _real(x, scale, zero, node.attrs["axis"]) if is_plain else None


def _binary(r: Rewriter, node: Operation) -> Tensor | None:
    a, b, a_scale, a_zero, b_scale, b_zero, scale, zero = node.inputs
    if (dtype := node.result.dtype) not in BYTES:
        return None
    a = _real(a, a_scale, a_zero, node.attrs["lhs_axis"])
    b = _real(b, b_scale, b_zero, node.attrs["rhs_axis"])
    return _rounded(_nudged(a.apply(_BINARY[node.op], b), scale), scale, zero, dtype)


def _concatenate(r: Rewriter, node: Operation) -> Tensor | None:
    *inputs, scale, zero = node.inputs
    if (dtype := node.result.dtype) not in BYTES:
        return None
    count = len(inputs) // 3
    parts = []
    for x, own_scale, own_zero in (inputs[i::count] for i in range(count)):
        real = _real(x, own_scale, own_zero)
        parts.append(real if own_scale is scale else _nudged(real, scale))
    (joined,) = r.apply("concatenate", *parts, **node.attrs)
    return _rounded(joined, scale, zero, dtype)


_WIDE = Call("qnn.requantize", name="wide", private=True)

TABLE: Table = [
    (Call("qnn.conv2d"), _conv),
    (Call("qnn.dense"), _dense),
    (Call("qnn.batch_matmul"), _batch_matmul),
    (Call("qnn.requantize"), _requantize),
    (Call("cast", Call("clip", _WIDE, name="clip", private=True)), _narrowed),
    (Call("qnn.quantize"), _quantize),
    (Call("qnn.dequantize"), _dequantize),
    (Call(" ".join(_BINARY)), _binary),
    (Call("qnn.concatenate"), _concatenate),
]
