"""Exponentials, logarithms and the functions of angles in float64, on whole vectors.

Epilogues are float32, so each of these is a kernel of its own.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, partialmethod

import numpy as np

from ...graph.sizes import ceil_div
from ...graph.workloads import FLOAT64_FUNCTIONS, Float64Function
from ..emit.builder import Array, Builder, Expr
from ..emit.tensors import share, vector_width
from ..estimates import Work
from ..family import BareFamily, of_one_type
from ..spec import Config, Cpu

# Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
_WHOLE = 1.5 * 2**52
_LOG_TWO = Fraction("0.69314718055994530941723212145817656807550013436")
_RIGHT_ANGLE = Fraction("1.57079632679489661923132169163975144209858469968755")
_WIDEST_ANGLE = 2.0**20
_ERF_TAIL = 1.0, 6.0  # beyond it, erf rounds to 1


class Doubles(BareFamily[Float64Function]):
    name = "doubles"
    ops = FLOAT64_FUNCTIONS
    dtypes = of_one_type(["float64"])
    versions = dict(sse=1, avx2=1, avx512=1, neon=1)
    takes_open_sizes = False

    def work(self, w: Float64Function, config: Config, cpu: Cpu) -> Work:
        return Work(50 * math.prod(w.shape) / config["lanes"], config["chunks"])

    def compute(
        self, b: Builder, w: Float64Function, config: Config, arrays: Sequence[Array]
    ) -> None:
        data, out = arrays
        size = math.prod(w.shape)
        lanes = vector_width(config["lanes"], size)  # two registers, to hide a series' latency
        vectors = ceil_div(size, lanes)
        chunks = min(config["chunks"], vectors)
        with b.parallel(chunks) as (chunk,):
            first, count = share(b, vectors, chunks, chunk)
            with b.loop(count, first) as i:
                at = b.index(b.min(i * lanes, size - lanes))
                x = b.let(b.load(data, at, lanes))
                b.store(out, at, getattr(_Functions(b, lanes), w.op)(x), lanes)


@cache
def _erf_tail() -> list[float]:
    """erfc(x) exp(x x), as a polynomial in (x - 2.5) / (x + 2.5)."""
    from scipy.special import erfcx

    ends = [(x - 2.5) / (x + 2.5) for x in _ERF_TAIL]
    fit = np.polynomial.Chebyshev.interpolate(lambda t: erfcx(2.5 * (1 + t) / (1 - t)), 15, ends)
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


class _Functions:
    """Each takes and gives a named vector. TVM would round a bare Python number to float32."""

    def __init__(self, b: Builder, lanes: int) -> None:
        self.b = b
        self.lanes = lanes
        self.let = b.let
        self.zero = self.n(0)
        self.one = self.n(1)

    def n(self, value: float) -> Expr:
        return self.b.number(value, "float64", self.lanes)

    def _integer(self, value: int) -> Expr:
        return self.b.number(value, "int64", self.lanes)

    def _bits(self, x: Expr) -> Expr:
        return self.b.bits(x, "int64", self.lanes)

    def _float(self, bits: Expr) -> Expr:
        return self.let(self.b.bits(bits, "float64", self.lanes))

    def _if(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        return self.let(self.b.tir.Select(condition, yes, no))

    def _size(self, x: Expr) -> Expr:
        return self.let(self.b.tir.abs(x))

    def _root(self, x: Expr) -> Expr:
        return self.let(self.b.tir.sqrt(x))

    def _signed(self, size: Expr, like: Expr) -> Expr:
        sign = self._bits(like) ^ self._bits(self._size(like))
        return self._float(self._bits(self.let(size)) ^ sign)

    def _series(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        x = self.let(x)
        total = self.n(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = x * total + self.n(coefficient)
        return self.let(total)

    def _reduced(self, x: Expr, unit: Fraction, parts: int) -> tuple[Expr, Expr]:
        """`_WHOLE` plus the nearest count of units, and the rest."""
        shifted = self.let(x * self.n(float(1 / unit)) + self.n(_WHOLE))
        count = self.let(shifted - self.n(_WHOLE))
        for digits in range(32, 32 * parts + 1, 32):  # short enough for exact products
            part = Fraction(math.floor(unit * 2**digits), 2**digits)
            x = self.let(count * self.n(-float(part)) + x)
            unit = unit - part
        return shifted, self.let(count * self.n(-float(unit)) + x)

    def _two_to_the(self, shifted: Expr) -> Expr:
        return self._float((self._bits(shifted) + self._integer(1023)) << self._integer(52))

    def _exp_parts(self, x: Expr, most: float) -> tuple[Expr, Expr]:
        """`_WHOLE` plus n, and m, where exp x is (1 + m) 2 ** n. A NaN passes the bounds."""
        x = self.let(self.b.min(self.n(most), self.b.max(self.n(-most), x)))
        shifted, rest = self._reduced(x, _LOG_TWO, 1)
        series = self._series(rest, [1 / math.factorial(k) for k in range(2, 14)])
        return shifted, self.let(self.let(rest * rest) * series + rest)

    def exp(self, x: Expr) -> Expr:
        shifted, m = self._exp_parts(x, 750)
        # Two factors, since 2 ** n itself may be out of range.
        half = self.let(self.let(shifted - self.n(_WHOLE)) * self.n(0.5) + self.n(_WHOLE))
        other = self.let(self.let(shifted - half) + self.n(_WHOLE))
        first = self._two_to_the(half)
        return self.let(self.let(m * first + first) * self._two_to_the(other))

    def _exp_minus_one(self, x: Expr) -> Expr:
        """exp(x) - 1, for an x up to 40. Beyond that the one is lost in rounding."""
        shifted, m = self._exp_parts(self.let(x), 40)
        scale = self._two_to_the(shifted)
        return self.let(m * scale + self.let(scale - self.one))

    def sigmoid(self, x: Expr) -> Expr:
        return self.one / (self.exp(self.let(self.zero - x)) + self.one)

    def tanh(self, x: Expr) -> Expr:
        m = self._exp_minus_one(self._size(x) * self.n(2))
        return self._signed(m / (m + self.n(2)), x)

    def cosh(self, x: Expr) -> Expr:
        """It starts from the root of exp |x|, since that itself overflows before the result."""
        root = self.exp(self.let(self._size(x) * self.n(0.5)))
        return self.let(self.let(root * self.n(0.5)) * root + self.n(0.5) / self.let(root * root))

    def sinh(self, x: Expr) -> Expr:
        m = self._exp_minus_one(size := self._size(x))
        near = self.let(m + m / (m + self.one)) * self.n(0.5)
        return self._signed(self._if(size > self.n(30), self.cosh(x), near), x)

    def log(self, x: Expr) -> Expr:
        """With x as m 2 ** n and m near 1, the logarithm of m is 2 atanh((m - 1) / (m + 1))."""
        is_tiny = x < self.n(2.0**-1022)
        root_half = int(np.float64(0.5**0.5).view("int64"))
        bits = self.let(self._bits(self._if(is_tiny, x * self.n(2.0**54), x)))
        whole = self.let((bits - self._integer(root_half)) >> self._integer(52))
        m = self._float(bits - (whole << self._integer(52)))
        n = self._float(whole + self._bits(self.let(self.n(_WHOLE))))
        n = self.let(n - self._if(is_tiny, self.n(_WHOLE + 54), self.n(_WHOLE)))
        ratio = self.let((m - self.one) / (m + self.one))
        series = self._series(ratio * ratio, [2 / k for k in range(1, 23, 2)])
        log = self._if(x < self.n(math.inf), n * self.n(math.log(2)) + self.let(ratio * series), x)
        none = self._if(x < self.zero, self.n(math.nan), self.n(-math.inf))
        return self._if(x <= self.zero, none, log)

    def _log_of_one_plus(self, x: Expr) -> Expr:
        """What rounding takes from the sum is put back by the slope."""
        x = self.let(x)
        total = self.let(x + self.one)
        lost = self.let(x - self.let(total - self.one)) / total
        return self.let(self.log(total) + self._if(total < self.n(math.inf), lost, self.zero))

    def _beyond_squares(self, size: Expr, above_one: Expr) -> Expr:
        """log(1 + above_one), or log(2 size) where a square of the size may have overflowed."""
        is_huge = size > self.n(1e9)
        log = self._log_of_one_plus(self._if(is_huge, size - self.one, above_one))
        return self.let(log + self._if(is_huge, self.n(math.log(2)), self.zero))

    def asinh(self, x: Expr) -> Expr:
        size = self._size(x)
        square = self.let(x * x)
        above_one = size + square / (self._root(square + self.one) + self.one)
        return self._signed(self._beyond_squares(size, above_one), x)

    def acosh(self, x: Expr) -> Expr:
        over = self.let(x - self.one)
        return self._beyond_squares(x, over + self._root(over) * self._root(x + self.one))

    def atanh(self, x: Expr) -> Expr:
        size = self._size(x)
        log = self._log_of_one_plus((size + size) / self.let(self.one - size))
        return self._signed(log * self.n(0.5), x)

    def erf(self, x: Expr) -> Expr:
        terms = [(-1) ** k / math.factorial(k) / (k + 0.5) / math.pi**0.5 for k in range(18)]
        size = self.let(self.b.min(self.n(_ERF_TAIL[1]), self._size(x)))
        square = self.let(size * size)
        tail = self._series((size - self.n(2.5)) / (size + self.n(2.5)), _erf_tail())
        far = self.one - tail * self.exp(self.let(self.zero - square))
        near = size * self._series(square, terms)
        return self._signed(self._if(size < self.n(_ERF_TAIL[0]), near, far), x)

    def _sine(self, x: Expr, quarters: int) -> Expr:
        """sin(x + quarters * pi / 2). A vector with a huge angle goes to the C library."""
        b = self.b
        shifted, rest = self._reduced(x, _RIGHT_ANGLE, 2)
        cosine, sine = (
            self._series(rest * rest, [(-1) ** k / math.factorial(2 * k + odd) for k in range(9)])
            for odd in (0, 1)
        )
        quadrant = self.let(self._bits(shifted) + self._integer(quarters))
        is_odd, is_below = ((quadrant & self._integer(bit)) > self._integer(0) for bit in (1, 2))
        near = self._if(is_odd, cosine, rest * sine)
        result = b.register(b.tir.Select(is_below, near * self.n(-1), near))
        huge = self._if(self._size(x) > self.n(_WIDEST_ANGLE), self.one, self.zero)
        with b.when(b.first_lane(b.across(huge, self.lanes, b.max), self.lanes) > 0.0):
            b.assign(result, (b.tir.cos if quarters else b.tir.sin)(x))
        return result.value

    sin = partialmethod(_sine, quarters=0)
    cos = partialmethod(_sine, quarters=1)

    def tan(self, x: Expr) -> Expr:
        return self.sin(x) / self.cos(x)

    def atan(self, x: Expr) -> Expr:
        """The angle from the nearest of 0, 45 and 90 degrees has a series that converges."""
        size = self._size(x)

        def by_size(low: Expr, middle: Expr, high: Expr) -> Expr:
            lower = self._if(size > self.n(math.tan(math.pi / 8)), middle, low)
            return self._if(size > self.n(math.tan(3 * math.pi / 8)), high, lower)

        over = by_size(size, size - self.one, self.n(-1))
        rest = self.let(over / by_size(self.one, size + self.one, size))
        series = self._series(rest * rest, [(-1) ** k / (2 * k + 1) for k in range(20)])
        nearest = by_size(self.zero, self.n(math.pi / 4), self.n(math.pi / 2))
        return self._signed(rest * series + nearest, x)

    def asin(self, x: Expr) -> Expr:
        return self.atan(self.let(x / self._root(self.let(self.one - x) * self.let(x + self.one))))

    def acos(self, x: Expr) -> Expr:
        return self.atan(self._root((self.one - x) / (x + self.one))) * self.n(2)
