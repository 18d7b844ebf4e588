"""Two exact ways to a network's least cost. Neither uses the tuner's encoding or its solvers."""

import math
from collections import defaultdict

import numpy as np
from scipy import optimize, sparse

from tvm_graph_tuner_ext.planning.fusion import fusion_ties
from tvm_graph_tuner_ext.planning.problem import (
    conversions,
    default_options,
    held_layout,
    needed_layout,
)

MOST_CHOICES = 30_000  # that brute force goes through, times the ops in each


def brute_force(net, candidates, price):
    """The least cost over every choice. Too many choices are a failure."""
    options, ties = _freedom(net, candidates)
    choices = [[]]
    for i, row in enumerate(options):
        choices = [
            [*choice, option]
            for choice in choices
            for option in row
            if i not in ties or any(choice[parent].layout == option.layout for parent in ties[i])
        ]
        assert len(choices) * len(net.ops) <= MOST_CHOICES, "too large for brute force"
    return min(_cost(net, choice, price) for choice in choices)


def integer_program(net, candidates, price):
    """The least cost by HiGHS, with a yes or no for each option and each copy of a tensor."""
    options, ties = _freedom(net, candidates)
    # a rule: the variables added, those subtracted, and the sum's bounds
    costs = []
    rules = []

    def variable(cost):
        costs.append(cost)
        return len(costs) - 1

    picks = [{variable(_seconds(option)): option for option in row} for row in options]
    rules += [(row, [], 1, 1) for row in picks]
    for i, parents in ties.items():
        for pick, option in picks[i].items():
            alike = [p for j in parents for p, o in picks[j].items() if o.layout == option.layout]
            rules.append((alike, [pick], 0, math.inf))

    always = variable(0)
    rules.append(([always], [], 1, 1))
    demands = defaultdict(list)  # for a value in a layout: each reader's picks that want it
    for op, row in zip(net.ops, picks):
        for use in op.uses:
            for layout, wanting in _grouped({p: needed_layout(op, use, row[p]) for p in row}):
                demands[use.value, layout].append(wanting)
    for use in net.outputs:
        demands[use.value, use.written].append([always])
    for (value, layout), readers in demands.items():
        if layout is None:
            continue
        producer = net.producers.get(value)
        row = {always: None} if producer is None else picks[producer]
        copies = []
        for held, holding in _grouped({p: held_layout(net, value, row[p]) for p in row}):
            cost = 0 if held == layout else price(net.transform(value, held, layout))
            copies.append(variable(cost))
            rules.append((holding, copies[-1:], 0, math.inf))
        rules += [(copies, wanting, 0, math.inf) for wanting in readers]

    chosen = _minimise(costs, rules)
    return _cost(net, [o for row in picks for pick, o in row.items() if chosen[pick]], price)


def _minimise(costs, rules):
    matrix = sparse.lil_matrix((len(rules), len(costs)))
    for r, (added, subtracted, _, _) in enumerate(rules):
        matrix[r, list(added)] = 1
        matrix[r, subtracted] = -1
    _, _, least, most = zip(*rules)
    result = optimize.milp(
        np.multiply(costs, 1e6 / (max(costs) or 1)),  # well above HiGHS's absolute tolerances
        constraints=optimize.LinearConstraint(matrix.tocsr(), least, most),
        integrality=np.ones(len(costs)),
        bounds=optimize.Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    assert result.success, result.message
    return result.x > 0.5


def _freedom(net, candidates):
    return default_options(net, candidates), fusion_ties(net, candidates)


def _grouped(layouts):
    groups = defaultdict(list)
    for pick, layout in layouts.items():
        groups[layout].append(pick)
    return groups.items()


def _seconds(option):
    return option.candidate.seconds if option.candidate else 0


def _cost(net, choice, price):
    kept = [op.transform for op in net.ops if op.transform]
    placed = [transform for _, transform in conversions(net, choice)]
    return sum(map(_seconds, choice)) + sum(map(price, kept + placed))
