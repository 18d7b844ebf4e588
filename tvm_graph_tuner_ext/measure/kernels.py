"""The job of timing a kernel alone, where no running Program can: with its weights uncached."""

import math
import statistics
import tempfile
import time
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import load_backend
from ..backends.runner import load_runtime
from ..backends.toolchain import load_toolchain
from ..codegen.objects import link_kernels, write_kernel
from ..core.hardware import Machine
from ..graph.epilogues import Task
from ..graph.sizes import Point, at, most_usual
from ..kernels.arguments import trial_kernel
from ..kernels.families import checked_provider
from ..kernels.provider import ArrayType
from ..kernels.spec import Config, Kernel
from .jobs import Job, Site, Stage

_MB = 1 << 20
_TIMED_SECONDS = 0.02
_WARM_SECONDS = 0.008


def last_cache_bytes(machine: Machine) -> int:
    return min(machine.last_cache, 64 * _MB)


def kernel_job(kernel: Kernel, cold: bool, cache_bytes: int, hopeless: float = math.inf) -> Job:
    """The job gives seconds. `cold` says that a model's weights do not stay in the last cache.

    A kernel whose first runs take over `hopeless` seconds is timed no further.
    """
    written = kernel.task.to_json(), kernel.config.to_json()
    workload = kernel.task.workload
    timeout = 20 + len(workload.usual_points) * most_usual(workload.flops) / 1e8
    run = Stage(_time_kernel, (*written, cold, cache_bytes, hopeless), timeout)
    return Job(kernel, run, Stage(_compile, written, timeout), kernel)


# The rest runs in a worker.


@lru_cache(maxsize=128)  # finalists are timed again
def _compiled(site: Site, kernel: Kernel) -> tuple[Any, str, Any]:
    """The module, its function's name, and the types of its arguments."""
    kernel = trial_kernel(kernel)
    with tempfile.TemporaryDirectory() as folder:
        name = write_kernel(load_backend(), kernel, site.info, Path(folder))
        library = link_kernels([name], site.info, Path(folder))
        module = site.upload(library) if site.session else load_runtime().load_module(str(library))
        return module, name, load_backend().trial_signature(kernel, site.info)


def _compile(site: Site, task: dict[str, Any], config: dict[str, Any]) -> None:
    _compiled(site, Kernel(Task.from_json(task), Config.from_json(config)))


def _time_kernel(
    site: Site,
    task: dict[str, Any],
    config: dict[str, Any],
    cold: bool,
    cache_bytes: int,
    hopeless: float,
) -> float:
    kernel = Kernel(Task.from_json(task), Config.from_json(config))
    workload = kernel.task.workload
    module, name, types = _compiled(site, kernel)
    sweep_bytes = 3 * cache_bytes // 2 if cold else 4 * _MB

    def seconds_at(point: Point) -> float:
        arrays = _arguments(kernel, at(types, point), point)
        if site.session:
            return _timed_on_board(site, module, name, arrays, cold and workload.has_weight)
        most = hopeless * len(workload.usual_points)
        return _timed_here(module[name], arrays, sweep_bytes if workload.has_weight else 0, most)

    return statistics.fmean(map(seconds_at, workload.usual_points))


def _arguments(kernel: Kernel, types: list[ArrayType], point: Point) -> list[np.ndarray]:
    workload = kernel.task.workload
    arrays = [np.ones(shape, dtype) for shape, dtype in types]
    provider = checked_provider(workload, kernel.config)
    for place, values in provider.usual_operands(workload, np.random.default_rng(0)).items():
        arrays[place].flat[:] = values
    if workload.symbols:
        arrays[-2][:] = [point[symbol.name] for symbol in workload.symbols]
    return arrays


def _timed_on_board(
    site: Site, module: Any, name: str, arrays: list[np.ndarray], cold: bool
) -> float:
    """Seconds by the board's clock. TVM's timer can flush all but the data from the caches."""
    tensors = list(map(site.tensor, arrays))
    warm = module.time_evaluator(name, site.device, 1, 3, min_repeat_ms=int(1e3 * _WARM_SECONDS))
    seconds = statistics.median(warm(*tensors).results)
    if not cold:
        return float(seconds)
    flush = "cache_flush_cpu_non_first_arg"
    flushed = module.time_evaluator(name, site.device, 1, _runs(seconds), f_preproc=flush)
    return float(max(statistics.median(flushed(*tensors).results), seconds))


def _timed_here(
    function: Any, arrays: list[np.ndarray], sweep_bytes: int, hopeless: float
) -> float:
    """Reading `sweep_bytes` pushes copies of the weight, if there is one, out of the caches."""
    tensor = load_toolchain().tensor
    warm = [tensor(array) for array in arrays]
    function(*warm)
    # A call from Python costs about as much as a small kernel, and a model does not pay it.
    overhead = _call_overhead(len(warm))
    first = _time(function, warm)
    if (
        first > max(hopeless, _WARM_SECONDS / 2)
        and (first := min(first, _time(function, warm))) > hopeless
    ):
        return first
    runs = _runs(first)
    if not sweep_bytes:
        _warm_up(function, warm)
        return _net([_time(function, warm) for _ in range(runs)], overhead)
    count = min(runs, 16 * _MB // arrays[1].nbytes + 1)
    copies = [[warm[0], tensor(arrays[1]), *warm[2:]] for _ in range(count)]
    times: list[float] = []
    while len(times) < runs:
        _sweep_buffer(sweep_bytes)[::64].max()
        _warm_up(function, warm)
        times += [_time(function, arguments) for arguments in copies]
    return _net(times, overhead)


def _runs(seconds: float) -> int:
    return min(max(round(_TIMED_SECONDS / seconds), 3), 15)


@cache
def _sweep_buffer(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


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
