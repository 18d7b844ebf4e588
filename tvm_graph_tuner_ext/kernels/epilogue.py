"""The element-wise steps of an epilogue, on whole vectors.

LLVM turns a vector exp, tanh or erf into one library call per lane, so they are spelled out here.
"""

import math
from collections.abc import Callable, Sequence

from ..core.workloads import BYTES, Operand, Step
from .builder import Builder, Expr, vector_type

# Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
_WHOLE = 1.5 * 2**23


def apply_steps(
    b: Builder, steps: Sequence[Step], value: Expr, lanes: int, argument: Callable[[Operand], Expr]
) -> Expr:
    """The last step's result. `argument` loads a "channel" or "tensor" operand."""
    if not steps:
        return value
    results = [b.to_float(value, lanes)]
    for step in steps:
        if len(results) > 1:
            results[-1] = b.let(results[-1])
        operands = []
        for operand in step.operands:
            if operand.kind == "step":
                operands.append(results[int(operand.value)])
            elif operand.kind == "scalar":
                operands.append(b.splat(operand.value, lanes))
            else:
                operands.append(b.to_float(argument(operand), lanes))
        if len(results) == len(steps) and step.op in BYTES:
            bits = b.bits(_saturated(b, lanes, operands[0], step.op), "int32", lanes)
            return b.cast(bits, step.op, lanes)
        results.append(_STEPS[step.op](b, lanes, *operands))
    return results[-1]


def _saturated(b: Builder, lanes: int, x: Expr, dtype: str) -> Expr:
    """`_WHOLE` plus the nearest value of a byte type."""
    low = 0 if dtype == "uint8" else -128
    return b.let(b.min(b.max(x, b.splat(low, lanes)), b.splat(low + 255, lanes)) + _WHOLE)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _exp(b: Builder, lanes: int, x: Expr) -> Expr:
    # The bounds come first, so that a NaN passes through.
    x = b.let(b.min(b.splat(89.0, lanes), b.max(b.splat(-104.0, lanes), x)))
    power = b.let(b.tir.floor(x * math.log2(math.e) + 0.5))
    # ln 2 in two parts, the first short enough for its product to be exact.
    rest = b.let(power * -0.693359375 + x)
    rest = b.let(power * (0.693359375 - math.log(2)) + rest)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(7)])
    # Two factors, since 2 ** power itself may be out of range.
    whole = b.let(b.tir.Cast(vector_type(lanes, "int32"), power))
    for part in (whole // 2, whole - whole // 2):
        result = b.let(result * b.tir.reinterpret(vector_type(lanes), (part + 127) * (1 << 23)))
    return result


def two_to_the(b: Builder, lanes: int, x: Expr) -> Expr:
    """For x from -127, which gives exactly 0, to 128, which gives inf. It is within 3e-6."""
    magic = _WHOLE + 127  # the exponent's bias
    x = b.let(x)
    shifted = b.let(x + magic)
    rest = b.let(x - b.let(shifted - magic))
    bits = b.tir.reinterpret(vector_type(lanes, "int32"), shifted) * (1 << 23)
    series = _polynomial(rest, [1.0, 0.693124188, 0.240240986, 0.0559064682, 0.00958286979])
    return b.let(series) * b.tir.reinterpret(vector_type(lanes), bits)


def exp_of_negative(b: Builder, lanes: int, x: Expr) -> Expr:
    """For x <= 0, as in a softmax."""
    return two_to_the(b, lanes, b.max(b.splat(-127, lanes), b.let(x * math.log2(math.e))))


def _gelu(b: Builder, lanes: int, x: Expr) -> Expr:
    """The normal distribution's tail beyond |x| is a power of two, whose exponent is smooth."""
    x = b.let(x)
    size = b.let(b.min(b.splat(9, lanes), b.tir.abs(x)))
    fit = [-1.0, -1.15102275, -0.459531755, -0.0522095023, 0.00722390533, -0.000491614995]
    tail = b.let(two_to_the(b, lanes, _polynomial(size, fit)))
    return b.max(b.splat(0, lanes), x) - size * tail


def _gate(b: Builder, lanes: int, x: Expr, by: Expr) -> Expr:
    power = b.min(b.splat(128, lanes), b.max(b.splat(-127, lanes), b.let(by * -math.log2(math.e))))
    return x / (two_to_the(b, lanes, power) + 1.0)


def _sigmoid(b: Builder, lanes: int, x: Expr) -> Expr:
    return b.splat(1, lanes) / (_exp(b, lanes, x * -1.0) + 1.0)


def _odd(b: Builder, lanes: int, x: Expr, series: Sequence[float], far: Expr) -> Expr:
    """An odd function: its Taylor series near 0, where `far`, its value at |x|, loses digits."""
    square, far = b.let(x * x), b.let(far)
    signed = b.tir.Select(x < b.splat(0, lanes), far * -1.0, far)
    return b.tir.Select(square < b.splat(0.04, lanes), x * _polynomial(square, series), signed)


def _tanh(b: Builder, lanes: int, x: Expr) -> Expr:
    far = _sigmoid(b, lanes, b.tir.abs(x) * 2.0) * 2.0 - 1.0
    return _odd(b, lanes, x, [1.0, -1 / 3, 2 / 15, -17 / 315], far)


def _erf(b: Builder, lanes: int, x: Expr) -> Expr:
    # Abramowitz and Stegun, formula 7.1.26.
    t = b.let(b.splat(1, lanes) / (b.tir.abs(x) * 0.3275911 + 1.0))
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = b.splat(1, lanes) - tail * _exp(b, lanes, x * x * -1.0)
    series = [2 / math.sqrt(math.pi) / divisor for divisor in (1, -3, 10, -42)]
    return _odd(b, lanes, x, series, far)


_STEPS: dict[str, Callable[..., Expr]] = {
    "add": lambda b, lanes, x, y: x + y,
    "subtract": lambda b, lanes, x, y: x - y,
    "multiply": lambda b, lanes, x, y: x * y,
    "divide": lambda b, lanes, x, y: x / y,
    "maximum": lambda b, lanes, x, y: b.max(x, y),
    "minimum": lambda b, lanes, x, y: b.min(x, y),
    "prelu": lambda b, lanes, x, slope: b.tir.Select(x > b.splat(0, lanes), x, x * slope),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "exp": _exp,
    "erf": _erf,
    "gelu": _gelu,
    "gate": _gate,
    "sqrt": lambda b, lanes, x: b.tir.sqrt(x),
    "abs": lambda b, lanes, x: b.tir.abs(x),
    "negative": lambda b, lanes, x: x * -1.0,
    "multiply_add": lambda b, lanes, x, y, z: x * y + z,
    "round_even": lambda b, lanes, x: b.tir.nearbyint(x),
    "float32": lambda b, lanes, x: x,
    "uint8": lambda b, lanes, x: _saturated(b, lanes, x, "uint8") - _WHOLE,
    "int8": lambda b, lanes, x: _saturated(b, lanes, x, "int8") - _WHOLE,
}
