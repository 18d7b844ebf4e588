"""An op of the table as an expression of either IR.

An op that a TVM lacks is spelled out in others. That happens only where no kernel of ours runs it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .builder import GraphBuilder, Tensor, where
from .graph import Graph
from .layouts import Shape
from .ops import CONV, DENSE, OPS, composites, quantized
from .ops.spec import OpCall, TensorType
from .strided import Strided


def emitted(ir: str, op: str, call: OpCall) -> Any:
    if op not in _SPELLINGS or (op == composites.GELU and ir == "relax"):
        if ir == "relax":
            attrs = {name: None if value == "" else value for name, value in call.attrs.items()}
            call = call._replace(attrs=attrs)
        return OPS[op].emit(ir, call)
    graph = Graph()
    builder = GraphBuilder(graph)
    inputs = [builder.tensor(graph.add_input("x", type_)) for type_ in call.types]
    result = _SPELLINGS[op](*inputs, **call.attrs)
    exprs = dict(zip(graph.inputs.values(), call.inputs))
    for value, load in graph.constants.items():
        exprs[value] = getattr(call.tvm, ir).const(load(), graph.values[value].dtype)
    for node in graph.nodes:
        step = call._replace(
            inputs=[exprs[value] for value in node.inputs],
            types=[TensorType(*graph.static_type(value)) for value in node.inputs],
            attrs=node.attrs,
        )
        exprs[node.outputs[0]] = emitted(ir, node.op, step)
    return exprs[result.value]


def _gelu(x: Tensor) -> Tensor:
    return x * ((x * 0.5**0.5).apply("erf") * 0.5 + 0.5)


def _choice(x: Tensor, y: Tensor, yes: Tensor, no: Tensor, test: str) -> Tensor:
    return where(x.apply(test, y), yes, no)


def _norm(x: Tensor, epsilon: float, centred: bool) -> Tensor:
    if centred:
        x = x - x.reduce("mean", [-1])
    return x * ((x * x).reduce("mean", [-1]) + epsilon).apply("rsqrt")


def _group_norm(x: Tensor, groups: int, epsilon: float, layout: str) -> Tensor:
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    return _norm(rows, epsilon, True).reshape(*x.shape)


def _depth_to_space(x: Tensor, block: Shape, corner: Shape, size: Shape, layout: str) -> Tensor:
    images, depth, height, width = x.shape
    down, across = block
    channels = depth // (down * across)
    x = x.reshape(images, down, across, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    x = x.reshape(images, channels, height * down, width * across)
    for axis, start, length in zip((2, 3), corner, size):
        x = x.slice(axis, start, start + length)
    return x


def _through(x: Tensor, view: Strided, shape: Shape) -> Tensor:
    """What a view shows of a flat tensor."""
    if view.is_whole:
        return x.reshape(*shape)
    return x.take(view.indices(shape), 0).broadcast_to(shape)


def _into(x: Tensor, view: Strided) -> Tensor:
    """The flat tensor of which a view shows `x`."""
    flat = x.reshape(view.size)
    return flat if view.is_whole else flat.take(np.argsort(view.indices(flat.shape)), 0)


def _product(x: Tensor, y: Tensor, sizes: Shape, views: Sequence[Strided]) -> Tensor:
    batch, rows, depth, columns = sizes
    left = _through(x, views[0], (batch, rows, depth))
    right = _through(y, views[1], (batch, depth, columns))
    return _into(left.apply("matmul", right, out_dtype=composites.sums_of(x.dtype)), views[2])


def _attention(
    *inputs: Tensor,
    sizes: Shape,
    views: Sequence[Strided],
    steps: Sequence[str],
    zeros_for_nan: bool,
) -> Tensor:
    batch, queries, depth, keys, columns = sizes
    shapes = [(batch, queries, depth), (batch, depth, keys), (batch, keys, columns), (1, 1, 1)]
    shapes += [(batch, queries, keys) for _ in steps]
    q, k, v, scale, *operands = map(_through, inputs, views, shapes)
    scores = q.apply("matmul", k) * scale
    for step, x in zip(steps, operands):
        scores = where(x.equals(math.inf), scores, x) if step == "fill" else scores.apply(step, x)
    weights = scores.apply("nn.softmax", axis=2)
    if zeros_for_nan:
        weights = where(weights.apply("isnan"), 0, weights)
    return _into(weights.apply("matmul", v), views[-1])


def _top(x: Tensor, count: int, largest: bool, dtype: str) -> Tensor:
    return x.apply("argsort", axis=1, is_ascend=not largest, dtype=dtype).slice(1, 0, count)


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, way: str) -> Tensor:
    places = indices.broadcast_to(updates.shape)
    return x.apply("scatter_elements", places, updates, axis=1, reduction=way)


def _integer_layer(op: str, x: Tensor, weight: Tensor, zero: Tensor, **attrs: Any) -> Tensor:
    return (x.astype("int16") - zero.astype("int16")).apply(op, weight.astype("int16"), **attrs)


def _integer_pool(x: Tensor, **attrs: Any) -> Tensor:
    return x.astype("float32").apply("nn.avg_pool2d", **attrs)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x.astype("float32") * scale + shift


def _quantize(x: Tensor, dtype: str) -> Tensor:
    """TVM's maximum gives its second operand for NaN, so NaN is the least, as in our kernels."""
    ends = np.iinfo(dtype)
    return x.apply("round_even").maximum(ends.min).minimum(ends.max).astype(dtype)


_SPELLINGS: dict[str, Callable[..., Tensor]] = {
    composites.GELU: _gelu,
    composites.CHOICE: _choice,
    composites.NORM: _norm,
    composites.GROUP_NORM: _group_norm,
    composites.DEPTH_TO_SPACE: _depth_to_space,
    composites.PRODUCT: _product,
    composites.ATTENTION: _attention,
    composites.TOP: _top,
    composites.SCATTER: _scatter,
    quantized.INTEGER_CONV: partial(_integer_layer, CONV),
    quantized.INTEGER_DENSE: partial(_integer_layer, DENSE),
    quantized.INTEGER_POOL: _integer_pool,
    quantized.AFFINE: _affine,
    quantized.QUANTIZE: _quantize,
}
