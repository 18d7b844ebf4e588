"""The jobs of running whole models: for their outputs and times, or for each kernel's time."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import Call, load_backend
from ..backends.toolchain import load_toolchain
from ..graph.graph import Type
from .device import Device
from .jobs import Job, Site, Stage
from .worker import TrialFailed

_FEWEST_ROUNDS = 5
_LONG_RUN = 0.5  # seconds; one timing is enough for such a model
_HUNG_SECONDS = 3600


class ModelRun(NamedTuple):
    seconds: float  # the median
    outputs: list[np.ndarray]


def run_models(
    device: Device, libraries: Sequence[Path], inputs: Mapping[str, Any], seconds: float
) -> list[ModelRun]:
    """Run exported models in turns, for about `seconds`. Raises TrialFailed."""
    started = time.monotonic()
    device.start()
    seconds = max(seconds - (time.monotonic() - started), seconds / 3)
    with tempfile.TemporaryDirectory() as folder:
        arrays = {str(i): array for i, array in enumerate(inputs.values()) if array is not None}
        np.savez(Path(folder, "inputs.npz"), **arrays)
        times = _result(device, _run, list(map(str, libraries)), list(inputs), seconds, folder)
        runs = []
        for index, median in enumerate(times):
            with np.load(Path(folder, f"{index}.npz"), allow_pickle=False) as outputs:
                runs.append(ModelRun(median, list(outputs.values())))
    return runs


def profile_ops(device: Device, library: Path, types: Mapping[str, Type], runs: int) -> list[Call]:
    """Each kernel that an exported model runs on this machine, in order, with its median time."""
    return [Call(*row) for row in _result(device, _profile, str(library), types, runs)]


def _result(device: Device, function: Callable[..., Any], *arguments: Any) -> Any:
    (outcome,) = device.run([Job("a model", Stage(function, arguments, _HUNG_SECONDS), retries=1)])
    if isinstance(outcome.result, TrialFailed):
        raise outcome.result
    return outcome.result


def example_inputs(types: Mapping[str, Any]) -> dict[str, Any]:
    """Seeded inputs. Integers are 0 or 1, safe as an index or a mask. Objects are None."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(
            rng.uniform(-1, 1, shape) if "float" in dtype else rng.integers(0, 2, shape), dtype
        )
        if dtype
        else None
        for name, (shape, dtype) in types.items()
    }


# The rest runs in a worker.


def _run(
    site: Site, paths: list[str], names: list[str], seconds: float, folder: str
) -> list[float]:
    started, timers = time.monotonic(), []
    with np.load(Path(folder, "inputs.npz"), allow_pickle=False) as arrays:
        inputs = {name: arrays.get(str(i)) for i, name in enumerate(names)}
    for index, path in enumerate(paths):
        timer, outputs = _load(site, path, inputs)
        np.savez(Path(folder, f"{index}.npz"), *outputs)
        timers.append(timer)
    # On a board, sending the models may take longer than running them.
    deadline = (time.monotonic() if site.session else started) + seconds
    times: list[list[float]] = [[] for _ in paths]
    while len(times[0]) < _FEWEST_ROUNDS or (time.monotonic() < deadline and len(times[0]) < 2000):
        for timer, row in zip(timers, times):
            if not row or row[-1] <= _LONG_RUN:
                # The other model has had the caches; a model in service has them to itself.
                row.append(timer(bool(row)))
        if all(row[-1] > _LONG_RUN for row in times):
            break
    return list(map(statistics.median, times))


def _load(
    site: Site, path: str, inputs: dict[str, Any]
) -> tuple[Callable[[bool], float], list[np.ndarray]]:
    """A function that times one run, after another to warm up if asked, and the outputs."""
    if site.session:
        clock, outputs = load_toolchain().start_model(site.upload(path), inputs, site.device)
        return lambda _: clock(), outputs
    run, outputs = load_backend().load_model(path, inputs)

    def timer(warm_up: bool) -> float:
        if warm_up:
            run()
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return timer, outputs


def _profile(_: Site, path: str, types: dict[str, Any], runs: int) -> list[Call]:
    trace = load_backend().load_tracer(path, example_inputs(types))
    traces = [trace() for _ in range(runs + 1)][1:]  # the first run pays for page faults
    return [
        calls[0]._replace(seconds=statistics.median(call.seconds for call in calls))
        for calls in zip(*traces)
    ]
