"""A layered drawing of a graph: order each row for few crossings, then place it for short edges."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

Link = tuple[int, int]  # a point, and one in the next row
Neighbours = list[list[int]]  # of each point

_SWEEPS = 4
# What a pixel costs: of slant in a link, in a long edge where it forks off or joins, and along
# one; of a fork's distance from the middle of its branches; and of the drawing's width.
_SLANT = 1.0
_TURN = 0.5
_KINK = 8.0
_OFF_CENTRE = 0.75
_WIDTH = 2.0


def place(
    rows: Sequence[int], widths: Sequence[float], links: Sequence[Link], gap: float
) -> list[float]:
    """The centre of each point, from a left edge at 0. A point of no width is a bend of an edge."""
    above: Neighbours = [[] for _ in rows]
    below: Neighbours = [[] for _ in rows]
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    order = _order(rows, above, below)

    def slant(upper: int, lower: int) -> float:
        bends = (not widths[upper]) + (not widths[lower])
        if bends == 1 and len(below[upper]) + len(above[lower]) > 2:
            return _TURN
        return _KINK if bends == 2 else _SLANT

    # Each term is a cost, a point, and the points whose mean it should stand at.
    terms = [(slant(upper, lower), upper, [lower]) for upper, lower in links]
    for point, branches in (*enumerate(above), *enumerate(below)):
        if sum(widths[other] > 0 for other in branches) > 1:  # a bare shortcut steps aside
            terms.append((_OFF_CENTRE, point, branches))
    return _centres(order, widths, terms, gap)


def _order(rows: Sequence[int], above: Neighbours, below: Neighbours) -> list[list[int]]:
    """Each row from left to right: the best of some sweeps that sort by the neighbours' places."""
    order: list[list[int]] = [[] for _ in range(max(rows) + 1)]
    for point in _depth_first(above, below):
        order[rows[point]].append(point)
    places = {point: k for row in order for k, point in enumerate(row)}

    def crossings() -> int:
        count = 0
        for row in order:
            ends = np.array([k for p in row for k in sorted(places[end] for end in below[p])])
            count += int(np.triu(ends[:, None] > ends).sum())
        return count

    best = list(order)
    fewest = crossings()
    for side, step in [(above, 1), (below, -1)] * _SWEEPS:
        if not fewest:
            break
        for r in range(len(order))[::step]:
            # A point with no neighbour on that side keeps its place.
            pulls = {p: fmean(places[other] for other in side[p]) for p in order[r] if side[p]}
            moved = iter(sorted(pulls, key=pulls.__getitem__))
            order[r] = [next(moved) if point in pulls else point for point in order[r]]
            places.update((point, k) for k, point in enumerate(order[r]))
        if (count := crossings()) < fewest:
            best = list(order)
            fewest = count
    return best


def _depth_first(above: Neighbours, below: Neighbours) -> list[int]:
    """An order in which branches that fork and join again do not cross."""
    seen: dict[int, None] = {}
    waiting = [point for point, sources in enumerate(above) if not sources][::-1]
    while waiting:
        if (point := waiting.pop()) not in seen:
            seen[point] = None
            waiting += reversed(below[point])
    return list(seen)


def _centres(
    order: list[list[int]],
    widths: Sequence[float],
    terms: list[tuple[float, int, list[int]]],
    gap: float,
) -> list[float]:
    """A linear program. Its variables are the centres, the right edge, and each term's distance."""
    edge = len(widths)
    limits: list[tuple[dict[int, float], float]] = []  # a weighted sum, and the most it may be
    for row in order:
        limits += [({a: 1, b: -1}, -(widths[a] + widths[b]) / 2 - gap) for a, b in pairwise(row)]
        limits.append(({row[0]: -1}, -widths[row[0]] / 2))
        limits.append(({row[-1]: 1, edge: -1}, -widths[row[-1]] / 2))
    for distance, (_, point, others) in enumerate(terms, edge + 1):
        for sign in (1, -1):
            mean = dict.fromkeys(others, -sign / len(others))
            limits.append(({point: sign, **mean, distance: -1}, 0))
    cells = [(i, j, weight) for i, (row, _) in enumerate(limits) for j, weight in row.items()]
    i, j, weights = zip(*cells)
    costs = [0.0] * edge + [_WIDTH, *(cost for cost, _, _ in terms)]
    matrix = sparse.csr_matrix((weights, (i, j)), (len(limits), len(costs)))
    centres = linprog(costs, matrix, [most for _, most in limits]).x[:edge]
    return centres.round(1).tolist()
