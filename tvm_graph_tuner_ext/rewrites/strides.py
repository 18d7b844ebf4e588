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
from .demand import Demand, Narrowing
from .patterns import Call
from .rewriter import Operation, Rewriter, Table

_UNSTRIDED = (1, 1)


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


class _Sampling(Narrowing[Shape]):
    """A part is the pixels of an image at some strides."""

    def taken(self, x: Tensor, part: Shape) -> Tensor:
        return x.apply("nn.max_pool2d", pool_size=(1, 1), strides=part)

    def computed(self, node: Operation, part: Shape, depth: int) -> Tensor:
        if node.op == CONV and not self.demand.saves_work(node.inputs[0].value):
            attrs = node.attrs | {"strides": part}
            return self.r.apply(CONV, *node.inputs, name=node.name, **attrs)[0]
        needs = zip(node.inputs, self.demand.needs[node.result.value])
        inputs = [self.part_of(x, part, depth) if need else x for x, need in needs]
        return self.r.apply(node.op, *inputs, name=node.name, **node.attrs)[0]


def _moved_up(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    if _Sampling not in r.memo:
        r.memo[_Sampling] = _Sampling(r, Demand(r.original, _read_by, _needed_for))
    sampling: _Sampling = r.memo[_Sampling]
    if not (strides := sampling.read_by(node)):
        return None
    sampled = sampling.part_of(x, strides)
    if sampled.shape[2:] != node.shape[2:]:  # open sizes may be equal, and not be known to be
        return None
    return r.remake(node, sampled, weight, strides=_UNSTRIDED)


TABLE: Table = [(Call(CONV, "x", "weight"), _moved_up)]
