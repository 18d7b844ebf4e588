"""Layouts of a logical NCHW tensor, and transforms between them.

A layout is a string: the letters N, C, H and W in memory order, then optionally a block of
channels that is kept innermost, as in "NCHW8c". "NCHW1c" has a fifth axis, so it is not "NCHW".
"""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..core import arguments
from ..core.errors import TunerError
from .sizes import is_open

PLAIN = "NCHW"
Shape = tuple[int, ...]

_LAYOUT = re.compile(r"([NCHW]{4})(?:([1-9][0-9]*)c)?")
_DTYPE = re.compile(
    r"(bool|u?int(1|2|4|8|16|32|64)|b?float(16|32|64)|(e\dm\d_)?float[468]\w*)(x\d+)?|custom\[.+"
)


@cache
def is_layout(text: str) -> bool:
    match = _LAYOUT.fullmatch(text)
    return match is not None and len(set(match[1])) == 4


@cache
def block_of(layout: str) -> int | None:
    """The channel block, or None for a layout with four axes."""
    if not is_layout(layout):
        raise TunerError(f"unknown layout {layout!r}; write one like NCHW, NHWC or NCHW8c")
    return int(layout[4:-1]) if layout[4:] else None


def blocked(block: int, order: str = PLAIN) -> str:
    return f"{order[:4]}{block}c"


def fits(shape: Shape, layout: str) -> bool:
    block = block_of(layout)
    return not block or (not is_open(shape[1]) and shape[1] % block == 0)


def physical_shape(shape: Shape, layout: str) -> Shape:
    """The array shape of the logical NCHW `shape` in `layout`."""
    block = block_of(layout)
    size = dict(zip(PLAIN, shape), C=shape[1] // (block or 1))
    return tuple(size[axis] for axis in layout[:4]) + ((block,) if block else ())


def logical_shape(shape: Shape, layout: str) -> Shape:
    """The inverse of `physical_shape`."""
    size = dict(zip(layout[:4], shape))
    size["C"] *= shape[4] if block_of(layout) else 1
    return tuple(size[axis] for axis in PLAIN)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As numpy's. Open sizes must be known to be equal."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def is_vector(shape: Shape) -> bool:
    """Whether all its elements lie along one axis."""
    return sum(size != 1 for size in shape) <= 1


def transposed_axes(rank: int, axes: Sequence[int] | None) -> Shape:
    """The order that a transpose's `axes` stand for."""
    return tuple(axis % rank for axis in axes or reversed(range(rank)))


def are_neighbours(axes: Sequence[int]) -> bool:
    """Whether there are some, and no other axis lies between them. They are in order."""
    return bool(axes) and axes[-1] - axes[0] + 1 == len(axes)


def as_batch(shape: Shape, axes: Sequence[int]) -> Shape:
    """The sizes before some neighbouring axes, of those, and after them."""
    first = axes[0] % len(shape)
    last = axes[-1] % len(shape) + 1
    return tuple(map(math.prod, (shape[:first], shape[first:last], shape[last:])))


def to_layout(array: np.ndarray, layout: str) -> np.ndarray:
    """Lay out an NCHW array."""
    axes = [PLAIN.index(axis) for axis in layout[:4]]
    if block := block_of(layout):
        n, c, h, w = array.shape
        array = array.reshape(n, c // block, block, h, w).transpose(0, 1, 3, 4, 2)
        axes.append(4)
    return np.ascontiguousarray(array.transpose(axes))


def from_layout(array: np.ndarray, layout: str) -> np.ndarray:
    """The inverse of `to_layout`."""
    n, c, h, w = (layout.index(axis) for axis in PLAIN)
    axes = (n, c, 4, h, w) if block_of(layout) else (n, c, h, w)
    return np.ascontiguousarray(array.transpose(axes)).reshape(logical_shape(array.shape, layout))


@dataclass(frozen=True, order=True)
class Transform:
    """The conversion of a tensor, whose logical NCHW shape is `shape`, from `src` to `dst`."""

    shape: Shape
    src: str
    dst: str
    dtype: str = "float32"

    def __post_init__(self) -> None:
        try:
            shape = tuple(operator.index(size) for size in self.shape)
        except TypeError:
            shape = ()
        if len(shape) != 4 or min(shape) < 1:
            raise arguments.wrong("shape", self.shape, "a positive NCHW shape, as four integers")
        object.__setattr__(self, "shape", shape)
        for name, layout in ("src", self.src), ("dst", self.dst):
            if not isinstance(layout, str) or not is_layout(layout):
                raise TunerError(
                    f"{name} is {layout!r}, an unknown layout; write one like NCHW, NHWC or NCHW8c"
                )
            if not fits(shape, layout):
                raise TunerError(
                    f"{name} is {layout}, whose block does not divide {shape[1]} channels"
                )
        if not isinstance(self.dtype, str) or not _DTYPE.fullmatch(self.dtype):
            raise arguments.wrong("dtype", self.dtype, 'a name like "float32"')

    @property
    def src_shape(self) -> Shape:
        return physical_shape(self.shape, self.src)

    @property
    def dst_shape(self) -> Shape:
        return physical_shape(self.shape, self.dst)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def item_size(self) -> int:
        """The bytes of one element."""
        bits = re.search(r"[0-9]+", self.dtype)
        return max(1, int(bits[0]) // 8) if bits else 1

    @property
    def nbytes(self) -> int:
        return self.elements * self.item_size

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype} {self.src} -> {self.dst}"


def transform_list(transforms: Iterable[Transform], name: str = "transforms") -> list[Transform]:
    return arguments.items(name, transforms, "a list of Transform(shape, src, dst)", Transform)
