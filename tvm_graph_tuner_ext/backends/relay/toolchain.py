"""The `Toolchain` of TVM 0.19."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay, rpc, te, topi
from tvm.driver.build_module import schedule_to_module

from ...core.errors import WrongTVM
from ...core.targets import TargetInfo, describe
from ...kernels.transforms.trials import ScheduledTransform
from ..cuda import gpu_arch
from ..toolchain import code_generators_of, compile_one, link
from . import running

name = "relay"
version = tvm.__version__
transform_version = 1
export = link
compile_transform = compile_one
start_model = running.start_model
connect_tracker = rpc.connect_tracker


def target(spec: Any = None) -> TargetInfo:
    return describe(spec, tvm.target, gpu_arch)


def tvm_target(info: TargetInfo) -> tvm.target.Target:
    return parsed_target(info.text)


@cache
def parsed_target(text: str) -> tvm.target.Target:
    """One object for each text, since targets compare by identity."""
    return tvm.target.Target(text)


def code_generators() -> list[str]:
    return code_generators_of(tvm)


def require_code_generator(info: TargetInfo) -> None:
    if info.kind == "cuda" and "cuda" not in code_generators():
        raise WrongTVM(
            f"this TVM {version} was built without CUDA, so it cannot compile for {info}; build "
            "TVM 0.19 with USE_CUDA=ON and use that one, which loads the plans that were saved here"
        )


def device(info: TargetInfo, session: Any = None) -> Any:
    return (session or tvm).cuda(0) if info.kind == "cuda" else (session or tvm).cpu(0)


def tensor(array: np.ndarray, device: Any = None) -> Any:
    return tvm.nd.array(array, device or tvm.cpu(0))


def write_kernel(trial: ScheduledTransform, info: TargetInfo, stem: Path) -> tuple[Path, str]:
    if info.kind == "cuda":
        raise WrongTVM(
            "a CUDA bundle, which times the transforms of both TVMs, is exported under Relax; "
            'in a new environment run pip install ".[relax]"'
        )
    path = stem.with_suffix(".o")
    compile_trials({stem.name: trial}, info).save(str(path))
    return path, stem.name


def idle_function() -> Any:
    return tvm.get_global_func("testing.nop")


def compile_trials(
    trials: Mapping[str, ScheduledTransform], info: TargetInfo, checks: bool = False
) -> tvm.runtime.Module:
    """The compute and schedule that relay.build picks, without the time of its graph passes."""
    require_code_generator(info)
    functions = tvm.IRModule()
    config = {"tir.disable_assert": not checks}
    with tvm_target(info) as chosen, tvm.transform.PassContext(opt_level=3, config=config):
        for symbol, (transform, _) in trials.items():
            source = te.placeholder(transform.src_shape, transform.dtype, "source")
            result = topi.layout_transform(source, transform.src, transform.dst)
            if transform.src == transform.dst:  # a GPU's profile times a copy, for reference
                result = topi.identity(source)
            schedule = relay.op.strategy.schedule_injective(None, [result], chosen)
            functions.update(schedule_to_module(schedule, [source, result], symbol))
        host = (chosen.host or "llvm") if info.kind == "cuda" else chosen
        return tvm.build({tvm.target.Target(chosen, host): functions})
