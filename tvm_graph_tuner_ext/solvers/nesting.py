"""Rewires "does anyone need this?" variables, so that they refer to one another.

A demand is a variable with the options off (0) and on (1). Its triggers are edges that do nothing
but forbid off, and elsewhere off never costs more than on. So some optimum has each demand on only
where it is triggered. If one demand's triggers are all among another's, the first can then trigger
the second in their place. In a dense block, where each value feeds every later layer, this turns a
nearly complete bipartite graph into a ladder.
"""

import math

import numpy as np

from .problem import Problem, assemble, neighbours

_Trigger = tuple[int, bytes]  # a variable, and which of its options forbid off
_IMPLIES = np.array([[0, 0], [math.inf, 0]])


def nest_demands(problem: Problem) -> Problem:
    """A problem with the same variables and optimum, whose choices cost the same or inf."""
    demands = {
        v: triggers
        for v, near in enumerate(neighbours(problem))
        if len(triggers := _triggers(problem.costs[v], near)) > 1
    }
    nested = assemble(problem.costs, dict(problem.edges))
    links = []
    largest: dict[_Trigger, int] = {}  # of the demands so far that have this trigger
    for v in sorted(demands, key=lambda v: len(demands[v])):
        direct = set(demands[v])
        inner = {largest[trigger] for trigger in direct if trigger in largest}
        for u in sorted(inner, key=lambda u: (-len(demands[u]), u)):
            if demands[u] <= direct:
                direct -= demands[u]
                links.append((u, v))
        for w, _ in demands[v] - direct:
            nested.edges.pop((min(v, w), max(v, w)), None)
        largest.update(dict.fromkeys(demands[v], v))
    for u, v in links:
        nested.add_edge(u, v, _IMPLIES)
    return nested


def _triggers(costs: np.ndarray, near: dict[int, np.ndarray]) -> set[_Trigger]:
    """A variable's triggers; none unless it is a demand."""
    if len(costs) != 2 or costs[0] > costs[1]:
        return set()
    triggers = set()
    for u, (off, on) in near.items():
        if (off <= on).all():
            continue
        if on.any() or off[off < math.inf].any():
            return set()
        triggers.add((u, (off == math.inf).tobytes()))
    return triggers
