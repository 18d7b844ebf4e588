"""Random numbers as a function of a seed, the number of the call, the op, and the place.

So a graph needs no state to draw them, and a check can work out the same ones.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from ..graph.builder import Tensor

_ODD_STEP = 0x9E3779B97F4A7C15  # of SplitMix64, as are the numbers in `_mixed`
_DIGITS = 24  # of a float32


def _shifted(bits: Tensor, count: int) -> Tensor:
    return bits.apply("right_shift", bits.like(count))


def _mixed(bits: Tensor) -> Tensor:
    for count, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = bits.apply("bitwise_xor", _shifted(bits, count)) * factor
    return bits.apply("bitwise_xor", _shifted(bits, 31))


def random_bits(
    entropy: Tensor, label: str, seed: float | None, counters: Sequence[Tensor], count: int
) -> Tensor:
    """`count` uint64s. An op's own `seed` stands for the model's, and `counters` are its loops'."""
    key, call = entropy.unstack(0)
    stream = zlib.crc32(label.encode(errors="replace"))
    if seed is not None:
        key = key.like(np.float64(seed).view("uint64"))
        stream = 0
    for part in (key.like(stream), call, *counters):
        key = _mixed(key + _ODD_STEP).apply("bitwise_xor", part.astype("uint64"))
    places = entropy.builder.arange(count).astype("uint64")
    return _mixed(places * _ODD_STEP + _mixed(key + _ODD_STEP))


def _share(digits: Tensor) -> Tensor:
    return digits.astype("int32").astype("float32") * 2.0**-_DIGITS


def uniform(bits: Tensor) -> Tensor:
    """From 0 to below 1."""
    return _share(_shifted(bits, 64 - _DIGITS))


def normal(bits: Tensor) -> Tensor:
    """By Box and Muller's transform."""
    radius = ((1 - uniform(bits)).apply("log") * -2).apply("sqrt")
    turn = _share(bits.apply("bitwise_and", bits.like(2**_DIGITS - 1)))
    return radius * (turn * (2 * math.pi)).apply("cos")
