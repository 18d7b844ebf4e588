"""Products of two activations, and attention. They read and write through views, so the head
splits and merges around them are no longer ops."""

import math
from typing import NamedTuple

import numpy as np

from ..graph.graph import Node
from ..graph.layouts import Shape
from ..graph.ops.composites import ATTENTION, PRODUCT
from ..graph.strided import Strided
from .patterns import Call
from .rewriter import Rewriter, Table
from .views import moves_before, order_of, views_of

_MOST_STEPS = 6


class _Step(NamedTuple):
    """What is done to the scores, where they have `shape`."""

    op: str
    operand: int
    shape: Shape


def _is_plain(r: Rewriter, node: Node, dtypes: tuple[str, ...] = ("float32",) * 3) -> bool:
    values = (*node.inputs, *node.outputs)
    are_stacks = all(len(r.shape(v)) == 3 and all(r.shape(v)) for v in values)
    return are_stacks and tuple(map(r.dtype, values)) == dtypes


def _in_place(r: Rewriter, value: int, shape: Shape, or_transposed: bool) -> tuple[int, Strided]:
    """The earliest tensor in which a kernel can read a stack of this shape, flattened."""
    holder, view = next(x for x in views_of(r, value) if x[1].holds_matrices(shape, or_transposed))
    return r.reshape(holder, (view.size,)), view


def _factor(r: Rewriter, node: Node) -> tuple[int, int] | None:
    """The tensor and the single number, if the node is their product or quotient."""
    for x, y in (node.inputs, node.inputs[::-1])[: 2 if node.op == "multiply" else 1]:
        if math.prod(r.shape(y)) == 1 and r.shape(x) == r.shape(node) and r.is_constant(y):
            y = r.reshape(y, ())
            return x, y if node.op == "multiply" else r.make("divide", r.scalar(1, y), y)
    return None


def _unscaled(r: Rewriter, value: int, scales: list[int]) -> int:
    """Queries or keys without the number that they were multiplied by, which joins `scales`."""
    moves = moves_before(r, value)
    source = r.producer(moves[-1][0].inputs[0] if moves else value)
    if (
        not source
        or source.op not in ("multiply", "divide")
        or not r.is_private(source.node.outputs[0])
    ):
        return value
    if any(node.op == "split" for node, _ in moves) or not (found := _factor(r, source.node)):
        return value
    value = found[0]
    scales.append(found[1])
    for node, _ in reversed(moves):
        value = r.remake(node, value, *node.inputs[1:])
    return value


def _private_source(r: Rewriter, value: int, readers: int = 1) -> Node | None:
    """The op behind any reshapes, if nothing else needs its result."""
    while (source := r.producer(value)) and r.readers(value) <= readers:
        if source.op != "reshape":
            return source.node
        value, readers = source.operands[0], 1
    return None


def _scores(r: Rewriter, value: int, left: int = _MOST_STEPS) -> tuple[Node, list[Node]] | None:
    """The product that the scores come from, and then the ops on them, with the scores first."""
    node = _private_source(r, value)
    if node is None or not left or not r.graph.is_data(node):
        return None
    if node.op == "matmul":
        return (node, []) if _is_plain(r, node) else None
    places = {"add": (0, 1), "multiply": (0, 1), "subtract": (0,), "divide": (0,), "where": (1, 2)}
    for x in (node.inputs[place] for place in places.get(node.op, ())):
        if r.shape(x) == r.shape(node) and (found := _scores(r, x, left - 1)):
            marked = Node(node.op, node.inputs, node.outputs, {"scores": node.inputs.index(x)})
            return found[0], [*found[1], marked]
    return None


def _step(r: Rewriter, node: Node) -> _Step:
    at = node.attrs["scores"]
    if node.op == "where":
        sides = [*node.inputs[1:]]
        sides[at - 1] = r.scalar(math.inf, sides[0])
        return _Step("fill", r.make("where", node.inputs[0], *sides), r.shape(node))
    other = node.inputs[1 - at]
    if node.op == "subtract":
        return _Step("add", r.make("negative", other), r.shape(node))
    if node.op == "divide":
        return _Step("multiply", r.make("divide", r.scalar(1, other), other), r.shape(node))
    return _Step(node.op, other, r.shape(node))


def _unguarded(r: Rewriter, node: Node | None) -> int | None:
    """The x of where(isnan(x), 0, x)."""
    if node is None or node.op != "where":
        return None
    test, zero, x = node.inputs
    source = r.producer(test)
    is_zero = math.prod(r.shape(zero)) == 1 and r.array(zero) == 0  # or [0], as exporters write
    return x if is_zero and source and source[:2] == ("isnan", (x,)) else None


def _attention(r: Rewriter, node: Node, shares: int, v: int) -> int | None:
    softmax = _private_source(r, shares)
    if (bare := _unguarded(r, softmax)) is not None:
        softmax = _private_source(r, bare, readers=2)
    if not _is_plain(r, node) or softmax is None or softmax.op != "nn.softmax":
        return None
    shape, square = r.shape(softmax), r.shape(shares)
    found = _scores(r, softmax.inputs[0])
    is_over_keys = (softmax.attrs["axis"] + 1) % len(shape) == 0 and shape[-1] == square[2]
    if not found or not is_over_keys or r.shape(found[0]) != square:
        return None
    scales: list[int] = []
    q, k = (_unscaled(r, x, scales) for x in found[0].inputs)
    steps = [_step(r, each) for each in found[1]]
    while steps and steps[0].op == "multiply" and math.prod(r.shape(steps[0].operand)) == 1:
        scales.append(r.reshape(steps.pop(0).operand, ()))
    scale = r.scalar(1, q)
    for factor in scales:
        scale = r.make("multiply", scale, factor)
    operands = [_in_place(r, x, r.shape(x), True) for x in (q, k, v)]
    operands.append((r.reshape(scale, (1,)), Strided.whole(1)))
    for step in steps:
        spread = r.make("broadcast_to", step.operand, shape=step.shape)
        operands.append(_in_place(r, spread, square, False))
    inputs, views = zip(*operands)
    attrs = dict(
        sizes=(*r.shape(q), *r.shape(v)[1:]),
        views=(*views, Strided.whole(math.prod(r.shape(node)))),
        steps=tuple(step.op for step in steps),
        zeros_for_nan=bare is not None,
    )
    return r.reshape(r.make(ATTENTION, *inputs, name=node.name, **attrs), r.shape(node))


def _product(r: Rewriter, node: Node, x: int, y: int) -> int | None:
    if not (_is_plain(r, node) or _is_plain(r, node, ("int16", "int16", "int32"))):
        return None
    inputs, views = zip(*(_in_place(r, value, r.shape(value), True) for value in (x, y)))
    views += (Strided.whole(math.prod(r.shape(node))),)
    sizes = *r.shape(x), r.shape(y)[2]
    return r.reshape(
        r.make(PRODUCT, *inputs, name=node.name, sizes=sizes, views=views), r.shape(node)
    )


def _written_in_place(r: Rewriter, node: Node, x: int) -> int | None:
    """A kernel writes its rows where a transpose would put them."""
    kernel = _private_source(r, x)
    if kernel is None or kernel.op not in (PRODUCT, ATTENTION):
        return None
    sizes, (*views, written) = kernel.attrs["sizes"], kernel.attrs["views"]
    view = written.transposed(r.shape(node), np.argsort(order_of(r, node)).tolist())
    if not written.is_whole or not view or not view.holds_matrices((*sizes[:2], sizes[-1])):
        return None
    return r.reshape(r.remake(kernel, *kernel.inputs, views=(*views, view)), r.shape(node))


ATTENTIONS: Table = [(Call("matmul", "shares", "v"), _attention)]
PRODUCTS: Table = [(Call("matmul", "x", "y"), _product)]
RESULTS: Table = [(Call("transpose", "x"), _written_in_place)]
