"""A tensor that lies in another's memory: what reshapes, transposes, slices and broadcasts make."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .layouts import Shape
from .ops.movement import Places
from .sizes import exact_quotient

Steps = tuple[tuple[int, int], ...]  # the count and stride of nested loops, outermost first


class Strided(NamedTuple):
    """The loops of `steps` visit its elements in order, so one view serves for every shape.

    An operation gives None where an axis of `shape` would end in the middle of a loop.
    """

    size: int  # of the tensor that holds it
    offset: int
    steps: Steps

    @staticmethod
    def whole(size: int) -> "Strided":
        return Strided(size, 0, _merged([((size, 1),)]))

    @staticmethod
    def of(shape: Shape, strides: Shape) -> "Strided":
        """The loops alone, of a tensor with those strides."""
        return Strided(0, 0, _merged([tuple(zip(shape, strides))]))

    @property
    def is_whole(self) -> bool:
        return self == Strided.whole(self.size)

    def axes(self, shape: Shape) -> list[Steps] | None:
        """The loops of each axis."""
        rest = list(_merged([self.steps]))  # open sizes may have been given values since
        axes = list[Steps]()
        for size in reversed(shape):
            own: Steps = ()
            while size not in (0, 1):
                count, stride = rest.pop() if rest else (0, 0)
                if not count:
                    return None
                if (further := exact_quotient(size, count)) is not None:
                    own = ((count, stride), *own)
                    size = further
                elif (left := exact_quotient(count, size)) is not None:
                    rest.append((left, stride * size))
                    own = ((size, stride), *own)
                    size = 1
                else:
                    return None
            axes.insert(0, own)
        return None if rest else axes

    def transposed(self, shape: Shape, order: Sequence[int]) -> "Strided | None":
        axes = self.axes(shape)
        return None if axes is None else self._replace(steps=_merged(axes[i] for i in order))

    def broadcast(self, shape: Shape, to: Shape) -> "Strided | None":
        shape = (1,) * (len(to) - len(shape)) + shape
        if (axes := self.axes(shape)) is None:
            return None
        grown = (own if a == b else ((b, 0),) for own, a, b in zip(axes, shape, to))
        return self._replace(steps=_merged(grown))

    def sliced(self, shape: Shape, axis: int, places: Places) -> "Strided | None":
        if places.start == 0 and places.length == shape[axis]:
            return self
        if (axes := self.axes(shape)) is None or len(axes[axis]) != 1 or places.step < 0:
            return None
        ((_, stride),) = axes[axis]
        axes[axis] = ((places.length, stride * places.step),)
        return Strided(self.size, self.offset + places.start * stride, _merged(axes))

    def indices(self, shape: Shape) -> np.ndarray:
        """Where each element lies. An axis that only repeats has one entry."""
        axes = self.axes(shape)
        assert axes is not None
        total = np.array(self.offset)
        for own in axes:
            places = np.zeros(1, "int64")
            for count, stride in own if not repeats(own) else ():
                places = np.add.outer(places, np.arange(count) * stride).ravel()
            total = np.add.outer(total, places)
        return total

    def holds_matrices(self, shape: Shape, or_transposed: bool = False) -> bool:
        """Whether a kernel can read a batch of this shape in vectors, along rows or columns."""
        axes = self.axes(shape)
        return axes is not None and (
            is_run(axes[2]) or (is_run(axes[1]) if or_transposed else repeats(axes[2]))
        )

    @property
    def is_in_bounds(self) -> bool:
        reach = sum((count - 1) * stride for count, stride in self.steps)
        sound = all(count > 0 and stride >= 0 for count, stride in self.steps)
        return sound and 0 <= self.offset < self.size - reach

    @property
    def elements(self) -> int:
        return math.prod(count for count, _ in self.steps)


def is_run(steps: Steps) -> bool:
    """Whether an axis's elements are neighbours."""
    return not steps or steps == ((steps[0][0], 1),)


def repeats(steps: Steps) -> bool:
    return not any(stride for _, stride in steps)


def _merged(axes: Iterable[Steps]) -> Steps:
    """As few loops as will do, so that equal views compare equal."""
    steps: list[tuple[int, int]] = []
    for count, stride in (step for own in axes for step in own if step[0] not in (0, 1)):
        if steps and steps[-1][1] == count * stride:
            count *= steps.pop()[0]
        steps.append((count, stride))
    return tuple(steps)
