"""Following a value back through the ops that only move its elements."""

import math
from collections.abc import Iterator, Sequence

from ..graph.graph import Node
from ..graph.strided import Strided
from .rewriter import Rewriter

_MOVES = ("reshape", "transpose", "broadcast_to", "strided_slice", "split", "take")
_LONGEST = 16  # keeps rewriting linear


def moves_before(r: Rewriter, value: int) -> list[tuple[Node, int]]:
    """Each op that moved the value's elements, with the result that it gave. The last is first."""
    found: list[tuple[Node, int]] = []
    while len(found) < _LONGEST and (source := r.producer(value)) and source.op in _MOVES:
        node = source.node
        if not node.spec or (node.op == "take" and r.number(node.inputs[1]) is None):
            break
        found.append((node, value))
        value = node.inputs[0]
    return found


def views_of(r: Rewriter, value: int) -> Iterator[tuple[int, Strided]]:
    """Each tensor that holds the value's elements, and where. The earliest is first."""
    moves = moves_before(r, value)
    for count in range(len(moves), -1, -1):
        holder = moves[count - 1][0].inputs[0] if count else value
        view: Strided | None = Strided.whole(math.prod(r.shape(holder)))
        for node, result in reversed(moves[:count]):
            view = view and _moved(r, view, node, result)
        if view:
            yield holder, view


def order_of(r: Rewriter, transpose: Node) -> list[int]:
    rank = len(r.shape(transpose))
    return [axis % rank for axis in transpose.attrs["axes"] or reversed(range(rank))]


def _moved(r: Rewriter, view: Strided | None, node: Node, result: int) -> Strided | None:
    shape, attrs = r.shape(node.inputs[0]), node.attrs
    if node.op == "reshape" or view is None:
        return view
    if node.op == "transpose":
        return view.transposed(shape, order_of(r, node))
    if node.op == "broadcast_to":
        return view.broadcast(shape, r.shape(node))
    cuts: Sequence[tuple[int, slice]]
    if node.op == "split":
        axis, earlier = attrs["axis"], node.outputs[: node.outputs.index(result)]
        start = sum(r.shape(part)[axis] for part in earlier)
        cuts = [(axis, slice(start, start + r.shape(result)[axis]))]
    elif node.op == "take":
        index, axis = int(r.number(node.inputs[1]) or 0), attrs["axis"]
        if axis is None or not 0 <= index < shape[axis]:
            return None
        cuts = [(axis, slice(index, index + 1))]
    else:
        steps = [*(attrs["strides"] or ()), *[1] * len(shape)]
        slices = map(slice, attrs["begin"], attrs["end"], steps)
        cuts = list(zip(attrs["axes"] or range(len(shape)), slices))
    for axis, cut in cuts:
        axis, places = axis % len(shape), range(shape[axis])[cut]
        view = view and view.sliced(shape, axis, places)
        shape = (*shape[:axis], len(places), *shape[axis + 1 :])
    return view if view and view.elements == math.prod(r.shape(result)) else None
