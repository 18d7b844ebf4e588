"""The prices behind `benchmark_layout_transform`, and their records in the stock form."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ..backends.relay.logs import Record, Records, stream
from ..backends.relay.records import match
from ..backends.toolchain import TargetInfo
from ..core.errors import TunerError
from ..graph.layouts import Transform
from ..measure.choice import open_device
from ..measure.device import require_native
from ..planning.problem import LayoutProblem
from ..search.pricing import Price, Pricer, TransformCost
from ..search.refine import refine
from .answers import MeasurePair, as_pair
from .runners import RunnerTimer, task_of

LOCAL_BUDGET = 20.0  # seconds of measuring, when none is given


class TransformCosts:
    """`prices` has every transform of the problem. `records` are the stock tuner's dict."""

    def __init__(
        self, problem: LayoutProblem, target: str, info: TargetInfo, layout_records: Records
    ) -> None:
        self._problem = problem
        self._target = target
        self._info = info
        self._given = _layout_records(layout_records, target)
        self.records: dict[tuple, MeasurePair] = {r.task: as_pair(r) for r, _ in self._given}
        times = defaultdict(list)
        for record, seconds in self._given:
            times[record.task].append(seconds)
        self._recorded = {task: statistics.fmean(row) for task, row in times.items()}
        self.prices = {
            transform: Price(self._recorded[task_of(transform)], "given")
            for transform in problem.transforms
            if task_of(transform) in self._recorded
        }
        self._missing = [t for t in problem.transforms if t not in self.prices]
        self._predict: Callable[[Transform], float]
        self.notes: list[str] = []

    def seconds(self, transform: Transform) -> float:
        """The price of any transform, once `infer` or `measure` has run. Nothing is measured."""
        recorded = self._recorded.get(task_of(transform))
        return self._predict(transform) if recorded is None else recorded

    def infer(self) -> None:
        """Price the rest by their size, at the mean rate of the given records."""
        total_time = 0.0
        total_elements = 0
        for record, seconds in self._given:
            total_time += seconds
            total_elements += math.prod(record.task[1][1])
        if not total_elements:
            raise TunerError(
                "infer_layout=True needs at least one successful layout_transform record; "
                "pass layout_records, or leave infer_layout out to measure"
            )
        self._predict = lambda transform: transform.elements * (total_time / total_elements)
        for transform in self._missing:
            self._note(transform, Price(self._predict(transform), "predicted"))

    def measure(
        self,
        model: TransformCost,
        budget: float | None,
        runner: RunnerTimer | None,
        boards: str | None,
    ) -> None:
        """Measure the rest, those in or near the best plan first. With a model, only those."""
        if budget is None:
            budget = self._usual_budget(model, is_remote=bool(runner or boards))
        measures = bool(budget and self._missing)
        with open_device(boards if measures else None, self._info, None) as device:
            deadline = time.monotonic() + budget
            if measures and not runner and not device.runs_target:
                require_native(self._info)
            timer = runner or (device if measures else None)
            setting = self._info, device.threads, timer, device.board
            pricer = _AfterRecords(self.prices, model, *setting)
            if budget and (model is not None or budget < math.inf):
                refine(self._problem, pricer, deadline)
            if model is None:
                pricer.measure(self._missing, deadline)
        self._predict = lambda transform: pricer.prices([transform])[transform].seconds
        self.notes = pricer.notes(self._missing)
        for transform, price in pricer.prices(self._missing).items():
            self.prices[transform] = price
            if runner and transform in runner.transform_seconds:
                self.records[task_of(transform)] = runner.pairs[transform]
            elif model is not None or price.source == "measured":
                self._note(transform, price)

    def _usual_budget(self, model: TransformCost, is_remote: bool) -> float:
        if model is not None:
            return 0
        if is_remote:
            return math.inf
        return 0 if self._info.kind == "cuda" and not self._info.native else LOCAL_BUDGET

    def _note(self, transform: Transform, price: Price) -> None:
        # The stock tuner marks what it did not measure with times of -1.
        times = (price.seconds, time.time()) if price.source == "measured" else (-1, -1)
        record = Record(self._target, task_of(transform), None, ((price.seconds,), 0, *times))
        self.prices[transform] = price
        self.records[record.task] = as_pair(record)


class _AfterRecords(Pricer):
    """Prices and measures only what the records leave open."""

    def __init__(self, recorded: dict[Transform, Price], *args: Any) -> None:
        super().__init__(*args)
        self._recorded = dict(recorded)

    def prices(self, transforms: Iterable[Transform]) -> dict[Transform, Price]:
        asked = list(transforms)
        rest = super().prices(t for t in asked if t not in self._recorded)
        return {t: rest.get(t) or self._recorded[t] for t in asked}

    def measure(self, transforms: Iterable[Transform], deadline: float) -> bool:
        return super().measure((t for t in transforms if t not in self._recorded), deadline)


def _layout_records(records: Records, target: str) -> list[tuple[Record, float]]:
    """The successful ones with their seconds: for each transform, those of the nearest target."""
    found = []
    nearest = dict[tuple, int]()
    for record in stream(records):
        level = match(record.target, target)
        if record.task[:1] != ("layout_transform",) or level is None or record.result[1] != 0:
            continue
        with suppress(TypeError, ValueError, IndexError):
            seconds = statistics.fmean(record.result[0])
            if 0 <= seconds < math.inf and math.prod(record.task[1][1]) > 0:
                found.append((level, record, seconds))
                nearest[record.task] = min(level, nearest.get(record.task, level))
    return [(record, seconds) for level, record, seconds in found if level == nearest[record.task]]
