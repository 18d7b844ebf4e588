"""A recurrence that is written out step by step multiplies all its inputs at once, beforehand.

A product of one row reads its whole weight for that row, and one of many rows reads it once.
"""

import math

from ..graph.graph import Node
from ..graph.ops import DENSE
from .patterns import Call, constant
from .rewriter import Rewriter, Table

_FEWEST_STEPS = 4


def _share(r: Rewriter, node: Node, rows: int, weight: int, own: int | None = None) -> int | None:
    """One step's part of the product of them all, by the `own` columns of a weight or by all."""
    source = r.producer(step := r.unshaped(rows))
    if not source or source.op != "split" or r.dtype(rows) != "float32" or len(r.shape(rows)) != 2:
        return None
    split, key = source.node, (source.node.outputs[0], r.shape(rows), weight, repr(node.attrs))
    if key not in r.memo:  # or each step would look at them all
        r.memo[key] = {}
        if _gives_steps(r, split, weight):
            (batch, depth), count = r.shape(rows), len(split.outputs)
            every = r.reshape(split.inputs[0], (count * batch, depth))
            product = r.make(DENSE, every, own or weight, name=node.name, **node.attrs)
            ends = tuple(range(batch, count * batch, batch))
            parts = r.graph.add("split", product, indices_or_sections=ends, axis=0)
            r.memo[key] = dict(zip(split.outputs, parts))
    return r.memo[key].get(step)


def _gives_steps(r: Rewriter, split: Node, weight: int) -> bool:
    """Whether it gives each step its rows, and the weight is used as often."""
    is_outermost = math.prod(r.shape(split.inputs[0])[: split.attrs["axis"]]) == 1
    is_even = len({r.shape(part) for part in split.outputs}) == 1
    return is_outermost and is_even and _FEWEST_STEPS <= len(split.outputs) <= r.readers(weight)


def _of_input(r: Rewriter, node: Node, x: int, weight: int) -> int | None:
    return _share(r, node, x, weight) if node.spec else None


def _of_both(r: Rewriter, node: Node, x: int, state: int, weight: int, join: Node) -> int | None:
    if join.attrs["axis"] not in (1, -1) or not node.spec or len(r.shape(x)) != 2:
        return None
    left, right = r.graph.add("split", weight, indices_or_sections=(r.shape(x)[1],), axis=1)
    share = _share(r, node, x, weight, left)
    return None if share is None else r.make("add", r.remake(node, state, right), share)


TABLE: Table = [
    (Call(DENSE, "x", constant("weight")), _of_input),
    (Call(DENSE, Call("concatenate", "x", "state", name="join"), constant("weight")), _of_both),
]
