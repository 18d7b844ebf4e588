"""How far an array is from the reference's, and whether that is too far."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_COARSEST_FIRST = "quantized", "bfloat16", "float16", "float32", "float64"
_RANGE_OF_ZEROS = 1e-3  # an output of zeros has no range of its own


class Ranking(NamedTuple):
    """The reference's scores, of which an output holds the best places along an axis."""

    scores: np.ndarray
    axis: int


class Difference(NamedTuple):
    error: float = 0.0  # as a share of the range
    tipped: int = 0  # integers that differ, and may
    fault: str = ""  # it follows the array's name


def coarsest(number_types: set[str]) -> str:
    """The type whose tolerance holds for a model that has all these."""
    return next((name for name in _COARSEST_FIRST if name in number_types), "integer")


def compare(
    ours: np.ndarray,
    theirs: np.ndarray,
    tolerances: Mapping[str, float],
    number_type: str,
    ranking: Ranking | None = None,
) -> Difference:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Difference(fault=f"is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}")
    tolerance, is_quantized = tolerances[number_type], number_type == "quantized"
    count = int(np.count_nonzero(ours != theirs))
    if ranking and ranking.scores.dtype.kind == "f":
        return _compare_places(ours, theirs, ranking, tolerance)._replace(tipped=count)
    if theirs.dtype.kind not in "biu" or (is_quantized and is_on_grid(theirs)):
        return _compare_numbers(ours, theirs, tolerance)
    share = tolerance if number_type == "integer" else max(tolerances["tipped"], tolerance)
    if count > share * theirs.size:
        return Difference(fault=f"differs in {count} of its {theirs.size} values")
    return Difference(tipped=count)


def is_on_grid(array: np.ndarray) -> bool:
    """Whether it has a type that tensors are quantized to."""
    return array.dtype.kind in "iu" and array.itemsize <= 2


def _range(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) or _RANGE_OF_ZEROS


def _compare_numbers(
    ours: np.ndarray, theirs: np.ndarray, tolerance: float, scale: float | None = None
) -> Difference:
    ours, theirs = ours.astype("float64").ravel(), theirs.astype("float64").ravel()
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return Difference(fault="differs in where it is NaN or infinite")
    error = float(np.abs(ours[finite] - theirs[finite]).max(initial=0)) / (scale or _range(theirs))
    fault = f"is off by {error:.2g} of its range, where {tolerance:g} is allowed"
    return Difference(error, fault=fault if error > tolerance else "")


def _compare_places(
    ours: np.ndarray, theirs: np.ndarray, ranking: Ranking, tolerance: float
) -> Difference:
    """Another place will do if the reference gives it nearly the same score."""
    scores, axis = ranking
    if np.array_equal(ours, theirs):
        return Difference()
    shape = [-1 if i == axis % scores.ndim else n for i, n in enumerate(scores.shape)]
    places = [x.astype("int64").reshape(shape) for x in (ours, theirs)]
    repeats = (np.diff(np.sort(places[0], axis), axis=axis) == 0).any()
    if repeats or places[0].min() < 0 or places[0].max() >= scores.shape[axis]:
        return Difference(fault="holds indices that are repeated or out of range")
    a, b = (np.take_along_axis(scores, x, axis) for x in places)
    difference = _compare_numbers(a, b, tolerance, _range(scores))
    return difference._replace(fault=difference.fault and "holds other indices, and not at a tie")
