"""Solving on predicted prices, and measuring only the transforms that could matter."""

import time
from typing import Any

from ..graph.layouts import Transform
from ..planning.problem import LayoutProblem, Solved, conversions
from .pricing import Price, Pricer

# A transform is near the best plan if it would enter it at this share of its predicted price.
_OPTIMISM = 0.6


def refine(
    problem: LayoutProblem, pricer: Pricer, deadline: float, method: str = "auto", **limits: Any
) -> tuple[Solved, dict[Transform, Price]]:
    """The best choice and the prices that it rests on. `deadline` is in time.monotonic()."""
    while True:
        prices = pricer.prices(problem.transforms)
        solved = problem.solve({t: price.seconds for t, price in prices.items()}, method, **limits)
        if time.monotonic() >= deadline or all(p.source != "predicted" for p in prices.values()):
            return solved, prices
        if pricer.measure(_used(problem, solved), deadline):
            continue
        hoped = {
            t: price.seconds * (_OPTIMISM if price.source == "predicted" else 1)
            for t, price in prices.items()
        }
        if not pricer.measure(_used(problem, problem.solve(hoped, method, **limits)), deadline):
            return solved, prices


def _used(problem: LayoutProblem, solved: Solved) -> list[Transform]:
    placed = [transform for _, transform in conversions(problem.net, solved.choice)]
    kept = [op.transform for op in problem.net.ops if op.transform]
    return sorted(set(placed + kept), key=lambda t: (-t.nbytes, t))
