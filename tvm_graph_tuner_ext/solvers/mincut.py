"""Two-option problems as a minimum s-t cut, by scipy's maximum flow.

Costs become Python integers, exactly, so the cut is the true minimum whatever their range. A
variable on the source's side takes its second option, or its first if it was flipped.
"""

import math
from collections import defaultdict

import numpy as np

from .errors import NotACut
from .problem import Problem, Solution, conclude

Arcs = dict[tuple[int, int], int]
Tables = dict[tuple[int, int], list[int]]  # the entries 00, 01, 10 and 11 of each edge

_FLOW_BITS = 28  # scipy counts in int32, where a capacity and a reverse flow must fit together
_NOISE_BITS = 50  # a preference this far below an edge's entries is rounding


def cut(problem: Problem) -> Solution:
    """Solve an arc consistent problem, whose one-option variables have no edges."""
    for v, options in enumerate(problem.costs):
        if len(options) > 2:
            raise NotACut(
                f"mincut needs two options per variable, and variable {v} has {len(options)} "
                "that are feasible; use method 'auto'"
            )
    gains, tables, scale = _as_integers(problem)
    flipped = _orient(len(problem), tables)
    gains = [-gain if flip else gain for gain, flip in zip(gains, flipped)]
    source = len(problem)
    sink = len(problem) + 1
    arcs: Arcs = defaultdict(int)
    ignored = 0
    for (a, b), table in tables.items():
        mask = 2 * flipped[a] + flipped[b]
        neither, only_b, only_a, both = (table[entry ^ mask] for entry in range(4))
        to_a = min(max(0, both - only_b), only_a - neither)
        gains[a] -= to_a
        gains[b] -= both - neither - to_a
        arcs[a, b] = only_a - neither - to_a
        arcs[b, a] = max(0, only_b - both + to_a)
        ignored += max(0, both - only_b - to_a)
    for v, gain in enumerate(gains):
        arcs[(source, v) if gain > 0 else (v, sink)] = abs(gain)
    side = _source_side(arcs, source, sink)
    choice = [
        int(side[v] != flipped[v] and len(options) == 2) for v, options in enumerate(problem.costs)
    ]
    return conclude(problem, choice, "mincut", problem.evaluate(choice) - ignored / scale)


def _as_integers(problem: Problem) -> tuple[list[int], Tables, int]:
    """What each second option saves, and the edges, both multiplied by the returned scale."""
    vectors = [costs.tolist() for costs in problem.costs]
    matrices = [matrix.ravel().tolist() for matrix in problem.edges.values()]
    finite = [x for part in vectors + matrices for x in part if x < math.inf]
    ratios = {x: x.as_integer_ratio() for x in set(finite)}
    scale = max((below for _, below in ratios.values()), default=1)
    exact = {x: above * (scale // below) for x, (above, below) in ratios.items()}
    exact[math.inf] = 4 * sum(abs(exact[x]) for x in finite) + 1  # in integers it swamps nothing
    tables = {pair: [exact[x] for x in part] for pair, part in zip(problem.edges, matrices)}
    return [exact[part[0]] - exact[part[-1]] for part in vectors], tables, scale


def _orient(count: int, tables: Tables) -> list[bool]:
    """Which variables to flip, so that every edge prefers its ends to agree."""
    near: list[list[tuple[int, bool]]] = [[] for _ in range(count)]
    for (a, b), table in tables.items():
        preference = table[0] + table[3] - table[1] - table[2]
        if abs(preference) > sum(map(abs, table)) >> _NOISE_BITS:
            near[a].append((b, preference > 0))
            near[b].append((a, preference > 0))
    flipped: dict[int, bool] = {}
    for start in range(count):
        stack = [] if start in flipped else [start]
        flipped.setdefault(start, False)
        while stack:
            v = stack.pop()
            for u, differ in near[v]:
                if u not in flipped:
                    flipped[u] = flipped[v] != differ
                    stack.append(u)
                elif (flipped[u] != flipped[v]) != differ:
                    raise NotACut(
                        "mincut needs submodular edges, and no order of the options gives that on "
                        f"a cycle through variables {v} and {u}; use method 'auto'"
                    )
    return [flipped[v] for v in range(count)]


def _source_side(arcs: Arcs, source: int, sink: int) -> list[bool]:
    """The smallest source side of a minimum cut. Each round pushes the flow's next bits."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    pairs = sorted({pair for a, b in arcs for pair in ((a, b), (b, a))} | {(source, sink)})
    tails, heads = np.array(pairs, np.int32).T
    spare = np.array([arcs.get(pair, 0) for pair in pairs], object)
    shape = (sink + 1, sink + 1)

    def reached(is_open: np.ndarray) -> np.ndarray:
        graph = csr_matrix((np.ones(is_open.sum()), (tails[is_open], heads[is_open])), shape)
        return np.isin(np.arange(sink + 1), breadth_first_order(graph, source)[0])

    side = np.arange(sink + 1) == source
    # What can still cross the last cut bounds the flow that is left.
    while left := spare[side[tails] & ~side[heads]].sum():
        shift = max(0, left.bit_length() - _FLOW_BITS)
        capacity = np.minimum(spare >> shift, 2 << _FLOW_BITS).astype(np.int32)
        flows = maximum_flow(csr_matrix((capacity, (tails, heads)), shape), source, sink).flow
        flow = np.asarray(flows[tails, heads]).ravel()
        spare -= flow.astype(object) << shift
        side = reached(capacity > flow)
    return reached(spare > 0).tolist()
