"""A transform as loops over flat memory. An index is a number, an array or a TIR expression."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...graph.layouts import PLAIN, Transform, block_of, physical_shape


class Axis(NamedTuple):
    """A loop, with the elements that a step moves in the source and in the result."""

    extent: int
    src: int
    dst: int
    # Where neither block divides the other, each side jumps at the end of its own block:
    # (steps in a block, extra elements moved) for the source, then for the result.
    jumps: tuple[tuple[int, int], tuple[int, int]] | None = None

    def offsets(self, index: Any) -> tuple[Any, Any]:
        if self.jumps is None:
            return index * self.src, index * self.dst
        (a, src_jump), (b, dst_jump) = self.jumps
        return index * self.src + index // a * src_jump, index * self.dst + index // b * dst_jump


class Nest(NamedTuple):
    """Runs of `run` elements, contiguous on both sides, are moved by loops over the axes."""

    run: int
    read: Axis  # along which the source moves least
    write: Axis  # along which the result moves least
    others: list[Axis]  # outermost first

    @property
    def is_transpose(self) -> bool:
        """Whether a tile of `read` by `write` has contiguous rows on both sides."""
        return self.read.src == self.write.dst == self.run and self.write.extent > 1


def nest_of(transform: Transform) -> Nest:
    axes = axes_of(transform)
    shared = bool(axes) and axes[-1][1:] == (1, 1, None)
    run = axes.pop().extent if shared else 1

    def take(stride: Callable[[Axis], int]) -> Axis:
        regular = [axis for axis in axes if axis.jumps is None]
        return axes.pop(axes.index(min(regular, key=stride))) if regular else Axis(1, 0, 0)

    return Nest(run, take(lambda axis: axis.src), take(lambda axis: axis.dst), axes)


def axes_of(transform: Transform) -> list[Axis]:
    """The fewest loops that visit every element, in the result's order."""
    channels = transform.shape[1]
    (src, a), (dst, b) = (_strides(transform, layout) for layout in (transform.src, transform.dst))
    inner = math.gcd(a, b)
    outer = math.lcm(a, b)
    axes = [Axis(n, src[name], dst[name]) for name, n in zip(PLAIN, transform.shape) if name != "C"]
    axes += [
        Axis(channels // outer, outer // a * src["C"], outer // b * dst["C"]),
        Axis(inner, 1, 1),
    ]
    if inner in (a, b):
        axes.append(Axis(outer // inner, src["C"] if a < b else b, dst["C"] if b < a else a))
    else:
        jumps = (a // inner, src["C"] - a), (b // inner, dst["C"] - b)
        axes.append(Axis(outer // inner, inner, inner, jumps))
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: -axis.dst):
        span = axis.extent * axis.src, axis.extent * axis.dst, None
        if merged and axis.jumps is None and merged[-1][1:] == span:
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged


def _strides(transform: Transform, layout: str) -> tuple[dict[str, int], int]:
    shape = physical_shape(transform.shape, layout)
    strides = {name: math.prod(shape[i + 1 :]) for i, name in enumerate(layout[:4])}
    return strides, block_of(layout) or 1


def unravel(index: Any, extents: Sequence[int]) -> list[Any]:
    """The indices of a loop nest, outermost first, from the index of the loops fused."""
    return [index // math.prod(extents[i + 1 :]) % extent for i, extent in enumerate(extents)]


def offsets(axes: Sequence[Axis], indices: Sequence[Any]) -> tuple[Any, Any]:
    """Where an element lies in the source and in the result."""
    pairs = [axis.offsets(index) for axis, index in zip(axes, indices)]
    return sum(src for src, _ in pairs), sum(dst for _, dst in pairs)
