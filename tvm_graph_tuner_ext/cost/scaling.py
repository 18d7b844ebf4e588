"""Another machine's cost model, scaled by a few measurements on this one."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..graph.layouts import Transform
from .model import CostModel
from .stated import StatedBandwidth

_NOISE = 0.15  # of one measurement's logarithm, about what like transforms share


class ScaledModel:
    """The logarithm of measured over predicted time is its mean plus a Gaussian process.

    So one measurement scales every price alike, and more tell apart the cost of a call, the caches
    and the kinds of transform.
    """

    def __init__(
        self, model: CostModel | StatedBandwidth, measured: Mapping[Transform, float]
    ) -> None:
        seen = list(measured)
        predicted = np.array(model.predict(seen, quiet=True))
        logs = np.log([measured[t] for t in seen] / predicted)
        self._model = model
        self._seen = _traits(seen, predicted)
        self._mean = float(np.median(logs)) if seen else 0.0
        covariance = _covariance(self._seen, self._seen) + _NOISE**2 * np.eye(len(seen))
        self._weights = np.linalg.solve(covariance, logs - self._mean)

    def predict(self, transforms: Sequence[Transform]) -> list[float]:
        predicted = np.array(self._model.predict(transforms, quiet=True))
        local = _covariance(_traits(transforms, predicted), self._seen) @ self._weights
        return (predicted * np.exp(self._mean + local)).tolist()


def _traits(transforms: Sequence[Transform], seconds: np.ndarray) -> np.ndarray:
    """Rows of the size, the time for a byte and the element's width, in units of likeness."""
    nbytes, elements = (
        np.array([getattr(t, n) for t in transforms]) for n in ("nbytes", "elements")
    )
    columns = nbytes, seconds.clip(1e-15) / nbytes, nbytes / elements
    return np.log(np.array(columns, float)) / np.array([[2.0], [1.5], [1.0]])


def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    size, pace, width = (np.exp(-0.5 * (x[:, None] - y) ** 2) for x, y in zip(a, b))
    return 0.3**2 * size + 0.2**2 * pace * (1 + size * width)
