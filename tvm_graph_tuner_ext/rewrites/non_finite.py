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

from ..graph.builder import Tensor, where
from ..graph.graph import Graph
from ..graph.ops.composites import CHOICE, SCATTER
from .patterns import Call
from .rewriter import Operation, Rewriter, Table, rewritten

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


def _on_floats(
    rewrite: Callable[..., Any], r: Rewriter, node: Operation, **found: Tensor
) -> Tensor | None:
    return rewrite(r, node, **found) if node.inputs[0].is_float else None


def _is_number(r: Rewriter, x: Tensor) -> bool:
    """Whether it is written in the model, and holds no NaN."""
    array = r.array(x)
    return array is not None and not np.isnan(array).any()


def _relu(r: Rewriter, node: Operation, x: Tensor) -> Tensor:
    return x.like(0).apply("maximum", x, name=node.name)


def _clip(r: Rewriter, node: Operation, x: Tensor, truncated: Collection[int]) -> Tensor:
    with np.errstate(over="ignore"):
        low, high = (x.like(node.attrs[end]) for end in ("a_min", "a_max"))
    x = high.minimum(x)
    if node.result.value in truncated and r.readers(node.result) == 1:
        return x.apply("maximum", low, name=node.name)  # a quantized NaN is the least integer
    return low.apply("maximum", x, name=node.name)


def _extreme(r: Rewriter, node: Operation, a: Tensor, b: Tensor) -> Tensor:
    if _is_number(r, b):
        a, b = b, a
    result = a.apply(node.op, b, name=node.name)
    return result if _is_number(r, a) else where(a.apply("isnan"), a, result)


def _compared(r: Rewriter, op: str, a: Tensor, b: Tensor) -> Tensor:
    """With the test for NaN beside it, all that TVM concludes from a comparison is true."""
    result = a.apply(op, b)
    for nan in (x.apply("isnan") for x in dict.fromkeys((a, b)) if not _is_number(r, x)):
        result = result | nan if op == "not_equal" else result & ~nan
    return result


def _comparison(r: Rewriter, node: Operation, a: Tensor, b: Tensor) -> Tensor:
    return _compared(r, node.op, a, b)


def _choice(r: Rewriter, node: Operation, a: Tensor, b: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return where(_compared(r, node.attrs["test"], a, b), yes, no, name=node.name)


def _truth(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    return _compared(r, "not_equal", x, x.like(0)) if node.result.dtype == "bool" else None


def _sign(r: Rewriter, node: Operation, x: Tensor) -> Tensor:
    return where(x.apply("isnan"), x, x.apply("sign"), name=node.name)


def _difference(r: Rewriter, node: Operation, a: Tensor, b: Tensor) -> Tensor:
    """TVM cancels a term that stands on both sides of a difference. LLVM subtracts again."""
    array = r.array(b)
    negated = b * -1 if array is None else r.constant(np.reshape(-array, b.shape))
    return a.apply("add", negated, name=node.name)


def _with_zero(r: Rewriter, node: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    """TVM folds a zero only if it has no axes, so it gets one."""
    if 0 not in (r.number(a), r.number(b)):
        return None
    a, b = (x.like([r.number(x)]) if r.number(x) == 0 else x for x in (a, b))
    return a.apply(node.op, b, name=node.name).reshape(*node.shape)


def _leaky_relu(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    if node.attrs["alpha"]:
        return None
    below = (x * [0]).reshape(*x.shape)  # as in `_with_zero`
    return where(x > 0, x, below, name=node.name)


def _extremes_of(r: Rewriter, node: Operation, x: Tensor) -> Tensor:
    """The same op runs on a rank of each element, which tells where its result is not finite."""
    sign = -1 if node.op == "min" else 1
    start = x.like(-sign * math.inf)
    at_start, past_start, is_nan = (x.like(sign * rank) for rank in range(3))
    ranks = where(x.equals(start), at_start, past_start)
    best = r.remake(node, where(x.apply("isnan"), is_nan, ranks))
    result = where(best.equals(at_start), start, r.remake(node, x))
    return where(best.equals(is_nan), math.nan, result)


def _scatter(
    r: Rewriter, node: Operation, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor | None:
    way = node.attrs.get("reduction") or node.attrs.get("way")
    if way not in ("max", "min"):
        return None
    mark = x.like(1 if way == "max" else -1)
    marks = [where(each.apply("isnan"), mark, 0) for each in (x, updates)]
    has_nan = r.remake(node, marks[0], indices, marks[1]).equals(mark)
    return where(has_nan, math.nan, r.remake(node, x, indices, updates))


def _argsort(r: Rewriter, node: Operation, x: Tensor) -> Tensor:
    """NaN is the largest, as in our kernel. With one among its keys, TVM's sort leaves no order."""
    keys = x.astype("float64").minimum(np.finfo("float64").max)
    return r.remake(node, where(x.apply("isnan"), math.inf, keys))


def _hyperbolic(r: Rewriter, node: Operation, x: Tensor) -> Tensor:
    """TVM 0.19 makes them of exp(x), which overflows before they do, and cancels near 0."""
    size = abs(x)
    if node.op == "tanh":
        far = x.apply("tanh")
    else:
        root = (size * 0.5).apply("exp")
        far = root * 0.5 * root + (0.5 if node.op == "cosh" else -0.5) / (root * root)
        if node.op == "cosh":
            return far
        far = far * x.apply("sign")
    square = x * x
    highest, *factors = _SERIES[node.op][::-1]
    series = x.like(highest)
    for factor in factors:
        series = series * square + factor
    is_near = _compared(r, "less", size, x.like(_NEAR_ZERO))
    return where(is_near, series * x, far, name=node.name)
