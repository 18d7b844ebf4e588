"""The stride of a 1x1 conv moves up to the convs before it, whose other pixels nothing reads.

In the first ResNets a stage begins with two such convs, so the block before it needs only a
quarter of its pixels.
"""

from collections.abc import Sequence

from ..graph.builder import Tensor
from ..graph.graph import Graph, Node
from ..graph.layouts import PLAIN, Shape
from ..graph.ops import CONV
from ..graph.ops.spec import ELEMENTWISE
from .demand import Demand
from .patterns import Call
from .rewriter import Operation, Rewriter, Table

_UNSTRIDED = (1, 1)
_DEEPEST = 200  # ops, which keeps the recursion within Python's limit


def _is_plain_conv(graph: Graph, node: Node) -> bool:
    if node.op != CONV or graph.values[node.outputs[0]].dtype != "float32":
        return False
    form = [node.attrs[name] for name in ("data_layout", "kernel_layout")]
    return form == [PLAIN, "OIHW"] and node.attrs["out_layout"] in ("", PLAIN)


def _is_pointwise(graph: Graph, conv: Node) -> bool:
    return graph.shape(conv.inputs[1])[2:] == (1, 1) and not any(conv.attrs["padding"])


def _read_by(graph: Graph, node: Node) -> Shape | None:
    if not (_is_plain_conv(graph, node) and _is_pointwise(graph, node)):
        return None
    strides = tuple(node.attrs["strides"])
    return None if strides == _UNSTRIDED else strides


def _needed_for(graph: Graph, node: Node, strides: Shape) -> Sequence[Shape | None] | None:
    if _is_plain_conv(graph, node) and tuple(node.attrs["strides"]) == _UNSTRIDED:
        return [strides if _is_pointwise(graph, node) else None, None]
    if not (node.spec and node.spec.role is ELEMENTWISE):
        return None
    shape = graph.shape(node.outputs[0])
    needs: list[Shape | None] = []
    for own, dtype, is_data in (graph.values[value] for value in node.inputs):
        if own == shape and dtype == "float32" and is_data:
            needs.append(strides)
        elif own is not None and set(own[-2:]) <= {1}:  # the same for every pixel
            needs.append(None)
        else:
            return None
    return needs


def _moved_up(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    if "demand" not in r.memo:
        r.memo["demand"] = Demand(r.original, _read_by, _needed_for)
    demand = r.memo["demand"]
    strides = demand.reads.get(node.result.value)
    if not (strides and demand.saves_work(x.value)):
        return None
    sampled = _sampled(r, x, strides, _DEEPEST)
    if sampled.shape[2:] != node.shape[2:]:  # open sizes may be equal, and not be known to be
        return None
    return r.remake(node, sampled, weight, strides=_UNSTRIDED)


def _sampled(r: Rewriter, x: Tensor, strides: Shape, depth: int) -> Tensor:
    """The pixels of an image at those strides."""
    if (x, strides) not in r.memo:
        source = r.source(x)
        if source and depth and r.memo["demand"].parts.get(x.value) == strides:
            r.memo[x, strides] = _computed(r, source, strides, depth - 1)
        else:
            r.memo[x, strides] = x.apply("nn.max_pool2d", pool_size=(1, 1), strides=strides)
    sampled: Tensor = r.memo[x, strides]
    return sampled


def _computed(r: Rewriter, node: Operation, strides: Shape, depth: int) -> Tensor:
    demand = r.memo["demand"]
    needs = demand.needs[node.result.value]
    attrs = node.attrs
    if node.op == CONV and not demand.saves_work(node.inputs[0].value):
        needs = [None, None]
        attrs = attrs | {"strides": strides}
    inputs = [_sampled(r, x, strides, depth) if need else x for x, need in zip(node.inputs, needs)]
    return r.apply(node.op, *inputs, name=node.name, **attrs)[0]


TABLE: Table = [(Call(CONV, "x", "weight"), _moved_up)]
