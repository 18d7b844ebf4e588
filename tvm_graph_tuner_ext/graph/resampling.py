"""A resize along an axis whose size is open, so that its places are computed in each call.

The arithmetic is float32's, so that ties fall where ONNX Runtime has them.
"""

from collections.abc import Callable
from typing import Any

from .builder import Tensor, where
from .layouts import Shape
from .sizes import ceil_div

# From an output's position to the input's, given the two sizes and the scale.
_COORDINATES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "half_pixel": lambda x, size, outputs, scale: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, size, outputs, scale: (
        size / 2 * (1 - outputs / (scale * size)) + (x + 0.5) / scale - 0.5
    ),
    "pytorch_half_pixel": lambda x, size, outputs, scale: where(
        outputs > 1, (x + 0.5) / scale - 0.5, 0
    ),
    "align_corners": lambda x, size, outputs, scale: x * (size - 1) / (outputs - 1).maximum(1),
    "asymmetric": lambda x, size, outputs, scale: x / scale,
    "tf_half_pixel_for_nn": lambda x, size, outputs, scale: (x + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5).apply("floor"),
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
}


def cubic_weights(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys's kernel, for distances up to 1 and for those from 1 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, ((distance - 5) * distance + 8) * distance * a - 4 * a


def source_places(
    x: Tensor, axis: int, outputs: int, way: str, scale: float | Tensor = 0
) -> Tensor:
    """Where each output lies in the input. With no `scale`, it is that of the two sizes."""
    row = x.builder.arange(outputs).astype("float32")
    before = row.like(x.shape[axis])
    after = row.like(outputs)
    return _COORDINATES[way](row, before, after, row.like(scale) if scale else after / before)


def nearest(x: Tensor, axis: int, places: Tensor, rounding: str) -> Tensor:
    return _at(x, axis, _ROUNDINGS[rounding](places))


def cropped_places(x: Tensor, axis: int, outputs: int, start: float, end: float) -> Tensor:
    """As `source_places`, within a region whose ends are shares of the axis."""
    row = x.builder.arange(outputs).astype("float32")
    last = row.like(x.shape[axis] - 1)
    spread = last * start + row * (end - start) * last / row.like(outputs - 1).maximum(1)
    return where(row.like(outputs) > 1, spread, last * (0.5 * (start + end)))


def interpolated(
    x: Tensor,
    axis: int,
    places: Tensor,
    cubic: float | None = None,
    exclude_outside: int = 0,
    widening: tuple[int, int] = (1, 1),
) -> Tensor:
    """Linear, unless `cubic` is Keys's coefficient.

    Against aliasing, the filter is wider by the quotient of `widening`, which is at least 1.
    """
    wide, narrow = widening
    reach = ceil_div(wide * (1 if cubic is None else 2), narrow)
    places = places.reshape(places.size, 1)
    indices = places.apply("floor") + (x.builder.arange(2 * reach) + (1 - reach)).astype("float32")
    distance = abs(indices - places)
    if wide != narrow:
        distance = (distance * narrow / wide).minimum(1 if cubic is None else 2)
    if cubic is None:
        weights = 1 - distance
    else:
        weights = where(distance <= 1, *cubic_weights(distance, cubic))
    if exclude_outside:
        weights = where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
    if exclude_outside or wide != narrow:
        totals = weights.reduce("sum", [1])
        weights = weights / where(totals.equals(0), 1, totals)
    weights = weights.astype(x.dtype).resized(2, 2, *[1] * (x.rank - 1 - axis))
    return (_at(x, axis, indices) * weights).reduce("sum", [axis + 1], keepdims=False)


def _at(x: Tensor, axis: int, places: Tensor) -> Tensor:
    indices = places.astype("int64").minimum(x.shape[axis] - 1).maximum(0)
    return x.apply("take", indices, axis=axis, mode="fast")


def resized(
    x: Tensor,
    size: Shape,
    layout: str,
    method: str,
    coordinate_transformation_mode: str,
    rounding_method: str,
) -> Tensor:
    """The op image.resize2d."""
    for axis, outputs in zip(map(layout.index, "HW"), size):
        places = source_places(x, axis, outputs, coordinate_transformation_mode)
        if method == "linear":
            x = interpolated(x, axis, places)
        else:
            x = nearest(x, axis, places, rounding_method or "floor")
    return x
