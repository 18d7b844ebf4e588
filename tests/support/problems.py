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
    kind = KINDS[seed % len(KINDS)]
    forbidden = rng.choice([0, 0.1, 0.3])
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
    problem = Problem()
    places = []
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


def shared_transforms(inputs, layouts, options, seed=0):
    """A network in which op k reads the ops `inputs[k]`, and each conversion is paid once."""
    rng = np.random.default_rng(seed)
    problem = Problem()
    reads = []
    writes = []
    for _ in inputs:
        pairs = rng.permutation(layouts**2)[:options]
        reads.append(pairs // layouts)
        writes.append(pairs % layouts)
        problem.add_variable(rng.uniform(1e-4, 1.5e-4, len(pairs)))
    for op, layout in itertools.product(range(len(inputs)), range(layouts)):
        if readers := [k for k, ops in enumerate(inputs) if op in ops and layout in reads[k]]:
            made = problem.add_variable([0, 0])
            price = np.where(writes[op] == layout, 0, rng.uniform(5e-6, 15e-6))
            problem.add_edge(op, made, np.outer(price, [0, 1]))
            for k in readers:
                problem.add_edge(k, made, np.where(np.outer(reads[k] == layout, [1, 0]), INF, 0))
    return problem


def random_demands(seed):
    """Two-option variables that are, or are nearly, forced on by their neighbours alone."""
    rng = np.random.default_rng(seed)
    problem = Problem()
    for _ in range(7):
        problem.add_variable(np.sort(rng.random(2))[:: rng.choice([1, -1], p=[0.8, 0.2])])
    for a, b in itertools.combinations(range(7), 2):
        if rng.random() < (0.8 if a < 3 <= b else 0.15):
            matrix = np.zeros((2, 2)) if rng.random() < 0.9 else rng.random((2, 2))
            matrix[a % 2, 0] = INF if rng.random() < 0.95 else 0.3
            problem.add_edge(a, b, matrix)
    return problem


def all_costs(problem):
    """The cost of every choice, with one axis per variable."""
    grid = np.indices([len(costs) for costs in problem.costs], sparse=True)
    total = sum(costs[axis] for costs, axis in zip(problem.costs, grid))
    return sum((matrix[grid[a], grid[b]] for (a, b), matrix in problem.edges.items()), total)
