"""The one entry point, and how each method combines the parts."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from numbers import Real

from . import milp, mincut, pbqp
from .dp import eliminate
from .dual import Dual
from .errors import NotACut, SolverError
from .nesting import nest_demands
from .order import find_order
from .problem import TOLERANCE, Problem, Solution, conclude
from .reduce import ReducedProblem, Rules

METHODS = ("auto", "dp", "pbqp", "milp", "mincut")


def solve(
    problem: Problem,
    method: str = "auto",
    *,
    max_states: int | None = None,
    time_limit: float | None = 60.0,
) -> Solution:
    """The cheapest choice that `method` finds. Raises `Infeasible` when all cost inf.

    `max_states` is the largest table that dp may use: "dp" raises `TooLarge` rather than pass it,
    and "auto" turns to another method. After `time_limit` seconds a search returns its best so far.
    """
    if not isinstance(problem, Problem):
        raise SolverError(f"problem is a {type(problem).__name__}; give a solvers.Problem")
    if method not in METHODS:
        raise SolverError(f"unknown method {method!r}; use one of {', '.join(METHODS)}")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit >= 0):
        raise SolverError(f"time_limit is {time_limit!r}; give seconds, or None for no limit")
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit

    if method == "mincut":
        reduction = ReducedProblem(problem, Rules.FEASIBILITY).run()
        return reduction.lift(mincut.cut(reduction.core()))
    if method == "dp":
        return _dp(problem, max_states)
    if method == "auto" and (order := find_order(problem, max_states)).quick:
        return eliminate(problem, order)
    reduction = ReducedProblem(nest_demands(problem), Rules.ELIMINATION).run()
    solution = reduction.lift(_solve_core(reduction.core(), method, max_states, deadline))
    return solution if method == "auto" else replace(solution, method=method)


def _dp(problem: Problem, max_states: int | None) -> Solution:
    order = find_order(problem, max_states)
    if not order.quick:
        reduction = ReducedProblem(nest_demands(problem), Rules.DOMINANCE).run()
        core = reduction.core()
        pruned = find_order(core, max_states)
        if order.obstacle or not pruned.obstacle:  # greed can do worse on the smaller problem
            return reduction.lift(eliminate(core, pruned))
    return eliminate(problem, order)


def _solve_core(core: Problem, method: str, max_states: int | None, deadline: float) -> Solution:
    """Solve what the reductions leave, by "auto", "pbqp" or "milp"."""
    if not core.costs:
        return conclude(core, [], "dp")
    # Even pbqp does not guess where small tables do: a shared transform has three neighbours, so
    # R0, RI and RII alone get stuck on a plain residual block.
    if method != "milp" and (order := find_order(core, max_states)).quick:
        return eliminate(core, order)
    if method == "auto":
        with suppress(NotACut):
            if (solution := mincut.cut(core)).optimal:
                return solution

    dual = Dual(core, deadline)
    guess = pbqp.guess(core, dual)
    if guess and method == "pbqp":  # with no guess it goes on: a slow answer beats none
        return pbqp.improve(core, guess, deadline)
    if guess and guess.optimal:
        return guess

    # No optimum uses an option whose bound is above a known cost.
    ceiling = guess.cost + TOLERANCE * abs(guess.cost) if guess else math.inf
    narrowed = ReducedProblem(core, Rules.ELIMINATION)
    for v, bounds in enumerate(dual.option_bounds()):
        narrowed.restrict(v, bounds <= ceiling)
    rest = narrowed.run().core()
    if (method != "milp" or not rest.costs) and not (
        order := find_order(rest, max_states)
    ).obstacle:
        return narrowed.lift(eliminate(rest, order))
    searched = milp.search(rest, ceiling - narrowed.offset, deadline)
    found = [s for s in (searched and narrowed.lift(searched), guess) if s]
    if not found:
        raise SolverError("no feasible choice was found within the time limit; allow more time")
    best = min(found, key=lambda solution: solution.cost)
    return conclude(core, best.choice, "milp", max(dual.bound, *(s.lower_bound for s in found)))
