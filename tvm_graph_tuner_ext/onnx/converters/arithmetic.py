"""Element-wise ops, activations and casts."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from ...graph.builder import Tensor, where
from ..draft import Unsupported
from ..number_types import cast, type_name
from .table import MICROSOFT, NodeView, add_converters, choose, converts


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(op)


def _binary(op: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: a.apply(op, b)


def exp(x: Tensor) -> Tensor:
    return x.apply("exp")


def softplus(x: Tensor) -> Tensor:
    return x.maximum(0) + log1p(exp(-abs(x)))


def parametric_softplus(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return softplus(x * beta) * alpha


def affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return (x * beta).apply("tanh") * alpha


def log1p(x: Tensor) -> Tensor:
    """Near 0 the sum loses digits, and the series has them."""
    return where(abs(x) < 1e-2, x * (1 - x * (0.5 - x * (1 / 3))), (x + 1).apply("log"))


def expm1(x: Tensor) -> Tensor:
    return where(abs(x) < 1e-2, x * (1 + x * (0.5 + x * (1 / 6))), exp(x) - 1)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x > 0, x, (exp(x) - 1) * alpha)


def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clip(0, 1)


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return x.apply("nn.leaky_relu", alpha=alpha)


def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if choose("approximate", approximate, {"none": False, "tanh": True}):
        odd = (x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        odd = (x * 0.5**0.5).apply("erf")
    return x * (odd * 0.5 + 0.5)


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * (x if alpha == 1 else x * alpha).apply("sigmoid")


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    if slope.array is None or not np.isfinite(slope.array).all():
        return where(x < 0, x * slope, x)
    return x.maximum(0) + x.minimum(0) * slope


def _shrink(x: Tensor, bias: float, lambd: float) -> Tensor:
    y = x if x.is_float else x.astype("float64")
    return where(y < -lambd, y + bias, where(y > lambd, y - bias, 0)).astype(x.dtype)


def _sign(x: Tensor) -> Tensor:
    return x.apply("sign") if x.is_float else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor Log Sigmoid Sin Sinh Sqrt"

add_converters({op: _unary(op.lower()) for op in f"{_SAME_NAME} Tan Tanh IsNaN".split()})
add_converters(
    {
        "Abs": lambda x: x if x.dtype.startswith("u") else abs(x),
        "Neg": lambda x: -x,
        "Sign": _sign,
        "Erf": lambda x: (x if x.is_float else x.astype("float64")).apply("erf").astype(x.dtype),
        "Round": _unary("round_even"),
        "Reciprocal": lambda x: 1 / x,
        "Log1p": log1p,
        "Expm1": expm1,
        "Add": lambda a, b: a + b,
        "Sub": lambda a, b: a - b,
        "Mul": lambda a, b: a * b,
        "Div": lambda a, b: a / b,
        "Sum": lambda *xs: reduce(operator.add, xs),
        "Mean": lambda *xs: reduce(operator.add, xs) / len(xs),
        "Max": lambda *xs: reduce(Tensor.maximum, xs),
        "Min": lambda *xs: reduce(Tensor.minimum, xs),
        # Relax would compare booleans as floats.
        "Equal": lambda a, b: ~a.apply("logical_xor", b) if a.dtype == "bool" else a.equals(b),
        "Less": lambda a, b: a < b,
        "LessOrEqual": lambda a, b: a <= b,
        "Greater": lambda a, b: a > b,
        "GreaterOrEqual": lambda a, b: a >= b,
        "Not": lambda x: ~x,
        "And": lambda a, b: a & b,
        "Or": lambda a, b: a | b,
        "Xor": _binary("logical_xor"),
        "BitwiseNot": _unary("bitwise_not"),
        "BitwiseAnd": _binary("bitwise_and"),
        "BitwiseOr": _binary("bitwise_or"),
        "BitwiseXor": _binary("bitwise_xor"),
        "Where": where,
        "Relu": _unary("nn.relu"),
        "LeakyRelu": leaky_relu,
        "PRelu": _prelu,
        "ThresholdedRelu": thresholded_relu,
        "Elu": elu,
        "Selu": lambda x, alpha, gamma: elu(x, alpha) * gamma,
        "Celu": lambda x, alpha: x.maximum(0) + ((exp(x / alpha) - 1) * alpha).minimum(0),
        "HardSigmoid": hard_sigmoid,
        "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6),
        "Softplus": softplus,
        "Softsign": softsign,
        "Mish": lambda x: x * softplus(x).apply("tanh"),
        "Gelu": gelu,
        "Swish": swish,
        "Shrink": _shrink,
    }
)
add_converters(
    {
        "Gelu": lambda x: gelu(x),
        "BiasGelu": lambda x, bias: gelu(x + bias),
        "FastGelu": lambda x, bias=None: gelu(x if bias is None else x + bias, "tanh"),
        "QuickGelu": lambda x, alpha=1.702: swish(x, alpha),
    },
    MICROSOFT,
)


@converts("Clip")
def _clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    if x.is_float:  # the spec's own defaults, which an infinity does not pass
        largest = float(np.finfo("float16" if x.declared == "float16" else x.dtype).max)
        min = -largest if min is None else min
        max = largest if max is None else max
    low, high = (None if bound is None else x.like(bound).reshape() for bound in (min, max))
    if low and high and low.array is not None and high.array is not None:
        return x.clip(low.array.item(), high.array.item())
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@converts("Pow")
def _power(x: Tensor, y: Tensor) -> Tensor:
    if y.array is not None and y.size == 1 and y.rank <= x.rank:
        if (exponent := y.array.item()) in (1, 2, 3):
            return reduce(operator.mul, [x] * int(exponent))
        if exponent == 0.5 and x.is_float:
            return x.apply("power", x.like(0.5))  # as a plain number, which a rewrite looks for
    working = x.dtype if x.is_float else "float64"
    return x.astype(working).apply("power", y.astype(working)).astype(x.dtype)


@converts("Mod")
def _mod(a: Tensor, b: Tensor, fmod: int) -> Tensor:
    rest = a.apply("mod", b)
    if choose("fmod", fmod, {0: False, 1: True}) or a.dtype.startswith("u"):
        return rest
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@converts("BitShift")
def _shift(x: Tensor, y: Tensor, direction: str) -> Tensor:
    op = choose("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"})
    last = 8 * np.dtype(x.dtype).itemsize - 1
    is_signed = op == "right_shift" and x.dtype.startswith("i")
    beyond = x.apply(op, x.like(last)) if is_signed else 0
    return where((y >= 0) & (y <= last), x.apply(op, y.clip(0, last)), beyond)


@converts("IsInf")
def _is_infinite(x: Tensor, detect_negative: int, detect_positive: int) -> Tensor:
    largest = float(np.finfo(x.dtype).max)
    return ((x > largest) & bool(detect_positive)) | ((x < -largest) & bool(detect_negative))


# `saturate` and `round_mode` are for floats of eight bits, to which `cast` refuses.
@converts("Cast")
def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    return cast(x, type_name(to))


@converts("CastLike")
def _cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "") -> Tensor:
    return cast(x, like.declared or like.dtype)


@converts("Dropout")
def _dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
    node: NodeView,
) -> list[Tensor]:
    switches = [training_mode or x.like(0), x.like(0.5 if ratio is None else ratio)]
    if not any(switch.is_constant and not switch.known().any() for switch in switches):
        raise Unsupported("it may drop at random", "export the model in inference mode")
    return [
        x,
        x.builder.constant(1, "bool" if node.opset > 9 else x.dtype).broadcast_to(x.shape),
    ]
