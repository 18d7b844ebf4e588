"""The best price to be had for each transform: given, measured or predicted."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..backends.toolchain import TargetInfo, installed_ir
from ..core.errors import TunerError, warn
from ..core.layouts import Transform
from ..cost.model import CostModel
from ..cost.regression import GUESS
from ..cost.shipped import shipped_model
from ..devices.transforms import TransformTimer
from ..devices.worker import TrialFailed

TransformCost = CostModel | Callable[[Transform], float] | None


class Price(NamedTuple):
    seconds: float
    source: str  # "measured", "predicted" or "given"


class Pricer:
    """A callable `transform_cost` is the last word. Otherwise the timer's measurements are.

    With no model given, predictions come from the shipped profile that matches, else from a fit
    of the timer's measurements, else from a guess at the bandwidth.
    """

    def __init__(
        self,
        transform_cost: TransformCost,
        info: TargetInfo,
        threads: int,
        timer: TransformTimer | None = None,
    ) -> None:
        if isinstance(transform_cost, CostModel):
            transform_cost.check(info, threads)
        elif transform_cost is not None and not callable(transform_cost):
            raise TunerError(
                f"transform_cost is a {type(transform_cost).__name__}; give a CostModel "
                "(CostModel.load(folder)) or a function from a Transform to seconds"
            )
        self._cost, self._info, self._threads, self._timer = transform_cost, info, threads, timer
        self._given: dict[Transform, float] = {}
        self._predicted: dict[Transform, float] = {}
        self._fitted: CostModel | None = None
        self._failed: set[Transform] = set()

    def prices(self, transforms: Iterable[Transform]) -> dict[Transform, Price]:
        asked = list(dict.fromkeys(transforms))
        if callable(self._cost):
            self._given.update({t: _ask(self._cost, t) for t in asked if t not in self._given})
            return {t: Price(self._given[t], "given") for t in asked}
        known = {t: self._timer.known(t) if self._timer else None for t in asked}
        if new := [t for t in asked if known[t] is None and t not in self._predicted]:
            self._predicted.update(zip(new, self._predict(new)))
        return {
            t: Price(self._predicted[t], "predicted")
            if known_s is None
            else Price(known_s, "measured")
            for t, known_s in known.items()
        }

    def measure(self, transforms: Iterable[Transform], deadline: float) -> bool:
        """Measure, in order, those not yet measured, until `time.monotonic()` is `deadline`.

        Returns whether any price changed. A transform that fails keeps its prediction.
        """
        if self._timer is None or callable(self._cost):
            return False
        changed = False
        for transform in transforms:
            if time.monotonic() >= deadline:
                break
            if self._timer.known(transform) is None and transform not in self._failed:
                try:
                    self._timer.measure(transform)
                    changed = True
                except TrialFailed as error:
                    self._failed.add(transform)
                    warn(f"{error}; its predicted cost stands")
        if changed and self._model() is None:  # predictions rest on the measurements so far
            self._fitted = None
            self._predicted.clear()
        return changed

    def _model(self) -> CostModel | None:
        if isinstance(self._cost, CostModel):
            return self._cost
        return shipped_model(self._info, self._threads, installed_ir())

    def _predict(self, transforms: list[Transform]) -> list[float]:
        if model := self._model():
            return model.predict(transforms, quiet=model is not self._cost)
        if self._timer and (measured := self._timer.measured):
            self._fitted = self._fitted or CostModel.fit(measured, measured.values())
            return self._fitted.predict(transforms, quiet=True)
        return GUESS.predict(transforms)


def _ask(cost: Callable[[Transform], float], transform: Transform) -> float:
    answer = cost(transform)
    try:
        seconds = math.nan if isinstance(answer, str | bytes | bool) else float(answer)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds >= 0:
        raise TunerError(
            f"transform_cost gave {answer!r} for {transform}; "
            "return seconds, zero or more, or inf to forbid the transform"
        )
    return seconds
