"""What the op table says of one op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..layouts import Shape, block_of

Attrs = dict[str, Any]
REQUIRED: Any = object()  # the default of an attribute that has none


class Move(NamedTuple):
    """An op as written, and the layout that it is asked to run in."""

    attrs: Attrs
    channels: int  # of its first operand
    written: str
    layout: str

    @property
    def block(self) -> int | None:
        return block_of(self.layout)

    def letter(self, axis: int) -> str:
        return self.written[axis % 4]

    def axis(self, axis: int) -> int:
        """Where a written axis lies in the new layout."""
        return self.layout.index(self.letter(axis))


class LayoutRule(NamedTuple):
    # The attributes that change, or None if the op cannot run in that layout. The block is
    # already known to divide the channels of every operand and result.
    move: Callable[[Move], Attrs | None]
    operands: slice = slice(None)  # those that follow the layout
    counts_axes: bool = True  # its attributes number the axes of a four-axis tensor


ELEMENTWISE = LayoutRule(lambda m: {}, counts_axes=False)
FIRST = slice(1)


class TensorType(NamedTuple):
    shape: Shape
    dtype: str


class OpCall(NamedTuple):
    """One node, as its emitter sees it."""

    tvm: Any  # the package
    ops: Any  # tvm.relay, or tvm.relax.op
    inputs: Sequence[Any]
    types: Sequence[TensorType]  # of the inputs
    attrs: Attrs
    made: dict[Any, Any] | None = None  # what the module's other nodes have made, and may share

    @staticmethod
    def of(tvm: Any, ops: Any, inputs: Any, tensors: Sequence[Any], attrs: Attrs) -> "OpCall":
        """`tensors` are arrays or a Graph's values."""
        types = [TensorType(tensor.shape, str(tensor.dtype)) for tensor in tensors]
        return OpCall(tvm, ops, inputs, types, attrs)


@dataclass(frozen=True)
class Native:
    """The emitter that calls one of TVM's functions with the inputs, and attributes by name."""

    name: str

    def __call__(self, call: OpCall) -> Any:
        return attrgetter(self.name)(call.ops)(*call.inputs, **call.attrs)


Emitter = Callable[[OpCall], Any]
ShapeRule = Callable[[Sequence[TensorType], Attrs], TensorType | list[TensorType]]


@dataclass(frozen=True)
class OpSpec:
    """An op with no shape rule comes only from a module, and is written back as it was read."""

    name: str
    shape: ShapeRule | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    role: LayoutRule | None = None  # None: it runs only in its written layout
    relay: Emitter | None = None  # by default, the function of the same name
    relax: Emitter | None = None
    numpy: Callable[..., Any] | None = None  # for constants: f(*arrays, **attrs)

    def emit(self, ir: str, call: OpCall) -> Any:
        return (getattr(self, ir) or Native(self.name))(call)

    def evaluate(self, arrays: Sequence[np.ndarray], attrs: Attrs, dtype: str) -> list[np.ndarray]:
        assert self.numpy is not None
        with np.errstate(all="ignore"):
            result = self.numpy(*arrays, **attrs)
            return [np.asarray(r, dtype) for r in (result if type(result) is list else [result])]

    def describes(self, attrs: Attrs) -> bool:
        """Whether a node with these attributes is this op, with nothing of TVM's left over."""
        return self.shape is not None and attrs.keys() == self.attrs.keys()


def unchanged(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    """The shape rule of an op whose result is like its first input."""
    return types[0]


def read_only(names: str, role: LayoutRule) -> list[OpSpec]:
    """Ops that have a role, but that nothing here makes."""
    return [OpSpec(name, role=role) for name in names.split()]
