"""Resize in all its modes: along each axis, every output is a fixed mix of a few inputs."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...graph.builder import Tensor, where
from ...graph.resampling import cropped_places, cubic_weights, interpolated, nearest, source_places
from ...graph.sizes import Undecided, exact_quotient, is_open, larger
from ...graph.workloads import COORDINATES
from ..draft import NotStatic, draft_of, sizes_in
from ..number_types import integer_range
from .table import NodeView, choose, converts

_MOST_REPEATS = 8  # up to which TVM's float32 arithmetic finds the nearest pixel exactly
_SIMPLEST = 1 << 10  # the largest denominator of the ratio that a scale may stand for
_LONGEST = 1 << 20  # an open axis that is scaled by a fraction
_SAMPLE = 5  # pixels, on which a pattern that repeats is tried


class _Axis(NamedTuple):
    size: int
    outputs: int
    scale: Any  # float32, as are the coordinates, so that ties fall where ONNX Runtime has them
    start: Any = 0  # of the region of interest
    end: Any = 1


def _symmetric(x: np.ndarray, a: _Axis) -> np.ndarray:
    return a.size / 2 * (1 - a.outputs / (a.scale * a.size)) + (x + 0.5) / a.scale - 0.5


def _cropped(x: np.ndarray, a: _Axis) -> np.ndarray:
    if a.outputs == 1:
        return x + 0.5 * (a.start + a.end) * (a.size - 1)
    return a.start * (a.size - 1) + x * (a.end - a.start) * (a.size - 1) / (a.outputs - 1)


# From an output's position to the input's.
_COORDINATES: dict[str, Callable[[np.ndarray, _Axis], np.ndarray]] = {
    "half_pixel": lambda x, a: (x + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, a: ((x + 0.5) / a.scale - 0.5) * (a.outputs > 1),
    "align_corners": lambda x, a: x * (a.size - 1) / max(a.outputs - 1, 1),
    "asymmetric": lambda x, a: x / a.scale,
    "tf_half_pixel_for_nn": lambda x, a: (x + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _mix(
    places: np.ndarray, size: int, cubic: float | None, stretch: float, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, outputs by taps. `stretch` widens the filter, against aliasing."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(indices - places[:, None]) / stretch
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], cubic_weights(distance, cubic))
    if exclude_outside:
        weights *= (indices >= 0) & (indices < size)
    totals = weights.sum(1, keepdims=True)
    return indices.clip(0, size - 1).astype("int64"), weights / np.where(totals == 0, 1, totals)


def _axes_of(
    x: Tensor, axes: Sequence[int], roi: Any, scales: Any, sizes: Any, policy: str
) -> list[_Axis]:
    lengths = np.array([x.shape[axis] for axis in axes], "float32")
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    if sizes is None:
        outputs = (lengths * scales).astype(int)
    else:
        outputs = sizes
        scales = np.array(sizes, "float32") / lengths
        ways = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        if common := choose("keep_aspect_ratio_policy", policy, ways):
            scales = np.full_like(scales, common(scales))
            outputs = np.floor(scales * lengths + 0.5).astype(int)
    found = [_Axis(size, size, np.float32(1)) for size in x.shape]
    for i, (axis, count, scale) in enumerate(zip(axes, outputs, scales, strict=True)):
        found[axis] = _Axis(
            x.shape[axis], int(count), scale, *([] if roi is None else roi[i :: len(axes)])
        )
    return found


def _as_resize2d(
    x: Tensor, axes: list[_Axis], places: list[np.ndarray], mode: str
) -> Tensor | None:
    """TVM's own op, which runs in any layout, where it would sample the same places."""
    if x.rank != 4 or x.dtype != "float32" or mode == "cubic":
        return None
    ways = ["asymmetric"] if mode == "nearest" else ["half_pixel", "align_corners", "asymmetric"]
    for way in ways:
        same = []
        for axis, (a, ours) in enumerate(zip(axes, places)):
            theirs = _COORDINATES[way](np.arange(a.outputs), a._replace(scale=a.outputs / a.size))
            if mode == "nearest":
                theirs = np.floor(theirs + 1e-6)
                same.append(a.outputs % a.size == 0 and a.outputs <= _MOST_REPEATS * a.size)
            ends = (np.clip(row, 0, a.size - 1) for row in (theirs, ours))
            same += [
                np.allclose(next(ends), next(ends), 1e-6, 1e-6),
                a.outputs > 1 if axis > 1 else a.outputs == a.size,
            ]
        if all(same):
            method = "nearest_neighbor" if mode == "nearest" else "linear"
            attrs = dict(method=method, coordinate_transformation_mode=way)
            return x.apply("image.resize2d", size=(axes[2].outputs, axes[3].outputs), **attrs)
    return None


class _Sampling(NamedTuple):
    mode: str
    coordinates: str
    rounding: str  # empty before opset 11
    cubic: float | None
    exclude_outside: int
    antialias: int
    outside: float  # what lies beyond a cropped input


def _scaled(x: Tensor, size: int, scale: np.float32) -> int:
    """An open size times a scale, rounded as float32 rounds it and then down."""
    exact = Fraction(float(scale))
    if exact.denominator == 1:
        return size * exact.numerator
    sizes = np.arange(_LONGEST + 1)
    products = (sizes.astype("float32") * scale).astype("int64")

    def first_miss(ratio: Fraction) -> int:
        misses = np.flatnonzero(sizes * ratio.numerator // ratio.denominator != products)
        return int(misses[0]) if misses.size else len(sizes)

    ratio = max((exact.limit_denominator(_SIMPLEST), exact), key=first_miss)
    if first_miss(ratio) < _LONGEST >> 8:
        raise Undecided(size)
    draft_of(x).require_at_least(first_miss(ratio) - 1, size)
    return size * ratio.numerator // ratio.denominator


def _open_axes(x: Tensor, axes: Sequence[int], roi: Any, scales: Any, sizes: Any) -> list[_Axis]:
    """An axis has the scale 0 where that is the quotient of its two sizes."""
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    found = [_Axis(size, size, 0) for size in x.shape]
    for i, (axis, given) in enumerate(zip(axes, sizes or scales, strict=True)):
        size = x.shape[axis]
        region = [] if roi is None else roi[i :: len(axes)]
        if sizes:
            found[axis] = _Axis(size, given, 0, *region)
            continue
        outputs = _scaled(x, size, given) if is_open(size) else int(np.float32(size) * given)
        found[axis] = _Axis(size, outputs, float(given) if given % 1 else 0, *region)
    return found


def _keeping_aspect(
    x: Tensor, axes: Sequence[int], sizes: Sequence[int], policy: str
) -> list[_Axis]:
    draft = draft_of(x)
    before, after = (draft.sizes(n).astype("float32") for n in ([x.shape[i] for i in axes], sizes))
    op = choose("keep_aspect_ratio_policy", policy, {"not_larger": "min", "not_smaller": "max"})
    scale = (after / before).reduce(op, [0], False)
    found = [_Axis(size, size, 0) for size in x.shape]
    for axis in axes:
        outputs = draft.measure((scale * x.shape[axis] + 0.5).apply("floor"))
        found[axis] = _Axis(x.shape[axis], outputs, scale)
    return found


def _scaled_by_data(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[_Axis]:
    """An image's batch and channels are taken to stay, so that the ops after it know them."""
    draft = draft_of(x)
    found = [_Axis(size, size, 0) for size in x.shape]
    stays = draft.constant(True)
    for axis, scale in sorted(zip(axes, scales.astype("float32").unstack(0), strict=True)):
        size = x.shape[axis]
        if axis < 2 < x.rank and max(axes) >= 2:
            stays &= scale.equals(1)
        else:  # a negative size fails the call
            found[axis] = _Axis(size, draft.measure(where(stays, scale * size, -1)), scale)
    return found


def _widening(axis: _Axis) -> tuple[int, int]:
    if axis.scale and not isinstance(axis.scale, Tensor):
        return Fraction(max(1 / axis.scale, 1)).limit_denominator(_LONGEST).as_integer_ratio()
    outputs = larger(axis.outputs, 1)
    return larger(axis.size, outputs), outputs


def _repeats(axis: _Axis, sampling: _Sampling) -> bool:
    """Whether the nearest pixels are each input in turn, a fixed number of times."""
    times = exact_quotient(axis.outputs, axis.size)
    if times is None or is_open(times) or sampling.coordinates == "align_corners":
        return times == 1
    sample = _Axis(_SAMPLE, _SAMPLE * times, np.float32(times))
    row = _COORDINATES[sampling.coordinates](np.arange(sample.outputs, dtype="float32"), sample)
    places = _ROUNDINGS[sampling.rounding or "floor"](row).clip(0, _SAMPLE - 1)
    return np.array_equal(places, np.arange(sample.outputs) // times)


def _resize_open(x: Tensor, axes: list[_Axis], sampling: _Sampling) -> Tensor:
    mode, way, rounding, cubic, exclude_outside, antialias, outside = sampling
    choose("nearest_mode", rounding or "floor", _ROUNDINGS)
    changed = [i for i, a in enumerate(axes) if a != _Axis(a.size, a.size, 0)]
    if antialias and any(isinstance(a.scale, Tensor) for a in axes):
        raise NotStatic("it filters against aliasing, by scales that depend on the data")
    crops = way == "tf_crop_and_resize"
    is_plain = not (crops or antialias) and (
        way == "align_corners" or not any(a.scale for a in axes)
    )
    if x.rank == 4 and x.dtype == "float32" and changed and min(changed) > 1 and is_plain:
        resize = partial(x.apply, "image.resize2d", size=(axes[2].outputs, axes[3].outputs))
        if mode == "linear" and way in COORDINATES:
            return resize(method="linear", coordinate_transformation_mode=way)
        floors = (way, rounding) == ("asymmetric", "floor")
        if mode == "nearest" and (floors or all(_repeats(a, sampling) for a in axes[2:])):
            return resize(method="nearest_neighbor", coordinate_transformation_mode="asymmetric")
    y = x if x.is_float or mode == "nearest" else x.astype("float32")
    beyond = []
    for axis in changed:
        a = axes[axis]
        draft_of(x).require_at_least(a.size, 1)
        if crops:
            places = cropped_places(y, axis, a.outputs, a.start, a.end)
            beyond.append(((places < 0) | (places > a.size - 1)).along(axis, x.rank))
        else:
            places = source_places(y, axis, a.outputs, way, a.scale)
        if mode == "nearest":
            if not rounding and a.scale:  # before opset 11 a smaller tensor was sampled from above
                places = where(places.like(a.scale) < 1, places.apply("ceil"), places)
            y = nearest(y, axis, places, rounding or "floor")
        else:
            widening = _widening(a) if antialias else (1, 1)
            y = interpolated(y, axis, places, cubic, exclude_outside, widening)
    if y.dtype != x.dtype:
        y = y.apply("round_even").clip(*integer_range(x.dtype)).astype(x.dtype)
    for is_beyond in beyond:
        y = where(is_beyond, outside, y)
    return y


@converts("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    node: NodeView,
) -> Tensor:
    roi, scales = (None, roi) if node.opset < 11 else (roi, scales)
    cubic = choose("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    locate = choose("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    crops = locate is _cropped
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    wanted = sizes_in(sizes) if sizes and sizes.size else None
    is_computed = bool(scales and scales.size and not scales.is_constant)
    factors = (
        scales.known().astype("float32") if scales and scales.size and not is_computed else None
    )
    region = roi.known().astype("float32") if crops and roi and roi.size else None
    if is_open((x.shape, wanted)) or is_computed:
        if wanted and keep_aspect_ratio_policy != "stretch":
            lines = _keeping_aspect(x, chosen, wanted, keep_aspect_ratio_policy)
        elif scales and is_computed:
            lines = _scaled_by_data(x, chosen, scales)
        else:
            lines = _open_axes(x, chosen, region, factors, wanted)
        if crops and any(isinstance(a.scale, Tensor) for a in lines):
            raise NotStatic("it crops, by scales that depend on the data")
        sampling = _Sampling(
            mode,
            coordinate_transformation_mode,
            nearest_mode,
            cubic,
            exclude_outside,
            antialias,
            extrapolation_value,
        )
        return _resize_open(x, lines, sampling)
    lines = _axes_of(x, chosen, region, factors, wanted, keep_aspect_ratio_policy)
    places = []
    outside = np.zeros([1] * x.rank, bool)
    for axis, a in enumerate(lines):
        row = np.arange(a.outputs, dtype="float32")
        row = row if a.scale == 1 and not crops else locate(row, a).astype("float32")
        if crops and (beyond := (row < 0) | (row > a.size - 1)).any():
            outside = outside | beyond.reshape(-1, *[1] * (x.rank - 1 - axis))
        if mode == "nearest":
            # Before opset 11 a smaller tensor was sampled from above, and a larger from below.
            rounding = nearest_mode or ("ceil" if a.scale < 1 else "floor")
            row = choose("nearest_mode", rounding, _ROUNDINGS)(row).clip(0, a.size - 1)
        places.append(row.astype("float64"))

    changed = [i for i, a in enumerate(lines) if not np.array_equal(places[i], np.arange(a.size))]
    stretches = [max(1 / float(a.scale), 1) if antialias else 1 for a in lines]
    y = _as_resize2d(x, lines, places, mode) if changed and max(stretches) == 1 else None
    if y is None:
        y = x if x.is_float or mode == "nearest" else x.astype("float32")
        for axis in sorted(changed, key=lambda axis: lines[axis].scale):
            if mode == "nearest":
                y = y.take(places[axis].astype("int64"), axis)
                continue
            indices, weights = _mix(
                places[axis], x.shape[axis], cubic, stretches[axis], exclude_outside
            )
            y = y.take(indices, axis) * weights.reshape(weights.shape + (1,) * (x.rank - 1 - axis))
            y = y.reduce("sum", [axis + 1], keepdims=False)
        if y.dtype != x.dtype:
            y = y.apply("round_even").clip(*integer_range(x.dtype)).astype(x.dtype)
    return where(x.builder.constant(outside), extrapolation_value, y) if outside.any() else y


@converts("Upsample")
def _upsample(x: Tensor, scales: Tensor | Sequence[float], mode: str, node: NodeView) -> Tensor:
    factors = scales if isinstance(scales, Tensor) else x.builder.constant(scales)
    mode = choose("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    return _resize(x, factors, factors, mode=mode, node=node)
