"""Every method against brute force, and against the others where that is out of reach."""

import itertools
import math

import numpy as np
import pytest

from tests.support.problems import (
    INF,
    all_costs,
    clique,
    random_cut,
    random_demands,
    random_problem,
    shared_transforms,
)
from tvm_graph_tuner_ext.solvers import Infeasible, Problem, milp, solve
from tvm_graph_tuner_ext.solvers.nesting import nest_demands

SEEDS = range(120)


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-18)


def heuristic(problem):
    return solve(problem, "pbqp", max_states=1)  # so that RN has to choose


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
    solutions = [check(random_problem(seed), heuristic, exact=False) for seed in SEEDS]
    assert {s.optimal for s in solutions if s} == {True, False}


def test_no_change_of_one_variable_improves_on_pbqp():
    for seed in range(10):
        problem = clique(9, 4, seed)
        solution = heuristic(problem)
        for v, option in itertools.product(range(9), range(4)):
            changed = [*solution.choice[:v], option, *solution.choice[v + 1 :]]
            assert problem.evaluate(changed) >= solution.cost


def test_pbqp_proves_residual_blocks():
    for seed in range(30):
        problem = shared_transforms([[], [0], [1], [0, 2]], layouts=4, options=6, seed=seed)
        solution = solve(problem, "pbqp")
        assert solution.optimal and solution.cost == close(solve(problem, "dp").cost)


def test_mincut_matches_brute_force():
    for seed in SEEDS:
        check(random_cut(seed), lambda p: solve(p, "mincut"))


def test_mincut_sees_differences_that_int32_cannot_hold():
    for last in (1 - 2**-45, 1 + 2**-45):
        problem = Problem()
        a = problem.add_variable([0, 1])
        b = problem.add_variable([last, 0])
        problem.add_edge(a, b, [[0, INF], [INF, 0]])
        assert solve(problem, "mincut").choice == [int(last > 1)] * 2


def test_auto_cuts_a_grid_that_dp_cannot_hold():
    rng = np.random.default_rng(0)
    problem = Problem()
    side = 14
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
        exact = solve(problem, "dp")
        searched = solve(problem, "milp")
        guessed = heuristic(problem)
        assert searched.optimal and searched.cost == close(exact.cost)
        assert guessed.lower_bound <= searched.cost <= guessed.cost


def test_nesting_keeps_the_optimum_and_the_cost_of_every_choice_that_it_allows():
    rewired = 0
    for seed in range(300):
        problem = random_demands(seed)
        nested = nest_demands(problem)
        before = all_costs(problem)
        after = all_costs(nested)
        assert after.min() == close(before.min())
        assert np.allclose(after[after < INF], before[after < INF])
        rewired += len(nested.edges) < len(problem.edges)
    assert rewired > 100


def test_a_dense_block_fits_small_tables():
    problem = shared_transforms([range(k) for k in range(25)], layouts=5, options=20)
    solution = solve(problem, "dp", max_states=2**20)
    assert solution.optimal and solution.cost == problem.evaluate(solution.choice)


def test_methods_agree_on_a_dense_block():
    problem = shared_transforms([range(k) for k in range(7)], layouts=4, options=8)
    plain = milp.search(problem, math.inf, math.inf)
    for method, max_states in [("dp", None), ("auto", 256), ("milp", None)]:
        assert solve(problem, method, max_states=max_states).cost == close(plain.cost)


@pytest.mark.parametrize("branches, layouts", [(4, 12), (8, 6)])
def test_parallel_branches_fit_small_tables(branches, layouts):
    inputs = [[], *[[0]] * branches, range(1, branches + 1)]
    assert solve(shared_transforms(inputs, layouts, 20), "dp", max_states=2**20).optimal


@pytest.mark.parametrize("method", ["auto", "dp", "pbqp", "milp"])
def test_infeasibility_that_no_single_edge_shows(method):
    problem = Problem()
    pigeons = [problem.add_variable([1, 2, 3]) for _ in range(4)]
    for a, b in itertools.combinations(pigeons, 2):
        problem.add_edge(a, b, np.diag([INF] * 3))
    with pytest.raises(Infeasible, match="infeasible"):
        solve(problem, method)
    with pytest.raises(Infeasible, match="infeasible"):
        heuristic(problem)
