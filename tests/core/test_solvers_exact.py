"""Every method against brute force, and against the others where that is out of reach."""

import itertools
import math

import numpy as np
import pytest

from tests.support.problems import INF, all_costs, clique, random_cut, random_problem
from tvm_graph_tuner_ext.solvers import Infeasible, Problem, milp, min_marginals, solve

SEEDS = range(120)


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-18)


def check(problem, run, exact=True):
    """Returns the solution, or None for an infeasible problem."""
    optimum = all_costs(problem).min()
    if optimum == INF:
        with pytest.raises(Infeasible):
            run(problem)
        return None
    solution = run(problem)
    assert solution.cost == problem.evaluate(solution.choice) < INF
    assert solution.lower_bound <= min(solution.cost, optimum + 1e-11 * abs(optimum))
    assert solution.optimal or not exact
    if solution.optimal:
        assert solution.lower_bound == solution.cost == close(optimum)
    return solution


@pytest.mark.parametrize(
    "method, max_states", [("auto", None), ("auto", 1), ("auto", 64), ("dp", None), ("milp", None)]
)
def test_exact_methods_match_brute_force(method, max_states):
    for seed in SEEDS:
        check(random_problem(seed, 6), lambda p: solve(p, method, max_states=max_states))


def test_the_integer_program_needs_no_help_from_reductions():
    for seed in SEEDS:
        check(random_problem(seed, 5, 3), lambda p: milp.search(p, math.inf, math.inf))


def test_pbqp_says_optimal_only_when_it_is():
    solutions = [check(random_problem(seed), lambda p: solve(p, "pbqp"), False) for seed in SEEDS]
    assert {s.optimal for s in solutions if s} == {True, False}


def test_no_change_of_one_variable_improves_on_pbqp():
    for seed in range(10):
        problem = clique(9, 4, seed)
        solution = solve(problem, "pbqp")
        for v, option in itertools.product(range(9), range(4)):
            changed = [*solution.choice[:v], option, *solution.choice[v + 1 :]]
            assert problem.evaluate(changed) >= solution.cost


def test_mincut_matches_brute_force():
    for seed in SEEDS:
        check(random_cut(seed), lambda p: solve(p, "mincut"))


def test_mincut_sees_differences_that_int32_cannot_hold():
    for last in (1 - 2**-45, 1 + 2**-45):
        problem = Problem()
        a, b = problem.add_variable([0, 1]), problem.add_variable([last, 0])
        problem.add_edge(a, b, [[0, INF], [INF, 0]])
        assert solve(problem, "mincut").choice == [int(last > 1)] * 2


def test_auto_cuts_a_grid_that_dp_cannot_hold():
    rng, problem, side = np.random.default_rng(0), Problem(), 14
    for v in range(side * side):
        problem.add_variable(rng.random(2))
        for u in [v - 1] * (v % side > 0) + [v - side] * (v >= side):
            problem.add_edge(u, v, 1 - np.eye(2))
    solution = solve(problem, max_states=32)
    assert (solution.method, solution.optimal) == ("mincut", True)
    assert solution.cost == close(solve(problem, "dp").cost)


def test_methods_agree_on_larger_problems():
    for seed in range(3):
        problem = clique(11, 3, seed)
        exact, searched, guessed = (solve(problem, m) for m in ("dp", "milp", "pbqp"))
        assert searched.optimal and searched.cost == close(exact.cost)
        assert guessed.lower_bound <= searched.cost <= guessed.cost


@pytest.mark.parametrize("method", ["auto", "dp", "pbqp", "milp"])
def test_infeasibility_that_no_single_edge_shows(method):
    problem = Problem()
    pigeons = [problem.add_variable([1, 2, 3]) for _ in range(4)]
    for a, b in itertools.combinations(pigeons, 2):
        problem.add_edge(a, b, np.diag([INF] * 3))
    with pytest.raises(Infeasible, match="infeasible"):
        solve(problem, method)


def test_min_marginals_are_exact_or_else_lower_bounds():
    for seed in SEEDS:
        problem = random_problem(seed, 6)
        costs = all_costs(problem)
        if costs.min() == INF:
            with pytest.raises(Infeasible):
                min_marginals(problem)
            continue
        bounds = min_marginals(problem, max_states=1)
        for v, marginal in enumerate(min_marginals(problem)):
            truth = np.moveaxis(costs, v, 0).reshape(len(marginal), -1).min(axis=1)
            assert marginal == close(truth)
            assert (bounds[v] <= truth + 1e-11 * np.abs(truth)).all()
