"""An autotvm template for a schedule of TVM's that has no knobs, so that a log can time it.

Without it, each depthwise conv between two convs in NHWC would cost two transforms on CUDA.
"""

from typing import Any

from tvm import autotvm, te, topi

DEPTHWISE_NHWC = "depthwise_conv2d_nhwc.cuda"


def task_of(implementation: Any, attrs: Any, tensors: list[te.Tensor], result: Any) -> tuple | None:
    """The workload under which one of TVM's implementations is timed, if it is such a one."""
    # With more outputs than inputs, the schedule binds its threads to two different extents.
    if implementation.name != DEPTHWISE_NHWC or tensors[1].shape[3] != 1:
        return None
    geometry = map(attrs.get_int_tuple, ("strides", "padding", "dilation"))
    return autotvm.task.args_to_workload([*tensors, *geometry, result.dtype], DEPTHWISE_NHWC)


def _depthwise_nhwc(
    data: te.Tensor, weight: te.Tensor, strides: Any, padding: Any, dilation: Any, out_dtype: str
) -> tuple[te.Schedule, list[te.Tensor]]:
    autotvm.get_config().define_knob("schedule", [0])  # autotvm's tuners need a knob
    result = topi.nn.depthwise_conv2d_nhwc(
        data, weight, strides, padding, dilation, out_dtype=out_dtype
    )
    return topi.cuda.schedule_depthwise_conv2d_nhwc([result]), [data, weight, result]


if DEPTHWISE_NHWC not in autotvm.task.task.TASK_TABLE:
    autotvm.template(DEPTHWISE_NHWC, _depthwise_nhwc)
