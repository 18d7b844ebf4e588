"""Workloads for the rest of the model: the ops that TVM's own tuners know nothing of.

The drop-in tuners and the passes plan without them.
"""

import math
from dataclasses import replace

from ..core.layouts import Shape
from ..core.workloads import BYTES, COORDINATES, LIBRARY_OPS, REDUCTIONS, Workload
from ..graph.ops import SHUFFLE, composites
from ..graph.ops.quantized import INTEGER_POOL, QUANTIZE
from ..graph.ops.reductions import reduced_axes
from ..graph.rewrites.shapes import FEWEST_CHANNELS, WORTH_A_KERNEL
from ..graph.roles import ELEMENTWISE, RULES
from .fusion import chain, is_step, mapped_operand
from .network import Network, Op
from .workloads import workload_of

# TVM calls a library for each element of these, or narrows it alone.
_SLOW_IN_TVM = (*LIBRARY_OPS, composites.GELU, QUANTIZE)
_WORTH_VECTORS = 256  # elements of such an op
_ON_BYTES = (INTEGER_POOL, "nn.max_pool2d", SHUFFLE)


def add_workloads(net: Network) -> Network:
    for i, op in enumerate(net.ops):
        if not op.workload and net.graph.is_static(op.node) and op.node.spec:
            net.ops[i] = replace(op, workload=_workload(net, op))
    taken: set[int] = set()
    for i, op in enumerate(net.ops):
        if op.workload:
            taken.update(chain(net, i))
    for i, op in enumerate(net.ops):
        if i not in taken and (workload := _map(net, i)):
            net.ops[i] = replace(op, workload=workload)
            members = chain(net, i, lambda j: j not in taken and is_step(net, j))
            if _pays(net, members, taken):
                taken.update(members)
            else:
                net.ops[i] = op
    return net


def _workload(net: Network, op: Op) -> Workload | None:
    node, attrs, graph = op.node, op.node.attrs, net.graph
    if not node.inputs:
        return None
    (data, dtype), (out, result) = map(graph.static_type, (node.inputs[0], node.outputs[0]))
    if node.op == composites.PRODUCT:
        return replace(Workload.of_matmul(**attrs), dtypes=(dtype, dtype, result))
    if node.op in _ON_BYTES and dtype in BYTES:
        agrees = op.uses[0].written == op.written == attrs["layout"]
        return workload_of(graph, node, op.written, dtype) if agrees else None
    if result != "float32":
        return None
    if node.op == composites.ATTENTION:
        return Workload.of_attention(**attrs)
    if node.op == composites.NORM and len(data) == 2:
        return Workload.of_norm(
            "layer_norm" if attrs["centred"] else "rms_norm", data, attrs["epsilon"]
        )
    is_large, is_image = (
        math.prod(out) >= WORTH_A_KERNEL,
        len(data) == 4 and op.uses[0].written == op.written == attrs.get("layout"),
    )
    if node.op.endswith("softmax") and is_large and len(data) == 2 and attrs["axis"] in (1, -1):
        return Workload(node.op.removeprefix("nn."), data, data[1])
    if node.op in REDUCTIONS and math.prod(data) >= WORTH_A_KERNEL:
        return _reduction(node.op, data, reduced_axes(len(data), attrs["axis"], attrs["exclude"]))
    if node.op == "take" and is_large and len(data) == len(out) == 2:
        _, index_type, is_data = graph.values[node.inputs[1]]
        if (
            (attrs["axis"], attrs["mode"]) == (0, "wrap")
            and index_type in ("int32", "int64")
            and is_data
        ):
            return Workload.of_lookup(out[0], data, index_type)
    if not is_image:
        return None
    if node.op == composites.GROUP_NORM:
        return Workload.of_norm("group_norm", data, attrs["epsilon"], attrs["groups"])
    if node.op == composites.DEPTH_TO_SPACE:
        return Workload.of_depth_to_space(data, attrs["block"], attrs["corner"], attrs["size"])
    if node.op == "image.resize2d" and is_large and op.rule:
        data, way = net.logical_shape(node.inputs[0]), attrs["coordinate_transformation_mode"]
        kind = {"linear": "resize_linear"}.get(attrs["method"])
        floors = (way, attrs["rounding_method"] or "floor") == ("asymmetric", "floor")
        # Only there does TVM's float32 arithmetic round as exact arithmetic does.
        repeats = all(after % before == 0 for before, after in zip(data[2:], attrs["size"]))
        if attrs["method"] == "nearest_neighbor" and floors and repeats:
            kind = "resize_nearest"
        if kind and way in COORDINATES:
            return Workload.of_resize(kind, data, attrs["size"], way)
    return None


def _reduction(op: str, shape: Shape, axes: Shape) -> Workload | None:
    if not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        return None
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    stack = tuple(map(math.prod, parts))
    return Workload(op, stack, stack[2])


def _map(net: Network, i: int) -> Workload | None:
    """For an element-wise op that can begin a kernel."""
    op = net.ops[i]
    if op.workload or not net.graph.is_static(op.node) or RULES.get(op.node.op) is not ELEMENTWISE:
        return None
    shape = net.graph.shape(op.node.outputs[0])
    if math.prod(shape) < _WORTH_VECTORS or (op.written and not op.rule) or not is_step(net, i):
        return None
    if (data := mapped_operand(net, op)) is None:
        return None
    if op.written:
        shape = net.logical_shape(op.node.outputs[0])
    else:
        shape = math.prod(shape[:-1]), shape[-1]
    dtypes = net.graph.values[data.value].dtype, "float32", "float32"
    workload = Workload("map", shape, shape[1], dtypes=dtypes)
    return workload if op.written or shape[1] >= FEWEST_CHANNELS else None


def _pays(net: Network, members: list[int], taken: set[int]) -> bool:
    """Whether a kernel beats TVM, which would fuse the ops with others that have none."""
    if any(net.ops[i].node.op in _SLOW_IN_TVM for i in members):
        return True
    result = net.ops[members[-1]].node.outputs[0]
    size = math.prod(net.graph.shape(result))
    if size < WORTH_A_KERNEL:
        return False
    read = {use.value for i in members for use in net.ops[i].uses}
    beside = [net.producers.get(v) for v in read if math.prod(net.graph.shape(v)) == size]
    beside += net.consumers[result] if len(net.consumers[result]) == 1 else []
    others = {i for i in beside if i is not None and i < len(net.ops)} - taken - set(members)
    return all(net.ops[i].node.op in ("reshape", "concatenate") for i in others)
