"""What one TVM or its importers spell in their own way, as the op that it is."""

import itertools
import math
from functools import reduce

import numpy as np

from ..graph.graph import Node
from ..graph.ops import CONV, DENSE, four_sides
from ..graph.ops.composites import DEPTH_TO_SPACE
from ..graph.ops.spec import Attrs
from ..graph.phases import Phase, are_alike, phases_of
from .patterns import Call, constant, number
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


def _stacks(r: Rewriter, node: Node, x: int, y: int) -> int | None:
    """Any product of two activations as one of two stacks of as many matrices."""
    shape, attrs = r.shape(node), node.attrs
    if min(len(r.shape(x)), len(r.shape(y))) < 2 or r.dtype(x) != r.dtype(y) or 0 in shape:
        return None
    is_done = node.op == "matmul" and r.shape(x)[:-2] == r.shape(y)[:-2] and len(shape) == 3
    if is_done or (node.op == DENSE and (r.is_constant(y) or r.dtype(x) != "float32")):
        return None
    stacks = []
    for value, turned in (
        (x, attrs.get("transpose_a")),
        (y, attrs.get("transpose_b", node.op == DENSE)),
    ):
        if turned:
            rank, source = len(r.shape(value)), r.producer(value)
            swap = (*range(rank - 2), rank - 1, rank - 2)
            undoes = source and source.op == "transpose" and source.node.attrs["axes"] == swap
            value = (
                source.operands[0] if source and undoes else r.make("transpose", value, axes=swap)
            )
        matrix = r.shape(value)[-2:]
        if math.prod(r.shape(value)[:-2]) != math.prod(shape[:-2]):
            value = r.make("broadcast_to", value, shape=(*shape[:-2], *matrix))
        stacks.append(r.reshape(value, (math.prod(shape[:-2]), *matrix)))
    return r.reshape(r.make("matmul", *stacks, name=node.name, out_dtype=attrs["out_dtype"]), shape)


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


def _conv1d(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    attrs = node.attrs
    if (attrs["data_layout"], attrs["kernel_layout"]) != ("NCW", "OIW") or attrs["out_layout"]:
        return None
    x, weight = (r.reshape(v, (*r.shape(v)[:2], 1, r.shape(v)[2])) for v in (x, weight))
    before, after = (attrs["padding"] * 2)[:2]
    line = dict(strides=(1, *attrs["strides"]), dilation=(1, *attrs["dilation"]))
    rest = dict(
        padding=(0, before, 0, after), groups=attrs["groups"], out_dtype=attrs["out_dtype"] or ""
    )
    return r.reshape(r.make(CONV, x, weight, name=node.name, **line, **rest), r.shape(node))


def _conv_transpose(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    """A conv with channels for each phase of the stride, which then become pixels."""
    attrs, shape, line = node.attrs, r.shape(node), len(r.shape(node)) == 3
    layouts = attrs["data_layout"], attrs["kernel_layout"], attrs["out_layout"]
    is_plain = layouts in (("NCHW", "IOHW", ""), ("NCW", "IOW", "")) and attrs["groups"] == 1
    if not is_plain or {r.dtype(v) for v in (x, weight, node.outputs[0])} != {"float32"}:
        return None
    x, weight = (r.reshape(v, (*r.shape(v)[:2], *(1, *r.shape(v)[2:])[-2:])) for v in (x, weight))
    block, dilation = ((1, *attrs[name])[-2:] for name in ("strides", "dilation"))
    corner = (0, attrs["padding"][0]) if line else four_sides(attrs["padding"])[:2]
    size, taps = (1, *shape[2:])[-2:], r.shape(weight)[2:]
    ends = [start + length for start, length in zip(corner, size)]
    rows, plane = zip(*map(phases_of, r.shape(x)[2:], taps, block, dilation, ends))
    weight = r.make("transpose", weight, axes=(1, 0, 2, 3))

    def filters(down: Phase, across: Phase) -> int:
        some = r.make("take", weight, r.graph.add_array(np.array(down.taps)), axis=2)
        return r.make("take", some, r.graph.add_array(np.array(across.taps)), axis=3)

    def conv(down: Phase, across: Phase, kernel: int) -> int:
        padding = down.before, across.before, down.after, across.after
        steps = down.dilation, across.dilation
        return r.make(CONV, x, kernel, name=node.name, padding=padding, dilation=steps)

    pairs = list(itertools.product(*rows))
    if all(map(are_alike, taps, block, dilation)):
        y = conv(rows[0][0], rows[1][0], r.make("concatenate", *(filters(*pair) for pair in pairs)))
    else:
        zeros = r.graph.add_array(np.zeros((*shape[:2], *plane), "float32"))
        parts = [conv(a, b, filters(a, b)) if a.taps and b.taps else zeros for a, b in pairs]
        y = r.make("concatenate", *parts, axis=1) if parts[1:] else parts[0]
    return r.reshape(r.make(DEPTH_TO_SPACE, y, block=block, corner=corner, size=size), shape)


def _attention(r: Rewriter, node: Node) -> int | None:
    """Relax's, whose tensors are batch, positions, heads and features."""
    (batch, queries, heads, _), attrs = r.shape(node), node.attrs
    _, keys, key_heads, depth = r.shape(node.inputs[1])
    if attrs["window_size"] is not None or r.dtype(node.inputs[0]) != "float32":
        return None

    def stack(x: int, *order: int) -> int:
        x = r.make("transpose", x, axes=order)
        return r.reshape(
            x, (batch * key_heads, math.prod(r.shape(x)[1:3]) // key_heads, r.shape(x)[3])
        )

    q, k, v, *bias = node.inputs
    scores = r.make("matmul", stack(q, 0, 2, 1, 3), stack(k, 0, 2, 3, 1))
    scale = r.scalar(depth**-0.5 if attrs["scale"] is None else attrs["scale"], q)
    scores = r.make("multiply", r.reshape(scores, (batch, heads, queries, keys)), scale)
    scores = r.make("add", scores, *bias) if bias else scores
    if attrs["causal_mask"]:
        ahead = abs(keys - queries) if attrs["causal_mask"] == "BottomRight" else 0
        seen = r.graph.add_array(np.tri(queries, keys, ahead, bool))
        scores = r.make("where", seen, scores, r.scalar(-math.inf, q))
    shares = r.reshape(
        r.make("nn.softmax", scores), (batch * key_heads, heads // key_heads * queries, keys)
    )
    y = r.make("matmul", shares, stack(v, 0, 2, 1, 3))
    y = r.reshape(y, (batch, heads, queries, r.shape(y)[2]))
    return r.make("transpose", y, axes=(0, 2, 1, 3))


def _variance(r: Rewriter, node: Node, x: int, mean: int) -> int | None:
    """Relay's, which is given the mean."""
    attrs = {name: node.attrs[name] for name in ("axis", "keepdims", "exclude")}
    count = math.prod(r.shape(x)) // max(math.prod(r.shape(node)), 1)
    if r.dtype(x) != "float32" or count < 2:
        return None
    centred = r.make("subtract", x, mean)
    y = r.make("mean", r.make("multiply", centred, centred), name=node.name, **attrs)
    return r.make("multiply", y, r.scalar(count / (count - 1), y)) if node.attrs["unbiased"] else y


_SQUARES = Call("reshape", Call("multiply", "x", "x"))
_MEAN_SQUARE = Call("reshape", Call("nn.avg_pool3d", _SQUARES, name="pool"), name="mean")
_LRN_BASE = Call("add", Call("multiply", _MEAN_SQUARE, number("alpha")), number("bias"))

TABLE: Table = [
    (Call("reshape broadcast_to copy nn.dropout", "x"), _no_change),
    (Call("matmul", "x", constant("weight")), _dense),
    (Call(f"matmul nn.batch_matmul {DENSE}", "x", "y"), _stacks),
    (Call("nn.conv1d", "x", constant("weight")), _conv1d),
    (Call("nn.conv1d_transpose nn.conv2d_transpose", "x", constant("weight")), _conv_transpose),
    (Call("nn.attention nn.attention_bias"), _attention),
    (Call("nn.adaptive_avg_pool2d", "x"), _global_pool),
    (Call("sum mean max min", Call("stack", name="stack")), _stacked),
    (Call("divide", "x", Call("power", _LRN_BASE, number("beta"))), _lrn),
    (Call("variance", "x", "mean"), _variance),
    # In steps that a kernel's epilogue has.
    (Call("square", "x"), lambda r, node, x: r.make("multiply", x, x)),
    (Call("nn.silu", "x"), lambda r, node, x: r.make("multiply", x, r.make("sigmoid", x))),
]
