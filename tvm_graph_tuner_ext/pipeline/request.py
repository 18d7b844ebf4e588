"""The arguments of `tune`, checked before any work begins."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from ..backends.backend import Params, require_autotvm
from ..backends.origins import OnnxGraph
from ..backends.reading import load_model, read_model
from ..backends.toolchain import load_toolchain
from ..core import arguments
from ..core.errors import TunerError
from ..graph.sizes import LARGEST
from ..graph.usual import Usual
from ..measure.jobs import Progress
from ..onnx.files import GivenShape, open_onnx
from ..search.pricing import TransformCost, checked_cost
from ..solvers import METHODS
from ..verify.inputs import read_inputs, shapes_of

logger = logging.getLogger(__name__)
BASELINES = "untuned", "onnxruntime"
PRECISIONS = "float32", "bfloat16", "float16"


@dataclass(frozen=True)
class Request:
    """`tune` describes the fields."""

    mod: Any
    params: Params | None
    target: Any
    records: Any
    budget: float
    transform_cost: TransformCost
    solver: str
    opt_out_ops: Collection[Any]
    threads: int | None
    winograd: bool
    output: Any
    progress: Progress | None
    device: str | None
    input_shapes: Mapping[str, GivenShape] | None
    usual: Usual | None
    inputs: Any
    reference: Callable[[dict[str, Any]], Any] | None
    baseline: str
    precision: str
    tolerance: float | None

    @property
    def is_file(self) -> bool:
        return isinstance(self.mod, str | os.PathLike)

    @property
    def beside_peer(self) -> bool:
        return self.baseline == "onnxruntime"

    @property
    def builds(self) -> bool:
        """Whether anything that was asked for needs a library."""
        return bool(self.budget or self.output or self.reference or self.tolerance)

    def report(self, message: str, seconds_left: float | None) -> None:
        if self.progress:
            self.progress(message, seconds_left)
        else:
            logger.debug("%s", message)

    def checked(self) -> "Request":
        """The request with each argument in one form: `output` a Path, and `inputs` arrays."""
        self._check_target()
        self._check_model()
        arguments.records("records", self.records)
        checked_cost("transform_cost", self.transform_cost)
        arguments.one_of("solver", self.solver, METHODS)
        arguments.one_of("baseline", self.baseline, BASELINES)
        arguments.one_of("precision", self.precision, PRECISIONS)
        if self.progress is not None:
            wanted = "a function of a message and the seconds left"
            arguments.function("progress", self.progress, wanted)
        if self.reference is not None:
            wanted = "a function from a dict of inputs to outputs"
            arguments.function("reference", self.reference, wanted)
        if self.beside_peer and self.device is not None:
            raise TunerError("ONNX Runtime cannot be timed on a board; use the baseline untuned")
        shapes = arguments.by_name(
            "input_shapes", self.input_shapes, "a dict from input names to shapes"
        )
        if shapes and not self.is_file:
            raise TunerError("input_shapes is for an ONNX file, and mod is a module; leave it out")
        output: Path | None = None if self.output is None else arguments.path("output", self.output)
        tolerance = None if self.tolerance is None else arguments.share("tolerance", self.tolerance)
        return replace(
            self,
            budget=arguments.seconds("budget", self.budget),
            opt_out_ops=arguments.op_names("opt_out_ops", self.opt_out_ops),
            winograd=arguments.flag("winograd", self.winograd),
            output=output,
            input_shapes=shapes,
            usual=_checked_usual(self.usual),
            inputs=read_inputs(self.inputs),
            tolerance=tolerance,
        )

    def read_model(self) -> Any:
        """The module, or an ONNX file's graph."""
        if not self.is_file:
            return self.mod
        shapes = dict(self.input_shapes or {})
        if self.inputs is not None:
            shapes = shapes_of(self.inputs, open_onnx(self.mod).proto) | shapes
        if load_toolchain().target(self.target).kind == "cuda" and not self.params:
            return read_model(self.mod, shapes, self.usual, is_for_module=True)
        if self.params:  # only a module can have params in place of some of its inputs
            return load_model(self.mod, shapes)[0]
        return read_model(self.mod, shapes, self.usual)

    def _check_target(self) -> None:
        info = load_toolchain().target(self.target)
        if info.kind != "cuda":
            if self.precision == "float16":
                raise TunerError(
                    "the precision float16 is for a GPU's tensor cores; on a CPU use bfloat16"
                )
            return
        require_autotvm(f"a plan for {info} chooses among")
        if self.records is None:
            raise TunerError(
                f"a plan for {info} chooses among the kernels in an autotvm log; tune the tasks "
                "of extract_tasks, and give their log as records"
            )
        if self.precision == "bfloat16":
            raise TunerError("TVM's templates for CUDA have no bfloat16; use float16")
        if self.reference or self.tolerance is not None or self.beside_peer:
            raise TunerError(
                f"tune builds no library for {info}, so it has none to check or to time; leave "
                "out reference, tolerance and baseline"
            )

    def _check_model(self) -> None:
        # Modules and functions of either IR have attrs.
        if not (self.is_file or isinstance(self.mod, OnnxGraph) or hasattr(self.mod, "attrs")):
            raise TunerError(
                f"mod: expected a {load_toolchain().name.capitalize()} IRModule or Function, not "
                f"{type(self.mod).__name__}; give one, or the path of an ONNX file"
            )
        arguments.params(self.params)


def _checked_usual(given: Any) -> Usual:
    usual = {}
    for name, values in arguments.by_name(
        "usual", given, "a dict from open sizes to values"
    ).items():
        label = f"usual[{name!r}]"
        wanted = "a size, or a list of some"
        listed = (
            [values] if isinstance(values, Integral) else arguments.items(label, values, wanted)
        )
        usual[name] = [arguments.count(f"a size in {label}", value) for value in listed]
        if not listed or max(usual[name]) > LARGEST:
            raise arguments.wrong(label, values, wanted)
    return usual
