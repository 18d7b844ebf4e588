"""Checking a tuned model against the untuned one, and timing the two in turns."""

import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import Call, load_backend
from ..graph.graph import Type
from .worker import Worker

TOLERANCE = 1e-3  # of an output's range
_FEWEST_ROUNDS = 5
_LONG_RUN = 0.5  # seconds; one timing is enough for such a model


class Comparison(NamedTuple):
    seconds: list[float]  # the median for each library
    mismatch: str | None  # how the first library's outputs differ from the last's


def compare(
    worker: Worker, libraries: Sequence[Path], types: Mapping[str, Type], seconds: float
) -> Comparison:
    """Run exported models on the same random inputs, for about `seconds`."""
    paths, started = list(map(str, libraries)), time.monotonic()
    worker.start()
    seconds = max(seconds - (time.monotonic() - started), seconds / 3)
    return Comparison(*worker.call(f"{__name__}:_compare", paths, types, seconds, timeout=3600))


def profile_ops(library: Path, types: Mapping[str, Type], threads: int, runs: int) -> list[Call]:
    """Each kernel that an exported model runs, in order, with its median time."""
    with Worker(threads) as worker:
        return [
            Call(*row) for row in worker.call(f"{__name__}:_profile", str(library), types, runs)
        ]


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


def mismatch(outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> str | None:
    if [(o.shape, o.dtype) for o in outputs] != [(r.shape, r.dtype) for r in references]:
        return "the outputs have other shapes or types"
    for i, (output, reference) in enumerate(zip(outputs, references)):
        if reference.dtype.kind != "f":
            # Rounding differences may tip an argmax or a cast here and there.
            if np.count_nonzero(output != reference) > 0.01 * reference.size:
                return f"over 1% of output {i} differs"
            continue
        scale = float(np.abs(reference[np.isfinite(reference)]).max(initial=0))
        tolerance = max(TOLERANCE, 20 * float(np.finfo(reference.dtype).eps))
        if not np.allclose(output, reference, rtol=0, atol=tolerance * scale, equal_nan=True):
            return f"output {i} differs by over {tolerance:.1g} of its range"
    return None


def _compare(paths: list[str], types: dict[str, Any], seconds: float) -> Comparison:
    deadline, inputs = time.monotonic() + seconds, example_inputs(types)
    runs, outputs = zip(*(load_backend().load_model(path, inputs) for path in paths))
    times: list[list[float]] = [[] for _ in paths]
    while len(times[0]) < _FEWEST_ROUNDS or (time.monotonic() < deadline and len(times[0]) < 2000):
        for run, row in zip(runs, times):
            if row and row[-1] > _LONG_RUN:
                continue
            # The other model has had the caches; a model in service has them to itself.
            for _ in range(2 if row else 1):
                started = time.perf_counter()
                run()
            row.append(time.perf_counter() - started)
        if all(row[-1] > _LONG_RUN for row in times):
            break
    return Comparison(list(map(statistics.median, times)), mismatch(outputs[0], outputs[-1]))


def _profile(path: str, types: dict[str, Any], runs: int) -> list[Call]:
    trace = load_backend().load_tracer(path, example_inputs(types))
    traces = [trace() for _ in range(runs + 1)][1:]  # the first run pays for page faults
    return [
        calls[0]._replace(seconds=statistics.median(call.seconds for call in calls))
        for calls in zip(*traces)
    ]
