"""Amounts of work at fitted rates, corrected by boosted trees; and the error on unseen shapes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.layouts import Transform
from .features import Platform
from .gpu_features import Gpu
from .trees import Trees
from .work import ALONE, TransformWork

Hardware = Platform | Gpu

_FEW = 8  # samples; fewer are given one bandwidth and no trees
_PULL = 0.3  # of the one-bandwidth fit on each rate, where a sample pulls with about 2
_FLOOR = 0.02  # the share of that fit which is kept, so that nothing is ever free
_SCARCE = 40  # samples, at which every rate is held back at least as much as that of the bytes
_NOISE = 0.05  # errors under this are weighed by their square
_FOLDS = 10
_ROUNDS = 300
_PARAMETERS = {
    "objective": "reg:pseudohubererror",  # a timing disturbed by other work should not pull far
    "min_child_weight": 0.2,
    "eta": 0.04,
    "max_depth": 6,
    "subsample": 0.8,
    "colsample_bynode": 0.3,
    "max_bin": 64,
    "seed": 0,
}


@dataclass(frozen=True)
class Regression:
    rates: tuple[float, ...]  # the baseline: seconds for a unit of each of the first `amounts`
    trees: Trees | None = None  # for log(seconds / baseline)
    hardware: Hardware = Platform()

    def predict(self, transforms: Sequence[Transform]) -> list[float]:
        if not transforms:
            return []
        seconds = self.seconds(_explain(transforms, self.hardware))
        return [0.0 if t.src == t.dst else s for t, s in zip(transforms, seconds.tolist())]

    def seconds(self, work: TransformWork) -> np.ndarray:
        baseline, columns = _baseline(work, np.array(self.rates))
        return baseline * np.exp(self.trees.predict(columns)) if self.trees else baseline

    @staticmethod
    def fit(timings: dict[Transform, float], hardware: Hardware) -> "Regression":
        return _fit(_explain(list(timings), hardware), np.array(list(timings.values())), hardware)


def _explain(transforms: Sequence[Transform], hardware: Hardware) -> TransformWork:
    if isinstance(hardware, Gpu):
        amounts, columns = hardware.explain(transforms)
        return TransformWork(amounts, np.full(amounts.shape[1], ALONE), columns)
    return hardware.explain(transforms)


def _fit(work: TransformWork, seconds: np.ndarray, hardware: Hardware) -> Regression:
    rates = _one_bandwidth(work.amounts[:, 1], seconds)
    if len(seconds) < _FEW:
        return Regression(tuple(rates.tolist()), None, hardware)
    rates = _all_rates(work, seconds, rates)
    baseline, columns = _baseline(work, rates)
    left = np.log(seconds / baseline)
    parameters = _PARAMETERS | {"huber_slope": max(float(np.median(abs(left))), _NOISE)}
    trees = Trees.grow(columns, left, min(_ROUNDS, 2 * len(seconds)), parameters)
    return Regression(tuple(rates.tolist()), trees, hardware)


def _baseline(work: TransformWork, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The baseline's seconds, and the trees' columns, which include its parts."""
    alone, core, memory = work.times(rates)
    # The slower of the core and the memory hides much of the other.
    seconds = alone + np.hypot(core, memory)
    nbytes = work.amounts[:, 1]
    parts = np.array(
        [core / nbytes, memory / nbytes, memory / seconds, alone / seconds], np.float32
    )
    return seconds, np.column_stack([work.columns, *parts])


def _one_bandwidth(nbytes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Seconds per call and per byte."""
    # The call, as the bytes that could be moved meanwhile. A few samples cannot tell it.
    call = 2.0 ** (np.arange(4, 28) if len(seconds) >= _FEW else np.array([10]))
    logs = np.log(seconds / (nbytes + call[:, None]))
    centres = np.median(logs, axis=1)
    best = np.abs(logs - centres[:, None]).mean(axis=1).argmin()
    return np.exp(centres[best]) * np.array([call[best], 1])


def _all_rates(work: TransformWork, seconds: np.ndarray, simple: np.ndarray) -> np.ndarray:
    """Non-negative rates with little relative error, near `simple` where samples are scarce."""
    from scipy.optimize import nnls

    prior = np.pad(simple, (0, len(work.units) - len(simple)))
    floor = _FLOOR * prior
    scale = (work.amounts / seconds[:, None]).max(axis=0).clip(1e-9)
    # An amount that the samples barely have must not get a vast rate from their noise.
    least = np.median(work.amounts[:, 1] / seconds) * _SCARCE / len(seconds)
    scale = np.where(work.units == ALONE, scale, np.maximum(scale, least))
    pull = _PULL * np.eye(len(prior))

    def solve(slopes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        matrix = np.vstack([slopes * weights[:, None] / scale, pull])
        wanted = np.concatenate([(seconds - slopes @ floor) * weights, pull @ (prior * scale)])
        return floor + nnls(matrix, wanted, maxiter=50 * len(prior))[0] / scale

    rates = solve(work.amounts, 1 / seconds)
    for _ in range(8):  # damped Gauss-Newton steps, weighted to approach least absolute log error
        alone, core, memory = work.times(rates)
        both = np.hypot(core, memory)
        # A unit that is hidden keeps a slope, or its rates could never grow.
        shares = (np.array([core, memory]) / both.clip(1e-30)).clip(0.1)
        slopes = work.amounts * np.array([np.ones(len(both)), *shares])[work.units].T
        fitted = alone + both
        weights = (seconds * fitted * np.abs(np.log(fitted / seconds)).clip(_NOISE)) ** -0.5
        rates = 0.3 * rates + 0.7 * solve(slopes, weights)
    return rates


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
    transforms = list(timings)
    seconds = np.array(list(timings.values()))
    fold_of = {shape: index % _FOLDS for index, shape in enumerate(shapes)}
    folds, elements = np.array([(fold_of[t.shape], t.elements) for t in transforms]).T
    work, ours, stock = _explain(transforms, hardware), *np.zeros((2, len(seconds)))
    for fold in np.unique(folds):
        asked = folds == fold
        seen = folds != fold
        ours[asked] = _fit(work.rows(seen), seconds[seen], hardware).seconds(work.rows(asked))
        stock[asked] = elements[asked] * seconds[seen].sum() / elements[seen].sum()
    return dict(zip(transforms, map(Predictions, ours.tolist(), stock.tolist())))
