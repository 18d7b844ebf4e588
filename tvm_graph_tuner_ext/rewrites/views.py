"""Following a value back through the ops that only move its elements."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..graph.builder import Tensor
from ..graph.layouts import Shape, transposed_axes
from ..graph.ops.movement import Places, slice_places
from ..graph.sizes import surely
from ..graph.strided import Strided
from .rewriter import Operation, Rewriter

_MOVES = ("reshape", "transpose", "broadcast_to", "strided_slice", "split", "take")
_LONGEST = 16  # keeps rewriting linear


class Movement(NamedTuple):
    operation: Operation
    result: Tensor  # the one of its results that was followed


def moves_before(r: Rewriter, x: Tensor) -> list[Movement]:
    """The ops that moved the tensor's elements, from the last to the first."""
    found: list[Movement] = []
    while len(found) < _LONGEST and (source := r.source(x)) and source.op in _MOVES:
        if not source.spec or (source.op == "take" and r.number(source.inputs[1]) is None):
            break
        if source.op == "reshape" and source.inputs[0].size != x.size:
            break  # only a call shows that they are equal
        found.append(Movement(source, x))
        x = source.inputs[0]
    return found


def before_moves(x: Tensor, moves: Sequence[Movement]) -> Tensor:
    return moves[-1].operation.inputs[0] if moves else x


def views_of(r: Rewriter, x: Tensor) -> Iterator[tuple[Tensor, Strided]]:
    """Each tensor that holds the elements of `x`, and where. The earliest is first."""
    moves = moves_before(r, x)
    for count in range(len(moves), -1, -1):
        holder = before_moves(x, moves[:count])
        view: Strided | None = Strided.whole(holder.size)
        for move in reversed(moves[:count]):
            view = view and _moved(r, view, move)
        if view:
            yield holder, view


def order_of(transpose: Operation) -> Shape:
    return transposed_axes(len(transpose.shape), transpose.attrs["axes"])


def _moved(r: Rewriter, view: Strided, move: Movement) -> Strided | None:
    node, result = move
    shape = node.inputs[0].shape
    if node.op == "reshape":
        return view
    if node.op == "transpose":
        return view.transposed(shape, order_of(node))
    if node.op == "broadcast_to":
        return view.broadcast(shape, node.shape)
    if (cuts := _cuts(r, move)) is None:
        return None
    sliced: Strided | None = view
    for axis, places in cuts.items():
        sliced = sliced and sliced.sliced(shape, axis, places)
        shape = (*shape[:axis], places.length, *shape[axis + 1 :])
    return sliced if sliced and sliced.elements == result.size else None


def _cuts(r: Rewriter, move: Movement) -> dict[int, Places] | None:
    """What a split, a take or a strided slice keeps of each axis that it cuts."""
    node, result = move
    shape = node.inputs[0].shape
    attrs = node.attrs
    if node.op == "split":
        axis = attrs["axis"]
        start = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(result)])
        return {axis % len(shape): Places(start, result.shape[axis])}
    if node.op == "take":
        index = int(r.number(node.inputs[1]) or 0)
        axis = attrs["axis"]
        is_inside = axis is not None and index >= 0 and surely(shape[axis] - 1 - index)
        return {axis % len(shape): Places(index, 1)} if is_inside else None
    return slice_places(shape, attrs)
