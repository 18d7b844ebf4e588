"""Which nodes a kernel can run, and as what workload."""

from dataclasses import replace

from ..graph.graph import Graph, Node
from ..graph.layouts import Shape, logical_shape
from ..graph.ops import CONV, DENSE, SHUFFLE, four_sides
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE, INTEGER_POOL, WIDEN
from ..graph.sizes import is_open, larger, surely
from ..graph.workloads import ChannelShuffle, Conv, Dense, Lrn, Pool, Storage, Workload

_POOLS = {
    "nn.max_pool2d": "max_pool2d",
    "nn.avg_pool2d": "avg_pool2d",
    "nn.global_max_pool2d": "max_pool2d",
    "nn.global_avg_pool2d": "avg_pool2d",
    "nn.adaptive_max_pool2d": "max_pool2d",
    "nn.adaptive_avg_pool2d": "avg_pool2d",
    INTEGER_POOL: "avg_pool2d",
}
_CONVS = (CONV, INTEGER_CONV)
_DENSES = (DENSE, INTEGER_DENSE)


def workload_of(
    graph: Graph, node: Node, layout: str | None, dtype: str = "float32"
) -> Workload | None:
    """The workload of a node whose data is written in `layout`, if it has one.

    An op with no weight has one only if its data is of `dtype`.
    """
    types = [graph.values[value] for value in node.inputs + node.outputs]
    if not node.inputs or any(not t.shape or 0 in t.shape for t in types):
        return None
    data = graph.shape(node.inputs[0])
    out = graph.shape(node.outputs[0])
    dtypes = (types[0].dtype, types[1].dtype, types[-1].dtype)
    if node.op in _CONVS + _DENSES and types[1].is_data:
        return None  # its weights could not be packed at compile time
    if node.op in _DENSES:
        has_zero_point = node.op == INTEGER_DENSE
        dense = Dense("dense", data, out[-1], dtypes=dtypes, has_zero_point=has_zero_point)
        return dense if len(data) == 2 else None
    if layout is None or len(data) != 4:
        return None
    data = logical_shape(data, layout)
    out = logical_shape(out, layout)
    attrs = node.attrs
    if is_open(data[1]):
        return None
    if node.op in _CONVS and attrs["kernel_layout"] == "OIHW":
        conv = conv_of(graph, node, layout)
        return conv if conv and conv.weight_shape == graph.shape(node.inputs[1]) else None
    if dtypes[0] != dtype:
        return None
    dtypes = dtype, dtype, dtypes[2]
    if node.op in _POOLS:
        pool = _pool(node, data, out)
        return pool and replace(pool, dtypes=dtypes)
    if node.op == "nn.lrn" and layout[attrs["axis"]] == "C" and attrs["size"] % 2:
        return Lrn(
            "lrn", data, data[1], attrs["size"], attrs["bias"], attrs["alpha"], attrs["beta"]
        )
    if node.op == SHUFFLE:
        return ChannelShuffle(
            "channel_shuffle", data, data[1], groups=attrs["groups"], dtypes=dtypes
        )
    return None


def storage_of(graph: Graph, widening: Node) -> Storage:
    if widening.op != WIDEN:
        return Storage(16)
    attrs = widening.attrs
    has_zeros = graph.number(widening.inputs[2]) != 2 ** (attrs["bits"] - 1)
    return Storage(attrs["bits"], attrs["block"], has_zeros, attrs["rounds"])


def conv_of(graph: Graph, node: Node, layout: str) -> Conv | None:
    """The workload of a conv whose weight has its four axes in any order."""
    data, weight = node.inputs[:2]
    (result,) = node.outputs
    attrs = node.attrs
    conv = Conv(
        "conv2d",
        logical_shape(graph.shape(data), layout),
        logical_shape(graph.shape(result), layout)[1],
        window=tuple(graph.shape(weight)[attrs["kernel_layout"].index(axis)] for axis in "HW"),
        strides=attrs["strides"],
        padding=four_sides(attrs["padding"]),
        dilation=attrs["dilation"],
        groups=attrs["groups"],
        dtypes=(graph.values[data].dtype, graph.values[weight].dtype, graph.values[result].dtype),
        has_zero_point=node.op == INTEGER_CONV,
    )
    return conv if all(map(surely, conv.padding)) else None


def _pool(node: Node, data: Shape, out: Shape) -> Workload | None:
    attrs = node.attrs
    if "pool_size" not in attrs and out[2:] != (1, 1):
        return None
    window = attrs.get("pool_size", data[2:])
    strides = attrs.get("strides", (1, 1))
    written = four_sides(attrs.get("padding", [0]))
    # ceil_mode is more padding at the far ends, which never counts in an average.
    reach = [(out[2 + i] - 1) * strides[i] + window[i] - data[2 + i] - written[i] for i in (0, 1)]
    padding = written
    if attrs.get("ceil_mode"):
        padding = (*written[:2], *map(larger, written[2:], reach))
    dilated = attrs.get("dilation", (1, 1)) != (1, 1)
    if dilated or any(pad and not surely(size - 1 - pad) for pad, size in zip(padding, window * 2)):
        return None  # some window may hold nothing but padding
    if _POOLS[node.op] == "max_pool2d":
        return Pool("max_pool2d", data, data[1], window, strides, padding)
    counted = written if attrs.get("count_include_pad") else (0, 0, 0, 0)
    return Pool("avg_pool2d", data, data[1], window, strides, padding, counted_padding=counted)
