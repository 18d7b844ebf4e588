"""How far each option is from the best solution."""

import math

import numpy as np

from .dp import Elimination
from .dual import Dual
from .order import find_order
from .problem import Problem
from .reduce import Reduction, Rules


def min_marginals(problem: Problem, *, max_states: int | None = None) -> list[np.ndarray]:
    """`result[v][i]` is the cost of the best choice in which variable v takes option i.

    That is exact where dp's tables fit. Otherwise it is a lower bound, so an option may look
    closer to the best than it is, but never farther.
    """
    order = find_order(problem, max_states)
    if order.quick:
        return Elimination(problem, order).min_marginals()
    reduction = Reduction(problem, Rules.FEASIBILITY).run()
    core = reduction.core()
    order = find_order(core, max_states if core.edges else None)
    if order.obstacle:
        feasible = Dual(core, math.inf).option_bounds()
    else:
        feasible = Elimination(core, order).min_marginals()
    marginals = [np.full(len(costs), math.inf) for costs in problem.costs]
    for marginal, options, values in zip(marginals, reduction.options, feasible):
        marginal[options] = values
    return marginals
