"""The table of kernel families, the check of a config, and the code of a whole function."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import TunerError, suggest
from ..core.targets import TargetInfo
from ..graph.layouts import PLAIN, Shape
from ..graph.workloads import STEP_OPS, Task, Workload
from . import templates
from .conv import cross_channel, direct, narrow, wide_window, window, winograd, winograd_integer
from .emit.builder import Array, Builder
from .emit.dots import DOTS
from .emit.tensors import as_image
from .family import Family, in_neon_form
from .matmul import attention, matmul
from .move import join, scatter, streams, transpose
from .rows import doubles, norms, reduction, scan, top
from .soundness import form_fault, workload_fault
from .spec import Config, Cpu, Kernel

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in [
        direct.Direct(),
        direct.Streaming(),
        winograd.Winograd(),
        window.Window(),
        wide_window.WideWindow(),
        cross_channel.CrossChannel(),
        matmul.Matmul(),
        attention.Attention(),
        norms.Rows(),
        norms.Groups(),
        reduction.Reduction(),
        scan.Scan(),
        top.Top(),
        scatter.Scatter(),
        transpose.Transpose(),
        join.Join(),
        doubles.Doubles(),
        streams.Map(),
        streams.Lookup(),
        streams.Resample(),
        *map(narrow.Narrow, DOTS),
        *(winograd_integer.IntegerWinograd(dot) for dot in DOTS if dot.data == "int16"),
        *(matmul.Matmul(dot) for dot in DOTS if dot.count == 2),
        *(attention.Attention(dot) for dot in DOTS if dot.is_float),
    ]
}
_X86_BY_LANES = {4: "sse", 8: "avx2", 16: "avx512"}


def config_fault(workload: Workload, config: Config) -> str | None:
    """Why the config cannot run the workload, if it cannot. It never raises, and needs no TVM."""
    if reason := workload_fault(workload) or form_fault(config):
        return reason
    if config.kernel in templates.TEMPLATES:
        return templates.fault(workload, config)
    if (family := FAMILIES.get(config.kernel)) is None:
        hint = suggest(config.kernel, [*FAMILIES, *templates.TEMPLATES])
        return f"there is no kernel {config.kernel!r}{hint}"
    reason = (
        family.refusal(workload)
        or family.layout_fault(workload, config.in_layout, config.out_layout)
        or family.knob_fault(workload, config)
    )
    return reason and f"{family.name} {reason}"


def refusals(workload: Workload) -> list[str]:
    """Why none of our families can run the workload in any layout. Empty if one can."""
    if reason := workload_fault(workload):
        return [reason]
    families = [family for family in FAMILIES.values() if workload.op in family.ops]
    if not all(family.refusal(workload) for family in families):
        return []
    # A family made for other shapes has little to tell, and so has one that repeats another.
    nearest = [family for family in families if not family.shape_refusal(as_image(workload))]
    names: dict[str | None, str] = {}
    for family in nearest or families:
        if not family.dot or (family.dot.anywhere and "int" in workload.dtypes[0]):
            names.setdefault(family.refusal(workload), family.name)
    return [f"{name} {why}" for why, name in names.items()] or [f"no kernel runs {workload.op}"]


def code_versions(config: Config, info: TargetInfo) -> tuple[int, ...]:
    """Those whose timings hold on a target, today's last. A kernel that does not exist has 0."""
    owner = FAMILIES.get(config.kernel) or templates.TEMPLATES.get(config.kernel)
    versions = owner.versions[instruction_set(info)] if owner else 0
    return versions if isinstance(versions, tuple) else (versions,)


def instruction_set(info: TargetInfo) -> str:
    return _X86_BY_LANES[info.lanes] if info.arch == "x86_64" else "neon"


def rounds_more(config: Config) -> bool:
    return config.kernel in FAMILIES and FAMILIES[config.kernel].rounds_more


def runs_on(config: Config, cpu: Cpu) -> bool:
    """Whether the CPU has the config's instruction, and may use it."""
    family = FAMILIES.get(config.kernel)
    if not family or not family.dot:
        return True
    return family.runs_on(cpu) and config["lanes"] == cpu.lanes


def is_bfloat16(config: Config) -> bool:
    """Whether the kernel rounds its float32 operands."""
    dot = FAMILIES[config.kernel].dot if config.kernel in FAMILIES else None
    return bool(dot and dot.is_float)


def in_float32(cpu: Cpu) -> Cpu:
    """The CPU, for kernels that round no operand."""
    rounding = {dot.name for dot in DOTS if dot.is_float}
    return replace(cpu, dots=tuple(name for name in cpu.dots if name not in rounding))


def family_of(workload: Workload, config: Config) -> Family:
    """The family that runs a config, once the config has passed its check."""
    reason = config_fault(workload, config)
    if reason or config.is_template:
        reason = reason or "that is a template of TVM's, not one of our kernels"
        raise TunerError(f"cannot run {workload} with '{config}': {reason}; tune the model again")
    return FAMILIES[config.kernel]


def function_name(kernels: Sequence[Kernel]) -> str:
    return kernels[0].task.workload.op if len(kernels) == 1 else "concat"


def joint_shape(kernels: Sequence[Kernel]) -> Shape:
    """The logical shape of the kernels' results side by side."""
    shapes = [kernel.task.workload.out_shape for kernel in kernels]
    if len(shapes) == 1:
        return shapes[0]
    forms = ((k.config.out_layout, k.task.result_type) for k in kernels)
    if len({(shape[0], shape[2:], form) for shape, form in zip(shapes, forms)}) != 1:
        raise TunerError("kernels that share an output must agree in layout and all but channels")
    return (shapes[0][0], sum(shape[1] for shape in shapes), *shapes[0][2:])


def are_adjacent(kernels: Sequence[Kernel]) -> bool:
    """Whether the parts of a concat lie one after another in its memory, each in one piece."""
    if len(kernels) < 2:
        return False
    return joint_shape(kernels)[0] == 1 and kernels[0].config.out_layout[:4] == PLAIN


def _check_epilogue(task: Task) -> None:
    kinds = task.epilogue_arguments
    if task.epilogue and len(task.workload.shape) == 3:
        raise TunerError(f"{task.workload} takes no epilogue; tune the model again")
    for done, step in enumerate(task.epilogue):
        known = {("step", i) for i in range(done + 1)} | {(k, i) for i, k in enumerate(kinds)}
        operands = all(o.kind == "scalar" or tuple(o) in known for o in step.operands)
        if step.op not in STEP_OPS or not operands:
            raise TunerError(f"cannot run the epilogue step {step}; tune the model again")


def emit(b: Builder, kernels: Sequence[Kernel], arguments: Sequence[Array], out: Array) -> None:
    """Write the kernels one after another, each to its own channels of `out`."""
    remaining, first = iter(arguments), 0
    total = sum(kernel.task.workload.channels for kernel in kernels)
    for kernel in kernels:
        task, config = kernel
        family = family_of(task.workload, config)
        _check_epilogue(task)
        b.neon = in_neon_form(config)
        kinds = [*family.operands(task.workload, config), *task.epilogue_arguments]
        family.write(b, kernel, [next(remaining) for _ in kinds], out, range(first, total))
        first += task.workload.channels
