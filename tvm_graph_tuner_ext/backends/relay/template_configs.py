"""Which of TVM's x86 templates can run a workload, and with which configs."""

import itertools
from functools import lru_cache
from typing import Any

import tvm
from tvm import te
from tvm.autotvm.task.space import FallbackConfigEntity
from tvm.target.codegen import target_has_features
from tvm.topi.x86.conv2d import _get_default_config
from tvm.topi.x86.conv2d_int8 import _get_default_config_int8
from tvm.topi.x86.dense import _default_dense_pack_config

from ...core.configs import Config, Cpu
from ...core.layouts import block_of
from ...core.workloads import MATRIX, Workload
from . import tasks
from .tasks import CONV, CONV_INT8, DENSE_NOPACK, DENSE_PACK, DEPTHWISE, INT8_GROUP, INT8_LANES


def templates_for(workload: Workload, target: tvm.target.Target) -> list[str]:
    """The templates that can run `workload`, the one that TVM would pick first."""
    return _templates(workload, _is_int8(workload) and target_has_features("sse4.2", target))


@lru_cache(maxsize=4096)
def default(workload: Workload, target: tvm.target.Target) -> Config | None:
    """The schedule that TVM falls back on when it has no record."""
    kernels = templates_for(workload, target)
    if not kernels:
        return None
    w, kernel, entity = workload, kernels[0], FallbackConfigEntity()
    data = te.placeholder(w.shape, w.dtypes[0])
    weight = te.placeholder(w.weight_shape, w.dtypes[1])
    conv = (entity, data, weight, w.strides, w.padding, w.dilation, w.dtypes[2])
    with target:
        if kernel == DENSE_PACK:
            _default_dense_pack_config(entity, w.shape[0], w.channels, w.shape[1])
        elif kernel == CONV_INT8:
            _get_default_config_int8(*conv, int32_lanes=INT8_LANES)
        else:
            _get_default_config(*conv, is_depthwise=kernel == DEPTHWISE)
    knobs = [
        (name, tuple(map(int, knob.size)) if hasattr(knob, "size") else knob.val)
        for name, knob in entity._entity_map.items()
    ]
    return tasks.config_of(workload, kernel, knobs)


def proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> list[Config]:
    """Configs worth timing between these layouts, the most promising first."""
    # Vectors of 8 or more lanes are x86's, which has the int8 instructions.
    kernels = _templates(workload, _is_int8(workload) and cpu.lanes >= 8)
    if not kernels:
        return []
    if workload.op == "dense":
        scored = _dense_knobs(workload, cpu) if in_layout == out_layout == MATRIX else []
    else:
        blocks = block_of(in_layout), block_of(out_layout)
        scored = _conv_knobs(workload, kernels[0], blocks[0] or 1, blocks[1] or 1, cpu)
    scored.sort(key=lambda item: item[0])
    configs = (tasks.config_of(workload, kernel, knobs.items()) for _, kernel, knobs in scored)
    layouts = (in_layout, out_layout)
    return list(dict.fromkeys(c for c in configs if c and (c.in_layout, c.out_layout) == layouts))


def _is_int8(w: Workload) -> bool:
    fits = w.shape[1] % INT8_GROUP == 0 and w.channels % INT8_LANES == 0
    return fits and w.dtypes == ("uint8", "int8", "int32")


def _templates(w: Workload, int8: bool) -> list[str]:
    if w.op == "dense" and len(w.shape) == 2:
        return [DENSE_PACK, DENSE_NOPACK]
    if w.op == "conv2d" and w.groups == 1:
        return [CONV_INT8, CONV] if int8 else [CONV]
    return [DEPTHWISE] if w.is_depthwise and w.channels == w.groups else []


_Scored = list[tuple[float, str, dict[str, Any]]]


def _conv_knobs(w: Workload, kernel: str, block_in: int, block_out: int, cpu: Cpu) -> _Scored:
    height, width = w.out_shape[2:]
    pointwise = w.window == (1, 1) and kernel != DEPTHWISE
    blocks = {"tile_ic": (-1, block_in), "tile_oc": (-1, block_out)}
    scored: _Scored = []
    for columns, other in itertools.product(_divisors(width, 32), (False, True)):
        rows = 2 if pointwise and other and height % 2 == 0 else 1
        knobs = {**blocks, "tile_ow": (-1, columns), "tile_oh": rows, "unroll_kw": not other}
        scored.append((_tile_cost(rows * columns, block_out, cpu), kernel, knobs))
    return scored


def _dense_knobs(w: Workload, cpu: Cpu) -> _Scored:
    scored: _Scored = []
    for rows, columns in itertools.product(
        _divisors(w.shape[0], 8), _divisors(w.channels, 8 * cpu.lanes)
    ):
        knobs = {"tile_y": (-1, 1, rows), "tile_x": (-1, 1, columns), "tile_k": (-1, 1)}
        scored.append((_tile_cost(rows, columns, cpu), DENSE_PACK, knobs))
    for depth in _divisors(w.shape[1], 8 * cpu.lanes):
        knobs = {"tile_y": (-1, 1), "tile_x": (-1, 1), "tile_k": (-1, depth)}
        scored.append((_tile_cost(1, depth, cpu), DENSE_NOPACK, knobs))
    return scored


def _tile_cost(points: int, block: int, cpu: Cpu) -> float:
    """Relative time per output of a register tile: `points` positions by `block` channels."""
    vectors = -(-block // cpu.lanes)
    accumulators = points * vectors
    # Two loads and two multiply-adds issue per cycle, and 8 sums in flight hide the latency.
    issue = max(accumulators, points + vectors, 8) + 0.25 * (points + vectors)
    spills = max(0, accumulators + min(points, vectors) + 1 - cpu.registers)
    return (issue + 2 * spills) / (points * block)


def _divisors(size: int, limit: int) -> list[int]:
    return [d for d in range(1, min(size, limit) + 1) if size % d == 0]
