"""Exponentials, logarithms and the functions of angles, on whole vectors.

LLVM turns each of these into one library call per lane, so they are spelled out here.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from .builder import Builder, Expr, vector_type

# Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
WHOLE = 1.5 * 2**23
_ROOT_HALF = 0x3F3504F3  # the bits of the square root of a half
_WIDEST_ANGLE = 2.0**15
_END_OF_TAIL = 11.5  # where the exponent of GELU's tail rounds to -127, which gives 0


def _polynomial(x: Expr, coefficients: Sequence[Expr]) -> Expr:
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


def two_to_the(b: Builder, lanes: int, x: Expr, lift: int = 0) -> Expr:
    """2 ** (x + lift), for a sum from -127, which gives exactly 0, to 128, which gives inf.

    It is within 3e-6.
    """
    magic = WHOLE + 127 + lift  # with the exponent's bias
    x = b.let(x)
    shifted = b.let(x + magic)
    rest = b.let(x - b.let(shifted - magic))
    bits = b.tir.reinterpret(vector_type(lanes, "int32"), shifted) * (1 << 23)
    series = _polynomial(rest, [1.0, 0.693124188, 0.240240986, 0.0559064682, 0.00958286979])
    return b.let(series) * b.tir.reinterpret(vector_type(lanes), bits)


def exp_of_negative(b: Builder, lanes: int, x: Expr, lift: int = 0) -> Expr:
    """exp(x) * 2 ** lift, for an x that is at most 0, as in a softmax."""
    power = b.max(b.splat(-127 - lift, lanes), b.let(x * math.log2(math.e)))
    return two_to_the(b, lanes, power, lift)


def _gelu(b: Builder, lanes: int, x: Expr) -> Expr:
    """The normal distribution's tail beyond |x| is a power of two, whose exponent is smooth."""
    x = b.let(x)
    end = b.splat(_END_OF_TAIL, lanes)
    size = b.let(b.tir.abs(b.min(end, x)))  # which stays infinite for -inf, and so gives NaN
    fit = [-1.0, -1.15102275, -0.459531755, -0.0522095023, 0.00722390533, -0.000491614995]
    tail = b.let(two_to_the(b, lanes, _polynomial(b.let(b.min(end, size)), fit)))
    return b.max(b.splat(0, lanes), x) - size * tail


def _gate(b: Builder, lanes: int, x: Expr, by: Expr) -> Expr:
    power = b.min(b.splat(128, lanes), b.max(b.splat(-127, lanes), b.let(by * -math.log2(math.e))))
    return x / (two_to_the(b, lanes, power) + 1.0)


def _sigmoid(b: Builder, lanes: int, x: Expr) -> Expr:
    return b.splat(1, lanes) / (_exp(b, lanes, x * -1.0) + 1.0)


def _with_sign(b: Builder, lanes: int, size: Expr, of: Expr) -> Expr:
    return b.tir.Select(of < b.splat(0, lanes), size * -1.0, size)


def _odd(b: Builder, lanes: int, x: Expr, series: Sequence[float], far: Expr) -> Expr:
    """An odd function: its Taylor series near 0, where `far`, its value at |x|, loses digits."""
    square = b.let(x * x)
    far = b.let(far)
    signed = _with_sign(b, lanes, far, x)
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


def _hyperbolic(b: Builder, lanes: int, x: Expr, sign: float) -> Expr:
    """sinh or cosh, from the root of exp |x|. That itself overflows before the result does."""
    root = b.let(_exp(b, lanes, b.tir.abs(x) * 0.5))
    return b.let(root * 0.5) * root + b.splat(sign / 2, lanes) / b.let(root * root)


def _sinh(b: Builder, lanes: int, x: Expr) -> Expr:
    return _odd(b, lanes, x, [1.0, 1 / 6, 1 / 120], _hyperbolic(b, lanes, x, -1))


def _split(b: Builder, lanes: int, x: Expr) -> tuple[Expr, Expr]:
    """n and m near 1, where x is m 2 ** n. If the logarithm is not finite, n is that."""
    select = b.tir.Select
    number = partial(b.splat, lanes=lanes)
    is_tiny = x < number(2.0**-126)
    bits = b.let(b.bits(select(is_tiny, x * 2.0**24, x), "int32", lanes))
    whole = b.let((bits - _ROOT_HALF) // (1 << 23))
    near_one = b.let(b.bits(bits - whole * (1 << 23), "float32", lanes))
    n = b.let(b.to_float(whole, lanes) - select(is_tiny, number(24), number(0)))
    none = b.let(select(x < number(0), number(math.nan), number(-math.inf)))
    return b.let(select(x <= number(0), none, select(x < number(math.inf), n, x))), near_one


def _log(b: Builder, lanes: int, x: Expr) -> Expr:
    """The logarithm of m is 2 atanh((m - 1) / (m + 1))."""
    n, m = _split(b, lanes, b.let(x))
    ratio = b.let((m - 1.0) / (m + 1.0))
    series = _polynomial(b.let(ratio * ratio), [2 / k for k in range(1, 11, 2)])
    return n * math.log(2) + b.let(ratio * series)


def _asinh(b: Builder, lanes: int, x: Expr) -> Expr:
    size = b.let(b.tir.abs(x))
    is_huge = size > b.splat(1e9, lanes)  # so that its square may overflow
    log = _log(b, lanes, b.tir.Select(is_huge, size, size + b.tir.sqrt(size * size + 1.0)))
    far = log + b.tir.Select(is_huge, b.splat(math.log(2), lanes), b.splat(0, lanes))
    return _odd(b, lanes, x, [1.0, -1 / 6, 3 / 40, -5 / 112], far)


def _acosh(b: Builder, lanes: int, x: Expr) -> Expr:
    return _asinh(b, lanes, b.let(b.tir.sqrt(b.let(x - 1.0) * 0.5))) * 2.0


def _atanh(b: Builder, lanes: int, x: Expr) -> Expr:
    size = b.let(b.tir.abs(x))
    far = _log(b, lanes, (size + 1.0) / (b.splat(1, lanes) - size)) * 0.5
    return _odd(b, lanes, x, [1.0, 1 / 3, 1 / 5, 1 / 7], far)


def power(b: Builder, lanes: int, x: Expr, y: Expr) -> Expr:
    """It works in float64, so that a result that float32 holds, such as 10 ** 3, is exact."""
    tir = b.tir
    number = partial(b.splat, lanes=lanes)

    def wide(value: Expr) -> Expr:
        if isinstance(value, float):
            return b.splat(tir.FloatImm("float64", value), lanes)
        return b.cast(value, "float64", lanes)

    x = b.let(x)
    y = b.let(y)
    size = b.let(tir.abs(x))
    n, m = map(wide, _split(b, lanes, size))
    ratio = b.let((m - wide(1.0)) / (m + wide(1.0)))
    terms = [wide(2 / math.log(2) / k) for k in range(1, 15, 2)]
    log = b.let(wide(y) * b.let(ratio * _polynomial(b.let(ratio * ratio), terms) + n))
    log = b.let(b.min(wide(200.0), b.max(wide(-200.0), log)))
    whole = b.let(tir.nearbyint(log))
    terms = [wide(math.log(2) ** k / math.factorial(k)) for k in range(10)]
    scale = b.bits(whole + wide(1.5 * 2**52 + 1023), "int64", lanes) << tir.IntImm("int64", 52)
    result = b.let(_polynomial(b.let(log - whole), terms)) * b.bits(scale, "float64", lanes)
    is_one = tir.Or(tir.EQ(y, number(0)), tir.EQ(size, number(1)))
    result = b.let(tir.Select(is_one, number(1), b.to_float(result, lanes)))
    # A negative number has only whole powers, and the odd ones are negative.
    half = b.let(y * 0.5)
    is_odd = tir.EQ(half - b.let(tir.floor(half)), number(0.5))
    is_negative = b.bits(x, "int32", lanes) < 0
    result = b.let(tir.Select(tir.And(is_negative, is_odd), result * -1.0, result))
    rooted = tir.Select(tir.And(x < number(0), x > number(-math.inf)), number(math.nan), result)
    return tir.Select(tir.EQ(tir.floor(y), y), result, rooted)


def _sine(b: Builder, lanes: int, x: Expr, quarters: int) -> Expr:
    """sin(x + quarters * pi / 2). A vector with a huge angle goes to the C library."""
    shifted = b.let(x * (2 / math.pi) + WHOLE)
    turns = b.let(shifted - WHOLE)
    rest = x
    left = math.pi / 2
    for digits in (8, 17, 26, 50):  # parts short enough for their products to be exact
        part = math.floor(left * 2**digits) / 2**digits
        rest = b.let(turns * -part + rest)
        left = left - part
    square = b.let(rest * rest)
    cosine, sine = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + odd) for k in range(5)])
        for odd in (0, 1)
    )
    quadrant = b.let(b.bits(shifted, "int32", lanes) + quarters)
    near = b.let(b.tir.Select(quadrant % 2 > 0, cosine, rest * sine))
    result = b.register(b.tir.Select(quadrant % 4 > 1, near * -1.0, near))
    is_huge = b.tir.abs(x) > b.splat(_WIDEST_ANGLE, lanes)
    huge = b.let(b.tir.Select(is_huge, b.splat(1, lanes), b.splat(0, lanes)))
    with b.when(b.first_lane(b.across(huge, lanes, b.max), lanes) > 0.0):
        b.assign(result, (b.tir.cos if quarters else b.tir.sin)(x))
    return result.value


def _atan(b: Builder, lanes: int, x: Expr) -> Expr:
    """The angle from the nearest of 0, 45 and 90 degrees has a short series."""
    x = b.let(x)
    number = partial(b.splat, lanes=lanes)
    size = b.let(b.tir.abs(x))

    def by_size(low: Expr, middle: Expr, high: Expr) -> Expr:
        lower = b.tir.Select(size > number(math.tan(math.pi / 8)), middle, low)
        return b.let(b.tir.Select(size > number(math.tan(3 * math.pi / 8)), high, lower))

    rest = b.let(by_size(size, size - 1.0, number(-1)) / by_size(number(1), size + 1.0, size))
    series = _polynomial(b.let(rest * rest), [(-1) ** k / (2 * k + 1) for k in range(8)])
    angle = rest * series + by_size(number(0), number(math.pi / 4), number(math.pi / 2))
    return _with_sign(b, lanes, b.let(angle), x)


def _asin(b: Builder, lanes: int, x: Expr) -> Expr:
    return _atan(b, lanes, x / b.tir.sqrt(b.let(b.splat(1, lanes) - x) * b.let(x + 1.0)))


def _acos(b: Builder, lanes: int, x: Expr) -> Expr:
    return _atan(b, lanes, b.tir.sqrt((b.splat(1, lanes) - x) / (x + 1.0))) * 2.0


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "sigmoid": _sigmoid,
    "gate": _gate,
    "erf": _erf,
    "gelu": _gelu,
    "log": _log,
    "power": power,
    "sin": partial(_sine, quarters=0),
    "cos": partial(_sine, quarters=1),
    "tan": lambda b, lanes, x: _sine(b, lanes, x, 0) / _sine(b, lanes, x, 1),
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "sinh": _sinh,
    "cosh": partial(_hyperbolic, sign=1),
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
