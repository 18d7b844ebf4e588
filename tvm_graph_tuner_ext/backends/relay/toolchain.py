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
    return describe(spec, tvm.target)


@cache
def tvm_target(info: TargetInfo) -> tvm.target.Target:
    if info.kind == "cuda":
        raise WrongTVM('CUDA needs Relax; in a new environment run pip install ".[relax]"')
    return tvm.target.Target(info.text)


def code_generators() -> list[str]:
    return [generator for generator in code_generators_of(tvm) if generator != "cuda"]


def device(info: TargetInfo, session: Any = None) -> Any:
    return (session or tvm).cpu(0)


def tensor(array: np.ndarray, device: Any = None) -> Any:
    return tvm.nd.array(array, device or tvm.cpu(0))


def write_kernel(trial: ScheduledTransform, info: TargetInfo, stem: Path) -> tuple[Path, str]:
    path = stem.with_suffix(".o")
    compile_trials({stem.name: trial}, info).save(str(path))
    return path, stem.name


def idle_function() -> Any:
    return tvm.get_global_func("testing.nop")


def compile_trials(
    trials: Mapping[str, ScheduledTransform], info: TargetInfo, checks: bool = False
) -> tvm.runtime.Module:
    """The compute and schedule that relay.build picks, without the time of its graph passes."""
    functions = tvm.IRModule()
    config = {"tir.disable_assert": not checks}
    with tvm_target(info) as chosen, tvm.transform.PassContext(opt_level=3, config=config):
        for symbol, (transform, _) in trials.items():
            source = te.placeholder(transform.src_shape, transform.dtype, "source")
            result = topi.layout_transform(source, transform.src, transform.dst)
            schedule = relay.op.strategy.schedule_injective(None, [result], chosen)
            functions.update(schedule_to_module(schedule, [source, result], symbol))
        return tvm.build({tvm.target.Target(chosen, chosen): functions})
