"""The table of kernels, the check of a config, and the code of a whole function.

A family is a module with `KNOBS` (the largest value of each), `supports` and `emit`, and with
`weight_shape` and `pack` if it has weights. It sees a dense layer as a conv.
"""

import math
from collections.abc import Sequence
from types import ModuleType

from ..core.configs import Config, Kernel
from ..core.errors import TunerError, suggest
from ..core.layouts import PLAIN, Shape, fits, is_layout
from ..core.targets import TargetInfo
from ..core.workloads import MATRIX, STEP_OPS, Task, Workload
from . import across, direct, templates, window, winograd
from .builder import MOST_ELEMENTS, Array, Builder
from .soundness import form_fault, workload_fault
from .tensors import Output, View, as_image, channel_block

FAMILIES: dict[str, ModuleType] = {
    "direct": direct,
    "window": window,
    "across": across,
    "winograd": winograd,
}
_MOST_ACCUMULATORS = 32


def config_fault(workload: Workload, config: Config) -> str | None:
    """Why the config cannot run the workload, if it cannot. It never raises, and needs no TVM."""
    if reason := workload_fault(workload) or form_fault(config):
        return reason
    if config.kernel in templates.TEMPLATES:
        return templates.fault(workload, config)
    return fault(workload, config)


def code_version(config: Config, info: TargetInfo) -> int:
    """The version of the config's code on a target, or 0 for a kernel that does not exist."""
    name = {4: "sse", 8: "avx2", 16: "avx512"}[info.lanes] if info.arch == "x86_64" else "neon"
    if template := templates.TEMPLATES.get(config.kernel):
        return template.versions[name]
    return FAMILIES[config.kernel].VERSIONS[name] if config.kernel in FAMILIES else 0


def refusals(workload: Workload) -> list[str]:
    """Why none of our kernels can run the workload in any layout. Empty if one can."""
    if reason := workload_fault(workload):
        return [reason]
    if set(workload.dtypes) != {"float32"}:
        return [f"direct takes float32, not {workload.number_types}"]
    return []


def fault(workload: Workload, config: Config) -> str | None:
    """As `config_fault`, for our own kernels."""
    family = FAMILIES.get(config.kernel)
    if family is None:
        return f"there is no such kernel{suggest(config.kernel, [*FAMILIES, *templates.TEMPLATES])}"
    if set(workload.dtypes) != {"float32"}:
        return "it is for float32 only"
    if len(workload.shape) != (2 if workload.op == "dense" else 4):
        return "the input has the wrong number of axes"
    sides = ((workload.shape, config.in_layout), (workload.out_shape, config.out_layout))
    for shape, layout in sides:
        if min(shape) < 1 or math.prod(shape) > MOST_ELEMENTS:
            return f"a tensor of shape {shape} is empty or too large"
        if not (layout == MATRIX if workload.op == "dense" else _takes(shape, layout)):
            return f"layout {layout} does not suit shape {shape}"
    if min(workload.padding) < 0:
        return "the padding is negative"
    if workload.has_weight and math.prod(workload.weight_shape) > MOST_ELEMENTS:
        return "the weight is too large"
    limits, knobs = {"lanes": 16, **family.KNOBS}, dict(config.knobs)
    if knobs.keys() != limits.keys():
        return f"its knobs must be {', '.join(limits)}"
    for name, value in knobs.items():
        least = int(limits[name] > 1)  # a knob that goes up to 1 is a switch
        if type(value) is not int or not least <= value <= limits[name]:
            return f"{name} must be a whole number from {least} to {limits[name]}"
    if knobs["lanes"].bit_count() != 1:
        return "lanes must be a power of two"
    if knobs.get("vectors", 1) * knobs.get("pixels", 1) > _MOST_ACCUMULATORS:
        return f"vectors times pixels must be {_MOST_ACCUMULATORS} at most"
    if not family.supports(as_image(workload), config):
        return "the kernel is not made for this operator, or not in these layouts"
    return None


def _takes(shape: Shape, layout: str) -> bool:
    known = layout == "NHWC" or (is_layout(layout) and layout.startswith(PLAIN))
    return known and fits(shape, layout)


def family_of(workload: Workload, config: Config) -> ModuleType:
    """The module that runs a config, once the config has passed its check."""
    if reason := fault(workload, config):
        raise TunerError(f"cannot run {workload} with '{config}': {reason}; tune the model again")
    return FAMILIES[config.kernel]


def function_name(kernels: Sequence[Kernel]) -> str:
    return kernels[0].task.workload.op if len(kernels) == 1 else "concat"


def joint_shape(kernels: Sequence[Kernel]) -> Shape:
    """The logical shape of the kernels' results side by side."""
    shapes = [kernel.task.workload.out_shape for kernel in kernels]
    if len({(s[0], s[2:], k.config.out_layout) for s, k in zip(shapes, kernels)}) != 1:
        raise TunerError("kernels that share an output must agree in layout and all but channels")
    return (shapes[0][0], sum(shape[1] for shape in shapes), *shapes[0][2:])


def _check_epilogue(task: Task) -> None:
    kinds = task.epilogue_arguments
    for done, step in enumerate(task.epilogue):
        known = {("step", i) for i in range(done + 1)} | {(k, i) for i, k in enumerate(kinds)}
        operands = all(o.kind == "scalar" or tuple(o) in known for o in step.operands)
        if step.op not in STEP_OPS or not operands:
            raise TunerError(f"cannot run the epilogue step {step}; tune the model again")


def emit(b: Builder, kernels: Sequence[Kernel], arguments: Sequence[Array], out: Array) -> None:
    """Write the kernels one after another, each to its own channels of `out`."""
    remaining, first, total = iter(arguments), 0, joint_shape(kernels)[1]
    for task, config in kernels:
        family = family_of(task.workload, config)
        _check_epilogue(task)
        workload = as_image(task.workload)
        data = _view(b, next(remaining), workload.shape, config.in_layout)
        weight = next(remaining) if workload.has_weight else None
        shape = workload.out_shape
        extras = [
            _view(b, array, shape, config.out_layout) if kind == "tensor" else array
            for kind, array in zip(task.epilogue_arguments, remaining)
        ]
        whole = _view(b, out, (shape[0], total, *shape[2:]), config.out_layout)
        output = Output(b, whole, first, workload.channels, task.epilogue, extras)
        family.emit(b, workload, config, data, weight, output)
        first += workload.channels


def _view(b: Builder, array: Array, shape: Shape, layout: str) -> View:
    return View(b, array, shape, channel_block(layout, shape[1]))
