"""Relay's QNN ops, spelled as the ONNX reader spells its own. The rarer ones stay with TVM."""

import math

import numpy as np

from ..graph.graph import Node
from ..graph.ops import CONV, DENSE, OPS
from ..graph.workloads import BYTES
from .patterns import Call
from .rewriter import Rewriter, Table

# TVM's requantize takes halves up. This much of a step does the same, and changes little else.
_UPWARD = 2.0**-14
_BINARY = {"qnn.add": "add", "qnn.subtract": "subtract", "qnn.mul": "multiply"}


def _spread(r: Rewriter, grid: int, x: int, axis: int) -> int:
    if math.prod(r.shape(grid)) == 1:
        return r.reshape(grid, ())
    return r.along(grid, axis, len(r.shape(x)))


def _centred(r: Rewriter, x: int, zero: int, axis: int, dtype: str = "int16") -> int:
    zero = r.make("cast", _spread(r, zero, x, axis), dtype=dtype)
    return r.make("subtract", r.make("cast", x, dtype=dtype), zero)


def _real(r: Rewriter, x: int, scale: int, zero: int, axis: int = -1) -> int:
    return r.make("multiply", _centred(r, x, zero, axis, "float32"), _spread(r, scale, x, axis))


def _rounded(r: Rewriter, y: int, scale: int, zero: int, dtype: str, axis: int = -1) -> int:
    zero = r.make("cast", _spread(r, zero, y, axis), dtype="float32")
    y = r.make("add", r.make("round_even", r.make("divide", y, _spread(r, scale, y, axis))), zero)
    ends = dict(a_min=float(np.iinfo(dtype).min), a_max=float(np.iinfo(dtype).max))
    return r.make("cast", r.make("clip", y, **ends), dtype=dtype)


def _nudged(r: Rewriter, y: int, scale: int) -> int:
    return r.make("add", y, r.make("multiply", r.reshape(scale, ()), r.scalar(_UPWARD, scale)))


def _takes_bytes(r: Rewriter, node: Node) -> bool:
    are_bytes = all(r.dtype(x) in BYTES for x in node.inputs[:2])
    return are_bytes and r.dtype(node.outputs[0]) == "int32"


def _conv(r: Rewriter, node: Node) -> int | None:
    (x, weight, x_zero, weight_zero, *_), attrs = node.inputs, node.attrs
    layout, order = attrs["data_layout"], attrs["kernel_layout"]
    if not _takes_bytes(r, node) or len(layout) != 4 or sorted(order) != sorted("OIHW"):
        return None
    # A depthwise conv may have its multiplier on the weight's axis of inputs.
    if r.shape(weight)[order.index("I")] * attrs["groups"] != r.shape(x)[layout.index("C")]:
        return None
    x = _centred(r, x, x_zero, layout.index("C"))
    weight = _centred(r, weight, weight_zero, order.index("O"))
    return r.make(CONV, x, weight, name=node.name, **{key: attrs[key] for key in OPS[CONV].attrs})


def _dense(r: Rewriter, node: Node) -> int | None:
    x, weight, x_zero, weight_zero, *_ = node.inputs
    if not _takes_bytes(r, node) or len(r.shape(x)) != 2:
        return None
    operands = _centred(r, x, x_zero, 1), _centred(r, weight, weight_zero, 0)
    return r.make(DENSE, *operands, name=node.name, out_dtype="int32")


def _batch_matmul(r: Rewriter, node: Node) -> int | None:
    x, y, x_zero, y_zero, *_ = node.inputs
    if not _takes_bytes(r, node) or r.shape(x)[0] != r.shape(y)[0]:
        return None
    y = r.make("transpose", _centred(r, y, y_zero, 1), axes=(0, 2, 1))
    return r.make("matmul", _centred(r, x, x_zero, 1), y, name=node.name, out_dtype="int32")


def _requantize(r: Rewriter, node: Node, dtype: str = "") -> int | None:
    (x, scale, zero, new_scale, new_zero), dtype = node.inputs, dtype or node.attrs["out_dtype"]
    if dtype not in BYTES or r.dtype(x) not in (*BYTES, "int32"):
        return None
    if node.attrs["rounding"] == "TONEAREST":
        return None
    y = _nudged(r, _real(r, x, scale, zero, node.attrs["axis"]), new_scale)
    return _rounded(r, y, new_scale, new_zero, dtype)


def _narrowed(r: Rewriter, node: Node, clip: Node, wide: Node) -> int | None:
    """As PyTorch's importer writes it."""
    if (dtype := node.attrs["dtype"]) not in BYTES:
        return None
    fits = np.iinfo(dtype).min <= clip.attrs["a_min"] <= clip.attrs["a_max"] <= np.iinfo(dtype).max
    result = _requantize(r, wide, dtype) if fits else None
    return None if result is None else r.make("clip", result, **clip.attrs)


def _quantize(r: Rewriter, node: Node) -> int | None:
    (x, scale, zero), dtype = node.inputs, node.attrs["out_dtype"]
    if dtype not in BYTES or r.dtype(x) != "float32":
        return None
    return _rounded(r, x, scale, zero, dtype, node.attrs["axis"])


def _dequantize(r: Rewriter, node: Node) -> int | None:
    x, scale, zero = node.inputs
    is_plain = r.dtype(node.outputs[0]) == "float32" and r.dtype(x) in (*BYTES, "int32")
    return _real(r, x, scale, zero, node.attrs["axis"]) if is_plain else None


def _binary(r: Rewriter, node: Node) -> int | None:
    a, b, *grids, scale, zero = node.inputs
    if (dtype := r.dtype(node.outputs[0])) not in BYTES:
        return None
    a = _real(r, a, grids[0], grids[1], node.attrs["lhs_axis"])
    b = _real(r, b, grids[2], grids[3], node.attrs["rhs_axis"])
    return _rounded(r, _nudged(r, r.make(_BINARY[node.op], a, b), scale), scale, zero, dtype)


def _concatenate(r: Rewriter, node: Node) -> int | None:
    *inputs, scale, zero = node.inputs
    count, dtype = len(inputs) // 3, r.dtype(node.outputs[0])
    if dtype not in BYTES:
        return None
    parts = [_real(r, *inputs[i::count]) for i in range(count)]
    parts = [x if s == scale else _nudged(r, x, scale) for x, s in zip(parts, inputs[count:])]
    return _rounded(r, r.make("concatenate", *parts, **node.attrs), scale, zero, dtype)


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
