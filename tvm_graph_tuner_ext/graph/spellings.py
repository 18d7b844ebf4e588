"""Ops in terms of simpler ones, for where no kernel of ours runs them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .builder import GraphBuilder, Tensor, concat, where
from .graph import Graph, Node
from .layouts import PLAIN, Shape, block_of, logical_shape, physical_shape
from .ops import CONV, DENSE, OPS, SHUFFLE, composites, four_sides, quantized
from .ops.movement import Places
from .ops.open_sizes import STRETCH
from .resampling import resized
from .sizes import is_open
from .strided import Strided

Spellings = Mapping[str, Callable[..., Tensor | None]]  # None leaves the op as it is


def spelled_out(graph: Graph, spellings: Spellings, is_due: Callable[[Node], bool]) -> Graph:
    """The graph with those nodes in simpler ops, and those in turn."""
    builder = _SpellingBuilder(graph.emptied(), spellings)
    renamed: dict[int, int] = {}
    for node in graph.nodes:
        inputs = tuple(renamed.get(value, value) for value in node.inputs)
        if node.op in spellings and is_due(node):
            builder.node_name = node.name or node.op
            (result,) = builder.apply(node.op, *map(builder.tensor, inputs), **node.attrs)
            renamed[node.outputs[0]] = result.value
        else:
            builder.graph.nodes.append(replace(node, inputs=inputs))
    builder.graph.outputs = [renamed.get(value, value) for value in graph.outputs]
    return builder.graph


class _SpellingBuilder(GraphBuilder):
    def __init__(self, graph: Graph, spellings: Spellings) -> None:
        super().__init__(graph)
        self._spellings = spellings

    def apply(self, op: str, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        spelling = self._spellings.get(op)
        result = spelling(*inputs, **{**OPS[op].attrs, **attrs}) if spelling else None
        return super().apply(op, *inputs, **attrs) if result is None else [result]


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
        x = x.cut(axis, Places(start, length))
    return x


def _through(x: Tensor, view: Strided, shape: Shape) -> Tensor:
    """What a view shows of a flat tensor."""
    if view.is_whole:
        return x.reshape(*shape)
    if not is_open(view):
        return x.take(view.indices(shape), 0).broadcast_to(shape)
    return x.apply("take", _places(x.builder, view), mode="fast").reshape(*shape)


def _places(builder: GraphBuilder, view: Strided) -> Tensor:
    """Where each element of an open view lies, with an axis for each of its loops."""
    places = builder.sizes([view.offset]).reshape()
    for axis, (count, stride) in enumerate(view.steps):
        places = places + (builder.arange(count) * stride).along(axis, len(view.steps))
    return places


def _into(x: Tensor, view: Strided) -> Tensor:
    """The flat tensor of which a view shows `x`."""
    flat = x.reshape(view.size)
    if view.is_whole:
        return flat
    if not is_open(view):
        return flat.take(np.argsort(view.indices(flat.shape)), 0)
    places = _places(x.builder, view).reshape(view.size)
    return flat.apply("scatter_elements", places, flat)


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


def _widen(
    codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, block: int, columns: int, rounds: bool
) -> Tensor:
    fields = codes.astype("int32").reshape(*scales.shape, block * bits // 8, 1)
    fields = fields.apply("right_shift", fields.like(np.arange(0, 8, bits)))
    fields = fields.apply("bitwise_and", fields.like(2**bits - 1)).reshape(*scales.shape, block)
    values = (fields.astype("float32") - zeros.reshape(*zeros.shape, 1)) * scales.reshape(
        *scales.shape, 1
    )
    return values.reshape(*scales.shape[:-1], scales.shape[-1] * block).slice(-1, 0, columns)


def _relaid(x: Tensor, src_layout: str, dst_layout: str) -> Tensor:
    """The channels are split at both blocks, so that one transpose moves them."""
    fine, coarse = sorted(block_of(layout) or 1 for layout in (src_layout, dst_layout))
    if coarse % fine:
        return _relaid(_relaid(x, src_layout, PLAIN), PLAIN, dst_layout)
    shape = logical_shape(x.shape, src_layout)
    sizes = dict(zip(PLAIN, shape), C=shape[1] // coarse, m=coarse // fine, c=fine)

    def letters(layout: str) -> str:
        is_coarse = (block_of(layout) or 1) == coarse
        return layout[:4] + "mc" if is_coarse else layout[:4].replace("C", "Cm") + "c"

    before, after = (
        [letter for letter in letters(layout) if sizes[letter] != 1]
        for layout in (src_layout, dst_layout)
    )
    x = x.reshape(*(sizes[letter] for letter in before))
    x = x if before == after else x.transpose(*map(before.index, after))
    return x.reshape(*physical_shape(shape, dst_layout))


def _shuffle(x: Tensor, groups: int, layout: str) -> Tensor:
    x = _relaid(x, layout, PLAIN)
    y = x.resized(1, 2, groups, x.shape[1] // groups).moveaxis(1, 2).reshape(*x.shape)
    return _relaid(y, PLAIN, layout)


def _stretch(x: Tensor, shape: Shape) -> Tensor:
    for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
        if size != wanted:
            places = x.builder.arange(wanted).minimum(size - 1)
            x = x.apply("take", places, axis=axis, mode="fast")
    return x


def _softmax(x: Tensor, axis: int, is_log: bool = False) -> Tensor:
    shifted = x - x.reduce("max", [axis])
    powers = shifted.apply("exp")
    total = powers.reduce("sum", [axis])
    return shifted - total.apply("log") if is_log else powers / total


def _lrn(x: Tensor, size: int, axis: int, bias: float, alpha: float, beta: float) -> Tensor:
    widths = [(0, 0)] * x.rank
    widths[axis] = size // 2, size // 2
    padded = (x * x).pad(widths)
    first, *others = (padded.cut(axis, Places(tap, x.shape[axis])) for tap in range(size))
    return x / (sum(others, first) * (alpha / size) + bias).apply("power", x.like(beta))


def _global_mean(x: Tensor, layout: str, out_layout: str) -> Tensor:
    return x.reduce("mean", [layout.index("H"), layout.index("W")])


def _matmul(x: Tensor, y: Tensor, out_dtype: str) -> Tensor:
    return _rows_by_rows(x, y.moveaxis(2, 1).resized(1, 1, 1), out_dtype)


def _rows_by_rows(x: Tensor, y: Tensor, out_dtype: str) -> Tensor:
    dtype = out_dtype or x.dtype
    products = x.resized(x.rank - 1, x.rank - 1, 1).astype(dtype) * y.astype(dtype)
    return products.reduce("sum", [-1], keepdims=False)


def _pad(
    x: Tensor, pad_width: Sequence[tuple[int, int]], pad_mode: str, pad_value: float
) -> Tensor | None:
    if not is_open(pad_width):
        return None
    for axis, widths in enumerate(pad_width):
        shapes = ((*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths)
        before, after = (x.builder.full(shape, pad_value, x.dtype) for shape in shapes)
        x = concat([before, x, after], axis)
    return x


def _padded_first(op: str, x: Tensor, *others: Tensor, **attrs: Any) -> Tensor | None:
    """A conv or a pool whose padding is open. Only a pool of the whole plane has an open window."""
    layout = attrs.get("data_layout") or attrs["layout"]
    if is_open(attrs.get("pool_size")):
        return x.reduce("max" if op == "nn.max_pool2d" else "mean", list(map(layout.index, "HW")))
    if not is_open(attrs["padding"]):
        return None
    top, left, bottom, right = four_sides(attrs["padding"])
    sides = {"H": (top, bottom), "W": (left, right)}
    widths = [sides.get(letter, (0, 0)) for letter in layout[: x.rank]]
    fill = 0.0
    if op == "nn.max_pool2d":
        fill = -math.inf if x.is_float else np.iinfo(x.dtype).min
    attrs["padding"] = 0, 0, 0, 0
    y = x.pad(widths, fill).apply(op, *others, **attrs)
    if op == "nn.avg_pool2d" and not attrs["count_include_pad"]:
        y /= x.builder.full(x.shape, 1, x.dtype).pad(widths).apply(op, **attrs)
    return y


def _take(x: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor | None:
    """TVM prints a warning for each "fast" one."""
    return x.apply("take", indices, axis=axis, mode="clip") if mode == "fast" else None


# Neither TVM has these.
COMPOSITES: Mapping[str, Callable[..., Tensor]] = {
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
    quantized.WIDEN: _widen,
}
_MOVES: Spellings = {
    "layout_transform": _relaid,
    "image.resize2d": resized,
    SHUFFLE: _shuffle,
}
# Relax's own forms of these take no open sizes, or mean something else with them.
FOR_RELAX: Spellings = {
    **{op: spelling for op, spelling in COMPOSITES.items() if op != composites.GELU},
    **_MOVES,
    **{op: partial(_padded_first, op) for op in (CONV, "nn.max_pool2d", "nn.avg_pool2d")},
    STRETCH: _stretch,
    "nn.pad": _pad,
    "take": _take,
    "nn.lrn": _lrn,
    "nn.global_avg_pool2d": _global_mean,
}
# What is left after these, codegen.loops writes as it is.
FOR_LOOPS: Spellings = {
    **{op: spelling for op, spelling in COMPOSITES.items() if op != quantized.QUANTIZE},
    **_MOVES,
    "nn.softmax": _softmax,
    "nn.log_softmax": partial(_softmax, is_log=True),
    "nn.lrn": _lrn,
    "nn.global_avg_pool2d": _global_mean,
    "matmul": _matmul,
    DENSE: _rows_by_rows,
}
