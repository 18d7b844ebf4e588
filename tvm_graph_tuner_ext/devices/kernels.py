"""Timing kernels as they run in a model: with their epilogue, and weights out of the cache."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from ..backends.backend import load_backend
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.configs import Config, Kernel
from ..core.hardware import this_machine, usable_cores
from ..core.workloads import Task
from ..kernels import space
from .store import Store
from .worker import TrialFailed, Worker

_MB = 1 << 20
_TIMED_SECONDS, _WARM_SECONDS = 0.02, 0.008
_MOST_WORKERS = 4  # each takes some 400 MB


def last_cache_bytes() -> int:
    return min(max(this_machine().caches, default=32 * _MB), 64 * _MB)


class KernelTimer:
    """Times kernels in workers and keeps each result in the store.

    `cold` says that the model's weights are too many to stay in the last cache between runs.
    """

    def __init__(self, info: TargetInfo, threads: int, worker: Worker, cold: bool) -> None:
        self._info, self._cold = info, cold
        extras = min(usable_cores(), _MOST_WORKERS) - 1
        self._workers = [worker, *(Worker(threads) for _ in range(extras))]
        self._homes: dict[Kernel, Worker] = {}  # the worker that holds a kernel's code
        self._store = Store(info, threads, "kernels", space.VERSION)
        # Every timing of each config; inf for one that failed.
        self.results: dict[Task, dict[Config, list[float]]] = defaultdict(dict)
        self.spent: dict[Task, float] = defaultdict(float)  # on trials, in earlier runs too
        for entry in self._store.entries():
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                if entry["cold"] == cold or not Task.from_json(entry["task"]).workload.has_weight:
                    self._note(entry)

    @property
    def width(self) -> int:
        """The kernels that one call of `measure` compiles side by side."""
        return len(self._workers)

    def close(self) -> None:
        for worker in self._workers[1:]:
            worker.close()

    def measure(self, kernels: Sequence[Kernel], deadline: float) -> None:
        """Compile kernels at once, then time each alone. One cut at `deadline` is not blamed."""
        workers = self._workers if kernels[1:] else [self._homes.get(kernels[0], self._workers[0])]
        self._homes.update(zip(kernels, workers))
        started = time.monotonic()
        with ThreadPoolExecutor(self.width) as pool:
            errors = list(pool.map(partial(self._call, "_compile", deadline), kernels, workers))
        compiling = (time.monotonic() - started) / len(kernels)
        for kernel, worker, error in zip(kernels, workers, errors):
            started = time.monotonic()
            result = error or self._call("_trial", deadline, kernel, worker)
            entry: dict[str, Any] = {"task": kernel.task.to_json(), "cold": self._cold}
            entry.update(config=kernel.config.to_json(), seconds=result)
            if isinstance(result, TrialFailed):
                if result.timed_out and time.monotonic() >= deadline:
                    continue
                entry.update(seconds=None, error=str(result))
            entry["spent"] = compiling + time.monotonic() - started
            self._store.append(entry)
            self._note(entry)

    def _call(self, function: str, deadline: float, kernel: Kernel, worker: Worker) -> Any:
        """The result of a function of this module in the worker, or else its TrialFailed."""
        worker.start()
        allowed = min(20 + kernel.task.workload.flops / 1e8, deadline - time.monotonic())
        request = kernel.task.to_json(), kernel.config.to_json(), astuple(self._info), self._cold
        try:
            return worker.call(f"{__name__}:{function}", *request, timeout=allowed)
        except TrialFailed as error:
            return error

    def _note(self, entry: dict[str, Any]) -> None:
        task, config = Task.from_json(entry["task"]), Config.from_json(entry["config"])
        seconds, spent = float(entry["seconds"] or math.inf), float(entry["spent"])
        self.results[task].setdefault(config, []).append(seconds if seconds > 0 else math.inf)
        self.spent[task] += spent


@lru_cache(maxsize=128)  # finalists are timed again
def _compiled(kernel: Kernel, info: TargetInfo) -> tuple[Any, Any]:
    module, types = load_backend().compile_kernel(kernel, info)
    return (module, module["main"]), types


@cache
def _sweep_buffer(cold: bool) -> np.ndarray:
    return np.ones(3 * last_cache_bytes() // 2 if cold else 4 * _MB, np.uint8)


def _compile(task: dict[str, Any], config: dict[str, Any], target: list[Any], _: bool) -> None:
    _compiled(Kernel(Task.from_json(task), Config.from_json(config)), TargetInfo(*target))


def _trial(task: dict[str, Any], config: dict[str, Any], target: list[Any], cold: bool) -> float:
    kernel = Kernel(Task.from_json(task), Config.from_json(config))
    (_, function), types = _compiled(kernel, TargetInfo(*target))
    try:
        return _timed(function, types, kernel.task.workload.has_weight, cold)
    finally:
        _settle()


def _settle() -> None:
    """Wait until TVM's threads stop spinning, or they would slow the next worker's trial."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


def _timed(function: Any, types: Any, has_weight: bool, cold: bool) -> float:
    tensor = load_toolchain().tensor
    arrays = [np.ones(shape, dtype) for shape, dtype in types]
    warm = [tensor(array) for array in arrays]
    function(*warm)
    # A call from Python costs about as much as a small kernel, and a model does not pay it.
    overhead = _call_overhead(len(warm))
    runs = min(max(round(_TIMED_SECONDS / _time(function, warm)), 3), 15)
    if not has_weight:
        _warm_up(function, warm)
        return _net([_time(function, warm) for _ in range(runs)], overhead)
    count = min(runs, 16 * _MB // arrays[1].nbytes + 1)
    copies = [[warm[0], tensor(arrays[1]), *warm[2:]] for _ in range(count)]
    times: list[float] = []
    while len(times) < runs:
        _sweep_buffer(cold)[::64].max()  # pushes the copies out of the caches
        _warm_up(function, warm)
        times += [_time(function, arguments) for arguments in copies]
    return _net(times, overhead)


def _warm_up(function: Any, arguments: list[Any]) -> None:
    """Bring the activations back. Cores that were idle take some milliseconds to reach speed."""
    until = time.perf_counter() + _WARM_SECONDS
    while time.perf_counter() < until:
        function(*arguments)


def _net(times: list[float], overhead: float) -> float:
    return max(statistics.median(times) - overhead, 0.1 * min(times))


@cache
def _call_overhead(count: int) -> float:
    """The time of a call with `count` tensors to a function that does nothing."""
    nothing = load_toolchain().idle_function()
    arguments = [load_toolchain().tensor(np.ones(1, "float32"))] * count
    return statistics.median(_time(nothing, arguments) for _ in range(200))


def _time(function: Any, arguments: list[Any]) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
