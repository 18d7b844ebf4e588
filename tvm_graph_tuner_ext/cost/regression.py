"""Bytes over bandwidths, corrected by boosted trees, and how well that does on unseen shapes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.layouts import Transform
from .access import Access
from .features import amounts, features
from .gpu_features import Gpu

Hardware = tuple[int, ...] | Gpu  # a CPU is described by its caches

_FEW = 8  # samples; fewer are given one bandwidth and no trees
_PULL = 0.3  # of the one-bandwidth fit on each rate, where a sample pulls with about 2
_FLOOR = 0.02  # the share of that fit which is kept, so that nothing is ever free
_FOLDS = 10
_ROUNDS = 300
_PARAMETERS = {
    "objective": "reg:pseudohubererror",  # a timing disturbed by other work should not pull far
    "huber_slope": 0.2,
    "eta": 0.04,
    "max_depth": 6,
    "subsample": 0.8,
    "colsample_bynode": 0.3,
    "max_bin": 64,
    "base_score": 0,
    "seed": 0,
    "nthread": 1,  # idle OpenMP threads spin, which would spoil the timings that follow
    "verbosity": 0,
}


@dataclass(frozen=True)
class Regression:
    rates: tuple[float, ...]  # the baseline: seconds for a unit of each of the first `amounts`
    trees: Any = None  # an xgboost Booster for log(seconds / baseline)
    hardware: Hardware = ()

    def predict(self, transforms: Sequence[Transform]) -> list[float]:
        if not transforms:
            return []
        work, columns = _explain(transforms, self.hardware)
        seconds = work[:, : len(self.rates)] @ self.rates
        if self.trees is not None:
            seconds *= np.exp(self.trees.inplace_predict(columns))
        return [0.0 if t.src == t.dst else s for t, s in zip(transforms, seconds.tolist())]

    @staticmethod
    def fit(timings: dict[Transform, float], hardware: Hardware) -> "Regression":
        work, columns = _explain(list(timings), hardware)
        seconds = np.array(list(timings.values()))
        rates = _one_bandwidth(work[:, 1], seconds)
        if len(timings) < _FEW:
            return Regression(tuple(rates.tolist()), None, hardware)
        import xgboost

        rates = _all_rates(work, seconds, rates)
        data = xgboost.DMatrix(columns, np.log(seconds / (work @ rates)), nthread=1)
        trees = xgboost.train(_PARAMETERS, data, min(_ROUNDS, 2 * len(timings)))
        return Regression(tuple(rates.tolist()), trees, hardware)


# For when nothing has been measured: 0.1 microseconds for a call, and 10 GB/s.
GUESS = Regression((1e-7, 1e-10))


def _explain(transforms: Sequence[Transform], hardware: Hardware) -> tuple[np.ndarray, np.ndarray]:
    """The amounts of work, and the columns for the trees."""
    if isinstance(hardware, Gpu):
        return hardware.explain(transforms)
    access = Access(transforms, hardware)
    return amounts(access), features(access)


def _one_bandwidth(nbytes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Seconds per call and per byte."""
    # The call, as the bytes that could be moved meanwhile. A few samples cannot tell it.
    call = 2.0 ** (np.arange(4, 28) if len(seconds) >= _FEW else np.array([10]))
    logs = np.log(seconds / (nbytes + call[:, None]))
    centres = np.median(logs, axis=1)
    best = np.abs(logs - centres[:, None]).mean(axis=1).argmin()
    return np.exp(centres[best]) * np.array([call[best], 1])


def _all_rates(work: np.ndarray, seconds: np.ndarray, simple: np.ndarray) -> np.ndarray:
    """Non-negative rates with little relative error, near `simple` where samples are scarce."""
    from scipy.optimize import nnls

    prior = np.pad(simple, (0, work.shape[1] - len(simple)))
    floor = _FLOOR * prior
    scale = (work / seconds[:, None]).max(axis=0).clip(1e-9)
    pull = _PULL * np.eye(len(prior))
    weights = 1 / seconds
    for _ in range(6):  # reweighted, so that the fit approaches least absolute log error
        matrix = np.vstack([work * weights[:, None] / scale, pull])
        wanted = np.concatenate([(seconds - work @ floor) * weights, pull @ (prior * scale)])
        rates = floor + nnls(matrix, wanted, maxiter=50 * len(prior))[0] / scale
        fitted = work @ rates
        weights = (seconds * fitted * np.abs(np.log(fitted / seconds)).clip(0.2)) ** -0.5
    return rates


def read_trees(text: str) -> Any:
    import xgboost

    return xgboost.Booster({"nthread": 1}, model_file=bytearray(text.encode()))


class Predictions(NamedTuple):
    ours: float
    stock: float


class HeldOutError(NamedTuple):
    """Relative errors, each from a fit that had seen no transform of that shape."""

    median: float
    p90: float
    stock_median: float  # of the stock tuner's formula: elements times one constant
    stock_p90: float

    @staticmethod
    def of(
        held_out: dict[Transform, Predictions], timings: dict[Transform, float]
    ) -> "HeldOutError":
        errors = np.abs(np.array([np.divide(pair, timings[t]) for t, pair in held_out.items()]) - 1)
        return HeldOutError(*np.percentile(errors, [50, 90], axis=0).T.ravel().tolist())

    def __str__(self) -> str:
        return (
            f"median {self.median:.1%}, 90th percentile {self.p90:.1%} "
            f"(stock formula: {self.stock_median:.1%}, {self.stock_p90:.1%})"
        )


def cross_validate(
    timings: dict[Transform, float], hardware: Hardware
) -> dict[Transform, Predictions]:
    """Empty if there is only one shape, so that none can be held out."""
    shapes = sorted({t.shape for t in timings}, key=lambda shape: zlib.crc32(repr(shape).encode()))
    if len(shapes) < 2:
        return {}
    held_out = {}
    for fold in range(min(_FOLDS, len(shapes))):
        unseen = set(shapes[fold::_FOLDS])
        seen = {t: seconds for t, seconds in timings.items() if t.shape not in unseen}
        asked = [t for t in timings if t.shape in unseen]
        per_element = sum(seen.values()) / sum(t.elements for t in seen)
        for t, predicted in zip(asked, Regression.fit(seen, hardware).predict(asked)):
            held_out[t] = Predictions(predicted, per_element * t.elements)
    return held_out
