"""Finding what a library is compared with, and the inputs to compare on."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import TunerError, one_line, warn
from ..devices.device import Device
from ..devices.models import INPUT_STYLES, example_inputs, is_mask
from ..devices.worker import TrialFailed
from ..graph.graph import Graph, Type
from ..graph.indices import index_ranges
from ..onnx.origins import origin_of
from ..plan.parts import TOLERANCES
from .apart import outputs_of
from .comparison import Ranking, coarsest, compare
from .inputs import Arrays, Ranges, checked

if TYPE_CHECKING:  # they need the onnx package
    from .onnx_model import OnnxModel
    from .runtimes import Runtime

UNTUNED = "the untuned build"
_NUDGE, _STEADY = 1e-6, 1e-4
_TIPPING = 1e-4  # moves a few values in a thousand to the next byte


@dataclass(frozen=True)
class Reference:
    inputs: Arrays
    given: bool  # whether the user gave the inputs
    number_type: str
    names: Sequence[str]  # of the outputs, if the model gives any
    name: str = ""  # empty where there is no reference
    outputs: Sequence[np.ndarray] = ()
    rankings: Mapping[str, Ranking] = field(default_factory=dict)
    remark: str = ""  # why there is none, or no better one
    model: "OnnxModel | None" = None  # the file that the module equals
    runtime: "Runtime | None" = None  # what ran the model, and can show its layers
    is_random: bool = False
    # How far a quantized model's own outputs move when a few of its roundings tip.
    noise: float = 0.0

    @property
    def wants_untuned(self) -> bool:
        """Whether there is none yet, and the untuned build could be one."""
        return not self.name and not self.is_random

    def or_untuned(self, build: Callable[[], Path], device: Device | None = None) -> "Reference":
        try:
            outputs = outputs_of(build(), self.inputs, device)
        except TunerError as error:
            return replace(self, remark=f"{self.remark}, and {UNTUNED} fails ({one_line(error)})")
        return replace(self, name=UNTUNED, outputs=outputs)


def of_module(
    module: Any, graph: Graph, given: Arrays | None = None, function: Any = None
) -> Reference:
    """`function` if there is one, or else the file that the module still equals."""
    path, change = origin_of(module, graph)
    types, ranges, model = graph.input_types(), index_ranges(graph), None
    if path:
        from .onnx_model import OnnxModel

        model = OnnxModel(path)
        if function is None:
            return of_file(model, types, ranges, given)
    kinds = model.number_types if model else {value.dtype for value in graph.values}
    if any("quantize" in node.op for node in graph.nodes):
        kinds.add("quantized")
    inputs = next(iter(_choices(types, ranges, given)))
    found = Reference(inputs, given is not None, coarsest(kinds), graph.output_names, model=model)
    if function is not None:
        name = f"the function {getattr(function, '__name__', type(function).__name__)}"
        return replace(found, name=name, outputs=_call(function, inputs, found.names))
    if change:
        warn(f"{change}, so ONNX Runtime cannot check it; load it again, or give tune a reference")
    return replace(
        found, remark=change or "the module is not from an ONNX file, and has no reference="
    )


def of_file(
    model: "OnnxModel", types: Mapping[str, Type], ranges: Ranges, given: Arrays | None
) -> Reference:
    from .runtimes import onnx_runtime, reference_evaluator

    choices = list(map(model.rounded, _choices(types, ranges, given)))
    number_type = coarsest(model.number_types)
    none = Reference(choices[0], given is not None, number_type, model.outputs, model=model)
    if op := model.random_op:
        return replace(none, remark=f"the model draws random numbers ({op})", is_random=True)
    for runtime in (onnx_runtime, reference_evaluator):
        try:
            return _run(none, model, runtime, choices)
        except TrialFailed as error:
            none = replace(
                none, remark=none.remark or f"ONNX Runtime cannot run the file ({error})"
            )
    return none


def _choices(types: Mapping[str, Type], ranges: Ranges, given: Arrays | None) -> Iterable[Arrays]:
    if given is not None:
        return [checked(given, types, ranges)]
    return (example_inputs(types, ranges, style) for style in range(len(INPUT_STYLES)))


def _run(
    none: Reference, model: "OnnxModel", runtime: "Runtime", choices: Sequence[Arrays]
) -> Reference:
    """On the first inputs that give finite and steady outputs, or else the nearest to that."""
    from ..onnx.reader import items_of

    places, runs, failures = model.rankings(), [], []
    wanted = [*model.outputs, *(scores for scores, _ in places.values())]

    for inputs in choices:
        nudged = _nudged(inputs) if choices[1:] and none.number_type == "float32" else []
        if is_quantized := none.number_type == "quantized":
            nudged = _nudged(inputs, _TIPPING)
        try:
            name, results = runtime(model.showing(wanted, inputs), model.folder, [inputs, *nudged])
        except TrialFailed as error:
            failures.append(error)
            continue
        named = [[item for x in model.outputs for item in items_of(x, r[x])] for r in results]
        outputs, *moved = ([np.asarray(array) for _, array in items] for items in named)
        rankings = {output: Ranking(results[0][x], axis) for output, (x, axis) in places.items()}
        found = replace(none, name=name, inputs=inputs, outputs=outputs, rankings=rankings)
        found = replace(found, names=[output for output, _ in named[0]], runtime=runtime)
        drift = _drift(outputs, *moved)
        if is_quantized and drift < math.inf:
            return replace(found, noise=drift)
        if drift <= _STEADY:
            return found
        runs.append((drift, found))
    if not runs:
        raise failures[0]
    return min(runs, key=lambda pair: pair[0])[1]


def _nudged(inputs: Arrays, share: float = _NUDGE) -> list[Arrays]:
    """The inputs with their floats moved a little, if they have any."""
    rng = np.random.default_rng(0)
    nudged = {
        name: np.asarray(x * rng.normal(1, share, x.shape), x.dtype)
        for name, x in inputs.items()
        if x.dtype == "float32" and not is_mask(name)
    }
    return [inputs | nudged] if nudged else []


def _drift(outputs: Sequence[np.ndarray], moved: Sequence[np.ndarray] = ()) -> float:
    """On noise, a deep model can blow roundings up until no two runtimes agree."""
    if not all(np.isfinite(x).all() for x in outputs if x.dtype.kind == "f"):
        return math.inf
    errors = (compare(a, b, TOLERANCES, "float32").error for a, b in zip(moved, outputs))
    return max(errors, default=0.0)


def _call(function: Any, inputs: Arrays, names: Sequence[str]) -> list[np.ndarray]:
    cure = "give a function from a dict of input arrays to a dict or list of output arrays"
    try:
        result = function({name: x if x is None else x.copy() for name, x in inputs.items()})
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise TunerError(f"reference failed ({cause}); {cure}") from error
    if isinstance(result, Mapping):
        for name in (name for name in names if name not in result):
            raise TunerError(f"reference gave no {name!r}; return each of {', '.join(names)}")
        result = [result[name] for name in names or result]
    outputs = _flattened(result)
    if not outputs or any(x.dtype.kind not in "biuf" for x in outputs):
        raise TunerError(f"reference gave a {type(result).__name__}, not arrays; {cure}")
    return outputs


def _flattened(result: Any) -> list[np.ndarray]:
    if isinstance(result, list | tuple):
        return [array for item in result for array in _flattened(item)]
    return [np.asarray(result.numpy() if hasattr(result, "numpy") else result)]
