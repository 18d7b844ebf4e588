"""The `Backend` of apache-tvm 0.27."""

import contextlib
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ...core.errors import warn
from ...core.files import PathLike
from ...graph.graph import Graph
from ...graph.layouts import Transform
from ...graph.workloads import Workload
from ...kernels.spec import Candidate, Config, Cpu, Kernel
from ...planning.network import Network
from ..backend import Params
from ..toolchain import TargetInfo, link
from .branches import lift_branches
from .kernels import compile_kernels
from .modules import bind, entry_name, without
from .ops import check_op_names
from .read import read
from .rewrite import evaluate, self_contained, write
from .running import load_model, load_tracer
from .schedules import DefaultSchedules
from .toolchain import tvm_target

__all__ = ["bind", "check_op_names", "evaluate", "load_model", "load_tracer", "read", "write"]

version = tvm.__version__
untuned_slowdown = 60.0
export = link


def import_onnx(model: Any) -> Graph:
    from tvm.relax.frontend.onnx import from_onnx  # it needs the onnx package

    with contextlib.redirect_stdout(io.StringIO()):  # it prints a failing op's operands
        module = from_onnx(model)
    return self_contained(read(module))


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
    builder, entry = relax.BlockBuilder(without(module, name)), module[name]
    callee = builder.add_func(entry, name)  # a name that was set by hand has no type yet
    variables = [relax.Var(var.name, var.ty) for var in entry.params]
    with builder.function("main", variables, pure=entry.is_pure):
        builder.emit_func_output(relax.Call(callee, variables))
    return builder.get()


def untuned_transforms(module: Any, params: Params | None, info: TargetInfo) -> list[Transform]:
    """Those that are written: TVM's default build adds none."""
    return [op.transform for op in Network(read(module, params), ()).ops if op.transform]


def write_kernels(
    kernels: Sequence[Kernel], symbol: str, info: TargetInfo, path: Path, parts: Sequence[str]
) -> None:
    compile_kernels(kernels, tvm_target(info), symbol, parts).write_to_file(str(path))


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
