"""Measuring layout transforms on this machine."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.errors import TunerError
from ..core.hardware import resolve_threads, this_machine
from ..core.layouts import Transform, transform_list
from .store import Store
from .timing import check_and_time
from .worker import TrialFailed, Worker


def measure_transforms(
    transforms: Iterable[Transform], target: Any = None, *, threads: int | None = None
) -> list[float]:
    """Seconds for each transform. Results are stored, and taken from the store when there."""
    transforms = transform_list(transforms)
    info, threads = load_toolchain().target(target), resolve_threads(threads)
    require_native(info)
    with Worker(threads) as worker:
        timer = TransformTimer(info, threads, worker)
        return [timer.measure(transform) for transform in transforms]


def require_native(info: TargetInfo) -> None:
    if not info.native:
        raise TunerError(
            f"this machine ({this_machine()}) cannot run code for {info}; measure on the device "
            "with `tvm-graph-tuner profile`, through --tracker or --export"
        )


def trial_seconds(transform: Transform) -> float:
    """How long compiling, checking and timing may take before the trial counts as hung."""
    return 60 + transform.nbytes / 2e6


class TransformTimer:
    """Times transforms in a worker, and keeps each result in the store."""

    def __init__(self, info: TargetInfo, threads: int, worker: Worker) -> None:
        self.info, self.worker = info, worker
        self._store = Store(info, threads, "transforms", load_toolchain().transform_version)
        self.measured: dict[Transform, float] = {}
        for entry in self._store.entries():
            with suppress(KeyError, TypeError, ValueError):
                if 0 < entry["seconds"] < math.inf:
                    self.measured[Transform(*entry["transform"])] = entry["seconds"]

    def known(self, transform: Transform) -> float | None:
        return 0.0 if transform.src == transform.dst else self.measured.get(transform)

    def measure(self, transform: Transform) -> float:
        """The stored time, or else a new one. Raises TrialFailed."""
        seconds = self.known(transform)
        if seconds is None:
            seconds = self.measured[transform] = self._time(transform)
            self._store.append({"transform": astuple(transform), "seconds": seconds})
        return seconds

    def _time(self, transform: Transform) -> float:
        require_native(self.info)
        call = f"{__name__}:_trial", astuple(transform), astuple(self.info)
        try:
            return min(self.worker.call(*call, timeout=trial_seconds(transform)))
        except TrialFailed as error:
            raise TrialFailed(f"cannot measure {transform}: {error}", error.timed_out) from error


def _trial(fields: list[Any], target: list[Any]) -> list[float]:
    toolchain, transform, info = load_toolchain(), Transform(*fields), TargetInfo(*target)
    module = toolchain.compile_transform(transform, info)
    return check_and_time(module, "transform", transform, toolchain.device(info), toolchain.tensor)
