"""The cost models of other machines, blended and scaled by a few measurements on this one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..graph.layouts import Transform
from .features import Platform
from .regression import Regression

# Standard deviations of a time's logarithm. `benchmarks.cost_scaling` scores them.
_NOISE = 0.15  # of one measurement, apart from what like transforms share
_SCALE = 3.0  # of what all transforms share, which is as good as unknown
_BY_SIZE = 0.1
_BY_PACE = 0.1
_ALONE = 2.5  # times the last two, where no second machine shows how machines differ


class Relatives(NamedTuple):
    """The fits of CPUs like ours, each asked about our caches and vectors."""

    regressions: Sequence[Regression]
    platform: Platform

    def predict(self, transforms: Sequence[Transform]) -> list[np.ndarray]:
        """A row of seconds from each."""
        work = self.platform.explain(transforms)
        return [regression.seconds(work) for regression in self.regressions]


class _Guess(NamedTuple):
    """What is known of some transforms before any is measured. Each field holds logarithms."""

    mean: np.ndarray
    deviations: np.ndarray  # from the mean, in a row for each machine, less its overall speed
    size: np.ndarray
    width: np.ndarray  # of an element


class ScaledModel:
    """The logarithm of a time is the other machines' mean, plus a Gaussian process.

    One measurement scales every price about alike. More tell which of the machines this one
    resembles, and tell apart the cost of a call, the caches and the kinds of transform.
    `predict` gives seconds, in one row or in a row for each machine.
    """

    def __init__(
        self,
        predict: Callable[[Sequence[Transform]], ArrayLike],
        measured: Mapping[Transform, float],
    ) -> None:
        self._predict = predict
        self._seen: _Guess | None = None
        if not measured:
            return
        logs = self._logs(list(measured))
        self._speeds = (logs - logs.mean(axis=0)).mean(axis=1, keepdims=True)
        self._seen = seen = self._guess(list(measured), logs)
        covariance = _covariance(seen, seen) + _NOISE**2 * np.eye(len(measured))
        self._weights = np.linalg.solve(covariance, np.log(list(measured.values())) - seen.mean)

    def predict(self, transforms: Sequence[Transform]) -> list[float]:
        if not transforms:
            return []
        logs = self._logs(transforms)
        estimates = logs.mean(axis=0)
        if self._seen is not None:
            estimates += _covariance(self._guess(transforms, logs), self._seen) @ self._weights
        return [
            0.0 if t.src == t.dst else s for t, s in zip(transforms, np.exp(estimates).tolist())
        ]

    def _logs(self, transforms: Sequence[Transform]) -> np.ndarray:
        return np.log(np.atleast_2d(self._predict(transforms)).clip(1e-15))

    def _guess(self, transforms: Sequence[Transform], logs: np.ndarray) -> _Guess:
        mean = logs.mean(axis=0)
        size, width = np.log([(t.nbytes, t.item_size) for t in transforms]).T
        return _Guess(mean, logs - mean - self._speeds, size, width)


def _covariance(a: _Guess, b: _Guess) -> np.ndarray:
    def likeness(x: np.ndarray, y: np.ndarray, reach: float) -> np.ndarray:
        return np.exp(-0.5 * ((x[:, None] - y) / reach) ** 2)

    size = likeness(a.size, b.size, 3)
    pace = likeness(a.mean - a.size, b.mean - b.size, 1.5)  # the time for a byte
    width = likeness(a.width, b.width, 1)
    smooth = _BY_SIZE**2 * size + _BY_PACE**2 * pace * (1 + size * width)
    machines = len(a.deviations)
    if machines == 1:
        return _SCALE**2 + _ALONE**2 * smooth
    return _SCALE**2 + smooth + a.deviations.T @ b.deviations / machines
