"""The `Toolchain` of apache-tvm 0.27."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ...core.targets import TargetInfo, describe
from ...kernels.transforms.trials import ScheduledTransform
from ..cuda import gpu_arch
from ..toolchain import code_generators_of, compile_one, link
from .cuda_driver import compiling_cuda
from .transforms import transform_func
from .transforms_cuda import with_launcher

name = "relax"
version = tvm.__version__
transform_version = 1
export = link
compile_transform = compile_one


def target(spec: Any = None) -> TargetInfo:
    return describe(spec, tvm.target, gpu_arch)


@cache
def tvm_target(info: TargetInfo) -> tvm.target.Target:
    return tvm.target.Target(info.options)


def code_generators() -> list[str]:
    return code_generators_of(tvm)


def device(info: TargetInfo, session: Any = None) -> Any:
    return (session or tvm).cuda(0) if info.kind == "cuda" else (session or tvm).cpu(0)


def tensor(array: np.ndarray, device: Any = None) -> Any:
    return tvm.runtime.tensor(array, device or tvm.cpu(0))


def write_kernel(trial: ScheduledTransform, info: TargetInfo, stem: Path) -> tuple[Path, str]:
    if info.kind == "cuda":
        with compiling_cuda(to_source=True):
            module = compile_trials({stem.name: trial}, info)
        path = stem.with_suffix(".cu")
        source = module.imports[0].inspect_source("cuda")
        path.write_text(with_launcher(source, stem.name, trial))
        return path, stem.name
    path = stem.with_suffix(".o")
    compile_trials({stem.name: trial}, info).write_to_file(str(path))
    return path, f"__tvm_ffi_{stem.name}"


def idle_function() -> Any:
    return tvm.get_global_func("testing.nop")


def connect_tracker(host: str, port: int) -> Any:
    from tvm import rpc

    return rpc.connect_tracker(host, port)


def start_model(
    library: Any, inputs: Mapping[str, np.ndarray], device: Any, open_program: Any = None
) -> Any:
    from . import running  # it imports Relax, which timing a transform does without

    return running.start_model(library, inputs, device)


def compile_trials(
    trials: Mapping[str, ScheduledTransform], info: TargetInfo, checks: bool = False
) -> tvm.runtime.Module:
    functions = {
        symbol: transform_func(t.transform, info, t.is_plain).with_attr("global_symbol", symbol)
        for symbol, t in trials.items()
    }
    with (
        tvm_target(info) as chosen,  # where TVM's call of nvcc finds the arch
        tvm.transform.PassContext(config={"tirx.disable_assert": not checks}),
        compiling_cuda(to_source=False) if info.kind == "cuda" else nullcontext(),
    ):
        return tvm.tirx.build(tvm.IRModule(functions), chosen)
