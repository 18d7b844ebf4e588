"""Lower bounds by min-sum diffusion, which climbs the dual of the linear relaxation.

Cost is moved between edges and their ends in ways that change no choice's total. The minima of
all the parts then add up to a lower bound, however far the climb has got.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from .problem import Problem, assemble, neighbours

_ROUNDS = 40
_SWEEPS_PER_ROUND = 10
_STALLED = 1e-4  # a round that adds this share of the gain so far is the last
_ROUNDING = 4 * np.finfo(float).eps


class _Batch(NamedTuple):
    """The finite matrix entries in some slots. A slot is one row or column of one edge."""

    slots: np.ndarray
    starts: np.ndarray  # where each slot's entries begin
    values: np.ndarray
    across: np.ndarray  # the slot at the other end of each entry

    def minima(self, moved: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(self.values - moved[self.across], self.starts)


class Dual:
    """Bounds for a problem that has edges, and is arc consistent."""

    def __init__(self, problem: Problem, deadline: float) -> None:
        self._problem = problem
        sizes = np.array([len(costs) for costs in problem.costs])
        self._costs = np.concatenate(problem.costs)
        self._first_option = sizes.cumsum() - sizes
        self._owner = np.repeat(np.arange(len(sizes)), sizes)  # of each option

        ends = np.array(list(problem.edges)).ravel()
        self._first_slot = sizes[ends].cumsum() - sizes[ends]
        self._end = np.repeat(np.arange(len(ends)), sizes[ends])  # of each slot
        place = np.arange(len(self._end)) - self._first_slot[self._end]
        self._option = self._first_option[ends[self._end]] + place  # of each slot
        self._moved = np.zeros(len(self._end))  # from each slot to its option

        variable = ends[self._end]
        self._share = 1 / np.bincount(ends)[variable]
        self._batches = self._batch(_colours(problem)[variable])
        self.bound, self._excess = self._measure()
        self._climb(deadline)

    def option_bounds(self) -> list[np.ndarray]:
        """For each option, a cost that no choice which uses it goes below."""
        return np.split(self.bound + self._excess, self._first_option[1:])

    def shifted(self) -> Problem:
        """The same problem with its costs moved, so that local views of it mislead less."""
        costs = np.split(self._with_options(self._moved), self._first_option[1:])
        moved = np.split(self._moved, self._first_slot[1:])
        edges = {
            pair: matrix - rows[:, None] - columns
            for (pair, matrix), rows, columns in zip(
                self._problem.edges.items(), moved[::2], moved[1::2]
            )
        }
        return assemble(costs, edges)

    def _batch(self, colours: np.ndarray) -> list[_Batch]:
        """One batch per colour. Variables of a colour share no edge, so they can move at once."""
        parts = []
        for matrix, first in zip(self._problem.edges.values(), self._first_slot[::2]):
            i, j = np.nonzero(matrix < math.inf)
            parts.append((first + i, first + len(matrix) + j, matrix[i, j]))
        rows, columns, values = map(np.concatenate, zip(*parts))
        own = np.r_[rows, columns]
        across = np.r_[columns, rows]
        values = np.r_[values, values]
        order = np.lexsort((own, colours[own]))
        batches = []
        for entries in np.split(order, np.flatnonzero(np.diff(colours[own[order]])) + 1):
            slots, starts = np.unique(own[entries], return_index=True)
            batches.append(_Batch(slots, starts, values[entries], across[entries]))
        return batches

    def _with_options(self, amounts: np.ndarray) -> np.ndarray:
        return self._costs + np.bincount(self._option, amounts, len(self._costs))

    def _climb(self, deadline: float) -> None:
        start = self.bound
        for _ in range(_ROUNDS):
            if time.monotonic() >= deadline:
                return
            for batch in self._batches * _SWEEPS_PER_ROUND:
                # Gather all that the edges can spare at each option, and deal it back evenly.
                minima = batch.minima(self._moved)
                options = self._option[batch.slots]
                gathered = self._costs + np.bincount(options, minima, len(self._costs))
                self._moved[batch.slots] = minima - gathered[options] * self._share[batch.slots]
            bound, excess = self._measure()
            gain = bound - self.bound
            if gain >= 0:
                self.bound = bound
                self._excess = excess
            if gain <= _STALLED * (self.bound - start):
                return

    def _measure(self) -> tuple[float, np.ndarray]:
        """The bound, less what rounding may have added, and how much each option raises it."""
        slots = np.empty_like(self._moved)
        for batch in self._batches:
            slots[batch.slots] = batch.minima(self._moved) - self._moved[batch.slots]
        edges = np.minimum.reduceat(slots, self._first_slot[::2])
        options = self._with_options(self._moved)
        variables = np.minimum.reduceat(options, self._first_option)
        excess = options - variables[self._owner]
        excess += np.bincount(self._option, slots - edges[self._end // 2], len(excess))
        terms = np.r_[edges, variables]
        largest_moves = np.maximum.reduceat(np.abs(self._moved), self._first_slot)
        doubt = _ROUNDING * (np.abs(terms).sum() + 4 * largest_moves.sum())
        return math.fsum(terms) - doubt, excess * (1 - 1e-9)


def _colours(problem: Problem) -> np.ndarray:
    colours: list[int] = []
    for v, near in enumerate(neighbours(problem)):
        taken = {colours[u] for u in near if u < v}
        colours.append(next(c for c in range(len(taken) + 1) if c not in taken))
    return np.array(colours)
