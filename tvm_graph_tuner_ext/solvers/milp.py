"""Mixed-integer programming, by HiGHS through scipy.

Each option is a binary. An edge with costs gets a continuous variable per finite entry, whose
row and column sums equal its ends' binaries. An edge that only forbids gets plain inequalities.
"""

import math
import time
from collections.abc import Iterable

import numpy as np

from .errors import Infeasible, SolverError
from .groups import equal_rows
from .problem import Problem, Solution, conclude

# HiGHS's tolerances are absolute, about 1e-6, so the largest cost is scaled to this.
_SCALED = 1e6
# A solution this much cheaper than the largest cost was found too coarsely to be trusted.
_COARSE = 1e-3
_OPTIMAL = 0
_STOPPED = 1
_INFEASIBLE = 2


def search(problem: Problem, ceiling: float, deadline: float) -> Solution | None:
    """The best choice found by the deadline, if any. One that costs `ceiling` is known to exist."""
    best = None
    program = _Program(problem)
    while (seconds := deadline - time.monotonic()) > 0:
        # No cost is negative now, so one that alone passes the ceiling is of no use.
        useful = program.costs <= max(0, ceiling - program.floor) + 1e-9 * abs(ceiling)
        useful &= program.costs < math.inf
        largest = program.costs.max(where=useful, initial=0)
        choice, bound = program.run(useful, (largest or 1) / _SCALED, seconds)
        if choice is None:
            break
        ceiling = problem.evaluate(choice)
        if ceiling - program.floor + 1e-9 * abs(ceiling) >= _COARSE * largest:
            return conclude(problem, choice, "milp", bound)
        best = conclude(problem, choice, "milp", program.floor)
        if best.optimal:
            break
    return best


class _Program:
    """Minimise `floor + costs @ x`, where no cost is negative."""

    def __init__(self, problem: Problem) -> None:
        self._first = np.cumsum([0, *map(len, problem.costs)]).tolist()
        self._option_costs = list(problem.costs)
        self._entry_costs: list[float] = []
        self._terms: list[tuple[int, int, int]] = []  # row, column, coefficient
        self._limits: list[tuple[float, float]] = []
        for first, end in zip(self._first, self._first[1:]):
            self._constrain(range(first, end), (), 1, 1)
        for (a, b), matrix in problem.edges.items():
            self._add_edge(a, b, matrix)
        least = [costs.min() for costs in self._option_costs]
        self.floor = math.fsum(least)
        if self.floor == math.inf:
            raise Infeasible
        self.costs = np.concatenate(
            [*map(np.subtract, self._option_costs, least), self._entry_costs]
        )

    def run(
        self, useful: np.ndarray, unit: float, seconds: float
    ) -> tuple[list[int] | None, float]:
        """A choice that sets only `useful` columns, and a lower bound: inf if it is optimal."""
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csc_matrix

        rows, columns, values = np.array(self._terms, np.int32).T
        matrix = csc_matrix((values, (rows, columns)), (len(self._limits), len(useful)), float)
        result = milp(
            np.where(useful, self.costs, 0) / unit,
            integrality=np.arange(len(useful)) < self._first[-1],
            bounds=Bounds(0, useful.astype(float)),
            constraints=LinearConstraint(matrix, *np.array(self._limits).T),
            options={"time_limit": seconds, "mip_rel_gap": 0},
        )
        if result.status == _INFEASIBLE:
            raise Infeasible
        if result.status not in (_OPTIMAL, _STOPPED):
            raise SolverError(f"HiGHS failed ({result.message}); use method 'pbqp'")
        if result.x is None:
            return None, self.floor
        choice = [int(part.argmax()) for part in np.split(result.x, self._first[1:])[:-1]]
        if result.status == _OPTIMAL:
            return choice, math.inf
        return choice, self.floor + max(0, result.mip_dual_bound) * unit

    def _constrain(
        self, plus: Iterable[int], minus: Iterable[int], low: float, high: float
    ) -> None:
        row = len(self._limits)
        self._terms += [(row, column, 1) for column in plus]
        self._terms += [(row, column, -1) for column in minus]
        self._limits.append((low, high))

    def _split_off(self, v: int, matrix: np.ndarray) -> tuple[list[list[int]], np.ndarray]:
        """Move row minima to v's costs, and merge equal rows. Gives each row's binaries."""
        least = matrix.min(axis=1)
        self._option_costs[v] = self._option_costs[v] + least
        matrix = matrix - np.where(least < math.inf, least, 0)[:, None]
        groups = equal_rows(matrix)
        members: list[list[int]] = [[] for _ in range(groups.count)]
        for column, label in enumerate(groups.labels.tolist(), self._first[v]):
            members[label].append(column)
        return members, matrix[groups.member]

    def _add_edge(self, a: int, b: int, matrix: np.ndarray) -> None:
        rows, matrix = self._split_off(a, matrix)
        columns, flipped = self._split_off(b, matrix.T)
        matrix = flipped.T
        allowed = matrix < math.inf
        if matrix[allowed].any():
            i, j = np.nonzero(allowed)
            entries = self._first[-1] + len(self._entry_costs) + np.arange(len(i))
            self._entry_costs += matrix[allowed].tolist()
            for side, index in ((rows, i), (columns, j)):
                for group, binaries in enumerate(side):
                    self._constrain(entries[index == group].tolist(), binaries, 0, 0)
            return
        sides = [(rows, columns, allowed), (columns, rows, allowed.T)]
        sides.sort(key=lambda side: len(side[0]))
        # With two groups at one end, their inequalities imply those of the other end.
        for own, other, table in sides[: 1 if len(sides[0][0]) <= 2 else 2]:
            for binaries, permits in zip(own, table.tolist()):
                if barred := [x for group, ok in zip(other, permits) if not ok for x in group]:
                    self._constrain(binaries + barred, (), -math.inf, 1)
