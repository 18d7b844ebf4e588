"""Finding what a library is compared with, and the inputs to compare on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends.origins import origin_of
from ..core.errors import TunerError, one_line, warn
from ..core.scratch import blame_scratch
from ..graph.graph import Graph, Type
from ..graph.indices import index_ranges
from ..graph.sizes import Point, at, usual
from ..measure.device import Device
from ..measure.worker import TrialFailed
from . import made_up
from .apart import outputs_of
from .comparison import Ranking, coarsest
from .inputs import Arrays, Ranges, checked
from .sizes import label_of, other_points

if TYPE_CHECKING:  # they need the onnx package
    from .onnx_model import OnnxModel
    from .runtimes import Runtime

UNTUNED = "the untuned build"
_GIVEN = "that were given"

Outputs = Sequence[np.ndarray]


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the reference's outputs for it."""

    label: str  # it follows "inputs"
    inputs: Arrays
    outputs: Outputs = ()
    names: Sequence[str] = ()  # of the outputs, if the model gives any
    rankings: Mapping[str, Ranking] = field(default_factory=dict)
    untaken: Sequence[str] = ()  # sides of branches
    shaken: list[Outputs] = field(default_factory=list)  # filled when a comparison needs them

    @property
    def is_given(self) -> bool:
        return self.label == _GIVEN

    @property
    def elements(self) -> int:
        return sum(map(np.size, self.inputs.values()))

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(x).any() for x in self.outputs if x.dtype.kind == "f")

    def name(self, output: int) -> str:
        return self.names[output] if self.names else str(output)


# From sets of inputs, by their labels, to the cases. It raises TunerError.
Evaluate = Callable[[Mapping[str, Arrays]], list[Case]]


@dataclass(frozen=True)
class Reference:
    sets: Mapping[str, Arrays]  # the inputs to try, by label; any given ones are first
    spare_sets: Mapping[str, Arrays]  # for a model that takes none of those
    number_type: str
    names: Sequence[str]  # of the outputs, if the model gives any
    name: str = ""  # empty where there is no reference
    cases: Sequence[Case] = ()
    shaken: Evaluate | None = None  # it runs again, with other roundings inside if it can
    remark: str = ""  # why there is none, or no better one
    model: "OnnxModel | None" = None  # the file that the module equals
    runtime: "Runtime | None" = None  # what ran the model, and can show its layers

    @property
    def inputs(self) -> Arrays:
        """The inputs to time the model on: the given ones, or else some that it takes."""
        return self.cases[0].inputs if self.cases else next(iter(self.sets.values()))

    @property
    def is_given(self) -> bool:
        return _GIVEN in self.sets

    @property
    def drops_nan(self) -> bool:
        """Whether it is TVM's own build of a module, in which a ReLU turns NaN into 0."""
        return self.name == UNTUNED and not self.names

    def or_untuned(self, build: Callable[[], Path], device: Device | None = None) -> "Reference":
        try:
            return self.by(UNTUNED, partial(outputs_of, build(), device=device))
        except TunerError as error:
            blame_scratch(error)
            return replace(self, remark=f"{self.remark}, and {UNTUNED} fails ({one_line(error)})")

    def by(self, name: str, run: Callable[[Arrays], Outputs]) -> "Reference":
        """A copy whose reference is a function of that name."""

        def evaluate(sets: Mapping[str, Arrays]) -> list[Case]:
            return [Case(label, inputs, run(inputs), self.names) for label, inputs in sets.items()]

        return replace(self, name=name, cases=self.cases_of(evaluate), shaken=evaluate)

    def cases_of(self, evaluate: Evaluate) -> list[Case]:
        """The given inputs, and the made-up ones that lie in the model's domain if any do."""
        cases, failure = _those_that_run(evaluate, self.sets)
        if not self.is_given and all(case.has_nan for case in cases):
            cases += _those_that_run(evaluate, self.spare_sets)[0]
        if failure and not cases:
            raise failure
        return [case for case in cases if case.is_given or not case.has_nan] or cases

    def shaken_outputs(self, case: Case, runs: int) -> list[Outputs]:
        """The outputs of at least so many runs on nudged inputs, unless the reference fails."""
        if self.shaken and len(case.shaken) < runs:
            # To start the reference takes longer than to run it at the small sizes.
            small = (x for x in self.cases if x.elements < self.cases[0].elements)
            is_early = not case.shaken and case is not self.cases[0]  # which may end all shaking
            others = [x for x in small if is_early and x is not case and not x.shaken]
            cases = [case, *others]
            nudges = {
                f"{each.label} {seed}": made_up.nudged(each.inputs, seed)
                for each in cases
                for seed in range(runs)
            }
            try:
                results = {result.label: result.outputs for result in self.shaken(nudges)}
                for each in cases:
                    labels = (f"{each.label} {seed}" for seed in range(runs))
                    each.shaken[:] = [results[label] for label in labels if label in results]
            except TunerError as error:
                blame_scratch(error)
        return [outputs for outputs in case.shaken if len(outputs) == len(case.outputs)]


def _those_that_run(
    evaluate: Evaluate, sets: Mapping[str, Arrays]
) -> tuple[list[Case], TunerError | None]:
    """The cases that run, and the first failure. All at once is quickest, but a crash ends all."""
    try:
        return evaluate(sets), None
    except TunerError as error:
        failure = error
    cases = []
    for label, inputs in sets.items() if len(sets) > 1 else ():
        try:
            cases += evaluate({label: inputs})
        except TunerError:
            if label == _GIVEN:
                raise
    return cases, failure


def model_of(module: Any, graph: Graph) -> "tuple[OnnxModel | None, str]":
    """The file that a module still equals. Else None, and what changed if it came from one."""
    path, change = origin_of(module, graph)
    if not path:
        return None, change
    from .onnx_model import OnnxModel

    return OnnxModel(path, graph.inputs), ""


def of_module(
    module: Any, graph: Graph, given: Arrays | None = None, function: Any = None
) -> Reference:
    """`function` if there is one, or else the file that the module still equals."""
    model, change = model_of(module, graph)
    types = graph.input_types()
    ranges = index_ranges(graph)
    points = other_points(graph)
    if model and function is None:
        return of_file(model, types, ranges, given, points)
    kinds = model.number_types if model else {value.dtype for value in graph.values}
    if any("quantize" in node.op for node in graph.nodes):
        kinds.add("quantized")
    sets, spare = _input_sets(types, ranges, given, points)
    found = Reference(sets, spare, coarsest(kinds), graph.output_names, model=model)
    if function is not None:
        name = f"the function {getattr(function, '__name__', type(function).__name__)}"
        found = found.by(name, lambda inputs: _call(function, inputs, graph.output_names))
        return replace(found, cases=list(_answered(found.cases)))
    if change:
        warn(f"{change}, so ONNX Runtime cannot check it; load it again, or give tune a reference")
    return replace(
        found, remark=change or "the module is not from an ONNX file, and has no reference="
    )


def of_file(
    model: "OnnxModel",
    types: Mapping[str, Type],
    ranges: Ranges,
    given: Arrays | None,
    points: Sequence[Point] = (),
) -> Reference:
    """`points` are other values for the open sizes than their usual ones."""
    from .runtimes import onnx_runtime, reference_evaluator

    sets, spare = (
        {label: model.rounded(inputs) for label, inputs in some.items()}
        for some in _input_sets(types, ranges, given, points)
    )
    sets |= made_up.with_values(sets, model.tested_values(), _GIVEN)
    none = Reference(sets, spare, coarsest(model.number_types), model.outputs, model=model)
    for runtime in (onnx_runtime, reference_evaluator):
        file = _FileRunner(model, runtime)
        try:
            cases = none.cases_of(file.evaluate)
        except TrialFailed as error:
            blame_scratch(error)
            remark = none.remark or f"ONNX Runtime cannot run the file ({error})"
            none = replace(none, remark=remark)
        else:
            shaken = partial(file.evaluate, shakes=True)
            slow = (f"on the inputs {label} it takes too long" for label in file.stopped)
            none = replace(none, remark="; ".join(filter(None, [none.remark, *slow])))
            return replace(none, name=file.name, cases=cases, shaken=shaken, runtime=runtime)
    return none


def _input_sets(
    types: Mapping[str, Type], ranges: Ranges, given: Arrays | None, points: Sequence[Point]
) -> tuple[dict[str, Arrays], dict[str, Arrays]]:
    first = {} if given is None else {_GIVEN: checked(given, types, ranges)}
    resized = {label_of(point): made_up.one_set(at(types, point), ranges) for point in points}
    types = usual(types)
    return first | made_up.input_sets(types, ranges) | resized, made_up.last_resort(types, ranges)


@dataclass
class _FileRunner:
    model: "OnnxModel"
    runtime: "Runtime"
    name: str = ""  # the runtime's, once it has run
    stopped: list[str] = field(default_factory=list)  # the sets on which it took too long

    def evaluate(self, sets: Mapping[str, Arrays], shakes: bool = False) -> list[Case]:
        from ..onnx.reader import items_of
        from .shaking import shake

        model = self.model
        places = self.model.rankings()
        wanted = [*model.outputs, *(scores for scores, _ in places.values())]
        proto = model.showing(wanted, *sets.values())
        if shakes:
            shake(proto)
        self.name, results, untaken = self.runtime(proto, model.folder, list(sets.values()))
        cases = []
        for (label, inputs), tensors, sides in zip(sets.items(), results, untaken):
            if not tensors:
                self.stopped.append(label)
                continue
            items = [item for name in model.outputs for item in items_of(name, tensors[name])]
            outputs = [np.asarray(array) for _, array in items]
            rankings = {name: Ranking(tensors[x], axis) for name, (x, axis) in places.items()}
            cases.append(Case(label, inputs, outputs, [name for name, _ in items], rankings, sides))
        return cases


def _answered(cases: Sequence[Case]) -> Iterable[Case]:
    """A function may just return the outputs that were recorded for the given inputs."""
    first, *others = cases
    yield first
    for case in others:
        repeats = all(map(partial(np.array_equal, equal_nan=True), case.outputs, first.outputs))
        if not (first.is_given and repeats):
            yield case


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
