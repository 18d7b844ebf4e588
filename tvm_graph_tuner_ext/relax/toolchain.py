"""The `Toolchain` of apache-tvm 0.27."""

from functools import cache
from typing import Any

import numpy as np
import tvm

from ..files import PathLike
from ..planning.layouts import Transform
from ..targets import TargetInfo, describe
from ..toolchain import code_generators_of, link
from .transforms import transform_func

name = "relax"
version = tvm.__version__
transform_version = 1
export = link


def target(spec: Any = None) -> TargetInfo:
    return describe(spec, tvm.target, has_gpu=lambda: bool(tvm.cuda(0).exist))


@cache
def tvm_target(info: TargetInfo) -> tvm.target.Target:
    return tvm.target.Target(info.options)


def code_generators() -> list[str]:
    return code_generators_of(tvm)


def device(info: TargetInfo, session: Any = None) -> Any:
    return (session or tvm).cuda(0) if info.kind == "cuda" else (session or tvm).cpu(0)


def tensor(array: np.ndarray, device: Any = None) -> Any:
    return tvm.runtime.tensor(array, device or tvm.cpu(0))


def load_module(path: PathLike) -> tvm.runtime.Module:
    return tvm.runtime.load_module(str(path))


def connect_tracker(host: str, port: int) -> Any:
    from tvm import rpc

    return rpc.connect_tracker(host, port)


def compile_transform(
    transform: Transform, info: TargetInfo, name: str = "transform", plain: bool = False
) -> tvm.runtime.Module:
    function = transform_func(transform, info, plain).with_attr("global_symbol", name)
    return tvm.tirx.build(tvm.IRModule({name: function}), tvm_target(info))
