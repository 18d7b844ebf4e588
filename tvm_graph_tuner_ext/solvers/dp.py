"""Exact dynamic programming by bucket elimination."""

import math
from typing import NamedTuple

import numpy as np

from .errors import TooLarge
from .groups import singletons
from .order import Order, Scope
from .problem import Problem, Solution, conclude


class _Factor(NamedTuple):
    """A cost table with one axis per variable of `scope`, in order of elimination."""

    scope: Scope
    table: np.ndarray


def eliminate(problem: Problem, order: Order) -> Solution:
    """Eliminate every variable, then choose for each on the way back."""
    if order.obstacle:
        raise TooLarge(f"dp needs {order.obstacle}; raise the limit, or use method 'auto'")
    costs = order.problem.costs
    rank = {v: place for place, v in enumerate(order.scopes)}
    buckets: list[list[_Factor]] = [[] for _ in costs]
    for (a, b), matrix in order.problem.edges.items():
        if rank[a] > rank[b]:
            a, b, matrix = b, a, matrix.T
        ends = {a: singletons(matrix.shape[0]), b: singletons(matrix.shape[1])}
        buckets[a].append(_Factor(ends, matrix))
    for v, near in order.scopes.items():
        scope = {u: near[u] for u in sorted(near, key=rank.__getitem__)}
        best = _sum(buckets[v], {v: singletons(len(costs[v])), **scope}, costs[v]).min(axis=0)
        if scope:
            buckets[next(iter(scope))].append(_Factor(scope, best))
    choice = [0] * len(costs)
    for v in reversed(order.scopes):
        totals = costs[v]
        for scope, table in buckets[v]:
            at = [g.labels if u == v else g.labels[choice[u]] for u, g in scope.items()]
            totals = totals + table[tuple(at)]
        choice[v] = int(totals.argmin())
    return conclude(problem, choice, "dp")


def _sum(bucket: list[_Factor], axes: Scope, costs: np.ndarray) -> np.ndarray:
    """A bucket as one table. Axis 0 is its variable, whose options have these `costs`."""
    shape = [groups.count for groups in axes.values()]
    try:
        total = np.empty(shape)
    except (MemoryError, ValueError):
        raise TooLarge(
            f"dp has no memory for a table of {math.prod(shape):,} states; use method 'auto'"
        ) from None
    total.T[...] = costs
    for scope, table in bucket:
        for axis, (u, groups) in enumerate(scope.items()):
            if groups is not axes[u]:
                table = table.take(groups.labels[axes[u].member], axis)
        total += table.reshape([size if u in scope else 1 for u, size in zip(axes, shape)])
    return total
