"""The PBQP heuristic: RN where R0, RI and RII are stuck, then local improvement."""

import random
import time

import numpy as np

from .dual import Dual
from .errors import Infeasible
from .problem import Problem, Solution, assemble, conclude, neighbours
from .reduce import ReducedProblem, Rules


def guess(problem: Problem, dual: Dual) -> Solution | None:
    """A good choice, or None at a dead end, which does not prove that there is no choice."""
    reduction = ReducedProblem(dual.shifted(), Rules.ELIMINATION)
    try:
        for v in sorted(range(len(problem)), key=lambda v: -len(reduction.near[v])):
            if v in reduction.costs:  # RN
                hopes = reduction.hopes(v)
                reduction.restrict(v, np.arange(len(hopes)) == hopes.argmin())
                reduction.run()
        return conclude(problem, reduction.expand([]), "pbqp", dual.bound)
    except Infeasible:
        return None


def improve(problem: Problem, solution: Solution, deadline: float) -> Solution:
    """Solve one forest of variables after another exactly, while the others hold still.

    Changing one variable at a time would get nowhere when inf ties it to its neighbours.
    """
    near = neighbours(problem)
    rng = random.Random(0)
    tried: set[int] = set()  # the variables that have been free since the last gain
    while len(tried) < len(problem) and not solution.optimal and time.monotonic() < deadline:
        shuffled = rng.sample(range(len(problem)), len(problem))
        free = _forest(near, sorted(shuffled, key=tried.__contains__))
        choice = _best_given_rest(problem, solution.choice, free)
        moved = conclude(problem, choice, "pbqp", solution.lower_bound)
        if moved.cost < solution.cost:
            solution = moved
            tried = set()
        tried |= free
    return solution


def _forest(near: list[dict[int, np.ndarray]], candidates: list[int]) -> set[int]:
    """Takes each candidate in turn, unless its edges would close a cycle."""
    parent: dict[int, int] = {}

    def root(v: int) -> int:
        while parent[v] != v:
            parent[v] = parent[parent[v]]
            v = parent[v]
        return v

    for v in candidates:
        trees = [root(u) for u in near[v] if u in parent]
        if len(set(trees)) == len(trees):
            parent.update(dict.fromkeys([v, *trees], v))
    return set(parent)


def _best_given_rest(problem: Problem, choice: list[int], free: set[int]) -> list[int]:
    spans = [slice(None) if v in free else slice(i, i + 1) for v, i in enumerate(choice)]
    costs = [vector[span] for vector, span in zip(problem.costs, spans)]
    edges = {}
    for (a, b), matrix in problem.edges.items():
        if a in free and b in free:
            edges[a, b] = matrix
        elif a in free or b in free:
            v = a if a in free else b
            costs[v] = costs[v] + matrix[spans[a], spans[b]].ravel()
    best = ReducedProblem(assemble(costs, edges), Rules.ELIMINATION).run().expand([])
    return [best[v] if v in free else i for v, i in enumerate(choice)]
