"""A transposed conv as plain convs: each phase of its stride is a conv with some of its taps."""

import math
from typing import NamedTuple

from .sizes import larger


class Phase(NamedTuple):
    """Along one axis, the conv that gives every stride-th output."""

    taps: list[int]  # of the transposed conv's, in this conv's order; there may be none
    dilation: int
    before: int  # padding
    after: int


def are_alike(taps: int, stride: int, dilation: int) -> bool:
    """Whether one conv serves for all the phases.

    Weights of 0 could fill any other out, but would carry a NaN to outputs that do not read it.
    """
    return dilation == 1 and taps % stride == 0


def phases_of(
    size: int, taps: int, stride: int, dilation: int, end: int
) -> tuple[list[Phase], int]:
    """Each phase, and the outputs that each gives. Between them they reach at least to `end`."""
    rows = [[tap for tap in range(taps) if tap * dilation % stride == p] for p in range(stride)]
    # How many inputs back each phase's first and last taps look.
    reaches = [[tap * dilation // stride for tap in row] or [0] for row in rows]
    outputs = larger(-(-end // stride), size + max(reach[0] for reach in reaches))
    step = dilation // math.gcd(stride, dilation)
    return [
        Phase(row[::-1], step, reach[-1], outputs - size - reach[0])
        for row, reach in zip(rows, reaches)
    ], outputs
