"""A recurrence that is written out step by step multiplies all its inputs at once, beforehand.

A product of one row reads its whole weight for that row, and one of many rows reads it once.
"""

import math

from ..graph.builder import Tensor
from ..graph.ops import DENSE
from .patterns import Call, constant
from .rewriter import Operation, Rewriter, Table

_FEWEST_STEPS = 4


def _share(
    r: Rewriter, node: Operation, rows: Tensor, weight: Tensor, own: Tensor | None = None
) -> Tensor | None:
    """One step's part of the product of them all, by the `own` columns of a weight or by all."""
    step = r.unshaped(rows)
    split = r.source(step)
    if not split or split.op != "split" or rows.dtype != "float32" or rows.rank != 2:
        return None
    key = split, rows.shape, weight, repr(node.attrs)
    if key not in r.memo:  # or each step would look at them all
        r.memo[key] = {}
        if _gives_steps(r, split, weight):
            batch, depth = rows.shape
            count = len(split.outputs)
            every = split.inputs[0].reshape(count * batch, depth)
            product = every.apply(DENSE, own or weight, name=node.name, **node.attrs)
            r.memo[key] = dict(zip(split.outputs, product.split([batch] * count, 0)))
    return r.memo[key].get(step)


def _gives_steps(r: Rewriter, split: Operation, weight: Tensor) -> bool:
    """Whether it gives each step its rows, and the weight is used as often."""
    is_outermost = math.prod(split.inputs[0].shape[: split.attrs["axis"]]) == 1
    is_even = len({part.shape for part in split.outputs}) == 1
    return is_outermost and is_even and _FEWEST_STEPS <= len(split.outputs) <= r.readers(weight)


def _of_input(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    return _share(r, node, x, weight) if node.spec else None


def _of_both(
    r: Rewriter, node: Operation, x: Tensor, state: Tensor, weight: Tensor, join: Operation
) -> Tensor | None:
    if join.attrs["axis"] not in (1, -1) or not node.spec or x.rank != 2:
        return None
    left, right = weight.split([x.shape[1], state.shape[1]], 1)
    share = _share(r, node, x, weight, left)
    return None if share is None else r.remake(node, state, right) + share


TABLE: Table = [
    (Call(DENSE, "x", constant("weight")), _of_input),
    (Call(DENSE, Call("concatenate", "x", "state", name="join"), constant("weight")), _of_both),
]
