"""Exact dynamic programming by bucket elimination."""

import math
from typing import NamedTuple

import numpy as np

from .errors import Infeasible, TooLarge
from .groups import Groups, singletons
from .order import Order, Scope
from .problem import Problem, Solution, conclude


class _Factor(NamedTuple):
    """A cost table with one axis per variable of `scope`, in order of elimination."""

    scope: Scope
    table: np.ndarray
    source: int | None = None  # the variable whose elimination left it


class Elimination:
    """Eliminates every variable, and keeps what the two ways back need."""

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
                self._buckets[next(iter(scope))].append(_Factor(scope, best, v))
            else:
                totals.append(best)
        self._optimum = math.fsum(totals)
        if self._optimum == math.inf:
            raise Infeasible

    def solution(self) -> Solution:
        choice = [0] * len(self._costs)
        for v in reversed(self._scopes):
            costs = self._costs[v]
            for scope, table, _ in self._buckets[v]:
                at = [g.labels if u == v else g.labels[choice[u]] for u, g in scope.items()]
                costs = costs + table[tuple(at)]
            choice[v] = int(costs.argmin())
        return conclude(self._problem, choice, "dp")

    def min_marginals(self) -> list[np.ndarray]:
        marginals = list(self._costs)
        outside: dict[int, np.ndarray] = {}  # the best total, for each state of a variable's scope
        for v in reversed(self._scopes):
            table = self._table(v)
            best = table.min(axis=0)
            table = table - np.where(best < math.inf, best, 0)
            table += outside.pop(v, self._optimum)
            marginals[v] = table.reshape(len(table), -1).min(axis=1)
            for scope, _, source in self._buckets[v]:
                if source is not None:
                    outside[source] = _project(table, self._axes(v), scope)
        return marginals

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
        for scope, table, _ in self._buckets[v]:
            for axis, (u, groups) in enumerate(scope.items()):
                if groups is not axes[u]:
                    table = table.take(groups.labels[axes[u].member], axis)
            total += table.reshape([size if u in scope else 1 for u, size in zip(axes, shape)])
        return total


def _project(table: np.ndarray, axes: Scope, scope: Scope) -> np.ndarray:
    """The minima of `table` for each state of `scope`, which has fewer axes and coarser groups."""
    table = table.min(axis=tuple(axis for axis, u in enumerate(axes) if u not in scope))
    for axis, (u, groups) in enumerate(scope.items()):
        if groups is not axes[u]:
            table = _merge(table, axis, axes[u], groups)
    return table


def _merge(table: np.ndarray, axis: int, fine: Groups, coarse: Groups) -> np.ndarray:
    labels = coarse.labels[fine.member]
    by_label = labels.argsort()
    starts = labels[by_label].searchsorted(np.arange(coarse.count))
    return np.minimum.reduceat(table.take(by_label, axis), starts, axis)
