"""Exact dynamic programming by bucket elimination."""

import math
from typing import NamedTuple

import numpy as np

from .errors import Infeasible, TooLarge
from .groups import singletons
from .order import Order, Scope
from .problem import Problem, Solution, conclude


class _Factor(NamedTuple):
    """A cost table with one axis per variable of `scope`, in order of elimination."""

    scope: Scope
    table: np.ndarray


class Elimination:
    """Eliminates every variable, and keeps what the way back needs."""

    def __init__(self, problem: Problem, order: Order) -> None:
        if order.obstacle:
            raise TooLarge(f"dp needs {order.obstacle}; raise the limit, or use method 'auto'")
        self._problem = problem
        self._costs = order.problem.costs
        self._rank = {v: place for place, v in enumerate(order.scopes)}
        self._scopes = {
            v: {u: scope[u] for u in sorted(scope, key=self._rank.__getitem__)}
            for v, scope in order.scopes.items()
        }
        self._buckets: list[list[_Factor]] = [[] for _ in problem.costs]
        for (a, b), matrix in order.problem.edges.items():
            if self._rank[a] > self._rank[b]:
                a, b, matrix = b, a, matrix.T
            ends = {a: singletons(matrix.shape[0]), b: singletons(matrix.shape[1])}
            self._buckets[a].append(_Factor(ends, matrix))
        totals = []
        for v, scope in self._scopes.items():
            best = self._table(v).min(axis=0)
            if scope:
                self._buckets[next(iter(scope))].append(_Factor(scope, best))
            else:
                totals.append(best)
        if math.fsum(totals) == math.inf:
            raise Infeasible

    def solution(self) -> Solution:
        choice = [0] * len(self._costs)
        for v in reversed(self._scopes):
            costs = self._costs[v]
            for scope, table in self._buckets[v]:
                at = [g.labels if u == v else g.labels[choice[u]] for u, g in scope.items()]
                costs = costs + table[tuple(at)]
            choice[v] = int(costs.argmin())
        return conclude(self._problem, choice, "dp")

    def _axes(self, v: int) -> Scope:
        return {v: singletons(len(self._costs[v])), **self._scopes[v]}

    def _table(self, v: int) -> np.ndarray:
        """The sum of v's bucket. Axis 0 is v."""
        axes = self._axes(v)
        shape = [groups.count for groups in axes.values()]
        try:
            total = np.empty(shape)
        except (MemoryError, ValueError):
            raise TooLarge(
                f"dp has no memory for a table of {math.prod(shape):,} states; use method 'auto'"
            ) from None
        total.T[...] = self._costs[v]
        for scope, table in self._buckets[v]:
            for axis, (u, groups) in enumerate(scope.items()):
                if groups is not axes[u]:
                    table = table.take(groups.labels[axes[u].member], axis)
            total += table.reshape([size if u in scope else 1 for u, size in zip(axes, shape)])
        return total
