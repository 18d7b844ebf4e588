"""What TVM itself would run on a target: which template, and with which config."""

from functools import lru_cache

import tvm
from tvm import te
from tvm.autotvm.task.space import FallbackConfigEntity
from tvm.target.codegen import target_has_features
from tvm.topi.x86.conv2d import _get_default_config
from tvm.topi.x86.conv2d_int8 import _get_default_config_int8
from tvm.topi.x86.dense import _default_dense_pack_config

from ...graph.workloads import Conv, Weighted, Workload
from ...kernels.spec import Config
from ...kernels.templates import (
    CONV_INT8,
    CONV_INT8_ARM,
    DEPTHWISE,
    INT8_LANES,
    able_to_run,
    config_of,
    legalised,
)


def templates_for(workload: Workload, target: tvm.target.Target) -> list[str]:
    """The templates that can run `workload`, the one that TVM would pick first."""
    return [kernel for kernel in able_to_run(workload) if _suits(kernel, workload, target)]


def _suits(kernel: str, workload: Workload, target: tvm.target.Target) -> bool:
    if kernel == CONV_INT8_ARM:  # without a dot product, it takes only signed numbers
        has = target.features
        return bool(has.has_dotprod or (has.has_asimd and workload.dtypes[0] == "int8"))
    return kernel != CONV_INT8 or target_has_features("sse4.2", target)


@lru_cache(maxsize=4096)
def default(workload: Workload, target: tvm.target.Target) -> Config | None:
    """The schedule that TVM falls back on when it has no record."""
    kernels = [k for k in templates_for(workload, target) if legalised(workload, k) == workload]
    if not kernels:
        return None
    assert isinstance(workload, Weighted)
    w = workload
    kernel = kernels[0]
    entity = FallbackConfigEntity()
    data = te.placeholder(w.shape, w.dtypes[0])
    weight = te.placeholder(w.weight_shape, w.dtypes[1])
    with target:
        if not isinstance(w, Conv):
            _default_dense_pack_config(entity, w.shape[0], w.channels, w.shape[1])
        else:
            conv = entity, data, weight, w.strides, w.padding, w.dilation, w.dtypes[2]
            if kernel in INT8_LANES:
                _get_default_config_int8(*conv, int32_lanes=INT8_LANES[kernel])
            else:
                _get_default_config(*conv, is_depthwise=kernel == DEPTHWISE)
    knobs = [
        (name, tuple(map(int, knob.size)) if hasattr(knob, "size") else knob.val)
        for name, knob in entity._entity_map.items()
    ]
    return config_of(workload, kernel, knobs)
