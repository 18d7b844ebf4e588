"""What the solvers accept, what they refuse, and their limits."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.support.problems import INF, clique
from tvm_graph_tuner_ext.solvers import (
    METHODS,
    Infeasible,
    NotACut,
    Problem,
    Solution,
    SolverError,
    TooLarge,
    solve,
)

every_method = pytest.mark.parametrize("method", METHODS)


def pair():
    problem = Problem()
    a = problem.add_variable([1.0, 2.0])
    b = problem.add_variable([3.0, 0.5])
    problem.add_edge(a, b, [[0, INF], [1, 0]])
    return problem


@every_method
def test_a_small_problem(method):
    assert solve(pair(), method) == Solution([1, 1], 2.5, 2.5, True, method.replace("auto", "dp"))


@every_method
def test_an_empty_problem(method):
    solution = solve(Problem(), method)
    assert (solution.choice, solution.cost, solution.optimal) == ([], 0, True)


@every_method
def test_ties_go_to_the_first_option(method):
    problem = Problem()
    for v in range(5):
        problem.add_variable([1, 1])
        for u in range(v):
            problem.add_edge(u, v, [[0, 1], [1, 0]])
    assert solve(problem, method).choice == [0] * 5


@every_method
def test_a_variable_with_no_finite_option_is_infeasible(method):
    problem = pair()
    problem.add_variable([INF, INF])
    with pytest.raises(Infeasible):
        solve(problem, method)


def test_parallel_edges_add_up_in_either_direction():
    problem = pair()
    problem.add_edge(1, 0, [[0, 10], [0, 20]])
    assert [problem.evaluate(c) for c in ([0, 0], [0, 1], [1, 0], [1, 1])] == [4, INF, 16, 22.5]


def test_arrays_are_copied_in_and_never_written():
    costs = np.array([1.0, 2.0])
    problem = Problem()
    problem.add_variable(costs)
    costs[0] = 9
    assert solve(problem).cost == 1
    problem = clique(6, 3)
    for array in [*problem.costs, *problem.edges.values()]:
        array.flags.writeable = False
    for method in ("auto", "dp", "pbqp", "milp"):
        assert solve(problem, method) == solve(problem, method)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda p: p.add_variable([]), "at least one"),
        (lambda p: p.add_variable(1.0), "flat list"),
        (lambda p: p.add_variable([[1.0]]), "flat list"),
        (lambda p: p.add_variable([0, float("nan")]), "hold nan"),
        (lambda p: p.add_variable([0, -INF]), "hold -inf"),
        (lambda p: p.add_variable([sys.float_info.max]), "inf to forbid"),
        (lambda p: p.add_variable(["fast"]), "array of numbers"),
        (lambda p: p.add_edge(0, 0, np.eye(2)), "itself"),
        (lambda p: p.add_edge(0, 2, np.eye(2)), "no variable 2"),
        (lambda p: p.add_edge(-1, 0, np.eye(2)), "no variable -1"),
        (lambda p: p.add_edge(0.0, 1, np.eye(2)), "no variable 0.0"),
        (lambda p: p.add_edge(0, 1, np.eye(3)), r"shape \(2, 2\), not \(3, 3\)"),
        (lambda p: p.add_edge(0, 1, [[0, 1], [0]]), "regular array"),
        (lambda p: p.add_edge(0, 1, [[0, 1], [0, None]]), "hold nan"),
        (lambda p: p.evaluate([0]), "needs 2 options"),
        (lambda p: p.evaluate([0, -1]), "no option -1"),
        (lambda p: p.evaluate(None), "choice is None"),
        (lambda p: solve(p.costs), "problem is a list"),
        (lambda p: solve(p, "ilp"), "auto, dp, pbqp, milp, mincut"),
        (lambda p: solve(p, max_states=0), "max_states"),
        (lambda p: solve(p, time_limit=-1), "time_limit"),
        (lambda p: solve(p, time_limit=float("nan")), "time_limit"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(mistake, message):
    problem = pair()
    with pytest.raises(SolverError, match=message):
        mistake(problem)
    assert (len(problem), solve(problem).cost) == (2, 2.5)


def test_max_states_is_the_largest_table():
    problem = Problem()
    for v in range(5):
        problem.add_variable(np.zeros(4))
        for u in range(v):
            problem.add_edge(u, v, np.eye(4))
    assert solve(problem, "dp", max_states=4**5).optimal
    with pytest.raises(TooLarge, match="1,024 states, over the limit of 1,023"):
        solve(problem, "dp", max_states=4**5 - 1)


def test_dp_refuses_before_it_allocates():
    problem = clique(9, 20)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="512,000,000,000 states"):
            solve(problem, "dp")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_dp_leaves_dominated_options_out_of_its_tables():
    problem = Problem()
    rng = np.random.default_rng(0)
    for v in range(9):
        problem.add_variable([100] * 18 + [0, 0])
        for u in range(v):
            problem.add_edge(u, v, rng.random((20, 20)))
    assert min(solve(problem, "dp", max_states=2**9).choice) >= 18


@pytest.mark.parametrize("method", ["auto", "pbqp", "milp"])
@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_search_that_runs_out_of_time_gives_its_best_and_a_bound(method, seconds):
    problem = clique(20, 6)
    solution = solve(problem, method, time_limit=seconds)
    assert not solution.optimal
    assert 0 < solution.lower_bound < solution.cost == problem.evaluate(solution.choice)


def test_mincut_explains_what_it_cannot_cut():
    with pytest.raises(NotACut, match="variable 0 has 3"):
        solve(clique(3, 3), "mincut")
    triangle = Problem()
    for v in range(3):
        triangle.add_variable([0, 0])
        for u in range(v):
            triangle.add_edge(u, v, np.eye(2))
    with pytest.raises(NotACut, match="submodular"):
        solve(triangle, "mincut")


@pytest.mark.parametrize("method", ["dp", "pbqp", "mincut"])
def test_a_long_chain_round_a_hub(method):
    problem = Problem()
    length = 2000
    hub = problem.add_variable([0, 0])
    for v in range(1, length + 1):
        problem.add_variable([0, 1] if v > 1 else [INF, 1])
        problem.add_edge(hub, v, [[0, 1], [1, 0]])
        if v > 1:
            problem.add_edge(v - 1, v, [[0, INF], [INF, 0]])
    solution = solve(problem, method)
    assert (solution.choice, solution.cost) == ([1] * (length + 1), length)


def test_importing_loads_neither_scipy_nor_the_rest_of_the_package():
    code = "import sys, tvm_graph_tuner_ext.solvers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("tvm_graph_tuner_ext.")}
    assert parts == {"solvers"} and not {"scipy", "tvm"} & set(loaded)
