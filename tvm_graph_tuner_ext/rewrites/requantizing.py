"""Rounding to bytes. What lies between some integers and the next rounding becomes a multiply-add
for each of them, and ops that only pick or move values run on the bytes."""

import math
from typing import NamedTuple

import numpy as np

from ..graph.graph import Node
from ..graph.ops import SHUFFLE
from ..graph.ops.quantized import AFFINE, INTEGER_CONV, INTEGER_DENSE, INTEGER_POOL, QUANTIZE
from ..graph.ops.spec import ELEMENTWISE
from ..graph.workloads import BYTES
from .integer_layers import dequantized, everywhere, same_grid
from .patterns import Call, constant
from .rewriter import Rewriter, Table

_KEEP_VALUES = ("reshape", "transpose", "strided_slice", "concatenate", "nn.max_pool2d", SHUFFLE)
_DEEPEST = 8  # keeps rewriting linear
# Multiplied out, a difference of bytes is off by this many roundings of 255: under 0.02 of a step.
_MOST_GAIN = 1 << 10


class _Term(NamedTuple):
    tensor: int
    factor: int
    # What an exact difference, such as a byte less its zero point, has been multiplied by since.
    gain: float = 0.0


class _Sum(NamedTuple):
    """Tensors times constant factors, plus a constant."""

    terms: tuple[_Term, ...]
    shift: int

    def in_a_sum(self, r: Rewriter) -> "_Sum":
        """A sum of tensors that are not yet scaled may be exact."""
        terms = (t._replace(gain=1.0) if r.number(t.factor) == 1 else t for t in self.terms)
        return self._replace(terms=tuple(terms))

    def scaled(self, r: Rewriter, op: str, by: int) -> "_Sum":
        """Multiplied or divided by a constant."""
        size = math.inf
        if any(term.gain for term in self.terms) and (array := r.array(by)) is not None:
            size = float(abs(array).max()) if op == "multiply" else 1 / (abs(array).min() or 1e-30)
        terms = (_Term(x, r.make(op, f, by), gain and gain * size) for x, f, gain in self.terms)
        return _Sum(tuple(terms), r.make(op, self.shift, by))


def _number(r: Rewriter, number: float) -> int:
    return r.graph.add_array(np.array(number, "float32"))


def _alone(r: Rewriter, tensor: int) -> _Sum:
    return _Sum((_Term(tensor, _number(r, 1)),), _number(r, 0))


def _as_sum(r: Rewriter, value: int, depth: int = _DEEPEST) -> _Sum:
    if r.is_constant(value):
        return _Sum((), value)
    found = _opened(r, value, depth - 1) if depth else None
    # What others read as well is computed anyway, and only bytes are cheaper to read than it is.
    if found and (r.is_private(value) or all(r.dtype(t.tensor) in BYTES for t in found.terms)):
        return found
    return _alone(r, value)


def _opened(r: Rewriter, value: int, depth: int) -> _Sum | None:
    if (source := r.producer(value)) is None or not source.node.spec:
        return None
    op, operands = source.op, source.operands
    data = [x for x in operands if not r.is_constant(x)]
    if op == "cast" and r.dtype(data[0]) in (*BYTES, "int32"):
        return _alone(r, data[0])
    if op == "reshape":
        terms, shift = _as_sum(r, data[0], depth)
        if any(r.shape(x) for x in (shift, *(term.factor for term in terms))):
            return None
        return _Sum(
            tuple(t._replace(tensor=r.reshape(t.tensor, r.shape(value))) for t in terms), shift
        )
    if any(r.shape(x) != r.shape(value) for x in data):
        return None
    if op in ("add", "subtract"):
        a, b = (_as_sum(r, x, depth).in_a_sum(r) for x in operands)
        b = b if op == "add" else b.scaled(r, "multiply", _number(r, -1))
        return _Sum(a.terms + b.terms, r.make("add", a.shift, b.shift))
    if len(data) == 1 and (op == "multiply" or (op == "divide" and data[0] == operands[0])):
        return _as_sum(r, data[0], depth).scaled(r, op, operands[1 - operands.index(data[0])])
    return None


def _is_from_integers(r: Rewriter, value: int) -> bool:
    values = {value}
    for _ in range(_DEEPEST):
        nodes = [source.node for x in values if (source := r.producer(x))]
        if any("int" in r.dtype(x) for x in values) or any(n.op == INTEGER_POOL for n in nodes):
            return True
        nodes = [node for node in nodes if node.spec and node.spec.role is ELEMENTWISE]
        values = {x for node in nodes for x in node.inputs if not r.is_constant(x)}
    return False


def _requantized(
    r: Rewriter, value: int, scale: int, zero: int | None, dtype: str, depth: int = _DEEPEST
) -> int | None:
    """The nearest bytes to value / scale + zero, if the value comes from integers."""
    x = dequantized(r, value)
    if x and r.dtype(x.data) == dtype and same_grid(r, x, scale, zero):
        return x.moved(r, x.data)
    source = r.producer(value)
    is_uniform = (r.number(scale) or 0) > 0 and (zero is None or not r.shape(zero))
    if source and source.op in _KEEP_VALUES and is_uniform and r.is_private(value) and depth:
        node = source.node
        parts = [_requantized(r, x, scale, zero, dtype, depth - 1) for x in node.inputs]
        known = [part for part in parts if part is not None]
        if node.spec and len(known) == len(parts):
            return r.make(node.op, *known, name=node.name, **node.attrs)
    terms, result = _as_sum(r, value).scaled(r, "divide", scale)
    if terms and not any(_is_from_integers(r, term.tensor) for term in terms):
        return None
    if not all(term.gain <= _MOST_GAIN for term in terms):
        return None
    # Added before the rounding, an odd zero point would turn every tie. Only a ReLU's counts
    # as even, so that a model that is quantized again keeps its graph.
    is_even = everywhere(r, zero) == np.iinfo(dtype).min
    result = r.make("add", result, zero) if zero is not None and is_even else result
    # The latest comes first, so that all this runs in its kernel.
    for term, factor, _ in sorted(terms, key=lambda term: -r.place(r.unshaped(term.tensor))):
        result = r.make(AFFINE, term, factor, result)
    if zero is not None and not is_even:
        result = r.make("add", r.make("round_even", result), zero)
    return r.make(QUANTIZE, result, dtype=dtype)


def _clipped(r: Rewriter, x: int, dtype: str, a_min: float, a_max: float) -> int | None:
    """`x` rounded to bytes, between two whole numbers."""
    ends = np.iinfo(dtype)
    if not (ends.min <= a_min <= a_max <= ends.max) or a_min % 1 or a_max % 1:
        return None
    if (a_min, a_max) != (ends.min, ends.max):
        x = r.make("clip", x, a_min=a_min, a_max=a_max)
    return r.make(QUANTIZE, x, dtype=dtype)


def _quantize(r: Rewriter, node: Node, y: int, clip: Node, zero: int | None = None) -> int | None:
    dtype, source = node.attrs["dtype"], r.producer(y)
    if dtype not in BYTES or r.dtype(y) != "float32" or r.shape(y) != r.shape(node):
        return None
    if zero is not None and not _is_whole(r, zero):
        return None
    is_full = (clip.attrs["a_min"], clip.attrs["a_max"]) == (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    if is_full and (zero is None or r.is_constant(zero)):
        value, scale = y, _number(r, 1)
        if source and source.op == "divide" and r.is_constant(source.operands[1]):
            value, scale = (
                source.operands if r.shape(source.operands[0]) == r.shape(y) else (y, scale)
            )
        if (result := _requantized(r, value, scale, zero, dtype)) is not None:
            return result
    # From floats, each step is kept as it is written, so that the result is exact.
    return _clipped(r, y if zero is None else clip.inputs[0], dtype, **clip.attrs)


def _is_whole(r: Rewriter, zero: int) -> bool:
    source, array = r.producer(r.unshaped(zero)), r.array(zero)
    if array is not None:
        return not (array % 1).any()
    return bool(source and source.op == "cast" and "int" in r.dtype(source.operands[0]))


def _clipped_bytes(r: Rewriter, node: Node, x: int) -> int | None:
    return _clipped(r, x, r.dtype(node.outputs[0]), **node.attrs)


def _biased(r: Rewriter, node: Node, sums: Node, bias: int) -> int | None:
    """An epilogue computes in floats."""
    if node.attrs["dtype"] != "float32" or math.prod(r.shape(node)) != math.prod(r.shape(sums)):
        return None
    return r.make("add", *(r.make("cast", x, dtype="float32") for x in (sums.outputs[0], bias)))


_ROUNDED = Call("round_even", "y")
_SUMS = Call(f"{INTEGER_CONV} {INTEGER_DENSE}", name="sums")

TABLE: Table = [
    (Call("cast", Call("clip", Call("add", _ROUNDED, "zero"), name="clip")), _quantize),
    (Call("cast", Call("clip", _ROUNDED, name="clip")), _quantize),
    (Call("cast", Call("add", _SUMS, constant("bias"), private=True)), _biased),
    (Call("clip", Call(QUANTIZE, "x", private=True)), _clipped_bytes),
]
