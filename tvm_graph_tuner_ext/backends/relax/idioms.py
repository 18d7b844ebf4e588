"""What Relax and its importers spell in their own way, read as the ops that the planner knows.

A rule looks back from the last op of its idiom. The ops that it passes over are pruned later,
unless something else reads them.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...core.layouts import Shape
from ...graph.graph import Graph, Node
from ...graph.ops import DENSE
from ...graph.roles import Attrs

_FOLDS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


class Idioms:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._indexed = graph, 0
        self._producers: dict[int, Node] = {}
        self._scalars: dict[tuple[str, bytes], int] = {}

    def read(self, op: str, inputs: Sequence[int], attrs: Attrs, shape: Shape) -> int | None:
        """The value of a call on static tensors, if it ends an idiom."""
        rule = _RULES.get(op)
        return rule(self, Node(op, tuple(inputs), (), attrs), shape) if rule else None

    def make(self, op: str, inputs: Sequence[int], shape: Shape, **attrs: Any) -> int:
        types = [(shape, self.dtype(inputs[0]))]
        return self.graph.add_node(op, inputs, types, attrs)[0]

    def reshape(self, value: int, shape: Shape) -> int:
        return value if self.graph.shape(value) == shape else self.make("reshape", [value], shape)

    def dtype(self, value: int) -> str:
        return self.graph.values[value].dtype

    def scalar(self, array: np.ndarray) -> int:
        """Equal scalars are one value, so that like ops merge."""
        key = str(array.dtype), array.tobytes()
        if key not in self._scalars:
            self._scalars[key] = self.graph.add_array(array)
        return self._scalars[key]

    def number(self, value: int) -> float | None:
        """The value of a scalar that is written in the model."""
        if value not in self._scalars.values():
            return None
        return float(self.graph.constants[value]())

    def behind(self, value: int, *ops: str) -> list[Node] | None:
        """The nodes reached by following first operands, if they are `ops`."""
        for node in self.graph.nodes[self._indexed :]:
            self._producers.update(dict.fromkeys(node.outputs, node))
        self._indexed, nodes = len(self.graph.nodes), []
        for op in ops:
            producer = self._producers.get(value)
            if producer is None or producer.op != op or not producer.inputs:
                return None
            nodes.append(producer)
            value = producer.inputs[0]
        return nodes


def _reshape(r: Idioms, node: Node, shape: Shape) -> int:
    return r.reshape(node.inputs[0], shape)


def _broadcast(r: Idioms, node: Node, shape: Shape) -> int | None:
    return node.inputs[0] if r.graph.shape(node.inputs[0]) == shape else None


def _dense(r: Idioms, node: Node, shape: Shape) -> int | None:
    x, weight = node.inputs
    sizes, types = r.graph.shape(weight), {r.dtype(x), r.dtype(weight), node.attrs["out_dtype"]}
    if r.graph.values[weight].is_data or len(sizes) != 2 or types - {None, "float32"}:
        return None
    rows = math.prod(shape[:-1])
    operands = (
        r.reshape(x, (rows, sizes[0])),
        r.make("transpose", [weight], sizes[::-1], axes=(1, 0)),
    )
    return r.reshape(r.make(DENSE, operands, (rows, sizes[1])), shape)


def _stacked(r: Idioms, node: Node, shape: Shape) -> int | None:
    """ONNX's Sum, Mean, Max and Min come as a reduction over their stacked operands."""
    found = r.behind(node.inputs[0], "stack")
    if not found or found[0].attrs["axis"] != 0 or node.attrs["axis"] != (0,):
        return None
    operands = found[0].inputs
    if node.attrs["keepdims"] or r.dtype(operands[0]) != "float32":
        return None
    total = reduce(lambda a, b: r.make(_FOLDS[node.op], [a, b], shape), operands)
    if node.op != "mean":
        return total
    return r.make("divide", [total, r.scalar(np.array(len(operands), "float32"))], shape)


def _lrn(r: Idioms, node: Node, shape: Shape) -> int | None:
    """ONNX's LRN comes as a 3-D average of squares."""
    x, divisor = node.inputs
    found = r.behind(
        divisor, "power", "add", "multiply", "reshape", "nn.avg_pool3d", "reshape", "multiply"
    )
    if not found or len(shape) != 4 or r.dtype(x) != "float32" or found[-1].inputs != (x, x):
        return None
    beta, bias, alpha = (r.number(step.inputs[1]) for step in found[:3])
    pool, size = found[4], found[4].attrs["pool_size"][0]
    expected: Attrs = {
        "pool_size": (size, 1, 1),
        "padding": (size // 2, 0, 0) * 2,
        "layout": "NCDHW",
    }
    expected |= {"strides": (1, 1, 1), "dilation": (1, 1, 1), "count_include_pad": True}
    shapes = [r.graph.values[v].shape for v in (x, *found[3].outputs, *pool.inputs, *pool.outputs)]
    if shapes != [shape] * 2 + [(shape[0], 1, *shape[1:])] * 2 or None in (beta, bias, alpha):
        return None
    if pool.attrs | expected != pool.attrs:
        return None
    return r.make("nn.lrn", [x], shape, size=size, axis=1, bias=bias, alpha=alpha, beta=beta)


def _silu(r: Idioms, node: Node, shape: Shape) -> int:
    return r.make("multiply", [*node.inputs, r.make("sigmoid", node.inputs, shape)], shape)


def _gelu(r: Idioms, node: Node, shape: Shape) -> int | None:
    (x,) = node.inputs
    if r.dtype(x) != "float32":
        return None
    root, half = (r.scalar(np.array(number, "float32")) for number in (0.5**0.5, 0.5))
    erf = r.make("erf", [r.make("multiply", [x, root], shape)], shape)
    share = r.make("add", [r.make("multiply", [erf, half], shape), half], shape)
    return r.make("multiply", [x, share], shape)


_RULES: dict[str, Callable[[Idioms, Node, Shape], int | None]] = {
    **dict.fromkeys(("reshape", "flatten", "squeeze", "expand_dims", "nn.batch_flatten"), _reshape),
    **dict.fromkeys(_FOLDS, _stacked),
    "broadcast_to": _broadcast,
    "matmul": _dense,
    "divide": _lrn,
    # Spelled in steps that a kernel's epilogue has.
    "square": lambda r, node, shape: r.make("multiply", node.inputs * 2, shape),
    "nn.silu": _silu,
    "nn.gelu": _gelu,
}
