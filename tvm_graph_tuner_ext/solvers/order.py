"""The order in which dp eliminates variables, and its table sizes. No table is allocated here."""

import heapq
import math
from dataclasses import dataclass, field
from functools import cache
from numbers import Real

from .errors import SolverError
from .groups import Groups, equal_rows, refine
from .problem import Problem, assemble

MAX_STATES = 2**24  # a table of 128 MB
Scope = dict[int, Groups]  # variables, each with the groups of its options that matter

# Other methods spend about as long on an edge, and on getting started, as dp on this many states.
_STATES_PER_EDGE = 10_000
_STATES_TO_START = 2**23


@dataclass
class Order:
    """`scopes` gives, in order of elimination, the neighbours that each variable has by then."""

    problem: Problem  # the given one, with edges that depend on one end folded into that end
    scopes: dict[int, Scope] = field(default_factory=dict)
    work: int = 0  # states in all tables
    obstacle: str = ""  # what dp would need and may not have; the order is then unfinished
    quick: bool = False  # no use in simplifying the problem first


def find_order(problem: Problem, max_states: int | None) -> Order:
    """The best of three greedy orders, which all take the smallest table next.

    Sizing a neighbour by its groups suits a value with few consumers and many layouts. Sizing it
    by its options suits the reverse, where many small tables would add up to one that is huge.
    A sweep from one end suits a ladder, where starting in the middle doubles the width.
    """
    limit = MAX_STATES if max_states is None else max_states
    if not (isinstance(limit, Real) and limit >= 1):
        raise SolverError(f"max_states is {max_states!r}; give a number of at least 1, or None")
    # Results are kept for the way back, so many tables that each fit may still be too much.
    room = 2 * max(limit, MAX_STATES) + 4 * sum(m.size for m in problem.edges.values())
    allowance = _STATES_TO_START + _STATES_PER_EDGE * len(problem.edges)
    problem, scopes = _interactions(problem)
    orders = []
    for by_groups, sweep in ((True, False), (False, False), (True, True)):
        stages = _stages(scopes) if sweep else [0] * len(scopes)
        order = _greedy(problem, [dict(scope) for scope in scopes], stages, by_groups, limit, room)
        order.quick = not order.obstacle and order.work <= allowance
        if order.quick:
            return order
        orders.append(order)
    return min(orders, key=lambda order: math.inf if order.obstacle else order.work)


def _interactions(problem: Problem) -> tuple[Problem, list[Scope]]:
    costs = list(problem.costs)
    edges = {}
    scopes: list[Scope] = [{} for _ in costs]
    for (a, b), matrix in problem.edges.items():
        rows = equal_rows(matrix)
        columns = equal_rows(matrix.T)
        if rows.count == 1:
            costs[b] = costs[b] + matrix[0]
        elif columns.count == 1:
            costs[a] = costs[a] + matrix[:, 0]
        else:
            edges[a, b] = matrix
            scopes[a][b] = columns
            scopes[b][a] = rows
    return assemble(costs, edges), scopes


def _stages(scopes: list[Scope]) -> list[int]:
    """Stages that sweep each connected part towards one of its far ends."""

    def distances(start: int) -> dict[int, int]:
        found = {start: 0}
        queue = [start]
        for v in queue:
            fresh = [u for u in scopes[v] if u not in found]
            found.update(dict.fromkeys(fresh, found[v] + 1))
            queue += fresh
        return found

    depths: dict[int, int] = {}
    for v in range(len(scopes)):
        if v not in depths:
            depths.update(distances(next(reversed(distances(v)))))
    return [len(scopes) - depths[v] for v in range(len(scopes))]


@cache
def _bits(count: int) -> int:
    """A logarithm in fixed point, so that a running sum of them never drifts."""
    return round(math.log2(count) * 2**20)


def _greedy(
    problem: Problem, scopes: list[Scope], stages: list[int], by_groups: bool, limit: int, room: int
) -> Order:
    sizes = [len(costs) for costs in problem.costs]

    def bits(u: int, groups: Groups) -> int:
        return _bits(groups.count if by_groups else sizes[u])

    weights = [
        _bits(size) + sum(bits(u, groups) for u, groups in scope.items())
        for size, scope in zip(sizes, scopes)
    ]

    def priority(v: int) -> tuple[int, int, int]:
        # Among equals the first variable goes last, so that it chooses first on the way back.
        return stages[v] if len(scopes[v]) > 2 else 0, weights[v], -v

    heap = sorted(map(priority, range(len(sizes))))
    order = Order(problem)
    kept = 0
    while heap:
        entry = heapq.heappop(heap)
        v = -entry[-1]
        if v in order.scopes or entry != priority(v):
            continue
        scope = order.scopes[v] = scopes[v]
        states = sizes[v] * math.prod(groups.count for groups in scope.values())
        order.work += states
        kept += states // sizes[v]
        if states > limit:
            order.obstacle = f"a table of {_amount(states)} states, over the limit of {limit:,}"
            break
        if kept > room:
            order.obstacle = f"to keep more than {room:,} states at once"
            break
        for w in scope:
            seen = scopes[w]
            weights[w] -= bits(v, seen.pop(v))
            for u, groups in scope.items():
                if u == w or (old := seen.get(u)) is groups:
                    continue
                seen[u] = refine(old, groups) if old else groups
                weights[w] += bits(u, seen[u]) - (bits(u, old) if old else 0)
            heapq.heappush(heap, priority(w))
    return order


def _amount(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"about 1e{round(math.log10(count))}"
