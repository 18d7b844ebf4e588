"""Channel shuffle as one operator, which runs in any layout.

With the channels seen as a matrix of `groups` rows, the shuffle transposes that matrix.
"""

from collections.abc import Sequence

import tvm
from tvm import relay, te
from tvm.target import Target

from ...core import arguments
from ...core.errors import TunerError
from ...graph.layouts import PLAIN, block_of
from ...graph.ops import SHUFFLE
from .operators import declare


def channel_shuffle(data: relay.Expr, groups: int, layout: str = PLAIN) -> relay.Call:
    arguments.instance("data", data, relay.Expr, "a Relay expression")
    block_of(arguments.text("layout", layout, "a layout such as NCHW"))
    if not hasattr(groups, "__index__") or groups < 1:
        raise TunerError(f"groups is {groups!r}; a channel shuffle needs at least one group")
    attrs = tvm.ir.make_node("DictAttrs", groups=int(groups), layout=layout)
    return relay.Call(tvm.ir.Op.get(SHUFFLE), [data], attrs)


def _channels(shape: Sequence, layout: str) -> tvm.tir.PrimExpr:
    return shape[layout.index("C")] * (block_of(layout) or 1)


def _relation(types: Sequence[relay.Type], attrs: tvm.ir.DictAttrs) -> relay.Type | None:
    data = types[0]
    layout = str(attrs["layout"])
    block = block_of(layout)
    if not isinstance(data, relay.TensorType) or len(data.shape) != (5 if block else 4):
        return None
    channels = _channels(data.shape, layout)
    if not isinstance(channels, tvm.tir.IntImm) or int(channels) % int(attrs["groups"]):
        return None
    return data if not block or getattr(data.shape[4], "value", None) == block else None


def _compute(attrs: tvm.ir.DictAttrs, inputs: Sequence[te.Tensor], _: relay.Type) -> list:
    data = inputs[0]
    groups = int(attrs["groups"])
    layout = str(attrs["layout"])
    axis = layout.index("C")
    block = block_of(layout)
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
    schedule = te.create_schedule(outs[0].op)
    axes = outs[0].op.axis
    stage = schedule[outs[0]]
    stage.parallel(stage.fuse(axes[0], axes[1]))
    if len(axes) == 5:
        stage.unroll(axes[4])
    return schedule


def _register() -> None:
    # Opaque, or it gets another op's schedule.
    declare(SHUFFLE, {"data": "Tensor"}, _relation, relay.op.OpPattern.OPAQUE)
    relay.op.register_compute(SHUFFLE, _compute)
    relay.op.op.register_schedule(SHUFFLE, _schedule)
    relay.op.op.register_shape_func(SHUFFLE, False, relay.op._tensor.elemwise_shape_func)


if SHUFFLE not in tvm.ir.Op.list_op_names():
    _register()
