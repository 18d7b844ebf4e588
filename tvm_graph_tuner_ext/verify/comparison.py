"""How far an array is from the reference's, and whether that is too far."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_COARSEST_FIRST = "quantized", "bfloat16", "float16", "float32", "float64"
_FINE = "float32", "float64"
_SCALE_OF_ZEROS = 1e-3  # an output of zeros has no scale of its own
_LEAST_SCALE = 1e-30  # below it, floats begin to lose their digits
_LEAST_FILL = 100.0
_FILL_GAP = 16.0  # a fill is at least this many times the largest value below it
_MEDIANS_IN_SCALE = 8.0  # more than the range of a million normal values
_MOST_SAMPLED = 1 << 17
_NOISE_FACTOR = 3  # times what the reference's own roundings do
_ONLY_NOISE = 0.5  # of the scale; a bound beyond it, on most of the values, says nothing
_BLOWN_UP = 10.0  # times the scale; noise that gets so far is more than a choice that flips
_STRAY = "differs in where it is NaN or infinite"


class Ranking(NamedTuple):
    """The reference's scores, of which an output holds the best places along an axis."""

    scores: np.ndarray
    axis: int


class Difference(NamedTuple):
    error: float = 0.0  # the largest, as a share of its element's scale
    near_ties: int = 0  # integers that differ, and may
    fault: str = ""  # it follows the array's name
    widened: float = 0.0  # the bound that it took to pass, if the tolerance did not do
    is_noise: bool = False  # the reference's own roundings decide its values, so it proves nothing
    is_gross: bool = False  # the fault is not just other numbers, or more or fewer of them


def coarsest(number_types: set[str]) -> str:
    """The type whose tolerance holds for a model that has all these."""
    return next((name for name in _COARSEST_FIRST if name in number_types), "integer")


def is_on_grid(array: np.ndarray) -> bool:
    """Whether it has a type that tensors are quantized to."""
    return array.dtype.kind in "iu" and array.itemsize <= 2


def scale_of(array: np.ndarray, number_type: str) -> float:
    """The size of an array's usual values. Fills such as -1e9 do not set it, however many they are.

    In the coarse number types an error follows the largest value, and so does the scale.
    """
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype("float64"))
    if sizes.size > _MOST_SAMPLED:
        sizes = np.r_[np.random.default_rng(0).choice(sizes, _MOST_SAMPLED), sizes.max()]
    sizes = np.unique(sizes)
    if not sizes.size:
        return _SCALE_OF_ZEROS
    # Among a few values, a wide gap may be chance.
    gaps = np.maximum(_FILL_GAP, 1e4 ** (1 / np.arange(1, sizes.size)))
    (fills,) = np.nonzero((sizes[1:] / gaps > sizes[:-1]) & (sizes[1:] >= _LEAST_FILL))
    sizes = sizes[: fills[0] + 1] if fills.size else sizes
    scale = sizes[-1]
    if number_type in _FINE:
        scale = np.clip(_MEDIANS_IN_SCALE * np.median(sizes), 1e-4 * scale, scale)
    return max(float(scale), _LEAST_SCALE)


def compare(
    ours: np.ndarray,
    theirs: np.ndarray,
    tolerances: Mapping[str, float],
    number_type: str,
    ranking: Ranking | None = None,
    shaken: Sequence[np.ndarray] = (),
) -> Difference:
    """`shaken` are the reference's again, with other roundings. We may differ as they do."""
    alike = [x for x in shaken if x.shape == theirs.shape]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return _compare_unlike(ours, theirs, shaken)
    if not theirs.size:
        return Difference()
    if shaken and not alike:  # roundings decide even its size
        return _compare_unlike(ours, theirs, shaken)
    shaken = alike
    tolerance = tolerances[number_type]
    count = int(np.count_nonzero(ours != theirs))
    bounds = np.full(theirs.size, tolerance)
    if ranking and ranking.scores.dtype.kind == "f":
        if count and _is_misplaced(ours, ranking):
            return Difference(
                fault="holds indices that are repeated or out of range", is_gross=True
            )
        measure = _score_errors(theirs, ranking, number_type)
        found = _within(measure(ours), bounds, list(map(measure, shaken)))
        fault = found.fault and "holds other indices, and not at a tie"
        return found._replace(near_ties=count, fault=fault)
    if theirs.dtype.kind in "biu" and not (number_type == "quantized" and is_on_grid(theirs)):
        share = tolerance if number_type == "integer" else max(tolerances["tipped"], tolerance)
        return _compare_counts(count, theirs, share, shaken)
    if number_type == "quantized":
        bounds[math.ceil(tolerances["tipped"] * theirs.size) :] = tolerances["quantized_bulk"]
    scale = scale_of(theirs, number_type)
    noise = [_errors(x, theirs, scale) for x in shaken]
    return _within(_errors(ours, theirs, scale), bounds, noise)


def _compare_unlike(
    ours: np.ndarray, theirs: np.ndarray, shaken: Sequence[np.ndarray]
) -> Difference:
    """For arrays whose elements do not pair up."""
    fault = f"is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
    if ours.dtype != theirs.dtype:
        return Difference(fault=fault, is_gross=True)
    if not np.isfinite(ours).all() and all(np.isfinite(x).all() for x in (theirs, *shaken)):
        return Difference(fault=fault if ours.shape != theirs.shape else _STRAY, is_gross=True)
    if any(x.shape != theirs.shape for x in shaken):
        return Difference(is_noise=True)
    return Difference(fault=fault, is_gross=ours.ndim != theirs.ndim)


def _errors(ours: np.ndarray, theirs: np.ndarray, scale: float) -> np.ndarray:
    """Each element's error, as a share of the scale or of its own size. A stray NaN's is inf."""
    ours = ours.astype("float64").ravel()
    theirs = theirs.astype("float64").ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(ours - theirs) / np.maximum(np.abs(theirs), scale)
    errors[np.isnan(errors)] = math.inf
    errors[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
    return errors


def _within(errors: np.ndarray, bounds: np.ndarray, noise: Sequence[np.ndarray]) -> Difference:
    """`bounds` are for the largest error, the second largest, and so on.

    Roundings hit other elements in each run, so errors and noise are compared by their ranks.
    """
    if (largest := float(errors.max())) <= bounds.min():
        return Difference(largest)
    errors = np.sort(errors)[::-1]
    largest = float(errors[np.isfinite(errors)].max(initial=0))
    if (errors <= bounds).all():
        return Difference(largest)
    own = np.max([np.zeros(errors.size), *(np.sort(row)[::-1] for row in noise)], 0)
    own = own[np.arange(own.size) // 2]
    bounds = np.maximum(bounds, _NOISE_FACTOR * own)
    is_beyond = errors > bounds
    # Among as many values as noise decides, it says nothing how far off one is.
    is_excused = is_beyond & np.isfinite(errors) & (own > _ONLY_NOISE)
    (beyond,) = np.nonzero(is_beyond & ~is_excused)
    if not beyond.size:
        widened = max(largest, float(bounds[np.isfinite(bounds)].max(initial=0)))
        is_blown_up = own[np.isfinite(own)].max(initial=0) > _BLOWN_UP
        is_noise = bool(bounds[bounds.size // 2] > _ONLY_NOISE or is_excused.any() or is_blown_up)
        return Difference(largest, widened=widened, is_noise=is_noise)
    rank = int(beyond[0])
    if errors[rank] == math.inf:
        return Difference(largest, fault=_STRAY, is_gross=True)
    where = f" in {rank + 1} of its {errors.size} values" if rank else ""
    fault = f"is off by {errors[rank]:.2g} of its scale{where}, where {bounds[rank]:.2g} is allowed"
    return Difference(largest, fault=fault)


def _compare_counts(
    count: int, theirs: np.ndarray, share: float, shaken: Sequence[np.ndarray]
) -> Difference:
    """`count` integers differ, and `share` of them may."""
    if count <= share * theirs.size:
        return Difference(near_ties=count)
    allowed = _NOISE_FACTOR * max((np.count_nonzero(x != theirs) for x in shaken), default=0)
    if count > allowed:
        return Difference(fault=f"differs in {count} of its {theirs.size} values")
    widened = min(allowed / theirs.size, 1.0)
    return Difference(near_ties=count, widened=widened, is_noise=widened > _ONLY_NOISE)


def _places(indices: np.ndarray, ranking: Ranking) -> np.ndarray:
    scores, axis = ranking
    shape = [-1 if i == axis % scores.ndim else n for i, n in enumerate(scores.shape)]
    return indices.astype("int64").reshape(shape)


def _is_misplaced(indices: np.ndarray, ranking: Ranking) -> bool:
    places = _places(indices, ranking)
    scores, axis = ranking
    repeats = (np.diff(np.sort(places, axis), axis=axis) == 0).any()
    return bool(repeats or places.min() < 0 or places.max() >= scores.shape[axis])


def _score_errors(
    theirs: np.ndarray, ranking: Ranking, number_type: str
) -> Callable[[np.ndarray], np.ndarray]:
    """Another place will do if the reference gives it nearly the same score."""
    scale = scale_of(ranking.scores, number_type)

    def scores_at(indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ranking.scores, _places(indices, ranking), ranking.axis)

    return lambda indices: _errors(scores_at(indices), scores_at(theirs), scale)
