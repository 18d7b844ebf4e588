"""The one way to build a graph: tensors with numpy's manners, whose arithmetic adds nodes.

The ONNX reader and the rewrites each have a GraphBuilder of their own kind.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from .graph import Graph, check_size
from .layouts import Shape
from .ops.movement import Places
from .ops.open_sizes import ARANGE, SIZES
from .sizes import LARGEST, Size, ceil_div, int_or_size, is_open, larger, smaller, surely

_ENDLESS = LARGEST + 1  # a place that lies beyond any axis


class GraphBuilder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.node_name = ""  # for the nodes that are given none

    def constant(self, array: Any, dtype: str | None = None) -> "Tensor":
        array = np.asarray(array, dtype)
        return Tensor(self, array.shape, str(array.dtype), array)

    def surely(self, size: int) -> bool:
        """Whether it is at least 0 in every call that the graph takes."""
        return surely(size)

    def larger(self, a: int, b: int) -> int:
        return a if self.surely(a - b) else b if self.surely(b - a) else larger(a, b)

    def smaller(self, a: int, b: int) -> int:
        return a if self.surely(b - a) else b if self.surely(a - b) else smaller(a, b)

    def one_if_negative(self, size: int) -> int:
        return self.smaller(self.larger(-size, 0), 1)

    def sizes(self, sizes: Sequence[int]) -> "Tensor":
        """A vector of int64, whose numbers may be open."""
        if not is_open(sizes):
            return self.constant(sizes, "int64")
        return self.apply(SIZES, sizes=tuple(map(int_or_size, sizes)))[0]

    def arange(self, count: int) -> "Tensor":
        if not is_open(count):
            return self.constant(np.arange(count), "int64")
        return self.apply(ARANGE, count=count)[0]

    def full(self, shape: Sequence[int], fill: Any, dtype: str) -> "Tensor":
        if not is_open(shape):
            return self.constant(np.full(shape, fill, dtype))
        return self.constant(fill, dtype).broadcast_to(shape)

    def tensor(self, value: int) -> "Tensor":
        return Tensor(self, *self.graph.static_type(value), None, value)

    def apply(self, op: str, *inputs: "Tensor", **attrs: Any) -> list["Tensor"]:
        attrs.setdefault("name", self.node_name)
        return list(map(self.tensor, self.graph.add(op, *(x.value for x in inputs), **attrs)))

    def reshape(self, x: "Tensor", shape: Shape) -> "Tensor":
        return x if shape == x.shape else x.apply("reshape", newshape=shape)

    def evaluate(self, x: "Tensor") -> np.ndarray:
        """The array of a constant."""
        return self.graph.constants[x.value]()


def _binary(op: str, swapped: bool = False) -> Any:
    def method(self: "Tensor", other: Any) -> "Tensor":
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        if a.dtype != b.dtype:
            raise ValueError(f"its inputs are {a.dtype} and {b.dtype}")
        return a.apply(op, b)

    return method


@dataclass(eq=False)
class Tensor:
    builder: GraphBuilder
    shape: Shape
    dtype: str
    array: np.ndarray | None = None  # a constant's, once it is known
    _value: int | None = None
    declared: str = ""  # the file's type, where float32 stands in for it
    label: str = ""  # a constant's name in the file

    __array_ufunc__ = None  # so that `array * tensor` comes here

    @property
    def value(self) -> int:
        if self._value is None:
            assert self.array is not None
            self._value = self.builder.graph.add_array(self.array)
            self.builder.graph.constant_names.setdefault(self._value, self.label)
        return self._value

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_constant(self) -> bool:
        return self.array is not None or not self.builder.graph.values[self.value].is_data

    def known(self) -> np.ndarray:
        """The value of a constant."""
        if self.array is None:
            self.array = self.builder.evaluate(self)
        return self.array

    def declaring(self, dtype: str) -> "Tensor":
        return replace(self, declared=dtype)

    def like(self, other: Any) -> "Tensor":
        """A number, a size or an array as a tensor of this one's type."""
        if isinstance(other, Size):
            return self.builder.sizes([other]).reshape().astype(self.dtype)
        return other if isinstance(other, Tensor) else self.builder.constant(other, self.dtype)

    def apply(self, op: str, *others: "Tensor", **attrs: Any) -> "Tensor":
        return self.builder.apply(op, self, *others, **attrs)[0]

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of shape {self.shape} has no axis {axis}")
        return int(axis) % self.rank

    __add__ = _binary("add")
    __radd__ = _binary("add")
    __mul__ = _binary("multiply")
    __rmul__ = _binary("multiply")
    __sub__ = _binary("subtract")
    __rsub__ = _binary("subtract", swapped=True)
    __truediv__ = _binary("divide")
    __rtruediv__ = _binary("divide", swapped=True)
    __mod__ = _binary("floor_mod")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __and__ = _binary("logical_and")
    __or__ = _binary("logical_or")
    equals = _binary("equal")
    maximum = _binary("maximum")
    minimum = _binary("minimum")

    def __neg__(self) -> "Tensor":
        return self.apply("negative")

    def __invert__(self) -> "Tensor":
        return self.apply("logical_not")

    def __abs__(self) -> "Tensor":
        return self.apply("abs")

    def astype(self, dtype: str) -> "Tensor":
        return self if dtype == self.dtype else self.apply("cast", dtype=dtype)

    def clip(self, low: float, high: float) -> "Tensor":
        if self.dtype == "float32" and not is_open((low, high)) and low <= high:
            bounds = (float(np.float32(bound)) for bound in (low, high))
            return self.apply("clip", **dict(zip(("a_min", "a_max"), bounds)))
        return self.maximum(low).minimum(high)

    def reshape(self, *sizes: int) -> "Tensor":
        """One of the sizes may be -1."""
        if not is_open((self.shape, sizes)):
            return self.builder.reshape(self, np.broadcast_to(0, self.shape).reshape(sizes).shape)
        given = [size for size in map(int_or_size, sizes) if size != -1]
        if len(sizes) - len(given) > 1 or any(surely(-1 - size) for size in given):
            raise ValueError(f"{self.shape} cannot be reshaped to {sizes}")
        if len(given) < len(sizes):
            ours = Counter(self.shape)
            theirs = Counter(given)  # the axes that both have cancel out
            total, known = (math.prod(rest.elements()) for rest in (ours - theirs, theirs - ours))
            given.insert(sizes.index(-1), total // known)
        return self.builder.reshape(self, tuple(given))

    def resized(self, start: int, stop: int, *sizes: int) -> "Tensor":
        """The tensor with `sizes` in place of the axes from `start` to before `stop`."""
        return self.reshape(*self.shape[:start], *sizes, *self.shape[stop:])

    def along(self, axis: int, rank: int) -> "Tensor":
        """A vector, shaped to broadcast along one axis of a tensor."""
        return self.reshape(self.size, *[1] * (rank - 1 - axis % max(rank, 1)))

    def transpose(self, *axes: int) -> "Tensor":
        if sorted(axes) != list(range(self.rank)):
            raise ValueError(f"{axes} is no order of {self.rank} axes")
        return self.apply("transpose", axes=tuple(map(int, axes)))

    def moveaxis(self, source: int, destination: int) -> "Tensor":
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        return self.apply("broadcast_to", shape=tuple(map(int_or_size, shape)))

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Tensor":
        if is_open((self.shape[axis], start, stop)):
            return self.cut(axis, _open_places(self.builder, self.shape[axis], start, stop, step))
        places = range(self.shape[axis])[start:stop:step]
        if places == range(self.shape[axis]):
            return self
        if not places or (step < 0 and len(places) > 1):
            return self.take(np.array(places, "int64"), axis)
        ends = dict(begin=(places[0],), end=(places[-1] + 1,), axes=(self.axis(axis),))
        return self.apply("strided_slice", **ends, strides=(step if len(places) > 1 else 1,))

    def cut(self, axis: int, places: Places) -> "Tensor":
        """A slice whose places are known to lie within the axis."""
        start, length, step = places
        if places == Places(0, self.shape[axis]):
            return self
        if step < 0:
            indices = self.builder.arange(length) * step + start
            return self.apply("take", indices, axis=self.axis(axis), mode="fast")
        ends = dict(begin=(start,), end=(start + length * step,), axes=(self.axis(axis),))
        return self.apply("strided_slice", **ends, strides=(step,))

    def split(self, sizes: Sequence[int], axis: int) -> list["Tensor"]:
        axis = self.axis(axis)
        ends = list(accumulate(map(int_or_size, sizes), initial=0))
        if ends[-1] != self.shape[axis] or any(surely(-1 - size) for size in sizes):
            raise ValueError(f"an axis of {self.shape[axis]} cannot be split into {list(sizes)}")
        if is_open(sizes):
            return [self.cut(axis, Places(start, size)) for start, size in zip(ends, sizes)]
        if len(sizes) == 1 or 0 in sizes:
            return [self.slice(axis, start, stop) for start, stop in zip(ends, ends[1:])]
        return self.builder.apply("split", self, indices_or_sections=tuple(ends[1:-1]), axis=axis)

    def unstack(self, axis: int) -> list["Tensor"]:
        check_size(int(self.shape[axis := self.axis(axis)]))
        return [part.resized(axis, axis + 1) for part in self.split([1] * self.shape[axis], axis)]

    def take(self, indices: "Tensor | np.ndarray", axis: int) -> "Tensor":
        """Negative indices count from the end. No index reads outside the tensor."""
        axis = self.axis(axis)
        if not isinstance(indices, Tensor):
            indices = self.builder.constant(indices, "int64")
        size = self.shape[axis]
        array = None if is_open(size) else indices.array
        if array is not None and array.size and not -size <= array.min() <= array.max() < size:
            raise ValueError(f"an index lies outside an axis of {size}")
        return self.apply("take", indices, axis=axis)

    def pad(self, widths: Sequence[tuple[int, int]], fill: float = 0) -> "Tensor":
        """The tensor with `fill` around it. A negative width crops."""
        x = self
        builder = self.builder
        grown = tuple(tuple(builder.larger(int_or_size(n), 0) for n in pair) for pair in widths)
        if any(map(any, grown)):
            if x.array is not None and not is_open(grown):
                x = x.like(np.pad(x.array, grown, constant_values=fill))
            else:
                x = x.apply("nn.pad", pad_width=grown, pad_value=float(fill))
        for axis, (before, after) in enumerate(widths):
            start = builder.larger(-before, 0)
            stop = x.shape[axis] + builder.smaller(after, 0)
            if (start, stop) != (0, x.shape[axis]):
                x = x.slice(axis, start, stop)
        return x

    def reduce(self, op: str, axes: Sequence[int], keepdims: bool = True) -> "Tensor":
        axes = tuple(sorted(set(map(self.axis, axes))))
        if any(self.shape[axis] != 1 for axis in axes):
            return self.apply(op, axis=axes, keepdims=bool(keepdims))
        return self.reshape(*(n for i, n in enumerate(self.shape) if keepdims or i not in axes))


def _open_places(
    b: GraphBuilder, size: int, start: int | None, stop: int | None, step: int
) -> Places:
    """As Python has them, where the axis or an end is open."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def within(place: int | None, otherwise: int) -> int:
        if place is None:
            return otherwise
        if is_open(place) or abs(place) < _ENDLESS:
            return b.smaller(b.larger(place + size * b.one_if_negative(place), low), high)
        return low if place < 0 else high

    first = within(start, low if step > 0 else high)
    end = within(stop, high if step > 0 else low)
    distance = b.larger(end - first if step > 0 else first - end, 0)
    return Places(first, ceil_div(distance, abs(step)), step)


def where(condition: Tensor, a: Any, b: Any, **attrs: Any) -> Tensor:
    """One of `a` and `b` is a Tensor."""
    like = (a if isinstance(a, Tensor) else b).like
    return condition.apply("where", like(a), like(b), **attrs)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.size] or parts
    first, *others = parts
    return first.apply("concatenate", *others, axis=first.axis(axis)) if others else first


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].rank + 1
    return concat([part.resized(axis, axis, 1) for part in parts], axis)
