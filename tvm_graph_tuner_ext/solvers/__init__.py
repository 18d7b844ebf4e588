"""Solvers for pairwise cost minimisation: numbers in, numbers out. Nothing here needs TVM."""

from .errors import Infeasible, SolverError, TooLarge
from .methods import METHODS, solve
from .problem import Problem, Solution

__all__ = ["METHODS", "Infeasible", "Problem", "Solution", "SolverError", "TooLarge", "solve"]
