"""The matrices of Winograd's minimal filtering, F(outputs, taps), by Cook-Toom interpolation."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

# Small points in pairs of opposite sign keep the error low and let rows share their halves.
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
LARGEST = len(_POINTS) + 1  # with the point at infinity


class Matrices(NamedTuple):
    """result @ ((weight @ w) * (data @ d)) is the correlation of d with w."""

    data: np.ndarray
    weight: np.ndarray
    result: np.ndarray


@cache
def matrices(outputs: int, taps: int) -> Matrices:
    size = outputs + taps - 1
    points = _POINTS[: size - 1]
    data = np.zeros((size, size))
    weight = np.zeros((size, taps))
    result = np.zeros((outputs, size))
    for i, point in enumerate(points):
        basis = polynomial.polyfromroots(points[:i] + points[i + 1 :])
        data[i, :-1] = basis
        weight[i] = point ** np.arange(taps) / polynomial.polyval(point, basis)
        result[:, i] = point ** np.arange(outputs)
    data[-1] = polynomial.polyfromroots(points)
    weight[-1, -1] = result[-1, -1] = 1
    return Matrices(data, weight, result)


@cache
def whole_matrices(outputs: int, taps: int, most: float) -> tuple[Matrices, int] | None:
    """The matrices in whole numbers, and the multiple of the correlation that they give.

    No row of `weight` adds up to more than `most` in size.
    """
    data, weight, result = (matrix.copy() for matrix in matrices(outputs, taps))
    if (data % 1).any():
        return None
    multiple = math.lcm(*(round(1 / row[0]) for row in weight[:-1]))
    weight = np.rint(weight * multiple)
    for i, row in enumerate(weight):
        while abs(row).sum() > most and not (row % 2).any():
            row /= 2
            result[:, i] *= 2
    return None if abs(weight).sum(1).max() > most else (Matrices(data, weight, result), multiple)
