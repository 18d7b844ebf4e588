"""Workloads for the rest of the model: the ops that TVM's own tuners know nothing of.

The drop-in tuners and the passes plan without them.
"""

import math
from dataclasses import replace

from ..graph.graph import Node
from ..graph.layouts import Shape, as_stack
from ..graph.ops import SHUFFLE, composites
from ..graph.ops.quantized import INTEGER_POOL, QUANTIZE
from ..graph.ops.reductions import reduced_axes
from ..graph.roles import ELEMENTWISE, RULES
from ..graph.strided import Strided
from ..graph.workloads import (
    BYTES,
    COORDINATES,
    FLOAT64_FUNCTIONS,
    LIBRARY_OPS,
    NUMBERS,
    REDUCTIONS,
    SCANS,
    Workload,
)
from ..rewrites.shapes import WORTH_A_KERNEL
from .fusion import chain, is_step, mapped_operand
from .network import Network, Op
from .workloads import workload_of

# TVM calls a library for each element of these, or narrows it alone.
_SLOW_IN_TVM = (*LIBRARY_OPS, composites.GELU, QUANTIZE)
_WORTH_VECTORS = 256  # elements of such an op
_MANY_PARTS = 5  # a concat of fewer is worth fusing with the ops around it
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
    if workload := _join(net, op) or _without_layout(net, node):
        return workload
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


def _join(net: Network, op: Op) -> Workload | None:
    """A concat of channels is left to the kernels before it, which write their parts in place."""
    node, (shape, dtype) = op.node, net.graph.static_type(op.node.outputs[0])
    if node.op != "concatenate" or len(node.inputs) < _MANY_PARTS or dtype not in NUMBERS + BYTES:
        return None
    axis, sizes = node.attrs["axis"], [math.prod(net.graph.shape(v)) for v in node.inputs]
    if 0 in sizes or sum(sizes) < WORTH_A_KERNEL or (op.rule and str(op.written)[axis] == "C"):
        return None
    rows = as_stack(shape, [axis])[0]
    return Workload.of_join(rows, tuple(size // rows for size in sizes), dtype)


def _without_layout(net: Network, node: Node) -> Workload | None:
    """For the ops whose kernels take several number types, and see any tensor as a stack."""
    (shape, dtype), attrs = net.graph.static_type(node.inputs[0]), node.attrs
    size = math.prod(shape)
    if node.op == composites.TOP:
        return Workload.of_top(shape, dtype, attrs["count"], attrs["largest"], attrs["dtype"])
    if node.op == composites.SCATTER:
        return Workload.of_scatter(shape, dtype, net.graph.shape(node.inputs[1]), attrs["way"])
    if node.op in FLOAT64_FUNCTIONS and dtype == "float64" and size >= _WORTH_VECTORS:
        return Workload.of_lines(node.op, (1, 1, size), dtype)
    if size < WORTH_A_KERNEL:
        return None
    if node.op == "transpose" and dtype in NUMBERS + BYTES:
        order = tuple(axis % len(shape) for axis in attrs["axes"] or reversed(range(len(shape))))
        view = Strided.whole(size).transposed(shape, order)
        # Where rows stay whole TVM moves them in vectors, and fuses that with the ops around it.
        return (
            Workload.of_transpose(shape, order, dtype) if view and view.steps[-1][1] > 1 else None
        )
    if dtype not in NUMBERS or ("int" in dtype and node.op in REDUCTIONS and _fuses(net, node)):
        return None
    axes: Shape = ()
    if node.op in REDUCTIONS and not (node.op == "mean" and "int" in dtype):
        axes = reduced_axes(len(shape), attrs["axis"], attrs["exclude"])
    elif node.op in SCANS:
        axes = (attrs["axis"],)
    are_neighbours = bool(axes) and axes[-1] - axes[0] + 1 == len(axes)
    return Workload.of_lines(node.op, as_stack(shape, axes), dtype) if are_neighbours else None


def _fuses(net: Network, reduction: Node) -> bool:
    """Whether TVM would never store its operand. LLVM puts a reduction of integers in vectors."""
    source = net.producers.get(reduction.inputs[0])
    is_pointwise = source is not None and RULES.get(net.ops[source].node.op) is ELEMENTWISE
    return is_pointwise and len(net.consumers[reduction.inputs[0]]) == 1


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
    return Workload("map", shape, shape[1], dtypes=dtypes)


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
