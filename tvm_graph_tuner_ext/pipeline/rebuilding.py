"""Building a retrained model from the plan of an earlier one, with no search."""

from dataclasses import replace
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
from ..planning.plan import FOR_GPU
from ..verify.inputs import read_inputs
from ..verify.reference import of_module
from . import folders
from .delivery import delivered
from .job import BuildJob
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
    plan = Plan.load(path)
    given = read_inputs(inputs)
    folder = output or path.parent
    if plan.drop_in:
        raise TunerError(f"{path} is a drop-in tuner's; use its Plan.build, or tune the model")
    if plan.is_for_gpu:
        raise TunerError(f"{path} is {FOR_GPU}")
    info = plan.target_here()
    find_compiler(info)
    folders.prepare(folder)
    progress("Reading the model", None)
    mod = read_model(model, _tuned_shapes(plan, model), plan.chosen_usual)
    plan, net = plan.with_network(mod)
    # Neither names nor the lengths of tables that inputs index are part of what must match.
    plan = replace(
        plan.noting(NOTE),
        model_name=Path(model).name,
        inputs=net.graph.input_types(),
        outputs=net.graph.output_names,
        index_ranges=index_ranges(net.graph),
    )
    with (
        open_device(device, info, plan.cpu.threads) as hardware,
        scratch_folder(hardware.runs_target and not device) as scratch,
    ):
        reference = None
        if hardware.runs_target:
            progress("Running the reference", None)
            reference = of_module(mod, net.graph, given)
        job = BuildJob((mod, None), net, hardware, progress, Path(scratch), reference)
        progress("Compiling the model", None)
        job.compile(plan, job.library)
        plan = replace(delivered(job, plan), spent=job.spent)
        return folders.published(job, plan, path.with_name("kernels.log"), folder), folder


def _tuned_shapes(plan: Plan, model: PathLike) -> dict[str, Shape]:
    """The plan's shapes for the file's inputs. They overrule its own, as `--input-shape` does."""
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
