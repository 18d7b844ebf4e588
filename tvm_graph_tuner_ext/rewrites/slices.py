"""A slice moves up through the ops before it, so that they compute only what it keeps.

A classifier reads one token of its last block. All of that block but its keys and values then
runs on one row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..graph.builder import Tensor
from ..graph.graph import Graph, Node
from ..graph.layouts import Shape, as_batch
from ..graph.ops import DENSE
from ..graph.ops.composites import NORM
from ..graph.ops.movement import Places, slice_places, transposed_axes
from ..graph.ops.spec import ELEMENTWISE
from ..graph.sizes import exact_quotient, is_open, usual
from .demand import Demand, Narrowing
from .patterns import Call
from .rewriter import Operation, Rewriter, Table


class Cut(NamedTuple):
    """A part of a tensor, which is seen as (before, size, after) and cut along `size`."""

    before: int
    size: int
    after: int
    places: Places
    # For a take, whose index may count from the end or lie outside: the start is that index.
    mode: str | None = None

    def axis_in(self, shape: Shape) -> int | None:
        """The axis that holds all of `size`, if one does."""
        for axis in range(len(shape)):
            before, _, after = as_batch(shape, [axis])
            if exact_quotient(self.before, before) and exact_quotient(self.after, after):
                return axis
        return None

    def shape_of(self, shape: Shape) -> Shape:
        """What is left of a tensor that has such an axis."""
        axis = self.axis_in(shape)
        assert axis is not None
        outer, inner = self._around(shape, axis)
        return (*shape[:axis], outer * self.places.length * inner, *shape[axis + 1 :])

    def moved(self, shape: Shape, axis: int, other: Shape, its_axis: int) -> "Cut":
        """The same cut of another tensor, which has that axis in another place."""
        outer, inner = self._around(shape, axis)
        before, _, after = as_batch(other, [its_axis])
        return self._replace(before=before * outer, after=inner * after)

    def _around(self, shape: Shape, axis: int) -> tuple[int, int]:
        """The factors of the axis that lie outside `size`, and inside."""
        before, _, after = as_batch(shape, [axis])
        return exact_quotient(self.before, before) or 1, exact_quotient(self.after, after) or 1


def _read_by(graph: Graph, node: Node) -> Cut | None:
    shape = graph.shape(node.inputs[0]) if node.inputs else ()
    mode = None
    if node.op == "strided_slice":
        every = slice_places(shape, node.attrs)
        cuts = {axis: x for axis, x in every.items() if x != Places(0, shape[axis])}
    elif node.op == "take" and node.attrs["axis"] is not None:
        index = graph.number(node.inputs[1])
        cuts = {} if index is None else {node.attrs["axis"] % len(shape): Places(int(index), 1)}
        mode = node.attrs["mode"]
    else:
        return None
    if len(cuts) != 1 or not math.prod(shape):
        return None
    ((axis, places),) = cuts.items()
    if (
        is_open(places.step)
        or places.step < 0
        or not 0 < 2 * usual(places.length) <= usual(shape[axis])
    ):
        return None
    before, size, after = as_batch(shape, [axis])
    return Cut(before, size, after, places, mode)


def _needed_for(graph: Graph, node: Node, cut: Cut) -> Sequence[Cut | None] | None:
    shape = graph.shape(node.outputs[0])
    shapes = [graph.shape(value) for value in node.inputs]
    if node.op == "reshape":
        return [cut] if math.prod(shapes[0]) == math.prod(shape) else None
    axis = cut.axis_in(shape)
    if axis is None or (axes := _input_axes(node, shapes, shape, axis)) is None:
        return None
    if any(at is not None and own[at] != shape[axis] for own, at in zip(shapes, axes)):
        return None
    return [
        None if at is None else cut.moved(shape, axis, own, at) for own, at in zip(shapes, axes)
    ]


def _input_axes(
    node: Node, shapes: Sequence[Shape], result: Shape, axis: int
) -> Sequence[int | None] | None:
    """Each input's axis that an axis of the result runs along, unless the op mixes its places."""
    rank = len(result)
    if node.spec and node.spec.role is ELEMENTWISE:
        places = (axis - rank + len(shape) for shape in shapes)
        return [at if at >= 0 and shape[at] != 1 else None for shape, at in zip(shapes, places)]
    if node.op == "transpose":
        return [transposed_axes(rank, node.attrs["axes"])[axis]]
    if node.op in (DENSE, "matmul"):
        return [axis, None] if axis == rank - 2 and len(shapes[0]) == rank else None
    if node.op in (NORM, "nn.softmax", "nn.log_softmax"):
        return [axis] if axis != node.attrs.get("axis", -1) % rank else None
    return None


class _Cutting(Narrowing[Cut]):
    """A part is the elements that a cut keeps, in some shape."""

    def taken(self, x: Tensor, part: Cut) -> Tensor:
        rows = x.reshape(part.before, part.size, part.after)
        if part.mode is None:
            return rows.cut(1, part.places)
        return rows.apply(
            "take", self.r.constant(part.places.start, "int64"), axis=1, mode=part.mode
        )

    def computed(self, node: Operation, part: Cut, depth: int) -> Tensor:
        if node.op == "reshape":
            return self.part_of(node.inputs[0], part, depth)
        inputs = [
            self.part_of(x, cut, depth).reshape(*cut.shape_of(x.shape)) if cut else x
            for x, cut in zip(node.inputs, self.demand.needs[node.result.value])
        ]
        return self.r.apply(node.op, *inputs, name=node.name, **node.attrs)[0]


def _moved_up(r: Rewriter, node: Operation) -> Tensor | None:
    if _Cutting not in r.memo:
        r.memo[_Cutting] = _Cutting(r, Demand(r.original, _read_by, _needed_for))
    cutting: _Cutting = r.memo[_Cutting]
    cut = cutting.read_by(node)
    return cutting.part_of(node.inputs[0], cut).reshape(*node.shape) if cut else None


TABLE: Table = [(Call("take strided_slice"), _moved_up)]
