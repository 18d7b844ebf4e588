"""Rewrites that bring a graph to the few forms that kernels know.

Batch norm, bias and per-channel scales fold into the weights before them, zero padding folds
into the conv after it, and a channel shuffle becomes one node. New constants are nodes too, so
no weight is touched until a module is written.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..core.layouts import Shape
from .graph import Graph, Node
from .ops import CONV, DENSE, SHUFFLE, four_sides


def simplify(graph: Graph) -> Graph:
    """An equivalent graph in canonical form."""
    graph = graph.pruned()
    for rules in (_EXPANSIONS, _FOLDS):
        graph = _Rewriter(graph).run(rules)
    return graph


class _Rewriter:
    """Copies a graph node by node. A rule may give the value that replaces a node's output."""

    def __init__(self, source: Graph) -> None:
        self.source, self.graph = source, source.emptied()
        self.uses = source.use_counts()
        self._producers: dict[int, Node] = {}

    def run(self, rules: dict[str, "_Rule"]) -> Graph:
        renamed: dict[int, int] = {}
        for node in self.source.nodes:
            node = replace(node, inputs=tuple(renamed.get(v, v) for v in node.inputs))
            static = all(self.graph.values[v].shape is not None for v in node.inputs + node.outputs)
            eligible = node.op in rules and static and self.graph.is_data(node)
            first_only = not any(self.uses[value] for value in node.outputs[1:])
            value = rules[node.op](self, node) if eligible and first_only else None
            if value is None:
                self.graph.nodes.append(node)
                self._producers.update(dict.fromkeys(node.outputs, node))
            else:
                renamed[node.outputs[0]] = value
                self.uses[value] += self.uses[node.outputs[0]] - (value in node.inputs)
        self.graph.outputs = [renamed.get(value, value) for value in self.source.outputs]
        return self.graph.pruned()

    def sole_source(self, value: int, *ops: str) -> Node | None:
        """The node behind a value that has no other user, if it is one of `ops`."""
        node = self._producers.get(value)
        return node if node and node.op in ops and self.uses[value] <= 1 else None

    def is_constant(self, value: int) -> bool:
        return not self.graph.values[value].is_data

    def make(
        self, op: str, inputs: Sequence[int], shape: Shape | None = None, **attrs: object
    ) -> int:
        """A new node with the dtype of its first input, and by default the broadcast shape."""
        if shape is None:
            shape = np.broadcast_shapes(*map(self.graph.shape, inputs))
        types = [(shape, self.graph.values[inputs[0]].dtype)]
        return self._track(self.graph.add_node(op, inputs, types, attrs)[0])

    def remake(self, node: Node, inputs: Sequence[int], **changes: object) -> int:
        """`node` again, on other inputs and with some attributes changed."""
        types = [self.graph.values[node.outputs[0]][:2]]
        changed = tuple(dict.fromkeys([*node.changed, *changes]))
        details = dict(origin=node.origin, name=node.name, changed=changed)
        attrs = node.attrs | changes
        return self._track(self.graph.add_node(node.op, inputs, types, attrs, **details)[0])

    def _track(self, value: int) -> int:
        if value in self.graph.nodes[-1].outputs:
            self._producers[value] = self.graph.nodes[-1]
        return value

    def scalar(self, number: float, like: int) -> int:
        return self.graph.add_array(np.array(number, self.graph.values[like].dtype))

    def along(self, vector: int, axis: int, rank: int) -> int:
        """A vector, shaped to broadcast along one axis of a tensor."""
        size = int(np.prod(self.graph.shape(vector)))
        return self.make("reshape", [vector], (size,) + (1,) * (rank - 1 - axis % rank))


_Rule = Callable[[_Rewriter, Node], int | None]


def _batch_norm(r: _Rewriter, node: Node) -> int:
    x, gamma, beta, mean, variance = node.inputs
    scale = r.make("rsqrt", [r.make("add", [variance, r.scalar(node.attrs["epsilon"], variance)])])
    if node.attrs["scale"]:
        scale = r.make("multiply", [scale, gamma])
    shift = r.make("negative", [r.make("multiply", [mean, scale])])
    if node.attrs["center"]:
        shift = r.make("add", [shift, beta])
    scale, shift = (r.along(v, node.attrs["axis"], len(r.graph.shape(x))) for v in (scale, shift))
    return r.make("add", [r.make("multiply", [x, scale]), shift])


def _bias_add(r: _Rewriter, node: Node) -> int:
    x, bias = node.inputs
    return r.make("add", [x, r.along(bias, node.attrs["axis"], len(r.graph.shape(x)))])


def _prelu(r: _Rewriter, node: Node) -> int:
    x, slope = node.inputs
    zero, slope = r.scalar(0, x), r.along(slope, node.attrs["axis"], len(r.graph.shape(x)))
    below = r.make("multiply", [r.make("minimum", [x, zero]), slope])
    return r.make("add", [r.make("maximum", [x, zero]), below])


def _spatial_mean(r: _Rewriter, node: Node) -> int | None:
    shape = r.graph.shape(node.inputs[0])
    axes = tuple(sorted(axis % 4 for axis in node.attrs["axis"] or ()))
    layout = {(2, 3): "NCHW", (1, 2): "NHWC"}.get(axes)
    is_float = r.graph.values[node.inputs[0]].dtype == "float32"
    if len(shape) != 4 or layout is None or node.attrs["exclude"] or not is_float:
        return None
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    pooled = r.make("nn.global_avg_pool2d", node.inputs, kept, layout=layout)
    out = r.graph.shape(node.outputs[0])
    return pooled if out == kept else r.make("reshape", [pooled], out)


def _shuffle(r: _Rewriter, node: Node) -> int | None:
    swap = r.sole_source(node.inputs[0], "transpose")
    split = swap and r.sole_source(swap.inputs[0], "reshape")
    shape = r.graph.shape(node.outputs[0])
    if not swap or not split or len(shape) != 4 or r.graph.values[split.inputs[0]].shape != shape:
        return None
    parts = r.graph.shape(split.outputs[0])
    order = tuple(axis % len(parts) for axis in swap.attrs["axes"] or ())
    for layout, c, swapped in (("NCHW", 1, (0, 2, 1, 3, 4)), ("NHWC", 3, (0, 1, 2, 4, 3))):
        if order == swapped and (*parts[:c], parts[c] * parts[c + 1], *parts[c + 2 :]) == shape:
            return r.make(SHUFFLE, split.inputs, shape, groups=parts[c], layout=layout)
    return None


def _conv(r: _Rewriter, node: Node) -> int | None:
    """Weights in OIHW order, and no separate zero padding."""
    (x, weight), attrs, changes = node.inputs, node.attrs, dict[str, object]()
    order, layout = attrs["kernel_layout"], attrs["data_layout"]
    if not r.is_constant(weight) or sorted(order) != sorted("OIHW") or len(layout) != 4:
        return None
    axes = tuple(order.index(axis) for axis in "OIHW")
    shape = tuple(r.graph.shape(weight)[axis] for axis in axes)
    channels_in, channels_out = (r.graph.shape(v)[layout.index("C")] for v in (x, node.outputs[0]))
    packed = (channels_out, channels_in // attrs["groups"], *shape[2:])
    if np.prod(packed) != np.prod(shape) or attrs["out_layout"] not in ("", layout):
        return None
    if order != "OIHW":
        weight, changes["kernel_layout"] = r.make("transpose", [weight], shape, axes=axes), "OIHW"
    if shape != packed:  # a depthwise conv may hold its multiplier as the second axis
        weight = r.make("reshape", [weight], packed)
        changes.update(channels=channels_out, kernel_size=packed[2:])
    pad = r.sole_source(x, "nn.pad")
    if pad and pad.attrs["pad_mode"] == "constant" and pad.attrs.get("zeros"):
        n, c, h, w = (pad.attrs["pad_width"][layout.index(axis)] for axis in "NCHW")
        if n == c == (0, 0) and min(h + w) >= 0:
            sides = zip(four_sides(attrs["padding"]), (h[0], w[0], h[1], w[1]))
            x, changes["padding"] = pad.inputs[0], tuple(a + b for a, b in sides)
    return r.remake(node, [x, weight], **changes) if changes else None


def _affine(r: _Rewriter, node: Node) -> int | None:
    """Fold a per-channel scale or shift into the conv or dense, and the bias, before it."""
    x, constant = node.inputs[:: -1 if r.is_constant(node.inputs[0]) else 1]
    shape = r.graph.shape(node.outputs[0])
    biased = r.sole_source(x, "add")
    layer = r.sole_source(biased.inputs[0] if biased else x, CONV, DENSE)
    if not layer or not r.graph.values[x].dtype.startswith("float"):
        return None
    terms = [constant, *(biased.inputs[1:] if biased else ())]
    same_shape = r.graph.values[layer.outputs[0]].shape == shape
    if not same_shape or not all(map(r.is_constant, [*terms, layer.inputs[1]])):
        return None
    if node.op == "add":
        return r.make("add", [layer.outputs[0], r.make("add", terms)]) if biased else None

    weight, axis = layer.inputs[1], len(shape) - 1
    if layer.op == CONV:
        axis = (layer.attrs["out_layout"] or layer.attrs["data_layout"]).index("C")
        if layer.attrs["kernel_layout"] != "OIHW" or len(shape) != 4:
            return None
    sizes = (1,) * (len(shape) - len(r.graph.shape(constant))) + r.graph.shape(constant)
    if np.prod(sizes) != sizes[axis] or r.graph.values[weight].dtype != r.graph.values[x].dtype:
        return None
    scale = r.along(constant, 0, len(r.graph.shape(weight)))
    scaled = r.remake(layer, [layer.inputs[0], r.make("multiply", [weight, scale])])
    return r.make("add", [scaled, r.make("multiply", terms)]) if biased else scaled


_EXPANSIONS: dict[str, _Rule] = {
    "nn.batch_norm": _batch_norm,
    "nn.bias_add": _bias_add,
    "nn.prelu": _prelu,
    "nn.dropout": lambda r, node: node.inputs[0],
    "copy": lambda r, node: node.inputs[0],
    "mean": _spatial_mean,
    "reshape": _shuffle,
    CONV: _conv,
}
_FOLDS: dict[str, _Rule] = {"multiply": _affine, "add": _affine}
