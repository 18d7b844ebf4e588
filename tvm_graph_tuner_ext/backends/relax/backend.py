"""The `Backend` of apache-tvm 0.27."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ...codegen.compiler import CompiledOps, NeedsExecutor, as_one_call
from ...core.errors import warn
from ...core.files import PathLike
from ...core.targets import checkable
from ...graph.graph import Graph
from ...graph.layouts import Transform
from ...graph.workloads import Workload
from ...kernels.arguments import signature
from ...kernels.provider import ArrayType
from ...kernels.spec import Candidate, Config, Cpu, Kernel
from ...planning.network import Network
from ..backend import Params
from ..toolchain import TargetInfo, files_of, link
from .branches import lift_branches
from .kernels import SYMBOL_PREFIX, compile_kernels
from .modules import bind, entry_name, without
from .objects import ops_of
from .ops import check_op_names
from .read import read
from .rewrite import empty_source, evaluate, write
from .running import load_tracer, start_library
from .schedules import DefaultSchedules, plain_lowering
from .toolchain import tvm_target

__all__ = ["bind", "check_op_names", "evaluate", "start_library", "load_tracer", "read", "write"]

version = tvm.__version__
symbol_prefix = SYMBOL_PREFIX
c_options = ("-DTVM_FFI",)
untuned_slowdown = 60.0
export = link


def may_prepare(graph: Graph) -> bool:
    return False


def prepare(module: Any) -> tuple[Any, list[str]]:
    return module, []  # the reader does it all


def as_pass(rewrite: Callable[[Any], Any], name: str) -> Any:
    return tvm.transform.module_pass(lambda module, _: rewrite(module), opt_level=0, name=name)


def build(graph: Graph, info: TargetInfo) -> Any:
    return relax.build(DefaultSchedules(info)(_with_main(write(graph, info))), tvm_target(info))


def build_untuned(module: Any, params: Params | None, info: TargetInfo) -> Any:
    module = relax.transform.LambdaLift()(_with_main(bind(module, params)))
    return relax.build(lift_branches(module), tvm_target(info))


def _with_main(module: Any) -> Any:
    """A library's entry always answers to main, whatever else it is called."""
    name = entry_name(module)
    if name == "main" and "global_symbol" in module[name].attrs:
        return module
    if name == "main":
        module[name] = module[name].with_attr("global_symbol", name)
        return module
    builder = relax.BlockBuilder(without(module, name))
    entry = module[name]
    callee = builder.add_func(entry, name)  # a name that was set by hand has no type yet
    variables = [relax.Var(var.name, var.ty) for var in entry.params]
    with builder.function("main", variables, pure=entry.is_pure):
        builder.emit_func_output(relax.Call(callee, variables))
    return builder.get()


def untuned_transforms(module: Any, params: Params | None, info: TargetInfo) -> list[Transform]:
    """The transforms that are written. TVM's default build adds none."""
    return [op.transform for op in Network(read(module, params), ()).ops if op.transform]


def write_kernels(kernels: Sequence[Kernel], symbol: str, info: TargetInfo, path: Path) -> None:
    target = tvm_target(checkable(info, tvm.target))
    compile_kernels(kernels, target, symbol).write_to_file(str(path))


def compile_ops(graph: Graph, info: TargetInfo, folder: Path, tuned: bool) -> CompiledOps:
    source = empty_source(graph)
    if graph.origin:  # an op may call one of its module's other functions
        helpers = without(graph.origin.module, entry_name(graph.origin.module))
        helpers["main"] = source.module["main"]
        source = source._replace(module=helpers)
    module = write(replace(graph, origin=source), info)
    target = tvm_target(checkable(info, tvm.target))
    with target:
        if tuned:
            module = DefaultSchedules(info)(module)
        else:
            module = relax.transform.RewriteDataflowReshape()(plain_lowering()(module))
    return ops_of(module, graph, target, folder)


def write_module(graph: Graph, info: TargetInfo, folder: Path) -> list[Path]:
    if graph.origin:
        module = graph.origin.module
        entry = entry_name(graph.origin.module)
        for name, function in module.functions_items():
            is_public = isinstance(function, relax.Function) and "global_symbol" in function.attrs
            if is_public and name.name_hint != entry:
                raise NeedsExecutor(f"its module also offers the function {name.name_hint}")
        alone = tvm.IRModule({entry: module[entry]}, module.attrs, module.global_infos)
        graph = replace(graph, origin=graph.origin._replace(module=alone))
    # The function that works out open sizes would otherwise need TVM to report its errors.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        built = relax.build(_with_main(write(as_one_call(graph), info)), tvm_target(info))
    return files_of(built, info, folder)


def trial_signature(kernel: Kernel, info: TargetInfo) -> list[ArrayType]:
    return signature(kernel)


def launch_fault(workload: Workload, config: Config, info: TargetInfo) -> str | None:
    return "only TVM 0.19 has autotvm's templates"


def tuning_tasks(workload: Workload, info: TargetInfo) -> list[Any]:
    return []


def untimed_candidates(workload: Workload, info: TargetInfo) -> list[Candidate]:
    return []


def template_proposals(
    workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
) -> list[Config]:
    return []


def read_records(
    log: Any, info: TargetInfo, workloads: Iterable[Workload]
) -> dict[Workload, list[Candidate]]:
    warn("autotvm logs need Relay, so the records go unused; tune with a budget instead")
    return {}


def write_records(
    path: PathLike, entries: Iterable[tuple[Workload, Config, float]], info: TargetInfo
) -> None:
    """Relax has no autotvm templates, so there is no log."""
