"""The one entry point to every method."""

import heapq
import math

import numpy as np

from .errors import Infeasible, SolverError, TooLarge
from .problem import Problem, Solution

METHODS = ("auto", "dp")


def solve(
    problem: Problem, method: str = "auto", *, max_states: int | None = None, time_limit: float = 60
) -> Solution:
    if method not in METHODS:
        raise SolverError(f"unknown method {method!r}; use one of {', '.join(METHODS)}")
    sizes = [len(c) for c in problem.costs]
    near: list[set[int]] = [set() for _ in sizes]
    for a, b in problem.edges:
        near[a].add(b)
        near[b].add(a)

    def states(v: int) -> int:
        return sizes[v] * math.prod(sizes[u] for u in near[v])

    heap = sorted((states(v), v) for v in range(len(sizes)))
    scopes: dict[int, list[int]] = {}
    while heap:
        size, v = heapq.heappop(heap)
        if v in scopes or size != states(v):
            continue
        if size > (max_states or 2**24):
            raise TooLarge(f"dp needs a table of {size} states; use method='auto'")
        scopes[v] = sorted(near[v])
        for u in near[v]:
            near[u] |= near[v]
            near[u] -= {u, v}
            heapq.heappush(heap, (states(u), u))
    rank = {v: i for i, v in enumerate(scopes)}
    buckets: list[list] = [[((v,), c)] for v, c in enumerate(problem.costs)]
    for pair, matrix in problem.edges.items():
        buckets[min(pair, key=rank.__getitem__)].append((pair, matrix))
    best = {}
    for v, scope in scopes.items():
        axes = sorted([v, *scope])
        table = sum(t.reshape([sizes[u] if u in s else 1 for u in axes]) for s, t in buckets[v])
        best[v] = np.argmin(table, axes.index(v))
        if scope:
            buckets[min(scope, key=rank.__getitem__)].append((scope, np.min(table, axes.index(v))))
    choice = [0] * len(sizes)
    for v in reversed(scopes):
        choice[v] = int(best[v][tuple(choice[u] for u in scopes[v])])
    cost = problem.evaluate(choice)
    if cost == math.inf:
        raise Infeasible
    return Solution(choice, cost, cost, True, "dp")
