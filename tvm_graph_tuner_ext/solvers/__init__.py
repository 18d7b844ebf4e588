"""Solvers for pairwise cost minimisation: numbers in, numbers out. Nothing here needs TVM."""

from .errors import Infeasible, NotACut, SolverError, TooLarge
from .methods import METHODS, solve
from .problem import Problem, Solution

__all__ = [
    "METHODS",
    "Infeasible",
    "NotACut",
    "Problem",
    "Solution",
    "SolverError",
    "TooLarge",
    "solve",
]
