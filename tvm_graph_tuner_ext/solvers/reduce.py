"""Rules that shrink a problem, and the way back from the smaller problem's solution."""

import heapq
import math
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .errors import Infeasible
from .order import MAX_STATES
from .problem import Problem, Solution, assemble, conclude, neighbours

_RIVALS = 32  # an option is tested for dominance against this many of the most promising


class Rules(IntEnum):
    """Each level includes those before it, and keeps at least one optimum."""

    FEASIBILITY = 1  # arc consistency: drop options that no finite choice uses
    DOMINANCE = 2  # dead-end elimination: drop options that another always matches or beats
    ELIMINATION = 3  # R0, RI and RII: remove variables with up to two neighbours


class _Removed(NamedTuple):
    """A variable as it stood when it went, with (neighbour, its options, matrix) per edge."""

    variable: int
    options: np.ndarray
    costs: np.ndarray
    edges: list[tuple[int, np.ndarray, np.ndarray]]


class ReducedProblem:
    """A shrinking copy of a problem. Variables keep their numbers until `core` is taken."""

    def __init__(self, problem: Problem, rules: Rules) -> None:
        self._problem = problem
        self._rules = rules
        self.costs = dict(enumerate(problem.costs))  # of the variables that remain
        self.near = neighbours(problem)
        self.options = [np.arange(len(costs)) for costs in problem.costs]  # by original number
        self.offset = 0.0  # what every choice pays beside the core's cost
        self._removed: list[_Removed] = []
        # Fewest neighbours first: a hub is costly to look at, so it waits for the rest to settle.
        self._queue: list[tuple[int, int]] = []
        self._waiting: set[int] = set()
        self._revisit(self.costs)

    def run(self) -> "ReducedProblem":
        """Apply the rules until none does anything."""
        while self._queue:
            v = -heapq.heappop(self._queue)[1]
            if v not in self._waiting:
                continue
            self._waiting.remove(v)
            if self._rules >= Rules.ELIMINATION and self._is_removable(v):
                self._eliminate(v)
                continue
            hopes = self.hopes(v)
            self.restrict(v, hopes < math.inf)
            if self._rules >= Rules.DOMINANCE and len(self.costs[v]) > 1:
                self.restrict(v, self._undominated(v, hopes[hopes < math.inf]))
            if len(self.costs[v]) == 1:
                self._detach(v)
        return self

    def hopes(self, v: int) -> np.ndarray:
        """What each option of v and its edges cost if every neighbour obliges."""
        return sum((matrix.min(axis=1) for matrix in self.near[v].values()), self.costs[v])

    def restrict(self, v: int, keep: np.ndarray) -> None:
        """Leave v only the options where `keep` is True."""
        if keep.all():
            return
        if not keep.any():
            raise Infeasible
        self.costs[v] = self.costs[v][keep]
        self.options[v] = self.options[v][keep]
        for u, matrix in self.near[v].items():
            self._set_edge(v, u, matrix[keep])
        self._revisit([v, *self.near[v]])

    def core(self) -> Problem:
        """What remains, renumbered in order."""
        number = {v: place for place, v in enumerate(self.costs)}
        edges = {
            (number[a], number[b]): matrix
            for a in self.costs
            for b, matrix in self.near[a].items()
            if a < b
        }
        return assemble(list(self.costs.values()), edges)

    def expand(self, core_choice: list[int]) -> list[int]:
        """The best choice for the whole problem that agrees with one for the core."""
        choice = [0] * len(self._problem)
        for v, option in zip(self.costs, core_choice):
            choice[v] = int(self.options[v][option])
        for v, options, costs, edges in reversed(self._removed):
            for u, columns, matrix in edges:
                costs = costs + matrix[:, columns.searchsorted(choice[u])]
            choice[v] = int(options[costs.argmin()])
        return choice

    def lift(self, solution: Solution) -> Solution:
        """A solution of the core, as one of the whole problem."""
        bound = math.inf if solution.optimal else solution.lower_bound + self.offset
        return conclude(self._problem, self.expand(solution.choice), solution.method, bound)

    def _revisit(self, variables: Iterable[int]) -> None:
        for v in variables:
            self._waiting.add(v)
            heapq.heappush(self._queue, (len(self.near[v]), -v))

    def _set_edge(self, a: int, b: int, matrix: np.ndarray) -> None:
        self.near[a][b] = matrix
        self.near[b][a] = matrix.T

    def _take_edges(self, v: int) -> dict[int, np.ndarray]:
        edges = self.near[v]
        self.near[v] = {}
        for u in edges:
            del self.near[u][v]
        return edges

    def _detach(self, v: int) -> None:
        """With one option left, v's edges are costs of its neighbours."""
        edges = self._take_edges(v)
        for u, matrix in edges.items():
            self.costs[u] = self.costs[u] + matrix[0]
        if edges:
            self._revisit([v, *edges])

    def _is_removable(self, v: int) -> bool:
        if len(self.near[v]) != 2:
            return len(self.near[v]) < 2
        return math.prod(len(self.costs[u]) for u in (v, *self.near[v])) <= MAX_STATES

    def _eliminate(self, v: int) -> None:
        costs = self.costs.pop(v)
        edges = self._take_edges(v)
        ends = [(u, self.options[u], matrix) for u, matrix in edges.items()]
        self._removed.append(_Removed(v, self.options[v], costs, ends))
        if not edges:  # R0
            self.offset += costs.min()
            if self.offset == math.inf:
                raise Infeasible
        elif len(edges) == 1:  # RI
            [(u, matrix)] = edges.items()
            self.costs[u] = self.costs[u] + (costs[:, None] + matrix).min(axis=0)
        else:  # RII
            (a, to_a), (b, to_b) = edges.items()
            through = ((costs[:, None] + to_a)[:, :, None] + to_b[:, None, :]).min(axis=0)
            self._set_edge(a, b, through + self.near[a].get(b, 0))
        self._revisit(edges)

    def _undominated(self, v: int, hopes: np.ndarray) -> np.ndarray:
        """Goldstein's test: an option goes if swapping it for a rival never costs more."""
        costs = self.costs[v]
        rivals = hopes.argsort(kind="stable")[:_RIVALS]
        saving = costs - costs[rivals, None]  # at least this much, by [rival, option]
        with np.errstate(invalid="ignore"):  # inf - inf: the option is not in use there anyway
            for matrix in self.near[v].values():
                columns = matrix.T
                saving += np.fmin.reduce(columns[:, None, :] - columns[:, rivals, None], axis=0)
        later = np.arange(len(costs)) > rivals[:, None]
        beaten = (saving > 0) | ((saving == 0) & later)
        keep = np.ones(len(costs), bool)
        for rival, losers in zip(rivals, beaten):
            if keep[rival]:  # so that rounding cannot make options drop one another
                keep &= ~losers
        return keep
