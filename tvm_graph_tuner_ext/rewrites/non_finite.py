"""The ops that TVM compiles, spelled so that NaN and infinities come out as IEEE 754 has them.

A Graph's ops mean what numpy's do. TVM's differ: its simplifier takes floats for reals, its `max`
gives the second operand if either is NaN, and its maxima start from the last finite number.
These are the last rewrites before a graph is written, so no pattern has to know their forms.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from ..graph.graph import Graph, Node
from ..graph.ops.composites import CHOICE, SCATTER
from .patterns import Call
from .rewriter import Rewriter, Table, rewritten

_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
_MAXIMA = """
    max nn.max_pool1d nn.max_pool2d nn.max_pool3d nn.global_max_pool2d
    nn.adaptive_max_pool1d nn.adaptive_max_pool2d nn.adaptive_max_pool3d
"""
_NEAR_ZERO = 0.1  # within it a difference of exponentials loses digits, and a series has them
_SERIES = {
    "sinh": [1 / math.factorial(n) for n in range(1, 12, 2)],
    "tanh": [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075],
}


def in_ieee_terms(graph: Graph) -> Graph:
    """The same graph, in the forms that TVM computes rightly on every float."""
    casts = (node for node in graph.nodes if node.op == "cast")
    truncated = {node.inputs[0] for node in casts if "int" in graph.values[node.outputs[0]].dtype}
    table: Table = [
        (Call("nn.relu", "x"), _relu),
        (Call("clip", "x"), partial(_clip, truncated=truncated)),
        (Call("maximum minimum", "a", "b"), _extreme),
        (Call(_COMPARISONS, "a", "b"), _comparison),
        (Call(CHOICE, "a", "b", "yes", "no"), _choice),
        (Call("cast", "x"), _truth),
        (Call("sign", "x"), _sign),
        (Call("subtract", "a", "b"), _difference),
        (Call("multiply divide", "a", "b"), _with_zero),
        (Call("nn.leaky_relu", "x"), _leaky_relu),
        (Call(f"min {_MAXIMA}", "x"), _extremes_of),
        (Call(f"scatter_elements {SCATTER}", "x", "indices", "updates"), _scatter),
        (Call("argsort", "x"), _argsort),
        (Call("sinh cosh tanh", "x"), _hyperbolic),
    ]
    return rewritten(graph, [(pattern, partial(_on_floats, rewrite)) for pattern, rewrite in table])


def _on_floats(rewrite: Callable[..., Any], r: Rewriter, node: Node, **found: int) -> int | None:
    return rewrite(r, node, **found) if r.dtype(node.inputs[0]).startswith("float") else None


def _is_number(r: Rewriter, value: int) -> bool:
    """Whether it is written in the model, and holds no NaN."""
    array = r.array(value)
    return array is not None and not np.isnan(array).any()


def _relu(r: Rewriter, node: Node, x: int) -> int:
    return r.make("maximum", r.scalar(0, x), x, name=node.name)


def _clip(r: Rewriter, node: Node, x: int, truncated: Collection[int]) -> int:
    with np.errstate(over="ignore"):
        low, high = (r.scalar(node.attrs[end], x) for end in ("a_min", "a_max"))
    x = r.make("minimum", high, x)
    if node.outputs[0] in truncated and r.readers(node.outputs[0]) == 1:
        return r.make("maximum", x, low, name=node.name)  # a quantized NaN is the least integer
    return r.make("maximum", low, x, name=node.name)


def _extreme(r: Rewriter, node: Node, a: int, b: int) -> int:
    a, b = (b, a) if _is_number(r, b) else (a, b)
    result = r.make(node.op, a, b, name=node.name)
    return result if _is_number(r, a) else r.make("where", r.make("isnan", a), a, result)


def _compared(r: Rewriter, op: str, a: int, b: int) -> int:
    """With the test for NaN beside it, all that TVM concludes from a comparison is true."""
    result = r.make(op, a, b)
    for nan in (r.make("isnan", x) for x in dict.fromkeys((a, b)) if not _is_number(r, x)):
        if op == "not_equal":
            result = r.make("logical_or", result, nan)
        else:
            result = r.make("logical_and", result, r.make("logical_not", nan))
    return result


def _comparison(r: Rewriter, node: Node, a: int, b: int) -> int:
    return _compared(r, node.op, a, b)


def _choice(r: Rewriter, node: Node, a: int, b: int, yes: int, no: int) -> int:
    return r.make("where", _compared(r, node.attrs["test"], a, b), yes, no, name=node.name)


def _truth(r: Rewriter, node: Node, x: int) -> int | None:
    is_test = r.dtype(node.outputs[0]) == "bool"
    return _compared(r, "not_equal", x, r.scalar(0, x)) if is_test else None


def _sign(r: Rewriter, node: Node, x: int) -> int:
    return r.make("where", r.make("isnan", x), x, r.make("sign", x), name=node.name)


def _difference(r: Rewriter, node: Node, a: int, b: int) -> int:
    """TVM cancels a term that stands on both sides of a difference. LLVM subtracts again."""
    if (array := r.array(b)) is not None:
        negated = r.graph.add_array(np.asarray(-array).reshape(r.shape(b)))
    else:
        negated = r.make("multiply", b, r.scalar(-1, b))
    return r.make("add", a, negated, name=node.name)


def _hidden_zero(r: Rewriter, zero: float, like: int) -> int:
    """TVM folds only a constant that has no axes."""
    return r.graph.add_array(np.array([zero], r.dtype(like)))


def _with_zero(r: Rewriter, node: Node, a: int, b: int) -> int | None:
    if 0 not in (r.number(a), r.number(b)):
        return None
    operands = [x if (n := r.number(x)) != 0 else _hidden_zero(r, n, x) for x in (a, b)]
    return r.reshape(r.make(node.op, *operands, name=node.name), r.shape(node))


def _leaky_relu(r: Rewriter, node: Node, x: int) -> int | None:
    if node.attrs["alpha"]:
        return None
    below = r.reshape(r.make("multiply", x, _hidden_zero(r, 0, x)), r.shape(x))
    return r.make("where", r.make("greater", x, r.scalar(0, x)), x, below, name=node.name)


def _extremes_of(r: Rewriter, node: Node, x: int) -> int:
    """The same op runs on a rank of each element, which tells where its result is not finite."""
    sign = -1 if node.op == "min" else 1
    start, nan = r.scalar(-sign * math.inf, x), r.scalar(math.nan, x)
    at_start, past_start, is_nan = (r.scalar(sign * rank, x) for rank in range(3))
    ranks = r.make("where", r.make("equal", x, start), at_start, past_start)
    best = r.remake(node, r.make("where", r.make("isnan", x), is_nan, ranks))
    result = r.make("where", r.make("equal", best, at_start), start, r.remake(node, x))
    return r.make("where", r.make("equal", best, is_nan), nan, result)


def _scatter(r: Rewriter, node: Node, x: int, indices: int, updates: int) -> int | None:
    way = node.attrs.get("reduction") or node.attrs.get("way")
    if way not in ("max", "min"):
        return None
    zero, mark = r.scalar(0, x), r.scalar(1 if way == "max" else -1, x)
    marks = [r.make("where", r.make("isnan", value), mark, zero) for value in (x, updates)]
    has_nan = r.make("equal", r.remake(node, marks[0], indices, marks[1]), mark)
    return r.make("where", has_nan, r.scalar(math.nan, x), r.remake(node, x, indices, updates))


def _argsort(r: Rewriter, node: Node, x: int) -> int:
    """NaN is the largest, as in our kernel. With one among its keys, TVM's sort leaves no order."""
    wide = r.cast(x, "float64")
    keys = r.make("minimum", wide, r.scalar(np.finfo("float64").max, wide))
    return r.remake(node, r.make("where", r.make("isnan", x), r.scalar(math.inf, wide), keys))


def _hyperbolic(r: Rewriter, node: Node, x: int) -> int:
    """TVM 0.19 makes them of exp(x), which overflows before they do, and cancels near 0."""
    size = r.make("abs", x)
    if node.op == "tanh":
        far = r.make("tanh", x)
    else:
        root = r.make("exp", r.make("multiply", size, r.scalar(0.5, x)))
        growing = r.make("multiply", r.make("multiply", root, r.scalar(0.5, x)), root)
        half = r.scalar(0.5 if node.op == "cosh" else -0.5, x)
        far = r.make("add", growing, r.make("divide", half, r.make("multiply", root, root)))
        if node.op == "cosh":
            return far
        far = r.make("multiply", far, r.make("sign", x))
    square, (total, *factors) = r.make("multiply", x, x), _SERIES[node.op][::-1]
    series = r.scalar(total, x)
    for factor in factors:
        series = r.make("add", r.make("multiply", series, square), r.scalar(factor, x))
    is_near = _compared(r, "less", size, r.scalar(_NEAR_ZERO, x))
    return r.make("where", is_near, r.make("multiply", series, x), far, name=node.name)
