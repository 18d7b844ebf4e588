"""The programs, none of them ours or TVM's, that can run an ONNX model."""

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx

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


class Results(NamedTuple):
    name: str  # the runtime's
    outputs: list[Arrays]  # for each set of inputs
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
        with tempfile.TemporaryDirectory() as scratch:
            profile = f"{scratch}/profile" if sides else ""
            for inputs in runs:
                if sides or not outputs:  # a session gives one profile
                    name, session = open_session(serialized, folder, 1, False, profile)
                outputs.append(dict(zip(names, session.run(names, inputs))))
                untaken.append(sides_not_taken(sides, session.end_profiling()) if sides else [])
        return Results(name, outputs, untaken)

    return Results(*apart(run))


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
