"""The jobs of running whole models: for their outputs and times, or for each kernel's time."""

import ctypes
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends import libraries
from ..graph.graph import Type
from ..runtime.model import Library, TimedCall
from .device import Device
from .jobs import Job, Site, Stage, settle
from .onnx_runtime import open_session
from .worker import TrialFailed, Worker

_FEWEST_ROUNDS = 5
_LONG_RUN = 0.5  # seconds; one timing is enough for such a model
_HUNG_SECONDS = 3600
_INPUTS = "inputs.npz"
_BURST = 0.03  # seconds that a runtime runs in its turn, since its threads have slept
_LENGTH = re.compile(r"length|(?<![a-z])(seq)?lens?(?![a-z])")
# The range of floats, and the value of integers that are no indices.
INPUT_STYLES = (-1.0, 1.0, None), (0.1, 1.0, 1), (0.01, 0.1, 0)


class ModelRun(NamedTuple):
    rounds: list[float]  # its seconds in each
    # A Program's seconds in a usual run of those rounds: by function, and under "" in all.
    calls: Mapping[str, float] = {}
    outputs: Sequence[np.ndarray] = ()

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


def run_models(
    device: Device, paths: Sequence[Path], inputs: Mapping[str, Any], seconds: float
) -> list[ModelRun]:
    """Run exported models in turns, for about `seconds`. Raises TrialFailed."""
    with _prepared(device, inputs, seconds) as (folder, seconds):
        times = _result(device, _run, list(map(str, paths)), list(inputs), seconds, folder)
        runs = []
        for index, (rounds, calls) in enumerate(times):
            with np.load(Path(folder, f"{index}.npz"), allow_pickle=False) as outputs:
                runs.append(ModelRun(rounds, calls, list(outputs.values())))
    return runs


def race_onnx_runtime(
    device: Device,
    library: Path,
    model: bytes,
    data: str,
    inputs: Mapping[str, Any],
    seconds: float,
) -> tuple[ModelRun, float | None, str]:
    """The library's run on this machine, and ONNX Runtime's seconds and name, or None and why.

    `data` is the folder of the ONNX model's external data. Raises TrialFailed.
    """
    with _prepared(device, inputs, seconds) as (folder, seconds):
        Path(folder, "model.onnx").write_bytes(model)
        ours, theirs, name = _result(
            device, _race, str(library), list(inputs), seconds, folder, data, device.threads
        )
    return ModelRun(*ours), theirs, name


@contextmanager
def _prepared(
    device: Device, inputs: Mapping[str, Any], seconds: float
) -> Iterator[tuple[str, float]]:
    """A folder with the inputs, and the seconds that are left once the device has started."""
    started = time.monotonic()
    device.start()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(f"{folder}/{_INPUTS}", inputs)
        yield folder, max(seconds - (time.monotonic() - started), seconds / 3)


def write_inputs(path: str, inputs: Mapping[str, Any]) -> None:
    """For a worker. They go by position, since a name may be anything."""
    np.savez(path, **{str(i): x for i, x in enumerate(inputs.values()) if x is not None})


def read_inputs(path: str, names: Sequence[str]) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as arrays:
        return {name: arrays.get(str(i)) for i, name in enumerate(names)}


def profile_ops(
    device: Device, library: Path, types: Mapping[str, Type], runs: int
) -> list[TimedCall]:
    """Each kernel that an exported model runs on this machine, in order, with its median time."""
    rows = _result(device, _profile, str(library), types, runs)
    return [TimedCall(*row) for row in rows]


def _result(device: Device, function: Callable[..., Any], *arguments: Any) -> Any:
    return device.result_of(Job("a model", Stage(function, arguments, _HUNG_SECONDS), retries=1))


def example_inputs(
    types: Mapping[str, Type], ranges: Mapping[str, tuple[int, int]] = {}, style: int = 0
) -> dict[str, Any]:
    """Seeded inputs that mean something, and None for what is no tensor.

    Each `style` of `INPUT_STYLES` is tamer than the one before.
    """
    low, high, integers = INPUT_STYLES[style]
    rng = np.random.default_rng(0)
    sizes = (n for shape, _ in types.values() for n in shape or () if n > 1)
    length = min(sizes, default=1)  # whichever axis is time, it is at least this long

    def values(name: str, shape: Any, dtype: str) -> Any:
        if is_mask(name):
            return np.full(shape, integers != 0)
        if "float" in dtype:
            # A single number is mostly a setting, such as a speed, which is far from 0.
            is_setting = all(size == 1 for size in shape)
            return rng.uniform(high / 2 if is_setting else low, high, shape)
        if name in ranges:
            return rng.integers(0, min(ranges[name][1], np.iinfo(dtype).max) + 1, shape)
        if integers is not None:
            return np.full(shape, integers)
        if dtype in ("int8", "uint8"):  # pixels, or a quantized tensor
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        return np.full(shape, length) if is_length(name) else rng.integers(0, 2, shape)

    return {
        name: np.asarray(values(name, shape or (), dtype)).astype(dtype) if dtype else None
        for name, (shape, dtype) in types.items()
    }


def is_length(name: str) -> bool:
    return bool(_LENGTH.search(name.lower()))


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


# The rest runs in a worker.


Timer = Callable[[], float]  # it times a warm run


_Times = tuple[list[float], dict[str, float]]  # the first fields of a ModelRun


class _Stopwatch:
    """A timer for a library, which for a Program on this machine also times each call."""

    def __init__(self, site: Site, path: Path, inputs: dict[str, Any]) -> None:
        self._symbols: list[str] = []
        self._traces: list[np.ndarray] = []  # one for each round
        self._timer: Timer
        if site.session:
            library = site.upload(path)
            self._timer, self.outputs = libraries.start_on_board(library, path, inputs, site.device)
        elif (opened := Library(path)).needs_tvm:
            run, self.outputs = libraries.start(path, inputs)
            self._timer = partial(_burst, run)
        else:
            model = libraries.TracedModel(opened)
            run, take = model.tracing(inputs)
            self.outputs = run()
            self._symbols = model.symbols
            self._timer = partial(self._traced_burst, run, take)

    def __call__(self) -> float:
        return self._timer()

    def _traced_burst(self, run: Callable[[], Any], take: Callable[[], np.ndarray]) -> float:
        traces = []
        take()
        seconds = _burst(run, after=lambda: traces.append(take()))
        self._traces.append(_usual_trace(traces[1:] or traces))
        return seconds

    def calls(self) -> dict[str, float]:
        found: dict[str, float] = defaultdict(float)
        for symbol, seconds in zip(["", *self._symbols], _usual_trace(self._traces)):
            found[symbol] += float(seconds)
        return found


def _usual_trace(traces: list[np.ndarray]) -> np.ndarray:
    """The mean of the runs nearest the median. The calls' own medians would add up to less."""
    ordered = sorted(traces, key=lambda trace: trace[0])
    cut = max(2 * len(ordered) // 5, min((len(ordered) - 1) // 2, 2))
    return np.mean(ordered[cut : len(ordered) - cut], axis=0) if traces else np.zeros(0)


def _run(
    site: Site, paths: list[str], names: list[str], seconds: float, folder: str
) -> list[_Times]:
    started = time.monotonic()
    inputs = read_inputs(f"{folder}/{_INPUTS}", names)
    timers = [_Stopwatch(site, Path(path), inputs) for path in paths]
    for index, timer in enumerate(timers):
        np.savez(Path(folder, f"{index}.npz"), *timer.outputs)
    # On a board, sending the models may take longer than running them.
    rounds = _in_turns(timers, (time.monotonic() if site.session else started) + seconds)
    return [(row, timer.calls()) for row, timer in zip(rounds, timers)]


def _race(
    site: Site, path: str, names: list[str], seconds: float, folder: str, data: str, threads: int
) -> tuple[_Times, float | None, str]:
    """Two runtimes' threads in one process slow each other, so ONNX Runtime gets its own."""
    deadline = time.monotonic() + seconds
    ours = _Stopwatch(site, Path(path), read_inputs(f"{folder}/{_INPUTS}", names))
    with (
        _on_one_core() if threads == 1 else nullcontext(),
        Worker(threads, needs_tvm=False) as peer,
    ):
        turn = partial(peer.call, f"{__name__}:_peer_turn", folder, data, threads, *names)
        try:
            name = turn()[0]
            tuned, theirs = _in_turns([ours, lambda: turn()[1]], deadline)
        except TrialFailed as error:
            return (_in_turns([ours], deadline)[0], ours.calls()), None, str(error)
    return (tuned, ours.calls()), statistics.median(theirs), name


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Pin this process and its new children. On a shared host each core has other neighbours."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {ctypes.CDLL(None).sched_getcpu()})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _peer_turn(folder: str, data: str, threads: int, *names: str) -> tuple[str, float]:
    name, run = _peer(folder, data, threads, names)
    return name, _burst(run)


@cache
def _peer(folder: str, data: str, threads: int, names: Sequence[str]) -> tuple[str, Any]:
    model = Path(folder, "model.onnx").read_bytes()
    name, session = open_session(model, data, threads, optimised=True)
    return name, partial(session.run, None, read_inputs(f"{folder}/{_INPUTS}", names))


def _burst(run: Callable[[], Any], after: Callable[[], Any] = lambda: None) -> float:
    """The median of the runs after a first, which finds another model's data in the caches.

    `after` follows each run, and is not timed. It returns when the threads no longer spin.
    """
    times: list[float] = []
    while sum(times) < _BURST or (len(times) < 2 and times[0] <= _LONG_RUN):
        times.append(_seconds(run))
        after()
    settle()
    return statistics.median(times[1:] or times)


def _in_turns(timers: Sequence[Timer], deadline: float) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in timers]
    while len(times[0]) < _FEWEST_ROUNDS or (time.monotonic() < deadline and len(times[0]) < 2000):
        for timer, row in zip(timers, times):
            if not row or row[-1] <= _LONG_RUN:
                row.append(timer())
        if all(row[-1] > _LONG_RUN for row in times):
            break
    return times


def _seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _profile(_: Site, path: str, types: dict[str, Any], runs: int) -> list[TimedCall]:
    trace = libraries.tracer(Path(path), example_inputs(types))
    traces = [trace() for _ in range(runs + 1)][1:]  # the first run pays for page faults
    return [
        calls[0]._replace(seconds=statistics.median(call.seconds for call in calls))
        for calls in zip(*traces)
    ]
