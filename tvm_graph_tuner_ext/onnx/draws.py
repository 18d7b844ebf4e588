"""Random numbers as a function of a seed, the number of the call, the op's site, and the place.

So a graph needs no state to draw them. A check puts the same formulas into the reference's copy of
the model, so they use only arithmetic that every opset has. Their int64s wrap.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ..graph.ops.dynamic import MIX

N = TypeVar("N", bound="Numbers")

_LARGE_ODD = 0x2545F4914F6CDD1D
_DIGITS = 24  # of a float32


class Numbers(Protocol):
    """A tensor of our graph, or of an ONNX graph."""

    def __add__(self: N, other: Any) -> N: ...
    def __sub__(self: N, other: Any) -> N: ...
    def __mul__(self: N, other: Any) -> N: ...
    def __truediv__(self: N, other: Any) -> N: ...
    def like(self: N, number: Any) -> N: ...
    def astype(self: N, dtype: str) -> N: ...
    def apply(self: N, op: str) -> N: ...


def label_of(outputs: Sequence[str]) -> int:
    """What tells a node from the others of its graph."""
    return zlib.crc32(next(filter(None, outputs), "").encode(errors="replace"))


def site_within(site: N, path: Iterable[N | int]) -> N:
    """A site is one number for a path: the label of each node around an op, and each one's step."""
    for part in path:
        site = site * _LARGE_ODD + part
    return site


def random_bits(
    model_seed: N, call: N, site: N, label: int, own_seed: float | None, places: N
) -> N:
    """An int64 for each place. Ops of one graph that have the same `own_seed` draw alike."""
    if own_seed is None:
        seed = model_seed
        site = site_within(site, [label])
    else:
        seed = model_seed.like(int(np.float64(own_seed).view("int64")))
    for part in call, site, places:
        seed = seed.apply(MIX) + part
    return seed.apply(MIX)


def _share(bits: N) -> N:
    """From the top of the lower 32 bits."""
    digits = bits.astype("uint32").astype("int64") / (1 << (32 - _DIGITS))
    return digits.astype("int32").astype("float32") * 2.0**-_DIGITS


def uniform(bits: N) -> N:
    """From 0 to below 1."""
    return _share(bits / (1 << 32))


def normal(bits: N) -> N:
    """By Box and Muller's transform."""
    share = uniform(bits)
    radius = ((share.like(1) - share).apply("log") * -2).apply("sqrt")
    return radius * (_share(bits) * (2 * math.pi)).apply("cos")
