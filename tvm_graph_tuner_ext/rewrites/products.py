"""Products of two activations, and attention. They read and write through views, so the head
splits and merges around them are no longer ops."""

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..graph.builder import Tensor, where
from ..graph.layouts import Shape
from ..graph.ops.composites import ATTENTION, PRODUCT
from ..graph.sizes import is_open
from ..graph.strided import Strided
from .patterns import Call
from .rewriter import Operation, Rewriter, Table
from .views import before_moves, moves_before, order_of, views_of

_MOST_STEPS = 6


class _ScoreStep(NamedTuple):
    """What is done to the scores, where they have `shape`."""

    op: str
    operand: Tensor
    shape: Shape


# The operations on the scores, in order, each with the position of the scores among its inputs.
_Path = list[tuple[Operation, int]]
_SCORE_POSITIONS = {
    "add": (0, 1),
    "multiply": (0, 1),
    "subtract": (0,),
    "divide": (0,),
    "where": (1, 2),
}


def _is_plain(node: Operation, dtypes: tuple[str, ...] = ("float32",) * 3) -> bool:
    tensors = (*node.inputs, *node.outputs)
    are_batches = all(x.rank == 3 and x.size for x in tensors)
    return are_batches and tuple(x.dtype for x in tensors) == dtypes


def _in_place(r: Rewriter, x: Tensor, shape: Shape, or_transposed: bool) -> tuple[Tensor, Strided]:
    """The earliest tensor in which a kernel can read a batch of this shape, flattened."""
    holder, view = next(at for at in views_of(r, x) if at[1].holds_matrices(shape, or_transposed))
    return holder.reshape(view.size), view


def _factor(node: Operation) -> tuple[Tensor, Tensor] | None:
    """The tensor and the single number, if the node is their product or quotient."""
    orders = [node.inputs, node.inputs[::-1]] if node.op == "multiply" else [node.inputs]
    for x, y in orders:
        if y.size == 1 and x.shape == node.shape and y.is_constant:
            return x, y.reshape() if node.op == "multiply" else 1 / y.reshape()
    return None


def _unscaled(r: Rewriter, x: Tensor, scales: list[Tensor]) -> Tensor:
    """Queries or keys without the number that they were multiplied by, which joins `scales`."""
    moves = moves_before(r, x)
    source = r.source(before_moves(x, moves))
    if not source or source.op not in ("multiply", "divide") or not r.is_private(source.result):
        return x
    if any(move.operation.op == "split" for move in moves) or not (found := _factor(source)):
        return x
    x, scale = found
    scales.append(scale)
    for node, _ in reversed(moves):
        x = r.remake(node, x, *node.inputs[1:])
    return x


def _private_source(r: Rewriter, x: Tensor, readers: int = 1) -> Operation | None:
    """The op behind any reshapes, if nothing else needs its result."""
    while (source := r.source(x)) and r.readers(x) <= readers:
        if source.op != "reshape" or source.inputs[0].size != x.size:
            return source
        x = source.inputs[0]
        readers = 1
    return None


def _scores(r: Rewriter, scores: Tensor, left: int = _MOST_STEPS) -> tuple[Operation, _Path] | None:
    """The product that the scores come from, and what is done to them after it."""
    node = _private_source(r, scores)
    if node is None or not left or node.result.is_constant:
        return None
    if node.op == "matmul":
        return (node, []) if _is_plain(node) else None
    for x in (node.inputs[position] for position in _SCORE_POSITIONS.get(node.op, ())):
        if x.shape == node.shape and (found := _scores(r, x, left - 1)):
            product, path = found
            return product, [*path, (node, node.inputs.index(x))]
    return None


def _step(r: Rewriter, node: Operation, position: int) -> _ScoreStep:
    if node.op == "where":
        condition, *sides = node.inputs
        # With open sizes no TVM fuses the broadcast away, and the kernel needs none.
        while (
            is_open(node.shape) and (source := r.source(condition)) and source.op == "broadcast_to"
        ):
            condition = source.inputs[0]
        sides[position - 1] = sides[0].like(math.inf)
        return _ScoreStep("fill", where(condition, *sides), node.shape)
    other = node.inputs[1 - position]
    if node.op == "subtract":
        return _ScoreStep("add", -other, node.shape)
    if node.op == "divide":
        return _ScoreStep("multiply", 1 / other, node.shape)
    return _ScoreStep(node.op, other, node.shape)


def _unguarded(r: Rewriter, node: Operation | None) -> Tensor | None:
    """The x of where(isnan(x), 0, x)."""
    if node is None or node.op != "where":
        return None
    test, zero, x = node.inputs
    source = r.source(test)
    is_zero = zero.size == 1 and r.array(zero) == 0  # or [0], as exporters write
    return x if is_zero and source and source.op == "isnan" and source.inputs == (x,) else None


def _attention(r: Rewriter, node: Operation, weights: Tensor, v: Tensor) -> Tensor | None:
    softmax = _private_source(r, weights)
    if (bare := _unguarded(r, softmax)) is not None:
        softmax = _private_source(r, bare, readers=2)
    if not _is_plain(node) or softmax is None or softmax.op != "nn.softmax":
        return None
    is_over_last = (softmax.attrs["axis"] + 1) % len(softmax.shape) == 0
    if not is_over_last or softmax.shape[-1] != weights.shape[2]:
        return None
    if not (found := _scores(r, softmax.inputs[0])) or found[0].shape != weights.shape:
        return None
    product, path = found
    scales: list[Tensor] = []
    q, k = (_unscaled(r, x, scales) for x in product.inputs)
    steps = [_step(r, *each) for each in path]
    while steps and steps[0].op == "multiply" and steps[0].operand.size == 1:
        scales.append(steps.pop(0).operand.reshape())
    scale = reduce(operator.mul, scales, q.like(1))
    operands = [_in_place(r, x, x.shape, True) for x in (q, k, v)]
    operands.append((scale.reshape(1), Strided.whole(1)))
    for step in steps:
        operands.append(_in_place(r, step.operand.broadcast_to(step.shape), weights.shape, False))
    inputs, views = zip(*operands)
    (flat,) = r.apply(
        ATTENTION,
        *inputs,
        name=node.name,
        sizes=(*q.shape, *v.shape[1:]),
        views=(*views, Strided.whole(node.result.size)),
        steps=tuple(step.op for step in steps),
        zeros_for_nan=bare is not None,
    )
    return flat.reshape(*node.shape)


def _product(r: Rewriter, node: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    if not (_is_plain(node) or _is_plain(node, ("int16", "int16", "int32"))):
        return None
    inputs, views = zip(*(_in_place(r, each, each.shape, True) for each in (x, y)))
    views += (Strided.whole(node.result.size),)
    (flat,) = r.apply(PRODUCT, *inputs, name=node.name, sizes=(*x.shape, y.shape[2]), views=views)
    return flat.reshape(*node.shape)


def _written_in_place(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """A kernel writes its rows where a transpose would put them."""
    kernel = _private_source(r, x)
    if kernel is None or kernel.op not in (PRODUCT, ATTENTION):
        return None
    sizes = kernel.attrs["sizes"]
    *views, written = kernel.attrs["views"]
    view = written.transposed(node.shape, np.argsort(order_of(node)).tolist())
    if not written.is_whole or not view or not view.holds_matrices((*sizes[:2], sizes[-1])):
        return None
    return r.remake(kernel, *kernel.inputs, views=(*views, view)).reshape(*node.shape)


ATTENTIONS: Table = [(Call("matmul", "weights", "v"), _attention)]
PRODUCTS: Table = [(Call("matmul", "x", "y"), _product)]
RESULTS: Table = [(Call("transpose", "x"), _written_in_place)]
