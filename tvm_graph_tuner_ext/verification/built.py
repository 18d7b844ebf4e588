"""The check of what `Plan.build` returns."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import Params, load_backend
from ..backends.toolchain import find_compiler
from ..core.errors import TunerError, warn
from ..graph.graph import Graph
from ..plan.parts import Check
from ..plan.plan import Plan
from .apart import apart
from .inputs import Arrays
from .reference import of_module
from .untuned import with_last_resort
from .verdict import Mismatch, judge


def check_built(plan: Plan, built: Any, mod: Any, params: Params | None, graph: Graph) -> None:
    """Record the check in the plan, if the module is an ONNX file's and its target runs here."""
    backend, info = load_backend(), plan.target_here()
    if not info.native or not graph.output_names:
        return
    reference = of_module(mod, graph)
    if not reference.model:
        return
    try:
        find_compiler(info)
    except TunerError as error:
        warn(f"the build is not checked: {error}")
        return
    reference = with_last_resort(reference, plan, (mod, params), graph)
    with tempfile.TemporaryDirectory() as scratch:

        def run(inputs: Arrays) -> list[np.ndarray]:
            backend.export(built, library := Path(scratch, "model.so"), info)
            return backend.load_model(library, inputs)[1]

        try:
            check = judge(plan, lambda inputs: apart(lambda: run(inputs)), reference)
        except Mismatch as error:
            raise TunerError(
                f"the build is wrong: {error}; tune again with an output folder, which also tries "
                "the untuned model"
            ) from None
    if not check.reference:
        warn(f"the build is not checked: {check.remark}")
    elif not (plan.check or Check()).reference:
        plan.check = check
