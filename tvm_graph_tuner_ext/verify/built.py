"""The check of what `Plan.build` returns."""

from functools import partial
from pathlib import Path
from typing import Any

from ..backends.backend import Params, load_backend, target_of
from ..core.compilers import find_compiler
from ..core.errors import TunerError, warn
from ..core.isolation import compile_apart
from ..core.scratch import scratch_folder
from ..graph.graph import Graph
from ..planning.parts import Check
from ..planning.plan import PlanRecord
from .apart import outputs_of
from .outputs import Mismatch
from .reference import of_module
from .untuned import with_last_resort
from .verdict import judge


def check_built(
    plan: PlanRecord, built: Any, mod: Any, params: Params | None, graph: Graph
) -> Check | None:
    """The check that it passed. Only an ONNX file's module that runs here gets one."""
    backend = load_backend()
    info = target_of(plan)
    if not info.native or not graph.output_names:
        return None
    reference = of_module(mod, graph)
    if not reference.model:
        return None
    try:
        find_compiler(info)
    except TunerError as error:
        warn(f"the build is not checked: {error}")
        return None
    with scratch_folder(runs_code=True) as scratch:
        reference = with_last_resort(reference, plan, (mod, params), graph, Path(scratch))
        library = Path(scratch, "model.so")
        compile_apart(lambda: backend.export(built, library, info))
        try:
            check = judge(plan, partial(outputs_of, library), reference)
        except Mismatch as error:
            raise TunerError(
                f"the build is wrong: {error}; tune again with an output folder, which steps back "
                "at the layers at fault"
            ) from None
    if not check.reference:
        warn(f"the build is not checked: {check.remark}")
        return None
    return check
