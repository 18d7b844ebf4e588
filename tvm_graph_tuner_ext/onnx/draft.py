"""The builder of a graph that is read from ONNX.

It works constants out at once, so that shapes computed from shapes are known while reading.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from ..graph.builder import GraphBuilder, Tensor
from ..graph.constants import Constants
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..graph.needs import needs_of
from ..graph.ops import CONV, OPS
from ..graph.ops.dynamic import MEASURE, PROGRAM_ONLY
from ..graph.ops.open_sizes import SIZES, STRETCH
from ..graph.ops.quantized import WIDEN
from ..graph.ops.spec import ELEMENTWISE, Attrs, TensorType
from ..graph.sizes import (
    Requirement,
    Symbol,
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
from .size_arithmetic import (
    MOST_ENTRIES,
    Element,
    Ratio,
    as_array,
    elements_of,
    entries_of,
    worked_out,
)

# What a size that depends on the data is tuned for, unless the user says otherwise.
USUAL_COUNT = 64  # of things that were selected, or of steps
USUAL_LENGTH = 256  # of any other axis


class Unsupported(Exception):
    """The node cannot be read. The message says why, and `cure` what to do."""

    def __init__(self, reason: str, cure: str = "export the model without it") -> None:
        super().__init__(reason)
        self.cure = cure


class NotStatic(Unsupported):
    """What decides a rank or an axis is known only when the model runs."""

    def __init__(self, reason: str = "an axis or an option depends on the data") -> None:
        super().__init__(reason, "make it a constant")


@dataclass
class _Facts:
    """What holds wherever the node that is being read runs."""

    gaps: set[int] = field(default_factory=set)  # of the requirements so far
    never_negative: list[int] = field(default_factory=list)  # as those requirements say
    least: dict[str, int] = field(default_factory=dict)  # that they allow of a symbol, by its name
    measured: dict[int, int] = field(default_factory=dict)  # the size that each value has become


class Draft(GraphBuilder):
    def __init__(self, fallback: Fallback) -> None:
        super().__init__(Graph())
        self.fallback = fallback
        self._entries: dict[int, np.ndarray] = {}  # of the values that hold open sizes
        self._mixed: dict[int, np.ndarray] = {}  # of those that hold Elements too
        self._widened: set[int] = set()  # the values that are narrow weights
        self._transposed_codes: dict[int, Tensor] = {}  # those, by their transposes
        self._facts = _Facts()
        self._own_symbols: set[Symbol] = set()  # those that nodes define
        self._numbers = itertools.count(1)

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
        if has_open_sizes or op in PROGRAM_ONLY:
            return self._apply_to_open(op, self._agreeing(op, inputs, attrs), attrs)
        if not (spec.numpy and spec.shape and len(arrays) == len(inputs)):
            results = super().apply(op, *inputs, **attrs)
            self._note_codes(op, inputs, attrs, results[0])
            return self._worked_out(op, inputs, {**spec.attrs, **attrs}, results)
        attrs = {**spec.attrs, **attrs}
        types = spec.shape([TensorType(x.shape, x.dtype) for x in inputs], attrs)
        dtype = (types[0] if isinstance(types, list) else types).dtype
        return list(map(self.constant, spec.evaluate(arrays, attrs, dtype)))

    def _note_codes(self, op: str, inputs: Sequence[Tensor], attrs: Attrs, result: Tensor) -> None:
        if result.array is not None:
            return
        if op == WIDEN:
            self._widened.add(result.value)
        elif (op, attrs.get("axes")) == ("transpose", (1, 0)) and inputs[0].value in self._widened:
            self._transposed_codes[result.value] = inputs[0]

    def untransposed(self, x: Tensor) -> Tensor | None:
        """The rows of codes that a constant is the transpose of, if it is."""
        return None if x.array is not None else self._transposed_codes.get(x.value)

    # What the model needs of its open sizes.

    @property
    def label(self) -> str:
        """The node that is being read, for an error."""
        return f"the op {self.node_name!r}"

    def surely(self, size: int) -> bool:
        if not is_open(size):
            return size >= 0
        raised = substituted(
            size, lambda symbol: symbol.size + self._facts.least.get(symbol.name, 0)
        )
        # A size that a node defines may go unused, and then nothing about it is tested.
        others = self._own_symbols.difference(symbols_in(size))
        facts = (x for x in self._facts.never_negative if others.isdisjoint(symbols_in(x)))
        return surely(raised) or any(surely(size - fact) for fact in facts)

    def require(self, requirement: Requirement) -> None:
        """Raises ValueError if no call can meet it."""
        gap = requirement.gap
        if not gap or gap in self._facts.gaps:
            return
        if surely(gap - 1) or surely(-1 - gap):
            raise ValueError(requirement.reason)
        if (size := shortfall(gap)) is not None:
            if self.surely(size):
                return
            self._facts.never_negative.append(size)
            symbol, *_ = symbols_in(size)
            if not is_open(least := symbol.size - size):
                self._facts.least[symbol.name] = least
        self._facts.gaps.add(gap)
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
            if not self._facts.gaps & {size - wanted, wanted - size}:
                reason = f"{self.label} cannot broadcast {size} to {wanted}"
                self.require(broadcasts(size, wanted, reason))
        (result,) = super().apply(STRETCH, x, shape=tuple(shape))
        return result.declaring(x.declared)

    def _apply_to_open(self, op: str, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        results = super().apply(op, *inputs, **attrs)
        if op == SIZES:
            self._entries[results[0].value] = np.array([*attrs["sizes"], None], object)[:-1]
        data = inputs[0].shape if inputs else ()
        attrs = {**OPS[op].attrs, **attrs}
        for result in results:
            for need in needs_of(op, attrs, data, result.shape, self.label):
                self.require(need)
        if op == "take" and attrs["mode"] == "wrap":
            self._require_room(inputs[1], data[attrs["axis"]])
        return results

    def _require_room(self, indices: Tensor, size: int) -> None:
        """An open axis must hold constant indices, and its usual value is then one that does."""
        if is_open(size) and indices.array is not None and indices.size:
            least = max(int(indices.array.max()) + 1, -int(indices.array.min()))
            self.require_at_least(size, least)

    @contextmanager
    def block(self) -> Iterator[list[Requirement]]:
        """For nodes that only some calls run. Their requirements go into the list instead."""
        graph = self.graph
        facts = copy.deepcopy(self._facts)
        first_need = len(graph.requirements)
        first_node = len(graph.nodes)
        needs: list[Requirement] = []
        try:
            yield needs
        finally:
            needs += graph.requirements[first_need:]
            del graph.requirements[first_need:]
            if facts != self._facts:  # its nodes may rest on those
                graph.forget(graph.nodes[first_node:])
            self._facts = facts

    # Sizes that depend on the data.

    def new_number(self) -> int:
        return next(self._numbers)

    def new_size(self, word: str, usual: int = USUAL_COUNT) -> int:
        taken = {symbol.name for symbol in self.graph.symbols}
        names = (f"{word}{self.new_number()}" for _ in itertools.count())
        symbol = Symbol(next(name for name in names if name not in taken), (usual,))
        self._own_symbols.add(symbol)
        return symbol.size

    def own_symbols(self) -> frozenset[Symbol]:
        return frozenset(self._own_symbols)

    def measure(self, x: Tensor, word: str = "size", usual: int = USUAL_LENGTH) -> int:
        """A single number as a size. A call fails unless that is from 0 to LARGEST."""
        x = x.reshape().astype("int64")
        if x.is_constant or x.value in self._entries:
            return integers(x)[0]
        if x.value not in self._facts.measured:
            size = self._facts.measured[x.value] = self.new_size(word, usual)
            self.apply(MEASURE, x, defines=(size,))
        return self._facts.measured[x.value]

    def elements(self, x: Tensor) -> list[int | Tensor]:
        """Each number of a small tensor: as a size where that can be told, and else as a scalar."""
        if x.is_constant or x.value in self._entries:
            return list(integers(x))
        found = self._all_entries(x.astype("int64") if x.is_float else x).flat
        return [self._element(each) if isinstance(each, Element) else each for each in found]

    def _element(self, element: Element) -> Tensor:
        flat = self.tensor(element.value).reshape(-1)
        return flat.slice(0, element.place, element.place + 1).reshape().astype("int64")

    # Arithmetic on open sizes.

    def entries(self, x: Tensor) -> np.ndarray | None:
        """The sizes and numbers in a small tensor, if it depends on no data."""
        if x.array is not None:
            return entries_of(x.array) if x.size <= MOST_ENTRIES else None
        return self._entries.get(x.value)

    def _all_entries(self, x: Tensor) -> np.ndarray:
        entries = self.entries(x)
        if entries is None:
            entries = self._mixed.get(x.value)
        return elements_of(x.value, x.shape) if entries is None else entries

    def _worked_out(
        self, op: str, inputs: Sequence[Tensor], attrs: Attrs, results: list[Tensor]
    ) -> list[Tensor]:
        if not inputs or any(x.size > MOST_ENTRIES for x in (*inputs, *results)):
            return results
        dtypes = inputs[0].dtype, results[0].dtype
        known = [entries for x in inputs if (entries := self.entries(x)) is not None]
        if len(known) == len(inputs):
            found = worked_out(self, op, known, attrs, dtypes) if self._entries else None
            return results if found is None else list(map(self._holding, results, found))
        if not any(x.is_float for x in (*inputs, *results)):
            found = worked_out(self, op, list(map(self._all_entries, inputs)), attrs, dtypes)
            return results if found is None else list(map(self._holding_some, results, found))
        return results

    def _holding_some(self, x: Tensor, entries: np.ndarray) -> Tensor:
        """As `_holding`, for a result of data. None stands for a number that is new."""
        own = elements_of(x.value, x.shape)
        entries = np.where(np.equal(entries.reshape(x.shape), None), own, entries.reshape(x.shape))  # type: ignore
        # With no open size it stays data, as it is in a module.
        if is_open(flat := list(entries.flat)) and not any(isinstance(n, Element) for n in flat):
            return self._holding(x, entries)
        self._mixed[x.value] = entries
        return x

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


def sizes_in(given: Tensor | Sequence[int] | int) -> list[int]:
    """As `integers`, for numbers that cannot be negative. Those that are data become open sizes."""
    if not isinstance(given, Tensor):
        return integers(given)
    draft = draft_of(given)
    return [draft.measure(x) if isinstance(x, Tensor) else x for x in draft.elements(given)]


def is_data(*tensors: object) -> bool:
    """Whether the numbers in any follow from more than constants and open sizes."""
    given = (x for x in tensors if isinstance(x, Tensor) and not x.is_constant)
    return any(draft_of(x).entries(x) is None for x in given)


def draft_of(x: Tensor) -> Draft:
    assert isinstance(x.builder, Draft)
    return x.builder
