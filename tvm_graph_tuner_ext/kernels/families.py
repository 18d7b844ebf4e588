"""The tables of kernel providers, the check of a config, and the code of a whole function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.errors import TunerError, suggest
from ..core.targets import TargetInfo
from ..graph.epilogues import STEP_OPS, Task
from ..graph.layouts import PLAIN, Shape
from ..graph.workloads import Workload
from .conv import (
    cross_channel,
    direct,
    halves,
    narrow,
    wide_window,
    window,
    winograd,
    winograd_integer,
)
from .emit.builder import Array, Builder
from .emit.dots import BLOCK_DOTS, DOTS
from .emit.tensors import as_image
from .family import Channels, Family, in_neon_form
from .logged import logged_template
from .matmul import attention, blocks, few_queries, matmul
from .move import join, scatter, streams, transpose
from .provider import Provider
from .rows import doubles, norms, reduction, scan, top
from .spec import Config, Cpu, Kernel
from .templates import TEMPLATES

_ALL: list[Family[Any]] = [
    direct.Direct(),
    direct.Streaming(),
    halves.Halves(),
    *map(blocks.BlockDense, (None, *BLOCK_DOTS)),
    winograd.Winograd(),
    window.WindowFamily(),
    wide_window.WideWindow(),
    cross_channel.CrossChannel(),
    matmul.MatmulFamily(),
    attention.AttentionFamily(),
    few_queries.FewQueries(),
    norms.Rows(),
    norms.GroupNormFamily(),
    reduction.ReductionFamily(),
    scan.ScanFamily(),
    top.TopFamily(),
    scatter.ScatterFamily(),
    transpose.TransposeFamily(),
    join.JoinFamily(),
    doubles.Doubles(),
    streams.Map(),
    streams.LookupFamily(),
    streams.Resample(),
    *map(narrow.Narrow, DOTS),
    *(winograd_integer.IntegerWinograd(dot) for dot in DOTS if dot.data == "int16"),
    *(matmul.MatmulFamily(dot) for dot in DOTS if dot.count == 2),
    *(attention.AttentionFamily(dot) for dot in DOTS if dot.is_float),
]
FAMILIES = {family.name: family for family in _ALL}
_X86_BY_LANES = {4: "sse", 8: "avx2", 16: "avx512"}


def provider_of(config: Config) -> Provider | None:
    name = config.kernel
    return FAMILIES.get(name) or TEMPLATES.get(name) or logged_template(name)


def config_fault(workload: Workload, config: Config) -> str | None:
    """Why the config cannot run the workload, if it cannot. It never raises, and needs no TVM."""
    if reason := workload.fault() or config.fault():
        return reason
    if provider := provider_of(config):
        if provider.is_template and workload.symbols:
            return "TVM's templates take no open sizes"
        return provider.fault(workload, config)
    return f"there is no kernel {config.kernel!r}{suggest(config.kernel, [*FAMILIES, *TEMPLATES])}"


def checked_provider(workload: Workload, config: Config) -> Provider:
    """Raises TunerError unless the config can run the workload."""
    if reason := config_fault(workload, config):
        raise TunerError(f"cannot run {workload} with '{config}': {reason}; tune the model again")
    provider = provider_of(config)
    assert provider is not None
    return provider


def family_of(workload: Workload, config: Config) -> Family[Any]:
    """As `checked_provider`, for a config that is known to be one of ours."""
    provider = checked_provider(workload, config)
    assert isinstance(provider, Family)
    return provider


def refusals(workload: Workload) -> list[str]:
    """Why none of our families can run the workload in any layout. Empty if one can."""
    if reason := workload.fault():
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
    return [f"{name} {why}" for why, name in names.items()]


def code_versions(config: Config, info: TargetInfo) -> tuple[int, ...]:
    """The versions whose timings hold on a target, today's last. An unknown kernel has 0."""
    provider = provider_of(config)
    versions = provider.versions[instruction_set(info)] if provider else 0
    return versions if isinstance(versions, tuple) else (versions,)


def instruction_set(info: TargetInfo) -> str:
    return _X86_BY_LANES[info.lanes] if info.arch == "x86_64" else "neon"


def is_template(config: Config) -> bool:
    provider = provider_of(config)
    return bool(provider and provider.is_template)


def is_for_gpu(config: Config) -> bool:
    template = logged_template(config.kernel)
    return bool(template and template.is_for_gpu)


def rounds_to_float16(workload: Workload, config: Config) -> bool:
    template = logged_template(config.kernel)
    return bool(template and template.rounds_to_float16(workload))


def rounds_more(config: Config) -> bool:
    provider = provider_of(config)
    return bool(provider and provider.rounds_more)


def runs_on(config: Config, cpu: Cpu) -> bool:
    """Whether the CPU has the config's instruction, and may use it."""
    provider = provider_of(config)
    if not provider:
        return True
    return provider.runs_on(cpu) and (not provider.dot or config["lanes"] == cpu.lanes)


def is_bfloat16(config: Config) -> bool:
    """Whether the kernel rounds its float32 operands."""
    provider = provider_of(config)
    return bool(provider and provider.dot and provider.dot.is_float)


def in_float32(cpu: Cpu) -> Cpu:
    """The CPU, for kernels that round no operand."""
    rounding = {dot.name for dot in DOTS if dot.is_float}
    return replace(cpu, dots=tuple(name for name in cpu.dots if name not in rounding))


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
    remaining = iter(arguments)
    first = 0
    total = sum(kernel.task.workload.channels for kernel in kernels)
    for kernel in kernels:
        task, config = kernel
        family = family_of(task.workload, config)
        _check_epilogue(task)
        b.neon = in_neon_form(config)
        kinds = [*family.operands(task.workload, config), *task.epilogue_arguments]
        own = [next(remaining) for _ in kinds]
        if task.workload.symbols:
            b.take_sizes(task.workload.symbols, next(remaining))
        family.write(b, kernel, own, out, Channels(first, total))
        first += task.workload.channels
