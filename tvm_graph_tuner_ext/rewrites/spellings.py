"""What one TVM or its importers spell in their own way, as the op that it is."""

import itertools
import math
from functools import reduce

import numpy as np

from ..graph.builder import Tensor, concat, where
from ..graph.layouts import Shape
from ..graph.ops import CONV, DENSE, four_sides
from ..graph.ops.composites import DEPTH_TO_SPACE
from ..graph.ops.spec import Attrs
from ..graph.phases import Phase, are_alike, phases_of
from .patterns import Call, constant, number
from .rewriter import Operation, Rewriter, Table

_PAIRWISE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


def _no_change(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    return x if x.shape == node.shape else None


def _dense(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    if weight.rank != 2 or x.dtype != weight.dtype:
        return None
    rows = x.reshape(math.prod(node.shape[:-1]), weight.shape[0])
    product = rows.apply(DENSE, weight.transpose(1, 0), out_dtype=node.attrs["out_dtype"])
    return product.reshape(*node.shape)


def _batched(r: Rewriter, node: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    """Any product of two activations, as one of two batches of as many matrices."""
    attrs = node.attrs
    if min(x.rank, y.rank) < 2 or x.dtype != y.dtype or not node.result.size:
        return None
    is_done = node.op == "matmul" and x.shape[:-2] == y.shape[:-2] and len(node.shape) == 3
    if is_done or (node.op == DENSE and (y.is_constant or x.dtype != "float32")):
        return None
    batch = node.shape[:-2]
    left = _as_batch(r, x, batch, attrs.get("transpose_a", False))
    right = _as_batch(r, y, batch, attrs.get("transpose_b", node.op == DENSE))
    product = left.apply("matmul", right, name=node.name, out_dtype=attrs["out_dtype"])
    return product.reshape(*node.shape)


def _as_batch(r: Rewriter, x: Tensor, batch: Shape, is_transposed: bool) -> Tensor:
    if is_transposed:
        swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        source = r.source(x)
        if source and source.op == "transpose" and source.attrs["axes"] == swap:
            x = source.inputs[0]
        else:
            x = x.transpose(*swap)
    matrix = x.shape[-2:]
    if math.prod(x.shape[:-2]) != math.prod(batch):
        x = x.broadcast_to((*batch, *matrix))
    return x.reshape(math.prod(batch), *matrix)


def _global_pool(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    layout = node.attrs["layout"]
    if node.attrs["output_size"] != (1, 1) or node.attrs["out_layout"] not in ("", layout):
        return None
    return x.apply("nn.global_avg_pool2d", layout=layout) if len(layout) == 4 else None


def _stacked(r: Rewriter, node: Operation, stack: Operation) -> Tensor | None:
    """A sum, mean, max or min of several tensors, written as a reduction over their stack."""
    expected = {"axis": (0,), "keepdims": False, "exclude": False}
    if stack.attrs["axis"] != 0 or node.attrs != expected or stack.result.dtype != "float32":
        return None
    total = reduce(lambda a, b: a.apply(_PAIRWISE[node.op], b), stack.inputs)
    return total / len(stack.inputs) if node.op == "mean" else total


def _lrn(
    r: Rewriter, node: Operation, x: Tensor, pool: Operation, mean: Operation, **numbers: float
) -> Tensor | None:
    """LRN, written as a 3-D average of squares."""
    size = pool.attrs["pool_size"][0]
    if x.rank != 4 or x.dtype != "float32" or mean.shape != x.shape:
        return None
    expected: Attrs = dict(pool_size=(size, 1, 1), padding=(size // 2, 0, 0) * 2, layout="NCDHW")
    expected |= dict(strides=(1, 1, 1), dilation=(1, 1, 1), count_include_pad=True)
    volumes = {pool.shape, pool.inputs[0].shape}
    if volumes != {(x.shape[0], 1, *x.shape[1:])} or pool.attrs | expected != pool.attrs:
        return None
    return x.apply("nn.lrn", size=size, **numbers)


def _as_plane(sizes: Shape) -> Shape:
    """A length as a plane of one row."""
    return (1, *sizes)[-2:]


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], *_as_plane(x.shape[2:]))


def _conv1d(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    attrs = node.attrs
    if (attrs["data_layout"], attrs["kernel_layout"]) != ("NCW", "OIW") or attrs["out_layout"]:
        return None
    before, after = (attrs["padding"] * 2)[:2]
    y = _as_image(x).apply(
        CONV,
        _as_image(weight),
        name=node.name,
        strides=_as_plane(attrs["strides"]),
        dilation=_as_plane(attrs["dilation"]),
        padding=(0, before, 0, after),
        groups=attrs["groups"],
        out_dtype=attrs["out_dtype"] or "",
    )
    return y.reshape(*node.shape)


def _conv_transpose(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    """A conv with channels for each phase of the stride, which then become pixels."""
    attrs = node.attrs
    layouts = attrs["data_layout"], attrs["kernel_layout"], attrs["out_layout"]
    is_plain = layouts in (("NCHW", "IOHW", ""), ("NCW", "IOW", "")) and attrs["groups"] == 1
    if not is_plain or {x.dtype, weight.dtype, node.result.dtype} != {"float32"}:
        return None
    corner = (0, attrs["padding"][0]) if x.rank == 3 else four_sides(attrs["padding"])[:2]
    x = _as_image(x)
    weight = _as_image(weight).transpose(1, 0, 2, 3)
    block = _as_plane(attrs["strides"])
    dilation = _as_plane(attrs["dilation"])
    size = _as_plane(node.shape[2:])
    taps = weight.shape[2:]
    ends = [start + length for start, length in zip(corner, size)]
    rows, plane = zip(*map(phases_of, x.shape[2:], taps, block, dilation, ends))

    def filters(down: Phase, across: Phase) -> Tensor:
        return weight.take(np.array(down.taps), 2).take(np.array(across.taps), 3)

    def conv(down: Phase, across: Phase, kernel: Tensor) -> Tensor:
        padding = down.before, across.before, down.after, across.after
        steps = down.dilation, across.dilation
        return x.apply(CONV, kernel, name=node.name, padding=padding, dilation=steps)

    pairs = list(itertools.product(*rows))
    if all(map(are_alike, taps, block, dilation)):
        y = conv(rows[0][0], rows[1][0], concat([filters(*pair) for pair in pairs], 0))
    else:
        zeros = x.like(np.zeros((*node.shape[:2], *plane)))
        parts = [conv(a, b, filters(a, b)) if a.taps and b.taps else zeros for a, b in pairs]
        y = concat(parts, 1)
    return y.apply(DEPTH_TO_SPACE, block=block, corner=corner, size=size).reshape(*node.shape)


def _attention(r: Rewriter, node: Operation) -> Tensor | None:
    """Relax's attention, whose tensors are batch, positions, heads and features."""
    attrs = node.attrs
    q, k, v, *bias = node.inputs
    batch, queries, heads, _ = node.shape
    _, keys, key_heads, depth = k.shape
    if attrs["window_size"] is not None or q.dtype != "float32":
        return None

    def by_head(x: Tensor, *order: int) -> Tensor:
        x = x.transpose(*order)
        return x.reshape(batch * key_heads, math.prod(x.shape[1:3]) // key_heads, x.shape[3])

    scores = by_head(q, 0, 2, 1, 3).apply("matmul", by_head(k, 0, 2, 3, 1))
    scale = depth**-0.5 if attrs["scale"] is None else attrs["scale"]
    scores = scores.reshape(batch, heads, queries, keys) * scale
    if bias:
        scores = scores + bias[0]
    if attrs["causal_mask"]:
        ahead = abs(keys - queries) if attrs["causal_mask"] == "BottomRight" else 0
        scores = where(r.constant(np.tri(queries, keys, ahead, bool)), scores, -math.inf)
    grouped = batch * key_heads, heads // key_heads * queries, keys
    y = scores.apply("nn.softmax").reshape(*grouped).apply("matmul", by_head(v, 0, 2, 1, 3))
    return y.reshape(batch, heads, queries, y.shape[2]).transpose(0, 2, 1, 3)


def _variance(r: Rewriter, node: Operation, x: Tensor, mean: Tensor) -> Tensor | None:
    """Relay's variance, which is given the mean."""
    attrs = {name: node.attrs[name] for name in ("axis", "keepdims", "exclude")}
    count = x.size // max(node.result.size, 1)
    if x.dtype != "float32" or count < 2:
        return None
    centred = x - mean
    y = (centred * centred).apply("mean", name=node.name, **attrs)
    return y * (count / (count - 1)) if node.attrs["unbiased"] else y


_SQUARES = Call("reshape", Call("multiply", "x", "x"))
_MEAN_SQUARE = Call("reshape", Call("nn.avg_pool3d", _SQUARES, name="pool"), name="mean")
_LRN_BASE = Call("add", Call("multiply", _MEAN_SQUARE, number("alpha")), number("bias"))

TABLE: Table = [
    (Call("reshape broadcast_to copy nn.dropout", "x"), _no_change),
    (Call("matmul", "x", constant("weight")), _dense),
    (Call(f"matmul nn.batch_matmul {DENSE}", "x", "y"), _batched),
    (Call("nn.conv1d", "x", constant("weight")), _conv1d),
    (Call("nn.conv1d_transpose nn.conv2d_transpose", "x", constant("weight")), _conv_transpose),
    (Call("nn.attention nn.attention_bias"), _attention),
    (Call("nn.adaptive_avg_pool2d", "x"), _global_pool),
    (Call("sum mean max min", Call("stack", name="stack")), _stacked),
    (Call("divide", "x", Call("power", _LRN_BASE, number("beta"))), _lrn),
    (Call("variance", "x", "mean"), _variance),
    # In steps that a kernel's epilogue has.
    (Call("square", "x"), lambda r, node, x: x * x),
    (Call("nn.silu", "x"), lambda r, node, x: x * x.apply("sigmoid")),
]
