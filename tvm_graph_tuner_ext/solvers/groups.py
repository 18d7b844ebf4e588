"""Options that an edge cannot tell apart.

A convolution has many options but few input layouts, and the edges towards its input see only the
layout. Tables and linear programs are therefore indexed by groups of options.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np

_CACHED = 4096


class Groups:
    """A partition of one variable's options. Shared, so never written to."""

    def __init__(self, labels: tuple[int, ...]) -> None:
        self.labels = np.array(labels)  # the group of each option
        self.count = max(labels) + 1
        self.member = np.empty(self.count, int)  # one option of each group
        self.member[self.labels] = np.arange(len(labels))


_shared = lru_cache(_CACHED)(Groups)


def _by_key(keys: Iterable[Hashable]) -> Groups:
    seen: dict[Hashable, int] = {}
    return _shared(tuple([seen.setdefault(key, len(seen)) for key in keys]))


@lru_cache(_CACHED)
def singletons(count: int) -> Groups:
    return _by_key(range(count))


def equal_rows(matrix: np.ndarray) -> Groups:
    data = matrix.tobytes()
    width = len(data) // len(matrix)
    return _by_key([data[at : at + width] for at in range(0, len(data), width)])


@lru_cache(_CACHED)
def refine(a: Groups, b: Groups) -> Groups:
    """The coarsest groups that tell apart whatever `a` or `b` does."""
    return _by_key(zip(a.labels.tolist(), b.labels.tolist()))
