"""Channel shuffle as one operator, which runs in any layout.

With the channels seen as a matrix of `groups` rows, the shuffle transposes that matrix.
"""

from collections.abc import Sequence

import tvm
from tvm import relay, te
from tvm.target import Target

from ....core.errors import TunerError
from ....core.layouts import PLAIN, block_of
from ..operators import declare
from .kinds import dims

OP_NAME = "graph_tuner.channel_shuffle"


def channel_shuffle(data: relay.Expr, groups: int, layout: str = PLAIN) -> relay.Call:
    block_of(layout)
    if groups < 1:
        raise TunerError(f"a channel shuffle needs at least one group, not {groups}")
    attrs = tvm.ir.make_node("DictAttrs", groups=int(groups), layout=layout)
    return relay.Call(tvm.ir.Op.get(OP_NAME), [data], attrs)


def _channels(shape: Sequence, layout: str) -> tvm.tir.PrimExpr:
    return shape[layout.index("C")] * (block_of(layout) or 1)


def _relation(types: Sequence[relay.Type], attrs: tvm.ir.DictAttrs) -> relay.Type | None:
    data, layout = types[0], str(attrs["layout"])
    block = block_of(layout)
    if not isinstance(data, relay.TensorType) or len(data.shape) != (5 if block else 4):
        return None
    channels = _channels(data.shape, layout)
    if not isinstance(channels, tvm.tir.IntImm) or int(channels) % int(attrs["groups"]):
        return None
    return data if not block or dims(data)[4] == block else None


def _compute(attrs: tvm.ir.DictAttrs, inputs: Sequence[te.Tensor], _: relay.Type) -> list:
    data, groups, layout = inputs[0], int(attrs["groups"]), str(attrs["layout"])
    axis, block = layout.index("C"), block_of(layout)
    per_group = int(_channels(data.shape, layout)) // groups

    def element(*index: tvm.tir.Var) -> tvm.tir.PrimExpr:
        at = list(index)
        channel = at[axis] * block + at[4] if block else at[axis]
        at[axis] = channel % groups * per_group + channel // groups
        if block:
            at[axis], at[4] = at[axis] // block, at[axis] % block
        return data(*at)

    return [te.compute(data.shape, element, name="channel_shuffle", tag="injective")]


@tvm.target.generic_func
def _schedule(attrs: tvm.ir.DictAttrs, outs: Sequence[te.Tensor], target: Target) -> te.Schedule:
    if "cpu" not in target.keys:
        return relay.op.strategy.schedule_injective(attrs, outs, target)
    # The stock schedule vectorises the scattered channels, which LLVM's verifier rejects.
    schedule, axes = te.create_schedule(outs[0].op), outs[0].op.axis
    stage = schedule[outs[0]]
    stage.parallel(stage.fuse(axes[0], axes[1]))
    if len(axes) == 5:
        stage.unroll(axes[4])
    return schedule


def _register() -> None:
    # Opaque, or it gets another op's schedule.
    declare(OP_NAME, {"data": "Tensor"}, _relation, relay.op.OpPattern.OPAQUE)
    relay.op.register_compute(OP_NAME, _compute)
    relay.op.op.register_schedule(OP_NAME, _schedule)
    relay.op.op.register_shape_func(OP_NAME, False, relay.op._tensor.elemwise_shape_func)


if OP_NAME not in tvm.ir.Op.list_op_names():
    _register()
