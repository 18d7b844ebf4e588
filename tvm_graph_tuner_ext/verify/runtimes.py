"""The programs, none of them ours or TVM's, that can run an ONNX model."""

import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx

from ..core.hardware import usable_cores
from ..measure.onnx_runtime import open_session
from ..measure.worker import TrialFailed
from ..onnx.external import inline
from ..onnx.files import tensors_within
from .apart import apart
from .branches import mark_sides, sides_not_taken
from .inputs import Arrays
from .mending import mend

_SMALL_BYTES = 16 << 20
_SMALL_SECONDS = 120
_MOST_THREADS = 8
# On made-up inputs a voice may speak for minutes. A run is stopped once it is past both of these.
_PATIENCE_SECONDS = 10.0
_PATIENCE = 10  # times the slowest run before it


class Results(NamedTuple):
    name: str  # the runtime's
    outputs: list[Arrays]  # for each set of inputs; empty if its run was stopped
    untaken: list[list[str]]  # for each set, the sides of branches that it is not known to take


# From a model, the folder of its external data, and sets of inputs. It raises TrialFailed.
Runtime = Callable[[Any, str, list[Arrays]], Results]


def onnx_runtime(model: Any, folder: str, runs: list[Arrays]) -> Results:
    def run() -> Results:
        sides = mark_sides(model)
        mend(model)
        names = [output.name for output in model.graph.output]
        serialized = model.SerializeToString()
        outputs: list[Arrays] = []
        untaken = []
        slowest = 0.0
        threads = min(usable_cores(), _MOST_THREADS)
        with tempfile.TemporaryDirectory() as scratch:
            profile = f"{scratch}/profile" if sides else ""
            for inputs in runs:
                if sides or not outputs:  # a session gives one profile
                    name, session = open_session(serialized, folder, threads, False, profile)
                limit = max(_PATIENCE_SECONDS, _PATIENCE * slowest) if outputs else None
                started = time.monotonic()
                outputs.append(_outputs_within(limit, session, names, inputs))
                if outputs[-1]:
                    slowest = max(slowest, time.monotonic() - started)
                untaken.append(sides_not_taken(sides, session.end_profiling()) if sides else [])
        return Results(name, outputs, untaken)

    return Results(*apart(run))


def _outputs_within(
    seconds: float | None, session: Any, names: list[str], inputs: Arrays
) -> Arrays:
    from onnxruntime import RunOptions

    options = RunOptions()
    timer = threading.Timer(seconds or 0, setattr, (options, "terminate", True))
    if seconds:
        timer.start()
    try:
        return dict(zip(names, session.run(names, inputs, options)))
    except Exception:
        if options.terminate:
            return {}
        raise
    finally:
        timer.cancel()


def reference_evaluator(model: Any, folder: str, runs: list[Arrays]) -> Results:
    def run() -> Results:
        from onnx.reference import ReferenceEvaluator

        for tensor in tensors_within(model):
            inline(tensor, folder)
        if model.ByteSize() > _SMALL_BYTES:
            raise TrialFailed("the model is too large for it")
        evaluator = ReferenceEvaluator(model)
        outputs = [dict(zip(evaluator.output_names, evaluator.run(None, x))) for x in runs]
        untraced = ["perhaps a side of a branch"] if mark_sides(model) else []
        name = f"the reference evaluator of onnx {onnx.__version__}"
        return Results(name, outputs, [untraced] * len(runs))

    return Results(*apart(run, _SMALL_SECONDS))
