"""The check of a folder that `tune` wrote, against an ONNX file."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.libraries import CHECK_SEED
from ..backends.origins import OnnxGraph
from ..backends.reading import read_graph
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..core.scratch import scratch_folder
from ..graph.indices import index_ranges
from ..graph.sizes import usual
from ..onnx.draft import Unsupported
from ..onnx.files import open_onnx
from ..verify.apart import apart
from ..verify.inputs import Arrays, read_inputs
from ..verify.outputs import Mismatch
from ..verify.reference import of_file
from ..verify.sizes import other_points
from ..verify.untuned import with_last_resort
from ..verify.verdict import judge, without_layers
from .plan import Plan
from .serving import load


def verify_folder(folder: Path, path: PathLike, inputs: Any = None) -> Plan:
    """The folder's plan, with the check that was just made. A mismatch is a TunerError."""
    with scratch_folder(runs_code=True) as scratch:
        return _verify(folder, path, read_inputs(inputs), Path(scratch))


def _verify(folder: Path, path: PathLike, given: Arrays | None, scratch: Path) -> Plan:
    apart(lambda: load(folder, threads=1).threads)  # which refuses what cannot run here
    plan = Plan.load(folder / "plan.json")
    library = folder / "model.so"
    open_onnx(path)  # and this a missing onnx package
    from ..verify.onnx_model import OnnxModel

    model = OnnxModel(path, plan.inputs)
    names = _names_in_file(plan, model)
    types = {names[name]: type_ for name, type_ in plan.inputs.items()}
    shapes = {name: shape or () for name, (shape, _) in types.items()}
    ranges = {names[name]: limits for name, limits in plan.index_ranges.items()}
    if plan.revision == 1:  # its plans have none
        with suppress(TunerError):
            ranges = index_ranges(read_graph(path, shapes))
    other = _other_origin(plan, model)
    if other and "quantized" in model.number_types:
        raise TunerError(
            f"{other}, and a quantized model's outputs are too coarse to show that the two "
            "agree; tune or build that file again"
        )

    def run(arrays: Arrays) -> list[np.ndarray]:
        named = {ours: arrays[theirs] for ours, theirs in names.items()}
        return apart(lambda: list(load(folder, seed=CHECK_SEED)(named).values()))

    points = other_points(read_graph(path, shapes, plan.chosen_usual)) if plan.chosen_usual else []
    reference = of_file(model, types, ranges, given, points)
    if not reference.name:
        graph = read_graph(path, usual(shapes), is_for_module=True)
        reference = with_last_resort(reference, plan, (OnnxGraph(graph, ""), None), graph, scratch)
    # A new build tells of this library's layers only if both are of the same file.
    is_its_file = bool(plan.model_digest) and not other
    try:
        check = judge(plan, run, reference, locate=not other, layers=is_its_file)
    except Mismatch as error:
        cause = f"{other}, and " if other else ""
        raise TunerError(
            f"{library} does not compute {path}: {cause}{error}; tune that file again"
        ) from None
    if not check.reference:
        raise TunerError(f"nothing can be checked: {check.remark}; compare it by other means")
    if other:
        warn(f"{other}, though they agree on the inputs that were tried")
        check = replace(check, remark="; ".join(filter(None, [other, check.remark])))
    elif model.quantized and not is_its_file:
        check = without_layers(check, "the folder does not record what it was built from")
    return replace(plan, check=check)


def _other_origin(plan: Plan, model: Any) -> str:
    """Why the library is known not to have been built from the model, if it is."""
    if plan.model_digest and plan.model_digest != model.digest():
        return f"the library was built from another model than {model.path}"
    return ""


def _names_in_file(plan: Plan, model: Any) -> dict[str, str]:
    """The file's name for each input of the plan. Release 0.1 respelled some of them on Relax."""
    from ..onnx.number_types import carried_as, type_name

    def plain(name: str) -> str:
        return re.sub(r"\W", "_", name).removeprefix("input_").strip("_")

    spelled = {plain(name): name for name in model.inputs}
    names = {n: n if n in model.inputs else spelled.get(plain(n), n) for n in plan.inputs}
    declared = {v.name: type_name(v.type.tensor_type.elem_type) for v in model.proto.graph.input}
    ours = {f"{names[name]} ({dtype})" for name, (_, dtype) in plan.inputs.items()}
    with suppress(Unsupported):  # such as strings, which no library takes
        declared = {name: carried_as(type_) for name, type_ in declared.items()}
    theirs = {f"{name} ({declared[name]})" for name in model.inputs}
    if ours != theirs:
        raise TunerError(
            f"the library takes {', '.join(sorted(ours))}, and {model.path} takes "
            f"{', '.join(sorted(theirs))}; give the file that was tuned"
        )
    return names
