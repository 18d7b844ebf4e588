"""The best price to be had for each transform: given, measured or predicted."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from ..backends.toolchain import TargetInfo, installed_ir
from ..core import arguments
from ..core.errors import TunerError, counted, warn
from ..core.hardware import Machine
from ..core.targets import kind_of
from ..cost.model import CostModel
from ..cost.scaling import ScaledModel
from ..cost.shipped import relatives, shipped_model
from ..cost.stated import StatedBandwidth
from ..graph.layouts import Transform

TransformCost = CostModel | Callable[[Transform], float] | None
# Quantiles of size at which to scale another CPU's profile. There may be time for only the first.
PROBES = 0.5, 0.95, 0.05, 0.75, 0.25, 0.85
_ENOUGH = 200  # measurements, from which a fit of them alone is better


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

    With no model given, predictions come from the shipped profile that matches, else from the
    nearest ones, scaled by the timer's measurements, or from a fit of those once they are many.
    For a GPU, a stated bandwidth stands in for those.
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
            _refuse_for_gpu(transform_cost, info)
            transform_cost.check(info, threads, board=board)
            transform_cost = transform_cost.under(installed_ir())
        checked_cost("transform_cost", transform_cost)
        self._board = board
        self._cost = transform_cost
        self._info = info
        self._threads = threads
        self._timer = timer
        self._given: dict[Transform, float] = {}
        self._predicted: dict[Transform, float] = {}
        self._stand_in: Callable[[list[Transform]], list[float]] | None = None  # for a profile
        self._stale_at = 0.0  # measurements, at which it is made again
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
        timer = self._timer
        before = len(self._timer.transform_seconds)
        due = [t for t in dict.fromkeys(transforms) if self._measured(t) is None]
        due = [t for t in due if t not in self._failed]
        while due and time.monotonic() < deadline:
            batch = due[: timer.runs_at_once]
            due = due[timer.runs_at_once :]
            for transform, reason in timer.time_transforms(batch).items():
                self._failed.add(transform)
                warn(f"{reason}; its predicted cost stands")
        count = len(timer.transform_seconds)
        if self._stand_in and count >= self._stale_at:
            self._stand_in = None
            self._predicted.clear()
        return count > before

    def calibrate(self, transforms: Iterable[Transform], deadline: float) -> None:
        """If the only profile is another CPU's, measure a few of these, of all sizes."""
        if self._timer is None or self._cost is not None or self._model():
            return
        by_size = sorted(set(transforms), key=lambda t: (t.nbytes, t))
        if by_size and len(self._timer.transform_seconds) < len(PROBES):
            self.measure((by_size[int(share * len(by_size))] for share in PROBES), deadline)

    def notes(self, used: Iterable[Transform]) -> list[str]:
        """What a plan with these transforms should say of its prices."""
        if self._info.kind != "cuda" or self._cost is not None or self._model():
            return []
        measured = self._timer.transform_seconds if self._timer else {}
        used = set(used)
        if len(measured) >= _ENOUGH or (used and used <= measured.keys()):
            return []
        scaled = f", scaled by {counted(len(measured), 'measurement')}" if measured else ""
        return [
            f"there is no profile of this GPU, so transforms are priced from {StatedBandwidth()}"
            f"{scaled}; `tvm-graph-tuner profile` makes one"
        ]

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
        self._stand_in = self._stand_in or self._new_stand_in()
        return self._stand_in(transforms)

    def _new_stand_in(self) -> Callable[[list[Transform]], list[float]]:
        measured = self._timer.transform_seconds if self._timer else {}
        if len(measured) >= _ENOUGH:
            self._stale_at = 1.1 * len(measured)  # a fit is slow, and one more hardly changes it
            return partial(CostModel.fit(measured, measured.values()).predict, quiet=True)
        self._stale_at = len(measured) + 1
        if self._info.kind == "cuda":
            return ScaledModel(StatedBandwidth().predict, measured).predict
        others = relatives(self._info, self._threads, installed_ir(), self._board)
        return ScaledModel(others.predict, measured).predict


def _refuse_for_gpu(model: CostModel, info: TargetInfo) -> None:
    if info.kind == "cuda" and model.setup and kind_of(model.setup.target) != "cuda":
        raise TunerError(
            f"the cost model is of a CPU [{model.setup}], and says nothing of {info}; give a "
            "profile of the GPU, or none"
        )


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
