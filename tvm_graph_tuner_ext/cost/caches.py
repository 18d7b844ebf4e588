"""A CPU's caches, as the features see them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LINE_BYTES = 64
PAGE = 4096  # addresses this far apart also compete for one set of a level 1 cache
_SETS = PAGE // LINE_BYTES


class Caches(NamedTuple):
    """The caches' sizes in bytes. The defaults are for a CPU that lists none."""

    first: int = 32 << 10
    second: int = 1 << 20
    last: int = 16 << 20

    @staticmethod
    def of(sizes: Sequence[int]) -> "Caches":
        return Caches(sizes[0], sizes[1], sizes[-1]) if sizes[1:] else Caches(*sizes)

    def traffic(self, nbytes: np.ndarray, own: np.ndarray) -> list[np.ndarray]:
        """Bytes from beyond each level, and thereabouts. One thread moves `own` of them."""
        private = self.first, 1.5 * self.first, self.second / 2, self.second, 2 * self.second
        return [
            *(nbytes * beyond(2 * own, size) for size in private),
            *(nbytes * beyond(2 * nbytes, self.last * share) for share in (0.25, 0.5, 1, 2)),
        ]


def beyond(size: np.ndarray, capacity: float | np.ndarray, sharpness: int = 4) -> np.ndarray:
    """A smooth step from 0 to 1 as `size` outgrows `capacity`."""
    ratio = (size / capacity) ** sharpness
    return ratio / (1 + ratio)


def set_loads(stride: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The lines in each set of a level 1 cache, of the first few `places`, `stride` bytes apart."""
    steps = np.arange(_SETS)
    lines = steps * stride[:, None] // LINE_BYTES
    counted = (np.diff(lines, prepend=-1) > 0) & (steps < places[:, None])
    sets = lines % _SETS + _SETS * np.arange(len(stride))[:, None]
    return np.bincount(sets[counted], minlength=sets.size).reshape(sets.shape)


def evicted(loads: np.ndarray, ways: int = 8) -> np.ndarray:
    """The share of those lines that are gone when next wanted."""
    return (loads * np.clip((loads - ways + 1) / 3, 0, 1)).sum(axis=1) / loads.sum(axis=1)


def alignment(stride: np.ndarray) -> np.ndarray:
    """A stride that a large power of two divides uses only some sets."""
    return np.clip(stride & -stride, LINE_BYTES, PAGE)


def resonance(stride: np.ndarray) -> np.ndarray:
    """How far a stride is from whole pages."""
    return np.minimum(stride % PAGE, -stride % PAGE)


def power_of_two(n: np.ndarray) -> np.ndarray:
    return n & (n - 1) == 0
