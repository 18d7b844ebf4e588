"""A pairwise cost minimisation problem, and its answer."""

import math
import operator
from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .errors import Infeasible, SolverError

TOLERANCE = 1e-12  # a bound this close to a cost, relatively, differs from it by rounding alone
_LARGEST = 1e200  # so that no sum of costs overflows


class Problem:
    """Pick one option of each variable, so that the options' and the edges' costs sum least.

    `costs[v][i]` is paid when v takes option i. `edges[a, b][i, j]`, with a < b, is paid when a
    takes i and b takes j. A cost of inf forbids. Read both freely; write through the methods.
    """

    def __init__(self) -> None:
        self.costs: list[np.ndarray] = []
        self.edges: dict[tuple[int, int], np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.costs)

    def __repr__(self) -> str:
        return f"Problem({len(self)} variables, {len(self.edges)} edges)"

    def add_variable(self, costs: ArrayLike) -> int:
        """Add a variable with one option per cost, and return its number."""
        vector = _as_costs(costs, f"variable {len(self)}")
        if vector.ndim != 1 or not vector.size:
            raise SolverError(
                f"variable {len(self)} has costs of shape {vector.shape}; "
                "give a flat list with one cost per option, and at least one"
            )
        self.costs.append(vector)
        return len(self) - 1

    def add_edge(self, a: int, b: int, matrix: ArrayLike) -> None:
        """Charge `matrix[i][j]` when a takes option i and b takes j. Parallel edges add up."""
        a, b = (_as_index(v, len(self), "variable") for v in (a, b))
        if a == b:
            raise SolverError(f"an edge joins variable {a} to itself; add that to its own costs")
        table = _as_costs(matrix, f"edge ({a}, {b})")
        shape = (len(self.costs[a]), len(self.costs[b]))
        if table.shape != shape:
            raise SolverError(f"edge ({a}, {b}) needs a matrix of shape {shape}, not {table.shape}")
        key, table = ((a, b), table) if a < b else ((b, a), table.T)
        self.edges[key] = self.edges[key] + table if key in self.edges else table

    def evaluate(self, choice: Sequence[int]) -> float:
        """The cost of taking option `choice[v]` of each variable v."""
        if not isinstance(choice, Sized):
            raise SolverError(f"choice is {choice!r}; give a list with an option of each variable")
        if len(choice) != len(self):
            raise SolverError(f"a choice needs {len(self)} options, not {len(choice)}")
        picks = [_as_index(i, len(costs), "option") for i, costs in zip(choice, self.costs)]
        terms = [costs[i] for i, costs in zip(picks, self.costs)]
        terms += [matrix[picks[a], picks[b]] for (a, b), matrix in self.edges.items()]
        return math.fsum(terms)


@dataclass(frozen=True)
class Solution:
    """No choice costs less than `lower_bound`. `optimal` is True only when that was proved."""

    choice: list[int]
    cost: float
    lower_bound: float
    optimal: bool
    method: str


def assemble(costs: list[np.ndarray], edges: dict[tuple[int, int], np.ndarray]) -> Problem:
    """A problem from parts that need no checking or copying."""
    problem = Problem()
    problem.costs = costs
    problem.edges = edges
    return problem


def neighbours(problem: Problem) -> list[dict[int, np.ndarray]]:
    """Each edge from both ends: the rows of `result[v][u]` are the options of v."""
    near: list[dict[int, np.ndarray]] = [{} for _ in problem.costs]
    for (a, b), matrix in problem.edges.items():
        near[a][b] = matrix
        near[b][a] = matrix.T
    return near


def conclude(problem: Problem, choice: list[int], method: str, bound: float = math.inf) -> Solution:
    """Price a choice. Leave `bound` out only when no other choice can cost less."""
    cost = problem.evaluate(choice)
    if cost == math.inf:
        raise Infeasible
    optimal = bool(bound >= cost - TOLERANCE * abs(cost))
    return Solution(choice, cost, cost if optimal else float(bound), optimal, method)


def _as_costs(values: ArrayLike, owner: str) -> np.ndarray:
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError, OverflowError):
        raise SolverError(f"the costs of {owner} are not a regular array of numbers") from None
    if not (valid := (np.abs(array) <= _LARGEST) | (array == math.inf)).all():
        raise SolverError(
            f"the costs of {owner} hold {array[~valid][0]}; "
            f"use numbers within {_LARGEST:g} of zero, or inf to forbid"
        )
    return array


def _as_index(value: int, count: int, what: str) -> int:
    try:
        if 0 <= (index := operator.index(value)) < count:
            return index
    except TypeError:
        pass
    raise SolverError(f"there is no {what} {value!r}; there are {count}, numbered from 0")
