"""Seeded random problems for the solvers, and their answers by brute force."""

import itertools

import numpy as np

from tvm_graph_tuner_ext.solvers import Problem

INF = float("inf")
KINDS = ("seconds", "ties", "signed", "wide")


def draw(rng, kind, shape, forbidden=0.0):
    if kind == "seconds":
        costs = 10 ** rng.uniform(-7, -6, shape)
    elif kind == "ties":
        costs = rng.integers(0, 3, shape).astype(float)
    elif kind == "signed":
        costs = rng.normal(0, 100, shape)
    else:  # a few huge costs, which must not swamp the others
        costs = np.where(rng.random(shape) < 0.15, 1e15, 10 ** rng.uniform(-7, -4, shape))
    return np.where(rng.random(shape) < forbidden, INF, costs)


def random_problem(seed, variables=7, options=4):
    """With inf entries, ties, equal rows, parallel edges and disconnected parts."""
    rng = np.random.default_rng(seed)
    kind, forbidden = KINDS[seed % len(KINDS)], rng.choice([0, 0.1, 0.3])
    problem = Problem()
    sizes = rng.integers(rng.choice([1, 2, options]), options + 1, variables)
    for size in sizes:
        problem.add_variable(draw(rng, kind, size, forbidden / 3))
    density = rng.choice([0.1, 0.4, 0.7])
    for a, b in itertools.permutations(range(variables), 2):
        if rng.random() < density:
            matrix = draw(rng, kind, (sizes[a], sizes[b]), forbidden / 2)
            if rng.random() < 0.3:
                matrix = matrix[rng.integers(0, sizes[a], sizes[a])]
            if rng.random() < 0.2:
                matrix = np.where(matrix < INF, 0, INF)
            problem.add_edge(a, b, matrix)
    return problem


def random_cut(seed, variables=9):
    """A submodular two-option problem, disguised by swapped and by forbidden options."""
    rng = np.random.default_rng(seed)
    kind = KINDS[seed % len(KINDS)]
    problem, places = Problem(), []
    for _ in range(variables):
        places.append(rng.permutation(rng.integers(2, 4)))
        problem.add_variable(np.append(draw(rng, kind, 2, 0.05), INF)[places[-1]])
    for a, b in itertools.combinations(range(variables), 2):
        if rng.random() < 0.5:
            matrix = np.zeros((3, 3))
            if rng.random() < 0.8:
                matrix[[0, 1], [1, 0]] = np.abs(draw(rng, kind, 2, 0.15)) / 4
            if kind != "wide":
                matrix += draw(rng, kind, (3, 1)) + draw(rng, kind, (1, 3))
            problem.add_edge(a, b, matrix[np.ix_(places[a], places[b])])
    return problem


def clique(variables, options, seed=0):
    rng = np.random.default_rng(seed)
    problem = Problem()
    for _ in range(variables):
        problem.add_variable(rng.random(options))
    for a, b in itertools.combinations(range(variables), 2):
        problem.add_edge(a, b, rng.random((options, options)))
    return problem


def all_costs(problem):
    """The cost of every choice, with one axis per variable."""
    grid = np.indices([len(costs) for costs in problem.costs], sparse=True)
    total = sum(costs[axis] for costs, axis in zip(problem.costs, grid))
    return sum((matrix[grid[a], grid[b]] for (a, b), matrix in problem.edges.items()), total)
