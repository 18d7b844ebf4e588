"""Bytes over bandwidth, corrected by boosted trees, and how well that does on unseen shapes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..planning.layouts import Transform
from .features import features

_FEWEST_FOR_TREES = 8
_FOLDS = 5
_ROUNDS = 300
_PARAMETERS = {
    "objective": "reg:pseudohubererror",  # a timing disturbed by other work should not pull far
    "huber_slope": 0.3,
    "eta": 0.06,
    "max_depth": 6,
    "min_child_weight": 1,
    "subsample": 0.8,
    "colsample_bynode": 0.4,
    "max_bin": 64,
    "base_score": 0,
    "seed": 0,
    "nthread": 1,  # idle OpenMP threads spin, which would spoil the timings that follow
    "verbosity": 0,
}


class Baseline(NamedTuple):
    """The defaults are a guess, for when nothing has been measured."""

    overhead: float = 1e-7  # seconds for a call or a launch
    bandwidth: float = 1e10  # bytes of the tensor per second

    def predict(self, transforms: Sequence[Transform]) -> np.ndarray:
        return self.overhead + np.array([t.nbytes for t in transforms], float) / self.bandwidth

    @staticmethod
    def fit(transforms: Sequence[Transform], seconds: np.ndarray) -> "Baseline":
        nbytes = np.array([t.nbytes for t in transforms], float)
        # The overhead, as the bytes that could be moved meanwhile. A few samples cannot tell it.
        extra = 2.0 ** (np.arange(4, 28) if len(seconds) >= _FEWEST_FOR_TREES else np.array([10]))
        rates = np.log((nbytes + extra[:, None]) / seconds)
        centres = np.median(rates, axis=1)
        best = np.abs(rates - centres[:, None]).mean(axis=1).argmin()
        bandwidth = float(np.exp(centres[best]))
        return Baseline(float(extra[best]) / bandwidth, bandwidth)


@dataclass(frozen=True)
class Regression:
    baseline: Baseline
    trees: Any  # an xgboost Booster for log(seconds / baseline), or None
    caches: tuple[int, ...]

    def predict(self, transforms: Sequence[Transform]) -> np.ndarray:
        seconds = self.baseline.predict(transforms)
        if self.trees is not None and transforms:
            seconds *= np.exp(self.trees.inplace_predict(features(transforms, self.caches)))
        return seconds

    @staticmethod
    def fit(timings: dict[Transform, float], caches: tuple[int, ...]) -> "Regression":
        transforms, seconds = list(timings), np.array(list(timings.values()))
        baseline = Baseline.fit(transforms, seconds)
        if len(timings) < _FEWEST_FOR_TREES:
            return Regression(baseline, None, caches)
        import xgboost

        residual = np.log(seconds / baseline.predict(transforms))
        data = xgboost.DMatrix(features(transforms, caches), residual, nthread=1)
        return Regression(baseline, xgboost.train(_PARAMETERS, data, _ROUNDS), caches)


def read_trees(text: str) -> Any:
    import xgboost

    return xgboost.Booster({"nthread": 1}, model_file=bytearray(text.encode()))


class HeldOutError(NamedTuple):
    """Relative errors, each from a fit that had seen no transform of that shape."""

    median: float
    p90: float
    stock_median: float  # of the stock tuner's formula: elements times one constant
    stock_p90: float

    def __str__(self) -> str:
        return (
            f"median {self.median:.1%}, 90th percentile {self.p90:.1%} "
            f"(stock formula: {self.stock_median:.1%}, {self.stock_p90:.1%})"
        )


def cross_validate(timings: dict[Transform, float], caches: tuple[int, ...]) -> HeldOutError | None:
    """None if there is only one shape, so that none can be held out."""
    shapes = sorted({t.shape for t in timings}, key=lambda shape: zlib.crc32(repr(shape).encode()))
    if len(shapes) < 2:
        return None
    ours, stock = [], []
    for fold in range(min(_FOLDS, len(shapes))):
        unseen = set(shapes[fold::_FOLDS])
        seen = {t: seconds for t, seconds in timings.items() if t.shape not in unseen}
        asked = [t for t in timings if t.shape in unseen]
        per_element = sum(seen.values()) / sum(t.elements for t in seen)
        for t, predicted in zip(asked, Regression.fit(seen, caches).predict(asked)):
            ours.append(abs(predicted / timings[t] - 1))
            stock.append(abs(per_element * t.elements / timings[t] - 1))
    return HeldOutError(*np.percentile([ours, stock], [50, 90], axis=1).T.ravel().tolist())
