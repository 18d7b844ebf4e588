"""TVM's own templates behind one Relay op that carries its config.

autotvm looks configs up by workload or by position. This op needs no look-up, so two like convs
can run different schedules, under any dispatch context or none.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay, te
from tvm.autotvm.task import ConfigEntity
from tvm.topi import arm_cpu, x86

from ...core.targets import TargetInfo
from ...graph.epilogues import Task
from ...graph.layouts import to_layout
from ...graph.workloads import BYTES, Conv, Weighted, Workload
from ...kernels.arguments import pack_weight, signature, trial_kernel
from ...kernels.family import array_shape
from ...kernels.logged import logged_template
from ...kernels.spec import Config, Kernel
from ...kernels.templates import (
    CONV,
    CONV_INT8,
    CONV_INT8_ARM,
    DENSE_NOPACK,
    DENSE_PACK,
    DEPTHWISE,
)
from . import logged_templates
from .context import pass_context
from .operators import declare
from .tasks import entity_of

OP = "graph_tuner.template"

# Under autotvm's decorators, `__wrapped__` is the function that takes the config as an argument.
_TOPI = {
    CONV: (x86.conv2d_NCHWc, x86.schedule_conv2d_NCHWc),
    CONV_INT8: (x86.conv2d_NCHWc_int8, x86.schedule_conv2d_NCHWc_int8),
    CONV_INT8_ARM: (arm_cpu.conv2d_NCHWc_int8, arm_cpu.schedule_conv2d_NCHWc_int8),
    DEPTHWISE: (x86.depthwise_conv2d_NCHWc, x86.schedule_depthwise_conv2d_NCHWc),
    DENSE_PACK: (x86.dense_pack, x86.schedule_dense_pack),
    DENSE_NOPACK: (x86.dense_nopack, x86.schedule_dense_nopack),
}


def call(
    workload: Workload, config: Config, data: relay.Expr, packed_weight: relay.Expr
) -> relay.Expr:
    """Run `workload` on `data`, which is in the config's input layout."""
    spec = json.dumps([Task(workload).to_json(), config.to_json()], default=int)
    attrs = tvm.ir.make_node("DictAttrs", spec=spec)
    return relay.Call(relay.op.get(OP), [data, packed_weight], attrs)


def apply(
    kernel: Kernel, data: relay.Expr, weight: np.ndarray, zero: Any, info: TargetInfo
) -> relay.Expr:
    """Run any template, with its weight packed, and with what its own workload needs around it."""
    workload = kernel.task.workload
    given = kernel.config.in_layout
    wanted = kernel.config.out_layout
    task, config = trial_kernel(kernel)
    w = task.workload
    assert isinstance(w, Weighted)
    more_inputs = w.shape[1] - workload.shape[1]
    more_outputs = w.channels - workload.channels
    if more_inputs or more_outputs:
        weight = np.pad(weight, [(0, more_outputs), (0, more_inputs), (0, 0), (0, 0)])
    if given != config.in_layout:
        data = relay.nn.pad(data, [(0, 0), (0, more_inputs), (0, 0), (0, 0)])
        data = relay.layout_transform(data, given, config.in_layout)
    data, zero = _in_type(data, zero, workload.dtypes[0], w.dtypes[0])
    if w.shape[2:] != workload.shape[2:]:
        assert isinstance(workload, Conv)
        fill = relay.const(0) if zero is None else relay.reshape(zero, ())
        data = relay.nn.pad(data, _widths(workload, config), relay.cast(fill, w.dtypes[0]))
    if logged_template(config.kernel):
        result = logged_templates.call(w, config, data, weight.astype(w.dtypes[1]), info)
    else:
        result = call(w, config, data, relay.Constant(tvm.nd.array(pack_weight(w, config, weight))))
    if zero is not None:
        sums = weight.reshape(w.channels, -1).sum(1, "int32")
        if isinstance(w, Conv):
            sums = to_layout(sums.reshape(1, -1, 1, 1), config.out_layout)
        result -= zero * relay.const(sums, "int32")
    if wanted != config.out_layout:
        result = relay.layout_transform(result, config.out_layout, wanted)
        result = relay.strided_slice(result, [0], [workload.channels], axes=[1])
    return result


def _in_type(data: relay.Expr, zero: Any, given: str, wanted: str) -> tuple[relay.Expr, Any]:
    """The same numbers in another type, and their zero point there, if they still have one."""
    if wanted not in BYTES and zero is not None:
        return relay.cast(data, wanted) - relay.cast(zero, wanted), None
    if wanted == given:
        return data, zero
    if wanted not in BYTES:
        return relay.cast(data, wanted), None
    shift = relay.const(128 if wanted == "uint8" else -128, "int32")
    data = relay.cast(relay.cast(data, "int32") + shift, wanted)
    return data, shift if zero is None else zero + shift


def _widths(conv: Conv, config: Config) -> list[tuple[int, int]]:
    """A conv's padding, for each axis of its data."""
    top, left, bottom, right = conv.padding
    sides = {"H": (top, bottom), "W": (left, right)}
    return [sides.get(axis, (0, 0)) for axis in config.in_layout if axis.isalpha()]


def compile_kernel(
    kernel: Kernel, target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """A module whose function takes the data, the packed weight and the output."""
    workload = kernel.task.workload
    if logged_template(kernel.config.kernel):
        schedule, arguments = logged_templates.scheduled(workload, kernel.config, target)
    else:
        inputs = [te.placeholder(shape, dtype) for shape, dtype in signature(kernel)[:-1]]
        with target:
            out = _compute(workload, kernel.config, inputs)
            schedule = _schedule(kernel.config, [out])
        arguments = [*inputs, out]
    with pass_context(bare=True):
        return tvm.build(schedule, arguments, target, name=symbol)


def _compute(w: Workload, config: Config, inputs: Sequence[te.Tensor]) -> te.Tensor:
    settings: tuple[Any, ...] = (None,)  # a dense layer's bias
    if isinstance(w, Conv):
        settings = w.strides, w.padding, w.dilation, config.in_layout, config.out_layout
    entity = ConfigEntity.from_json_dict(entity_of(config))
    return _TOPI[config.kernel][0].__wrapped__(entity, *inputs, *settings, w.dtypes[2])


def _schedule(config: Config, outs: Sequence[te.Tensor]) -> te.Schedule:
    entity = ConfigEntity.from_json_dict(entity_of(config))
    return _TOPI[config.kernel][1].__wrapped__(entity, outs)


def _spec(attrs: Any) -> tuple[Workload, Config]:
    task, config = json.loads(str(attrs["spec"]))
    return Task.from_json(task).workload, Config.from_json(config)


def _result_type(_: Any, attrs: Any) -> relay.TensorType:
    workload, config = _spec(attrs)
    return relay.TensorType(array_shape(workload.out_shape, config.out_layout), workload.dtypes[2])


def _strategy(attrs: Any, inputs: Any, out_type: Any, target: Any) -> relay.op.OpStrategy:
    workload, config = _spec(attrs)

    def schedule(_: Any, outs: Any, target: tvm.target.Target) -> te.Schedule:
        with target:
            return _schedule(config, outs)

    strategy = relay.op.OpStrategy()
    strategy.add_implementation(
        lambda _, inputs, __: [_compute(workload, config, inputs)], schedule, name=config.kernel
    )
    return strategy


def _register() -> None:
    arguments = {"data": "Tensor", "weight": "Tensor"}
    declare(OP, arguments, _result_type, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE)
    relay.op.op.register_strategy(OP, tvm.target.override_native_generic_func(OP)(_strategy))


if OP not in tvm.ir.Op.list_op_names():
    _register()
