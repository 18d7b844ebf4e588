"""The best price to be had for each transform: given, measured or predicted."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..backends.toolchain import TargetInfo, installed_ir
from ..core import arguments
from ..core.errors import TunerError, warn
from ..core.hardware import Machine
from ..core.layouts import Transform
from ..cost.model import CostModel
from ..cost.regression import GUESS
from ..cost.shipped import shipped_model

TransformCost = CostModel | Callable[[Transform], float] | None
_QUICK_FIT = 200  # measurements; past these, a fit is slow and one more hardly changes it


class Timer(Protocol):
    """The part of a `Device` that times transforms."""

    @property
    def transform_seconds(self) -> Mapping[Transform, float]: ...

    @property
    def runs_at_once(self) -> int: ...

    def time_transforms(self, transforms: Sequence[Transform]) -> Mapping[Transform, str]: ...


def checked_cost(name: str, cost: TransformCost) -> TransformCost:
    if cost is not None and not isinstance(cost, CostModel):
        wanted = "a CostModel (CostModel.load(folder)) or a function from a Transform to seconds"
        arguments.function(name, cost, wanted)
    return cost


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
        timer: Timer | None = None,
        board: Machine | None = None,
    ) -> None:
        if isinstance(transform_cost, CostModel):
            transform_cost.check(info, threads, board=board)
        checked_cost("transform_cost", transform_cost)
        self._board = board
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
        known = {t: self._measured(t) for t in asked}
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
        timer, before = self._timer, len(self._timer.transform_seconds)
        due = [t for t in dict.fromkeys(transforms) if self._measured(t) is None]
        due = [t for t in due if t not in self._failed]
        while due and time.monotonic() < deadline:
            batch, due = due[: timer.runs_at_once], due[timer.runs_at_once :]
            for transform, reason in timer.time_transforms(batch).items():
                self._failed.add(transform)
                warn(f"{reason}; its predicted cost stands")
        count = len(timer.transform_seconds)
        fitted = len(self._fitted.samples.repeats) if self._fitted else 0
        if (
            count > before
            and self._model() is None
            and (count < _QUICK_FIT or count > 1.1 * fitted)
        ):
            self._fitted = None  # predictions rest on the measurements so far
            self._predicted.clear()
        return count > before

    def _measured(self, transform: Transform) -> float | None:
        if self._timer is None:
            return None
        return (
            0.0 if transform.src == transform.dst else self._timer.transform_seconds.get(transform)
        )

    def _model(self) -> CostModel | None:
        if isinstance(self._cost, CostModel):
            return self._cost
        return shipped_model(self._info, self._threads, installed_ir(), self._board)

    def _predict(self, transforms: list[Transform]) -> list[float]:
        if model := self._model():
            return model.predict(transforms, quiet=model is not self._cost)
        if self._timer and (measured := self._timer.transform_seconds):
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
