"""The builder of a graph that is read from ONNX.

It works constants out at once, so that shapes computed from shapes are known while reading.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..graph.builder import GraphBuilder, Tensor
from ..graph.constants import Constants
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..graph.needs import needs_of
from ..graph.ops import CONV, OPS
from ..graph.ops.open_sizes import SIZES, STRETCH
from ..graph.ops.spec import ELEMENTWISE, Attrs, TensorType
from ..graph.sizes import (
    Requirement,
    Undecided,
    at_least,
    broadcast,
    broadcasts,
    equal,
    int_or_size,
    is_open,
    shortfall,
    substituted,
    surely,
    symbols_in,
)
from .fallback import Fallback
from .size_arithmetic import MOST_ENTRIES, Ratio, as_array, entries_of, worked_out


class Unsupported(Exception):
    """The node cannot be read. The message says why, and `cure` what to do."""

    def __init__(self, reason: str, cure: str = "export the model without it") -> None:
        super().__init__(reason)
        self.cure = cure


class NotStatic(Unsupported):
    """What decides a shape is known only when the model runs."""

    def __init__(self, reason: str = "a shape or an axis depends on the data") -> None:
        super().__init__(reason, "make it a constant")


class Draft(GraphBuilder):
    def __init__(self, fallback: Fallback) -> None:
        super().__init__(Graph())
        self.fallback = fallback
        self._entries: dict[int, np.ndarray] = {}  # of the values that hold open sizes
        self._gaps: set[int] = set()  # of the requirements so far
        self._never_negative: list[int] = []  # as those requirements say
        self._least: dict[str, int] = {}  # that they allow of a symbol, by its name

    def tensor(self, value: int) -> Tensor:
        shape, dtype = self.graph.static_type(value)
        # TVM's loops and buffers do not all take an empty tensor.
        if 0 in shape and not is_open(shape):
            return self.constant(np.zeros(shape, dtype))
        return super().tensor(value)

    def evaluate(self, x: Tensor) -> np.ndarray:
        if x.value in self._entries:
            raise Undecided(sum(s.size for s in symbols_in(list(self._entries[x.value].flat))))
        if not x.is_constant:
            raise NotStatic
        return Constants(self.graph, self.fallback.evaluate)[x.value]

    def apply(self, op: str, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        if (shape := _as_reshape(op, inputs, attrs)) is not None:
            return [inputs[0].reshape(*shape)]
        spec = OPS[op]
        has_open_sizes = is_open([x.shape for x in inputs]) or is_open(attrs)
        arrays = [x.array for x in inputs if x.array is not None]
        if has_open_sizes:
            return self._apply_to_open(op, self._agreeing(op, inputs, attrs), attrs)
        if not (spec.numpy and spec.shape and len(arrays) == len(inputs)):
            results = super().apply(op, *inputs, **attrs)
            return self._worked_out(op, inputs, {**spec.attrs, **attrs}, results)
        attrs = {**spec.attrs, **attrs}
        types = spec.shape([TensorType(x.shape, x.dtype) for x in inputs], attrs)
        dtype = (types[0] if isinstance(types, list) else types).dtype
        return list(map(self.constant, spec.evaluate(arrays, attrs, dtype)))

    # What the model needs of its open sizes.

    @property
    def label(self) -> str:
        """The node that is being read, for an error."""
        return f"the op {self.node_name!r}"

    def surely(self, size: int) -> bool:
        if not is_open(size):
            return size >= 0
        raised = substituted(size, lambda symbol: symbol.size + self._least.get(symbol.name, 0))
        return surely(raised) or any(surely(size - fact) for fact in self._never_negative)

    def require(self, requirement: Requirement) -> None:
        """Raises ValueError if no call can meet it."""
        gap = requirement.gap
        if not gap or gap in self._gaps:
            return
        if surely(gap - 1) or surely(-1 - gap):
            raise ValueError(requirement.reason)
        if (size := shortfall(gap)) is not None:
            if self.surely(size):
                return
            self._never_negative.append(size)
            symbol, *_ = symbols_in(size)
            if not is_open(least := symbol.size - size):
                self._least[symbol.name] = least
        self._gaps.add(gap)
        self.graph.requirements.append(requirement)

    def require_equal(self, a: int, b: int) -> None:
        self.require(equal(a, b, f"{self.label} needs {a} to equal {b}"))

    def require_at_least(self, size: int, least: int) -> None:
        self.require(at_least(size, least, f"{self.label} needs {size} to be at least {least}"))

    def with_shape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """The same tensor, whose open sizes are required to be these."""
        for size, wanted in zip(x.shape, shape, strict=True):
            self.require_equal(size, wanted)
        return x if x.shape == tuple(shape) else self._stretched(x, shape)

    def broadcast_shapes(self, *shapes: Sequence[int]) -> Shape:
        """As numpy's. A tensor that is broadcast to the result requires what it must."""
        if not is_open(shapes):
            return np.broadcast_shapes(*map(tuple, shapes))
        rank = max(map(len, shapes))
        axes = list(zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)))
        result = tuple(reduce(broadcast, sizes) for sizes in axes)
        for sizes, wanted in zip(axes, result):
            for size in sizes:
                reason = f"{self.label} cannot broadcast {' with '.join(map(str, sizes))}"
                self.require(broadcasts(size, wanted, reason))
        return result

    def _agreeing(self, op: str, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[Tensor]:
        """The operands, with one formula for each size that the op needs them to share."""
        if OPS[op].role is ELEMENTWISE or op == "broadcast_to":
            shape = attrs.get("shape") or self.broadcast_shapes(*(x.shape for x in inputs))
            return [self._stretched_within(x, shape) for x in inputs]
        if op == "concatenate":
            axis = attrs["axis"]
            shared = list(map(_plainest, zip(*(x.shape for x in inputs), strict=True)))
            shapes = ((*shared[:axis], x.shape[axis], *shared[axis + 1 :]) for x in inputs)
            return list(map(self.with_shape, inputs, shapes))
        if op == CONV:
            x, weight = inputs
            channels = weight.shape[1] * attrs["groups"]
            return [self.with_shape(x, (x.shape[0], channels, *x.shape[2:])), weight]
        return inputs

    def _stretched_within(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        wanted = [1 if size == 1 else to for size, to in zip(x.shape, shape[len(shape) - x.rank :])]
        return x if x.shape == tuple(wanted) else self._stretched(x, wanted)

    def _stretched(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        for size, wanted in zip(x.shape, shape):
            if not self._gaps & {size - wanted, wanted - size}:
                reason = f"{self.label} cannot broadcast {size} to {wanted}"
                self.require(broadcasts(size, wanted, reason))
        (result,) = super().apply(STRETCH, x, shape=tuple(shape))
        return result.declaring(x.declared)

    def _apply_to_open(self, op: str, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        results = super().apply(op, *inputs, **attrs)
        if op == SIZES:
            self._entries[results[0].value] = np.array([*attrs["sizes"], None], object)[:-1]
        data = inputs[0].shape if inputs else ()
        for result in results:
            for need in needs_of(op, {**OPS[op].attrs, **attrs}, data, result.shape, self.label):
                self.require(need)
        return results

    # Arithmetic on open sizes.

    def entries(self, x: Tensor) -> np.ndarray | None:
        """The sizes and numbers in a small tensor, if it depends on no data."""
        if x.array is not None:
            return entries_of(x.array) if x.size <= MOST_ENTRIES else None
        return self._entries.get(x.value)

    def _worked_out(
        self, op: str, inputs: Sequence[Tensor], attrs: Attrs, results: list[Tensor]
    ) -> list[Tensor]:
        if not self._entries or not all(
            x.array is not None or x.value in self._entries for x in inputs
        ):
            return results
        known = [entries for x in inputs if (entries := self.entries(x)) is not None]
        if len(known) < len(inputs) or max(x.size for x in results) > MOST_ENTRIES:
            return results
        found = worked_out(self, op, known, attrs, (inputs[0].dtype, results[0].dtype))
        return results if found is None else list(map(self._holding, results, found))

    def _holding(self, x: Tensor, entries: np.ndarray) -> Tensor:
        """A tensor like `x` with these entries. It is computed from the sizes in one step."""
        entries = entries.reshape(x.shape)
        if (array := as_array(entries, x.dtype)) is not None:
            return self.constant(array)
        if not x.is_float:
            plain = GraphBuilder(self.graph)
            x = self.tensor(plain.sizes(list(entries.flat)).reshape(*x.shape).astype(x.dtype).value)
        self._entries[x.value] = entries
        return x


def _plainest(sizes: Sequence[int]) -> int:
    """Of some sizes that must be equal, a number if one is."""
    return min(sizes, key=is_open)


def _as_reshape(op: str, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Sequence[int] | None:
    """The shape of the result, if the op leaves every element where it is."""
    if op == "broadcast_to" and math.prod(attrs["shape"]) == inputs[0].size:
        is_alike = attrs["shape"][len(attrs["shape"]) - inputs[0].rank :] == inputs[0].shape
        return list(attrs["shape"]) if is_alike or not is_open(attrs) else None
    if op == "transpose":
        shape = inputs[0].shape
        long = [axis for axis in attrs["axes"] if shape[axis] != 1]
        if long == sorted(long):
            return [shape[axis] for axis in attrs["axes"]]
    return None


def integers(given: Tensor | Sequence[int] | int) -> list[int]:
    """The numbers or open sizes in an input, or in the attribute that it was in older opsets."""
    if not isinstance(given, Tensor):
        return list(map(int_or_size, given if isinstance(given, Sequence) else [given]))
    entries = None if given.is_constant else draft_of(given).entries(given)
    if entries is None:
        return [int(n) for n in np.ravel(given.known())]
    return [x.numerator // x.denominator if isinstance(x, Ratio) else x for x in entries.flat]


def draft_of(x: Tensor) -> Draft:
    assert isinstance(x.builder, Draft)
    return x.builder
