"""Rounding to bytes. What lies between some integers and the next rounding becomes a multiply-add
for each of them, and ops that only pick or move values run on the bytes."""

import math
from typing import NamedTuple

import numpy as np

from ..graph.builder import Tensor
from ..graph.ops import SHUFFLE
from ..graph.ops.open_sizes import STRETCH
from ..graph.ops.quantized import AFFINE, INTEGER_CONV, INTEGER_DENSE, INTEGER_POOL, QUANTIZE
from ..graph.ops.spec import ELEMENTWISE
from ..graph.workloads import BYTES
from .integer_layers import dequantized, everywhere, same_grid
from .patterns import Call, constant
from .rewriter import Operation, Rewriter, Table

_KEEP_VALUES = (
    "reshape",
    "transpose",
    "strided_slice",
    "concatenate",
    "nn.max_pool2d",
    SHUFFLE,
    STRETCH,
)
_DEEPEST = 8  # keeps rewriting linear
# Multiplied out, a difference of bytes is off by this many roundings of 255: under 0.02 of a step.
_MOST_GAIN = 1 << 10


class _Term(NamedTuple):
    tensor: Tensor
    factor: Tensor
    # What an exact difference, such as a byte less its zero point, has been multiplied by since.
    gain: float = 0.0


class _Sum(NamedTuple):
    """Tensors times constant factors, plus a constant."""

    terms: tuple[_Term, ...]
    shift: Tensor

    def in_a_sum(self, r: Rewriter) -> "_Sum":
        """A sum of tensors that are not yet scaled may be exact."""
        terms = (t._replace(gain=1.0) if r.number(t.factor) == 1 else t for t in self.terms)
        return self._replace(terms=tuple(terms))

    def scaled(self, r: Rewriter, op: str, by: Tensor) -> "_Sum":
        """The sum multiplied or divided by a constant."""
        size = math.inf
        if any(term.gain for term in self.terms) and (array := r.array(by)) is not None:
            size = float(abs(array).max()) if op == "multiply" else 1 / (abs(array).min() or 1e-30)
        terms = (_Term(x, f.apply(op, by), gain and gain * size) for x, f, gain in self.terms)
        return _Sum(tuple(terms), self.shift.apply(op, by))


def _alone(r: Rewriter, x: Tensor) -> _Sum:
    return _Sum((_Term(x, r.constant(1, "float32")),), r.constant(0, "float32"))


def _as_sum(r: Rewriter, x: Tensor, depth: int = _DEEPEST) -> _Sum:
    if x.is_constant:
        return _Sum((), x)
    found = _opened(r, x, depth - 1) if depth else None
    # What others read as well is computed anyway, and only bytes are cheaper to read than it is.
    if found and (r.is_private(x) or all(term.tensor.dtype in BYTES for term in found.terms)):
        return found
    return _alone(r, x)


def _opened(r: Rewriter, value: Tensor, depth: int) -> _Sum | None:
    if (source := r.source(value)) is None or not source.spec:
        return None
    op = source.op
    operands = source.inputs
    data = [x for x in operands if not x.is_constant]
    if op == "cast" and data[0].dtype in (*BYTES, "int32"):
        return _alone(r, data[0])
    if op == "reshape":
        terms, shift = _as_sum(r, data[0], depth)
        if shift.rank or any(term.factor.rank for term in terms):
            return None
        return _Sum(tuple(t._replace(tensor=t.tensor.reshape(*value.shape)) for t in terms), shift)
    if any(x.shape != value.shape for x in data):
        return None
    if op in ("add", "subtract"):
        a, b = (_as_sum(r, x, depth).in_a_sum(r) for x in operands)
        if op == "subtract":
            b = b.scaled(r, "multiply", r.constant(-1, "float32"))
        return _Sum(a.terms + b.terms, a.shift + b.shift)
    if len(data) == 1 and (op == "multiply" or (op == "divide" and data[0] is operands[0])):
        return _as_sum(r, data[0], depth).scaled(r, op, operands[1 - operands.index(data[0])])
    return None


def _is_from_integers(r: Rewriter, value: Tensor) -> bool:
    tensors = {value}
    for _ in range(_DEEPEST):
        nodes = [source for x in tensors if (source := r.source(x))]
        if any("int" in x.dtype for x in tensors) or any(n.op == INTEGER_POOL for n in nodes):
            return True
        nodes = [node for node in nodes if node.spec and node.spec.role is ELEMENTWISE]
        tensors = {x for node in nodes for x in node.inputs if not x.is_constant}
    return False


def _requantized(
    r: Rewriter,
    value: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: str,
    depth: int = _DEEPEST,
) -> Tensor | None:
    """The nearest bytes to value / scale + zero, if the value comes from integers."""
    x = dequantized(r, value)
    if x and x.data.dtype == dtype and same_grid(r, x, scale, zero):
        return x.moved(x.data)
    source = r.source(value)
    is_uniform = (r.number(scale) or 0) > 0 and (zero is None or not zero.rank)
    if source and source.op in _KEEP_VALUES and is_uniform and r.is_private(value) and depth:
        parts = [_requantized(r, x, scale, zero, dtype, depth - 1) for x in source.inputs]
        known = [part for part in parts if part is not None]
        if source.spec and len(known) == len(parts):
            return r.apply(source.op, *known, name=source.name, **source.attrs)[0]
    terms, result = _as_sum(r, value).scaled(r, "divide", scale)
    if terms and not any(_is_from_integers(r, term.tensor) for term in terms):
        return None
    if not all(term.gain <= _MOST_GAIN for term in terms):
        return None
    # Added before the rounding, an odd zero point would flip every tie. Only a ReLU's counts
    # as even, so that a model that is quantized again keeps its graph.
    is_even = everywhere(r, zero) == np.iinfo(dtype).min
    if zero is not None and is_even:
        result = result + zero
    # The latest comes first, so that all this runs in its kernel.
    for term in sorted(terms, key=lambda term: -r.position(r.unshaped(term.tensor))):
        result = term.tensor.apply(AFFINE, term.factor, result)
    if zero is not None and not is_even:
        result = result.apply("round_even") + zero
    return result.apply(QUANTIZE, dtype=dtype)


def _clipped(x: Tensor, dtype: str, a_min: float, a_max: float) -> Tensor | None:
    """`x` rounded to bytes, between two whole numbers."""
    ends = np.iinfo(dtype)
    if not (ends.min <= a_min <= a_max <= ends.max) or a_min % 1 or a_max % 1:
        return None
    if (a_min, a_max) != (ends.min, ends.max):
        x = x.apply("clip", a_min=a_min, a_max=a_max)
    return x.apply(QUANTIZE, dtype=dtype)


def _quantize(
    r: Rewriter, node: Operation, y: Tensor, clip: Operation, zero: Tensor | None = None
) -> Tensor | None:
    dtype = node.attrs["dtype"]
    if dtype not in BYTES or y.dtype != "float32" or y.shape != node.shape:
        return None
    if zero is not None and not _is_whole(r, zero):
        return None
    ends = np.iinfo(dtype)
    is_full = clip.attrs["a_min"] == ends.min and clip.attrs["a_max"] == ends.max
    if is_full and (zero is None or zero.is_constant):
        value, scale = _as_quotient(r, y)
        if (result := _requantized(r, value, scale, zero, dtype)) is not None:
            return result
    # From floats, each step is kept as it is written, so that the result is exact.
    return _clipped(y if zero is None else clip.inputs[0], dtype, **clip.attrs)


def _as_quotient(r: Rewriter, y: Tensor) -> tuple[Tensor, Tensor]:
    """A tensor of the same shape, and the constant that it is divided by."""
    source = r.source(y)
    if source and source.op == "divide":
        dividend, divisor = source.inputs
        if divisor.is_constant and dividend.shape == y.shape:
            return dividend, divisor
    return y, y.like(1)


def _is_whole(r: Rewriter, zero: Tensor) -> bool:
    if (array := r.array(zero)) is not None:
        return not (array % 1).any()
    source = r.source(r.unshaped(zero))
    return bool(source and source.op == "cast" and "int" in source.inputs[0].dtype)


def _clipped_bytes(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    return _clipped(x, node.result.dtype, **node.attrs)


def _biased(r: Rewriter, node: Operation, sums: Operation, bias: Tensor) -> Tensor | None:
    """An epilogue computes in floats."""
    if node.attrs["dtype"] != "float32" or node.result.size != sums.result.size:
        return None
    return sums.result.astype("float32") + bias.astype("float32")


_ROUNDED = Call("round_even", "y")
_SUMS = Call(f"{INTEGER_CONV} {INTEGER_DENSE}", name="sums")

TABLE: Table = [
    (Call("cast", Call("clip", Call("add", _ROUNDED, "zero"), name="clip")), _quantize),
    (Call("cast", Call("clip", _ROUNDED, name="clip")), _quantize),
    (Call("cast", Call("add", _SUMS, constant("bias"), private=True)), _biased),
    (Call("clip", Call(QUANTIZE, "x", private=True)), _clipped_bytes),
]
