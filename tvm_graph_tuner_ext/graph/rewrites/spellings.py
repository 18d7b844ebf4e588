"""What one TVM or its importers spell in their own way, as the op that it is."""

import math
from functools import reduce

from ..graph import Node
from ..ops import DENSE
from ..ops.spec import Attrs
from ..patterns import Call, constant, number
from .rewriter import Rewriter, Table

_PAIRWISE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


def _no_change(r: Rewriter, node: Node, x: int) -> int | None:
    return x if r.shape(x) == r.shape(node) else None


def _dense(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    sizes, out_dtype = r.shape(weight), node.attrs["out_dtype"]
    if len(sizes) != 2 or r.dtype(x) != r.dtype(weight):
        return None
    rows = r.reshape(x, (math.prod(r.shape(node)[:-1]), sizes[0]))
    product = r.make(DENSE, rows, r.make("transpose", weight, axes=(1, 0)), out_dtype=out_dtype)
    return r.reshape(product, r.shape(node))


def _matmul(r: Rewriter, node: Node, x: int, y: int, swap: Node) -> int | None:
    plain = not node.attrs["transpose_a"] and node.attrs["transpose_b"]
    if not plain or swap.attrs["axes"] != (0, 2, 1) or r.shape(x)[0] != r.shape(y)[0]:
        return None
    return r.make("matmul", x, y, out_dtype=node.attrs["out_dtype"])


def _global_pool(r: Rewriter, node: Node, x: int) -> int | None:
    layout = node.attrs["layout"]
    if node.attrs["output_size"] != (1, 1) or node.attrs["out_layout"] not in ("", layout):
        return None
    return r.make("nn.global_avg_pool2d", x, layout=layout) if len(layout) == 4 else None


def _stacked(r: Rewriter, node: Node, stack: Node) -> int | None:
    """A sum, mean, max or min of several tensors, as a reduction over their stack."""
    expected = {"axis": (0,), "keepdims": False, "exclude": False}
    if stack.attrs["axis"] != 0 or node.attrs != expected or r.dtype(stack.inputs[0]) != "float32":
        return None
    total = reduce(lambda a, b: r.make(_PAIRWISE[node.op], a, b), stack.inputs)
    if node.op != "mean":
        return total
    return r.make("divide", total, r.scalar(len(stack.inputs), total))


def _lrn(r: Rewriter, node: Node, x: int, pool: Node, mean: Node, **numbers: float) -> int | None:
    """LRN as a 3-D average of squares."""
    shape, size = r.shape(x), pool.attrs["pool_size"][0]
    if len(shape) != 4 or r.dtype(x) != "float32" or r.shape(mean) != shape:
        return None
    expected: Attrs = dict(pool_size=(size, 1, 1), padding=(size // 2, 0, 0) * 2, layout="NCDHW")
    expected |= dict(strides=(1, 1, 1), dilation=(1, 1, 1), count_include_pad=True)
    volumes = {r.shape(pool), r.shape(pool.inputs[0])}
    if volumes != {(shape[0], 1, *shape[1:])} or pool.attrs | expected != pool.attrs:
        return None
    return r.make("nn.lrn", x, size=size, **numbers)


def _gelu(r: Rewriter, node: Node, x: int) -> int | None:
    if r.dtype(x) != "float32":
        return None
    half, erf = r.scalar(0.5, x), r.make("erf", r.make("multiply", x, r.scalar(0.5**0.5, x)))
    return r.make("multiply", x, r.make("add", r.make("multiply", erf, half), half))


_SQUARES = Call("reshape", Call("multiply", "x", "x"))
_MEAN_SQUARE = Call("reshape", Call("nn.avg_pool3d", _SQUARES, name="pool"), name="mean")
_LRN_BASE = Call("add", Call("multiply", _MEAN_SQUARE, number("alpha")), number("bias"))

TABLE: Table = [
    (Call("reshape broadcast_to copy nn.dropout", "x"), _no_change),
    (Call("matmul", "x", constant("weight")), _dense),
    (Call("nn.batch_matmul", "x", Call("transpose", "y", name="swap")), _matmul),
    (Call("nn.adaptive_avg_pool2d", "x"), _global_pool),
    (Call("sum mean max min", Call("stack", name="stack")), _stacked),
    (Call("divide", "x", Call("power", _LRN_BASE, number("beta"))), _lrn),
    # In steps that a kernel's epilogue has.
    (Call("square", "x"), lambda r, node, x: r.make("multiply", x, x)),
    (Call("nn.silu", "x"), lambda r, node, x: r.make("multiply", x, r.make("sigmoid", x))),
    (Call("nn.gelu", "x"), _gelu),
]
