"""Building a retrained model from the plan of an earlier one, with no search."""

import time
from pathlib import Path

from ..backends.reading import read_model
from ..core.compilers import find_compiler
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..core.scratch import scratch_folder
from ..graph.indices import index_ranges
from ..graph.layouts import Shape
from ..measure.choice import open_device
from ..measure.jobs import Progress
from ..onnx.files import open_onnx
from ..planning.parts import Check
from ..verify.inputs import read_inputs
from ..verify.reference import model_of, of_module
from . import delivery, folders
from .plan import Plan

NOTE = "built again from its plan: the times are those of the run that tuned it"


def rebuild(
    model: PathLike,
    source: Path,
    output: Path | None,
    device: str | None,
    inputs: PathLike | None,
    progress: Progress,
) -> tuple[Plan, Path]:
    """`source` is a plan.json or its folder, which is the default `output`. Gives the folder."""
    path = source / "plan.json" if source.is_dir() else source
    plan, given, folder = Plan.load(path), read_inputs(inputs), output or path.parent
    if plan.drop_in:
        raise TunerError(f"{path} is a drop-in tuner's; use its Plan.build, or tune the model")
    info = plan.target_here()
    find_compiler(info)
    folders.prepare(folder)
    progress("Reading the model", None)
    mod = read_model(model, _tuned_shapes(plan, model))
    net = plan._network(mod, None)
    # Neither names nor the lengths of tables that inputs index are part of what must match.
    plan.inputs, plan.outputs = net.graph.input_types(), net.graph.output_names
    plan.index_ranges = index_ranges(net.graph)
    plan.notes = [note for note in plan.notes if note != NOTE] + [NOTE]
    with (
        open_device(device, info, plan.cpu.threads) as ours,
        scratch_folder(ours.runs_target and not device) as temp,
    ):
        progress("Compiling the model", None)
        library, started = Path(temp, "model.so"), time.monotonic()
        if plan.untuned:
            delivery.build_untuned(plan, (mod, None), library)
        else:
            delivery.build_library(plan, net, info, library)
        plan.spent = {"compiling": time.monotonic() - started}
        plan.check = delivery.check_left_undone(info)
        if ours.runs_target:
            progress("Running the reference", None)
            reference = of_module(mod, net.graph, given)
            if plan.untuned and not reference.name:  # it would be compared with itself
                plan.check = Check(remark=reference.remark)
                warn(f"the model is not checked: {reference.remark}")
            else:
                parts = (mod, None), net, library, reference, ours, progress
                job = delivery.Delivery(plan, *parts)
                job.settle(None)
                plan = job.plan
        file = reference.model if ours.runs_target else model_of(mod, net.graph)[0]
        folders.publish(plan, library, file, path.with_name("kernels.log"), folder)
    return plan, folder


def _tuned_shapes(plan: Plan, model: PathLike) -> dict[str, Shape]:
    """For the file's inputs. As with `tune --input-shape`, they overrule its own."""
    shapes = {}
    for value in open_onnx(model).proto.graph.input:
        if shape := plan.inputs.get(value.name, (None,))[0]:
            shapes[value.name] = shape
            own = tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
            if any(size > 0 and size != tuned for size, tuned in zip(own, shape)):
                warn(
                    f"the input {value.name!r} gets the plan's shape {shape}, not the file's {own}"
                )
    return shapes
