"""The `Backend` of TVM 0.19."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relay
from tvm.runtime import vm

from ...codegen.compiler import CompiledOps, NeedsExecutor, as_one_call, has_late_outputs
from ...core.files import PathLike
from ...core.targets import checkable
from ...graph.graph import Graph
from ...graph.layouts import Transform, is_layout, logical_shape
from ...graph.workloads import Weighted, Workload
from ...kernels import space
from ...kernels.arguments import signature
from ...kernels.families import is_template
from ...kernels.logged import in_one_type, logged_template
from ...kernels.provider import ArrayType
from ...kernels.spec import Candidate, Config, Kernel
from ...planning.network import Network
from ..backend import Params
from ..toolchain import TargetInfo, files_of, link
from . import (
    logged_templates,
    passes,
    records,
    rewrite,
    strategies,
    tasks,
    template_configs,
    templates,
)
from .context import offline, pass_context
from .inference import typed
from .intrinsics import may_saturate
from .kernels import compile_kernels
from .objects import ops_of
from .passes.type_transforms import insert_type_transforms
from .read import as_module, check_op_names, check_operator_count, read
from .rewrite import evaluate, write
from .running import load_tracer, start_library
from .stock import view
from .toolchain import require_code_generator, tvm_target
from .walk import Functions, op_name

__all__ = ["check_op_names", "evaluate", "start_library", "load_tracer", "read", "write"]

version = tvm.__version__
symbol_prefix = ""
c_options = ()
untuned_slowdown = 3.0
template_proposals = space.template_proposals

# The first would add transforms and the second merge them. The others are slow, and their work
# is already done.
_DISABLED = ["AlterOpLayout", "SimplifyExpr", "ForwardFoldScaleAxis", "BackwardFoldScaleAxis"]


def may_prepare(graph: Graph) -> bool:
    return passes.may_name_scopes(node.name for node in graph.nodes)


def prepare(module: Any) -> tuple[Any, list[str]]:
    module = as_module(module)
    check_operator_count(module)
    return passes.prepare(module)


def compiler_view(
    module: Any, params: Params | None, info: TargetInfo, opt_out_ops: Collection[str]
) -> Network:
    return view.compiler_view(module, params or {}, tvm_target(info), opt_out_ops).net


def as_pass(rewrite: Callable[[Any], Any], name: str) -> Any:
    return tvm.transform.module_pass(lambda module, _: rewrite(module), opt_level=0, name=name)


def build(graph: Graph, info: TargetInfo) -> Any:
    needs_vm = rewrite.source_of(graph).needs_vm
    return _compile(write(graph, info), needs_vm, info, _passes_left_out(graph))


def _passes_left_out(graph: Graph) -> list[str]:
    # TVM's schedules for int8 convs work only once its own layout pass has blocked them.
    convs = (node for node in graph.nodes if node.op in ("nn.conv2d", "qnn.conv2d"))
    has_int8 = any("int8" in graph.values[node.inputs[0]].dtype for node in convs)
    return [name for name in _DISABLED if not (has_int8 and name == "AlterOpLayout")]


def compile_ops(graph: Graph, info: TargetInfo, folder: Path, tuned: bool) -> CompiledOps:
    if any(node.op == "opaque" for node in graph.nodes):
        raise NeedsExecutor("it has recursion, closures, references or data types of its own")
    module = write(replace(graph, origin=None), info)
    info = checkable(info, tvm.target)
    if tuned:
        built = _compile(module, False, info, _passes_left_out(graph), bare=True)
    else:
        built = _compile_untuned(module, False, info, bare=True)
    return ops_of(built, graph, folder)


def write_module(graph: Graph, info: TargetInfo, folder: Path) -> list[Path]:
    if graph.symbols or has_late_outputs(graph):  # runtime/tvm_api.c refuses an executor
        return []
    # Its users load a model with control flow as a VM executable, and any other as a graph.
    outer = replace(as_one_call(graph), origin=rewrite.source_of(graph))
    return files_of(_exportable(build(outer, info)), info, folder)


def bind(module: Any, params: Params | None) -> Any:
    module = insert_type_transforms(as_module(module))[0].mod
    arrays = {
        name: value.data if isinstance(value, relay.Constant) else value
        for name, value in (params or {}).items()
    }
    main = relay.build_module.bind_params_by_name(module["main"], arrays)
    others = {name: f for name, f in module.functions.items() if name.name_hint != "main"}
    return tvm.IRModule({**others, relay.GlobalVar("main"): main}, module.type_definitions)


def build_untuned(module: Any, params: Params | None, info: TargetInfo) -> Any:
    module = bind(module, params)
    return _compile_untuned(module, read(module).origin.needs_vm, info)


def _compile_untuned(module: Any, needs_vm: bool, info: TargetInfo, bare: bool = False) -> Any:
    try:
        return _compile(bind(module, None), needs_vm, info, [], bare)
    except tvm.TVMError:  # its own layout pass fails on some graphs, such as a conv after an If
        return _compile(bind(module, None), needs_vm, info, ["AlterOpLayout"], bare)


def untuned_transforms(module: Any, params: Params | None, info: TargetInfo) -> list[Transform]:
    try:
        with offline(), pass_context(folds=True):
            module, _ = relay.optimize(bind(module, params), tvm_target(info))
    except tvm.TVMError:
        module = bind(module, params)
    return transforms_in(module)


def transforms_in(module: Any) -> list[Transform]:
    """The layout transforms of activations in a module whose constants are folded."""
    found = []
    for dag in Functions(typed(module)).dags.values():
        for call in (node for node in dag if op_name(node) == "layout_transform"):
            src = str(call.attrs.src_layout)
            dst = str(call.attrs.dst_layout)
            type_ = call.checked_type
            if is_layout(src) and is_layout(dst):
                shape = logical_shape(type_.concrete_shape, dst)
                found.append(Transform(shape, src, dst, str(type_.dtype)))
    return found


def _compile(
    module: Any, needs_vm: bool, info: TargetInfo, disabled: list[str], bare: bool = False
) -> Any:
    require_code_generator(info)
    relay.backend.te_compiler.get().clear()
    exact = info.arch == "x86_64" and may_saturate(module)
    with offline(), pass_context(disabled, "AlterOpLayout" not in disabled, exact, bare):
        return (relay.vm.compile if needs_vm else relay.build)(module, tvm_target(info))


def export(built: Any, path: PathLike, info: TargetInfo, objects: Sequence[Path] = ()) -> None:
    link(_exportable(built), path, info, objects)


def _exportable(built: Any) -> Any:
    return built.mod if isinstance(built, vm.Executable) else built


def write_kernels(kernels: Sequence[Kernel], symbol: str, info: TargetInfo, path: Path) -> None:
    target = tvm_target(checkable(info, tvm.target))
    if is_template(kernels[0].config):
        (kernel,) = kernels
        templates.compile_kernel(kernel, target, symbol).save(str(path))
    else:
        compile_kernels(kernels, target, symbol).save(str(path))


def trial_signature(kernel: Kernel, info: TargetInfo) -> list[ArrayType]:
    if logged_template(kernel.config.kernel):
        return logged_templates.signature(kernel.task.workload, kernel.config, tvm_target(info))
    return signature(kernel)


def untimed_candidates(workload: Workload, info: TargetInfo) -> list[Candidate]:
    if workload.symbols or (isinstance(workload, Weighted) and workload.is_narrow):
        return []
    if info.kind == "cuda":
        configs = strategies.default_configs(workload, tvm_target(info))
    else:
        configs = list(filter(None, [template_configs.default(workload, tvm_target(info))]))
    return [Candidate(config, 0.0, "default") for config in configs]


def launch_fault(workload: Workload, config: Config, info: TargetInfo) -> str | None:
    return logged_templates.gpu_fault(in_one_type(workload), config, tvm_target(info))


def tuning_tasks(workload: Workload, info: TargetInfo) -> list[Any]:
    target = tvm_target(info)
    found = [offer.task for offer in strategies.offers(workload, target).values()]
    if info.kind == "llvm":
        blocked = template_configs.templates_for(workload, target)
        found += [tasks.task_of(workload, name) for name in blocked]
    return [strategies.new_task(task, target) for task in found]


def read_records(
    log: Any, info: TargetInfo, workloads: Iterable[Workload]
) -> dict[Workload, list[Candidate]]:
    return records.read_candidates(log, tvm_target(info), workloads)


def write_records(
    path: PathLike, entries: Iterable[tuple[Workload, Config, float]], info: TargetInfo
) -> None:
    records.write_log(path, entries, tvm_target(info))
