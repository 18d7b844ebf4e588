"""The matrices of Winograd's minimal filtering, F(outputs, taps), by Cook-Toom interpolation."""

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
    data, weight, result = np.zeros((size, size)), np.zeros((size, taps)), np.zeros((outputs, size))
    for i, point in enumerate(points):
        basis = polynomial.polyfromroots(points[:i] + points[i + 1 :])
        data[i, :-1] = basis
        weight[i] = point ** np.arange(taps) / polynomial.polyval(point, basis)
        result[:, i] = point ** np.arange(outputs)
    data[-1] = polynomial.polyfromroots(points)
    weight[-1, -1] = result[-1, -1] = 1
    return Matrices(data, weight, result)
