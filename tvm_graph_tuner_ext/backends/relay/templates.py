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

from ...graph.epilogues import Task
from ...graph.layouts import to_layout
from ...graph.workloads import Conv, Weighted, Workload
from ...kernels.arguments import pack_weight, signature
from ...kernels.family import array_shape
from ...kernels.spec import Config, Kernel
from ...kernels.templates import (
    CONV,
    CONV_INT8,
    CONV_INT8_ARM,
    DENSE_NOPACK,
    DENSE_PACK,
    DEPTHWISE,
    TEMPLATES,
)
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
    workload: Workload, config: Config, data: relay.Expr, weight: np.ndarray, zero: Any = None
) -> relay.Expr:
    """`call`, with the weight packed, and with what the legalised workload needs around it."""
    given = config.in_layout
    wanted = config.out_layout
    w, config = TEMPLATES[config.kernel].as_compiled(workload, config)
    assert isinstance(w, Weighted)
    inputs = workload.shape[1]
    outputs = workload.channels
    if w != workload:
        weight = np.pad(
            weight, [(0, w.channels - outputs), (0, w.shape[1] - inputs), (0, 0), (0, 0)]
        )
    if given != config.in_layout:
        data = relay.nn.pad(data, [(0, 0), (0, w.shape[1] - inputs), (0, 0), (0, 0)])
        data = relay.layout_transform(data, given, config.in_layout)
    if w.dtypes != workload.dtypes:
        shift = relay.const(128, "int32")
        data = relay.cast(relay.cast(data, "int32") + shift, "uint8")
        zero = shift if zero is None else zero + shift
    if zero is not None and w.shape[2:] != workload.shape[2:]:
        assert isinstance(workload, Conv)
        top, left, bottom, right = workload.padding
        widths = [(0, 0), (0, 0), (top, bottom), (left, right), (0, 0)]
        data = relay.nn.pad(data, widths, relay.cast(relay.reshape(zero, ()), "uint8"))
    result = call(w, config, data, relay.Constant(tvm.nd.array(pack_weight(w, config, weight))))
    if zero is not None:
        sums = weight.sum((1, 2, 3), "int32").reshape(1, -1, 1, 1)
        result -= zero * relay.const(to_layout(sums, config.out_layout), "int32")
    if wanted != config.out_layout:
        result = relay.layout_transform(result, config.out_layout, wanted)
        result = relay.strided_slice(result, [0], [outputs], axes=[1])
    return result


def compile_kernel(
    kernel: Kernel, target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """A module whose function takes the data, the packed weight and the output."""
    inputs = [te.placeholder(shape, dtype) for shape, dtype in signature(kernel)[:-1]]
    with target:
        out = _compute(kernel.task.workload, kernel.config, inputs)
        schedule = _schedule(kernel.config, [out])
    with pass_context():
        return tvm.build(schedule, [*inputs, out], target, name=symbol)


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
