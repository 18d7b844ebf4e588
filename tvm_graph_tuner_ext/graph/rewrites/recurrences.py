"""A recurrence that is written out step by step multiplies all its inputs at once, beforehand.

A product of one row reads its whole weight for that row, and one of many rows reads it once.
"""

import math

from ..graph import Node
from ..ops import DENSE
from ..patterns import Call, constant
from .rewriter import Rewriter, Table

_FEWEST_STEPS = 4


def _steps_of(r: Rewriter, rows: int, weight: int) -> Node | None:
    """The split that gives each step its rows, if the weight is used as often."""
    source = r.producer(r.unshaped(rows))
    if not source or source.op != "split" or r.dtype(rows) != "float32" or len(r.shape(rows)) != 2:
        return None
    split = source.node
    is_outermost = math.prod(r.shape(split.inputs[0])[: split.attrs["axis"]]) == 1
    is_even = len({r.shape(part) for part in split.outputs}) == 1
    is_shared = _FEWEST_STEPS <= len(split.outputs) <= r.readers(weight)
    return split if is_outermost and is_even and is_shared else None


def _share(r: Rewriter, node: Node, rows: int, weight: int, split: Node) -> int:
    """One step's part of the product of them all, which the graph holds only once."""
    (batch, depth), count = r.shape(rows), len(split.outputs)
    every = r.reshape(split.inputs[0], (count * batch, depth))
    product = r.make(DENSE, every, weight, name=node.name, **node.attrs)
    ends = tuple(range(batch, count * batch, batch))
    parts = r.graph.add("split", product, indices_or_sections=ends, axis=0)
    return parts[split.outputs.index(r.unshaped(rows))]


def _of_input(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    split = _steps_of(r, x, weight)
    return _share(r, node, x, weight, split) if split and node.spec else None


def _of_both(r: Rewriter, node: Node, x: int, state: int, weight: int, join: Node) -> int | None:
    if not (split := _steps_of(r, x, weight)) or join.attrs["axis"] not in (1, -1) or not node.spec:
        return None
    left, right = r.graph.add("split", weight, indices_or_sections=(r.shape(x)[1],), axis=1)
    return r.make("add", r.remake(node, state, right), _share(r, node, x, left, split))


TABLE: Table = [
    (Call(DENSE, "x", constant("weight")), _of_input),
    (Call(DENSE, Call("concatenate", "x", "state", name="join"), constant("weight")), _of_both),
]
