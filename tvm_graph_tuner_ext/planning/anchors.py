"""Which ops begin a kernel, and which ops each such kernel takes in.

TVM's own tuners know only convs and dense layers, so the drop-in tuners and the passes do without.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..graph.epilogues import LIBRARY_OPS
from ..graph.graph import Node
from ..graph.layouts import are_neighbours, as_batch, transposed_axes
from ..graph.ops import SHUFFLE, composites
from ..graph.ops.open_sizes import STRETCH
from ..graph.ops.quantized import INTEGER_POOL, QUANTIZE
from ..graph.ops.reductions import reduced_axes
from ..graph.roles import ELEMENTWISE, RULES
from ..graph.sizes import is_open, may_reach
from ..graph.strided import Strided
from ..graph.workloads import (
    BYTES,
    COORDINATES,
    FLOAT64_FUNCTIONS,
    NUMBERS,
    REDUCTIONS,
    SCANS,
    Attention,
    DepthToSpace,
    Elementwise,
    Float64Function,
    GroupNorm,
    Join,
    Lookup,
    Matmul,
    Norm,
    Reduction,
    Resize,
    Scan,
    Scatter,
    Softmax,
    Top,
    Transpose,
    Workload,
)
from ..rewrites.shapes import WORTH_A_KERNEL
from .fusion import group_of, is_step, mapped_operand
from .network import Network, Op
from .workloads import workload_of

# TVM calls a library for each element of these, or narrows it alone.
_SLOW_IN_TVM = (*LIBRARY_OPS, composites.GELU, QUANTIZE)
_IN_VECTORS_IN_LOOPS = ("exp", "sigmoid", "tanh")
_WORTH_VECTORS = 256  # elements of such an op
_MANY_PARTS = 5  # a concat of fewer is worth fusing with the ops around it
_ON_BYTES = (INTEGER_POOL, "nn.max_pool2d", SHUFFLE)


def with_groups(net: Network) -> Network:
    """The network, with a fusion group for each op that has a workload."""
    taken: set[int] = set()
    for i in reversed(range(len(net.ops))):  # an op that two could take goes to the later
        if net.ops[i].workload:
            net.groups[i] = group_of(net, i, taken)
            taken.update(net.groups[i].members)
    return net


def with_kernels(net: Network) -> Network:
    """The network, with a workload and a fusion group for each op that begins a kernel."""
    for i, op in enumerate(net.ops):
        if not op.workload and net.graph.has_shapes(op.node) and op.node.spec:
            net.ops[i] = replace(op, workload=_workload(net, op))
        if _flattens_for_extremes(net, op):
            # As Relay wrote it, its new shape may refer to the axes of the written layout.
            node = replace(op.node, origin=None)
            net.ops[i] = replace(op, node=node, uses=(op.uses[0]._replace(is_view=True),))
    taken = {i for group in with_groups(net).groups.values() for i in group.members}
    for i, op in enumerate(net.ops):
        if i not in taken and (workload := _elementwise(net, i)):
            net.ops[i] = replace(op, workload=workload)
            group = group_of(net, i, taken)
            if _pays(net, group.members, taken):
                net.groups[i] = group
                taken.update(group.members)
            else:
                net.ops[i] = op
    return net


def _flattens_for_extremes(net: Network, op: Op) -> bool:
    """Whether only the least or the largest of all is taken, for which any layout will do."""
    node = op.node
    if node.op != "reshape" or not (node.spec and net.graph.has_shapes(node)):
        return False
    (flat,) = node.outputs
    if not op.uses[0].written or len(net.graph.shape(flat)) != 1:
        return False
    readers = net.consumers[flat]
    return all(i < len(net.ops) and _is_extreme_of_vector(net.ops[i].node) for i in readers)


def _is_extreme_of_vector(node: Node) -> bool:
    """One that reduces no axis would pass the elements on, in their order."""
    if node.op not in ("min", "max") or not node.spec:
        return False
    return bool(reduced_axes(1, node.attrs["axis"], node.attrs["exclude"]))


def _workload(net: Network, op: Op) -> Workload | None:
    node = op.node
    if not node.inputs:
        return None
    dtype = net.graph.values[node.inputs[0]].dtype
    result_type = net.graph.values[node.outputs[0]].dtype
    keeps_layout = op.uses[0].written == op.written == node.attrs.get("layout")
    if node.op == composites.PRODUCT:
        *shape, columns = node.attrs["sizes"]
        dtypes = dtype, dtype, result_type
        return Matmul("matmul", tuple(shape), columns, dtypes=dtypes, views=node.attrs["views"])
    if node.op in _ON_BYTES and dtype in BYTES:
        return workload_of(net.graph, node, op.written, dtype) if keeps_layout else None
    if workload := _join(net, op) or _on_any_rank(net, node):
        return workload
    if result_type != "float32":
        return None
    if node.op == composites.ATTENTION:
        return _attention(node)
    rank = len(net.graph.shape(node.inputs[0]))
    if rank == 2:
        return _on_rows(net, node)
    return _on_images(net, op) if rank == 4 and keeps_layout else None


def _attention(node: Node) -> Attention:
    *shape, keys, columns = node.attrs["sizes"]
    return Attention(
        "attention",
        tuple(shape),
        columns,
        keys,
        score_steps=node.attrs["steps"],
        zeros_for_nan=node.attrs["zeros_for_nan"],
        views=node.attrs["views"],
    )


def _on_rows(net: Network, node: Node) -> Workload | None:
    attrs = node.attrs
    data = net.graph.shape(node.inputs[0])
    out = net.graph.shape(node.outputs[0])
    if node.op == composites.NORM:
        return Norm(
            "layer_norm" if attrs["centred"] else "rms_norm", data, data[1], attrs["epsilon"]
        )
    if not may_reach(math.prod(out), WORTH_A_KERNEL):
        return None
    if node.op.endswith("softmax") and attrs["axis"] in (1, -1):
        return Softmax(node.op.removeprefix("nn."), data, data[1])
    if node.op == "take" and len(out) == 2 and (attrs["axis"], attrs["mode"]) == (0, "wrap"):
        indices = net.graph.values[node.inputs[1]]
        if indices.is_data and indices.dtype in ("int32", "int64"):
            dtypes = indices.dtype, "float32", "float32"
            return Lookup("lookup", out, out[1], table_rows=data[0], dtypes=dtypes)
    return None


def _on_images(net: Network, op: Op) -> Workload | None:
    node = op.node
    attrs = node.attrs
    data = net.graph.shape(node.inputs[0])
    out = net.graph.shape(node.outputs[0])
    if is_open(net.logical_shape(node.inputs[0])[1] if op.written else data[1]):
        return None
    if node.op == composites.GROUP_NORM:
        return GroupNorm("group_norm", data, data[1], attrs["epsilon"], attrs["groups"])
    if node.op == composites.DEPTH_TO_SPACE:
        return DepthToSpace(
            "depth_to_space", data, out[1], out[2:], attrs["block"], attrs["corner"]
        )
    if node.op != "image.resize2d" or not op.rule or not may_reach(math.prod(out), WORTH_A_KERNEL):
        return None
    data = net.logical_shape(node.inputs[0])
    coordinates = attrs["coordinate_transformation_mode"]
    if attrs["method"] == "linear" and coordinates in COORDINATES:
        return Resize("resize_linear", data, data[1], attrs["size"], coordinates)
    floors = coordinates == "asymmetric" and (attrs["rounding_method"] or "floor") == "floor"
    # Only there does TVM's float32 arithmetic round as exact arithmetic does.
    repeats = all(after % before == 0 for before, after in zip(data[2:], attrs["size"]))
    repeats = repeats or is_open((data[2:], attrs["size"]))  # no TVM computes those
    if attrs["method"] == "nearest_neighbor" and floors and repeats:
        return Resize("resize_nearest", data, data[1], attrs["size"], coordinates)
    return None


def _join(net: Network, op: Op) -> Workload | None:
    """A concat of channels is left to the kernels before it, which write their parts in place."""
    node = op.node
    shape, dtype = net.graph.static_type(op.node.outputs[0])
    if node.op != "concatenate" or len(node.inputs) < _MANY_PARTS or dtype not in NUMBERS + BYTES:
        return None
    axis = node.attrs["axis"]
    sizes = [math.prod(net.graph.shape(v)) for v in node.inputs]
    if (
        is_open(sizes)
        or 0 in sizes
        or sum(sizes) < WORTH_A_KERNEL
        or (op.rule and str(op.written)[axis] == "C")
    ):
        return None
    rows = as_batch(shape, [axis])[0]
    widths = tuple(size // rows for size in sizes)
    return Join("join", (1, rows, sum(widths)), sum(widths), widths, dtypes=(dtype,) * 3)


def _on_any_rank(net: Network, node: Node) -> Workload | None:
    """The workloads that take several number types, and see any tensor as a batch of matrices."""
    attrs = node.attrs
    shape, dtype = net.graph.static_type(node.inputs[0])
    size = math.prod(shape)
    alike = (dtype,) * 3
    if is_open(size) and node.op not in REDUCTIONS:
        return None
    if node.op == composites.TOP:
        dtypes = dtype, dtype, attrs["dtype"]
        return Top("top", shape, shape[2], attrs["count"], bool(attrs["largest"]), dtypes=dtypes)
    if node.op == composites.SCATTER:
        _, count, columns = net.graph.shape(node.inputs[1])
        whole_rows = columns < shape[2]
        dtypes = dtype, "int64", dtype
        return Scatter("scatter", shape, shape[2], count, attrs["way"], whole_rows, dtypes=dtypes)
    if node.op in FLOAT64_FUNCTIONS and dtype == "float64" and size >= _WORTH_VECTORS:
        return Float64Function(node.op, (1, 1, size), size, dtypes=alike)
    if not may_reach(size, WORTH_A_KERNEL):
        return None
    if node.op == "transpose" and dtype in NUMBERS + BYTES:
        order = transposed_axes(len(shape), attrs["axes"])
        view = Strided.whole(size).transposed(shape, order)
        # Where rows stay whole TVM moves them in vectors, and fuses that with the ops around it.
        if view and view.steps[-1][1] > 1:
            return Transpose("transpose", (1, 1, size), size, shape, order, dtypes=alike)
    if dtype not in NUMBERS:
        return None
    if node.op in SCANS:
        lines = as_batch(shape, [attrs["axis"]])
        return Scan(node.op, lines, lines[2], dtypes=alike)
    if node.op not in REDUCTIONS or ("int" in dtype and _fuses(net, node)):
        return None
    axes = reduced_axes(len(shape), attrs["axis"], attrs["exclude"])
    if not are_neighbours(axes):
        return None
    lines = as_batch(shape, axes)
    reduction = Reduction(node.op, lines, lines[2], dtypes=alike)
    return None if reduction.fault() else reduction


def _fuses(net: Network, reduction: Node) -> bool:
    """Whether TVM would never store its operand. LLVM puts a reduction of integers in vectors."""
    source = net.producers.get(reduction.inputs[0])
    is_pointwise = source is not None and RULES.get(net.ops[source].node.op) is ELEMENTWISE
    return is_pointwise and len(net.consumers[reduction.inputs[0]]) == 1


def _elementwise(net: Network, i: int) -> Workload | None:
    """The workload of an element-wise op, if it can begin a kernel."""
    op = net.ops[i]
    if op.workload or not net.graph.has_shapes(op.node) or RULES.get(op.node.op) is not ELEMENTWISE:
        return None
    shape = net.graph.shape(op.node.outputs[0])
    if (
        not may_reach(math.prod(shape), _WORTH_VECTORS)
        or (op.written and not op.rule)
        or not is_step(net, i)
    ):
        return None
    if (data := mapped_operand(net, op)) is None:
        return None
    if op.written:
        shape = net.logical_shape(op.node.outputs[0])
        if is_open(shape[1]):
            return None
    else:
        shape = math.prod(shape[:-1]), shape[-1]
    dtypes = net.graph.values[data.value].dtype, "float32", "float32"
    return Elementwise("map", shape, shape[1], dtypes=dtypes)


def _pays(net: Network, members: Sequence[int], taken: set[int]) -> bool:
    """Whether a kernel beats TVM, which would fuse the ops with others that have none."""
    slow = {net.ops[i].node.op for i in members}.intersection(_SLOW_IN_TVM)
    if slow.difference(_IN_VECTORS_IN_LOOPS if net.is_dynamic else ()):
        return True
    result = net.ops[members[-1]].node.outputs[0]
    size = math.prod(net.graph.shape(result))
    if not may_reach(size, WORTH_A_KERNEL):
        return False
    read = {use.value for i in members for use in net.ops[i].uses}
    beside = [net.producers.get(v) for v in read if math.prod(net.graph.shape(v)) == size]
    beside += net.consumers[result] if len(net.consumers[result]) == 1 else []
    others = {i for i in beside if i is not None and i < len(net.ops)} - taken - set(members)
    return all(net.ops[i].node.op in ("reshape", "concatenate", STRETCH) for i in others)
