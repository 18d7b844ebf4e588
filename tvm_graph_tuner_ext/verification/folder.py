"""The check of a folder that `tune` wrote, against an ONNX file."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import load_backend
from ..core.errors import TunerError
from ..core.files import PathLike
from ..graph.indices import index_ranges
from ..onnx import load_model, read_graph
from ..onnx.files import load_onnx
from ..onnx.tensors import Unsupported
from ..plan.plan import Plan
from ..serving import load
from .apart import apart
from .inputs import Arrays, read_inputs
from .reference import of_file
from .untuned import with_last_resort
from .verdict import Mismatch, judge


def verify_folder(folder: Path, path: PathLike, inputs: Any = None) -> Plan:
    """The folder's plan, with the check that was just made. A mismatch is a TunerError."""
    given = read_inputs(inputs)
    apart(lambda: load(folder, threads=1).threads)  # which refuses what cannot run here
    plan = Plan.load(folder / "plan.json")
    load_onnx(path, external_data=False)  # and this a missing onnx package
    from .onnx_model import OnnxModel

    model = OnnxModel(path)
    names = _names_in_file(plan, model)
    types = {names[name]: type_ for name, type_ in plan.inputs.items()}
    shapes = {name: shape or () for name, (shape, _) in types.items()}
    ranges = {names[name]: limits for name, limits in plan.index_ranges.items()}
    if plan.revision == 1:  # its plans have none
        with suppress(TunerError):
            ranges = index_ranges(read_graph(path, shapes))

    def run(arrays: Arrays) -> list[np.ndarray]:
        named = {ours: arrays[theirs] for ours, theirs in names.items()}
        return apart(lambda: list(load(folder)(named).values()))

    reference = of_file(model, types, ranges, given)
    if reference.wants_untuned:
        module = load_model(path, shapes)
        reference = with_last_resort(reference, plan, module, load_backend().read(*module))
    if not reference.name:
        raise TunerError(f"nothing can be checked: {reference.remark}; compare it by other means")
    try:
        plan.check = judge(plan, run, reference)
    except Mismatch as error:
        raise TunerError(
            f"{folder / 'model.so'} does not compute {path}: {error}; tune that file again"
        ) from None
    return plan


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
