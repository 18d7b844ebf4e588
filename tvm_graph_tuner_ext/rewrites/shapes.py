"""Tensors of any rank as the matrices and images that kernels know.

A reshape sinks below the element-wise ops after a kernel, so they fuse into it. A transpose
between channels and tokens becomes one between NCHW and NHWC, which is the solver's to place.
"""

import math
from itertools import groupby

import numpy as np

from ..graph.graph import Node
from ..graph.layouts import Shape
from ..graph.ops import CONV, DENSE, OPS
from ..graph.ops.composites import DEPTH_TO_SPACE, GROUP_NORM, NORM
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE
from ..graph.ops.reductions import reduced_axes
from ..graph.ops.spec import ELEMENTWISE
from ..graph.strided import Strided, repeats
from ..graph.workloads import NUMBERS, REDUCTIONS
from .patterns import Call, constant
from .rewriter import Rewriter, Table
from .views import views_of

# With fewer elements an op takes microseconds however it runs, and TVM may fuse it.
WORTH_A_KERNEL = 1 << 12
_FEWEST_CHANNELS = 4  # for a kernel whose vectors run over them
_TO_PIXELS, _TO_PLANES = (0, 2, 3, 1), (0, 3, 1, 2)
_HOSTS = (CONV, DENSE, NORM, GROUP_NORM, DEPTH_TO_SPACE, "nn.softmax", "nn.log_softmax", "take")
_INTEGER_HOSTS = (INTEGER_CONV, INTEGER_DENSE)
_POINTWISE = [name for name, spec in OPS.items() if spec.role is ELEMENTWISE and spec.shape]
_LONGEST = 64  # a quantized layer may round three times, in eight ops each


def _is_worth_it(r: Rewriter, node: Node) -> bool:
    return r.dtype(node.outputs[0]) == "float32" and math.prod(r.shape(node)) >= WORTH_A_KERNEL


def _softmax_of_rows(r: Rewriter, node: Node, x: int) -> int | None:
    shape = r.shape(x)
    if not _is_worth_it(r, node) or not node.spec:
        return None
    axis = node.attrs["axis"] % len(shape)
    size, after = shape[axis], math.prod(shape[axis + 1 :])
    if after > 1:  # the axis becomes the channels of an image, and then its pixels' rows
        planes = (
            shape if (len(shape), axis) == (4, 1) else (math.prod(shape[:axis]), size, 1, after)
        )
        x = r.make("transpose", r.reshape(x, planes), axes=_TO_PIXELS)
    rows = r.reshape(x, (math.prod(shape) // size, size))
    y = r.reshape(r.make(node.op, rows, name=node.name, axis=1), r.shape(x))
    return r.reshape(r.make("transpose", y, axes=_TO_PLANES) if after > 1 else y, shape)


def _lookup_of_rows(r: Rewriter, node: Node, table: int, indices: int) -> int | None:
    if not _is_worth_it(r, node) or len(r.shape(table)) != 2 or node.attrs["axis"] != 0:
        return None
    flat = r.reshape(indices, (math.prod(r.shape(indices)),))
    return r.reshape(r.make("take", table, flat, name=node.name, **node.attrs), r.shape(node))


def _in_runs(r: Rewriter, node: Node, x: int) -> int | None:
    """A reduction over axes that are not neighbours, as one for each run of them that are."""
    shape = r.shape(x)
    if not node.spec or r.dtype(x) not in NUMBERS or math.prod(shape) < WORTH_A_KERNEL:
        return None
    axes = reduced_axes(len(shape), node.attrs["axis"], node.attrs["exclude"])
    runs = [tuple(a for _, a in run) for _, run in groupby(enumerate(axes), lambda p: p[1] - p[0])]
    if len(runs) < 2 or (node.op == "mean" and "int" in r.dtype(x)):
        return None
    for run in reversed(runs):
        x = r.make(node.op, x, name=node.name, axis=run, keepdims=True)
    return r.reshape(x, r.shape(node))


def _spread_power(r: Rewriter, node: Node, x: int, y: int) -> int | None:
    """A kernel takes only some broadcasts, and a copy costs far less than the library's power."""
    sizes = (1, math.prod(shape := r.shape(node)))
    partial = [v for v in (x, y) if math.prod(r.shape(v)) not in sizes and not r.is_constant(v)]
    if not partial or not _is_worth_it(r, node):
        return None
    whole = (r.make("broadcast_to", v, shape=shape) if v in partial else v for v in (x, y))
    return r.make("power", *whole, name=node.name)


def _host(r: Rewriter, value: int) -> int:
    """The place of the kernel into which the value's op would fuse, or -1."""
    for _ in range(_LONGEST):
        if (source := r.producer(value)) is None or r.is_constant(value):
            break
        if source.op in _INTEGER_HOSTS:
            return r.place(value)
        if source.op in _HOSTS:
            suits = len(r.shape(value)) in (2, 4) and r.dtype(value) == "float32"
            return r.place(value) if suits else -1
        if source.op not in _POINTWISE and source.node.attrs.get("axes") != _TO_PIXELS:
            break
        value = max(source.operands, key=lambda v: _likeliest(r, v))
    return -1


def _likeliest(r: Rewriter, operand: int) -> tuple[bool, int, bool, int]:
    """A residual has mostly been reshaped to meet the kernel's result."""
    is_own = r.unshaped(operand) == operand
    return not r.is_constant(operand), math.prod(r.shape(operand)), is_own, r.place(operand)


def _reshaped_operand(r: Rewriter, operand: int, written: Shape, shape: Shape) -> int | None:
    """What broadcasts to `shape` as the operand does to `written`."""
    own = r.shape(operand)
    if math.prod(own) in (1, math.prod(shape)):
        return r.reshape(operand, shape if math.prod(own) > 1 else ())
    view = Strided.whole(math.prod(own)).broadcast(own, written)
    if view is None or (axes := view.axes(shape)) is None:
        return None
    sizes = tuple(1 if repeats(steps) else size for steps, size in zip(axes, shape))
    if math.prod(sizes) == view.size:
        return r.reshape(operand, sizes)
    if not r.is_constant(operand):
        return None
    return r.make("take", r.reshape(operand, (view.size,)), r.graph.add_array(view.indices(shape)))


def _sunk(r: Rewriter, node: Node, operands: list[int], written: Shape) -> int | None:
    """The op on the latest kernel's result, in that one's shape."""
    whole = (r.unshaped(v) for v in operands if math.prod(r.shape(v)) == math.prod(written))
    place, shape = max(((_host(r, v), r.shape(v)) for v in whole), default=(-1, written))
    if place < 0 or shape == written:
        return None
    moved = [_reshaped_operand(r, operand, written, shape) for operand in operands]
    if None in moved:
        return None
    result = r.make(node.op, *(v for v in moved if v is not None), name=node.name, **node.attrs)
    return r.reshape(result, written)


def _pixels_of(r: Rewriter, value: int) -> int | None:
    """The NHWC tensor that an NCHW one is the transpose of."""
    source = r.producer(value)
    is_one = source and source.op == "transpose" and source.node.attrs["axes"] == _TO_PLANES
    return source.operands[0] if source and is_one else None


def _pointwise(r: Rewriter, node: Node) -> int | None:
    shape = r.shape(node)
    if not node.spec or 0 in shape:
        return None
    sources = (_pixels_of(r, value) for value in node.inputs if r.shape(value) == shape)
    rows = (r.unshaped(value) for value in sources if value is not None)
    if not any(len(r.shape(v)) == 2 and _host(r, v) >= 0 for v in rows):
        return _sunk(r, node, list(node.inputs), shape)
    operands = []
    for value in node.inputs:
        if (pixels := _pixels_of(r, value)) is None:
            pixels = r.reshape(value, (1,) * (4 - len(r.shape(value))) + r.shape(value))
            turned = tuple(r.shape(pixels)[axis] for axis in _TO_PIXELS)
            if math.prod(turned) == max(turned):
                pixels = r.reshape(value, turned if max(turned) > 1 else ())
            else:
                pixels = r.make("transpose", pixels, axes=_TO_PIXELS)
        operands.append(pixels)
    result = _sunk(r, node, operands, tuple(shape[axis] for axis in _TO_PIXELS))
    return None if result is None else r.make("transpose", result, axes=_TO_PLANES)


def _to_tokens(r: Rewriter, node: Node, x: int) -> int | None:
    image, shape = r.unshaped(x), r.shape(x)
    if (
        node.attrs["axes"] != (0, 2, 1)
        or len(r.shape(image)) != 4
        or r.shape(image)[:2] != shape[:2]
    ):
        return None
    if (pixels := _pixels_of(r, image)) is None:
        pixels = r.make("transpose", image, axes=_TO_PIXELS)
    return r.reshape(pixels, r.shape(node))


def _from_tokens(r: Rewriter, node: Node, x: int, swap: Node) -> int | None:
    shape = r.shape(node)
    if swap.attrs["axes"] != (0, 2, 1) or len(shape) != 4 or shape[:2] != r.shape(swap)[:2]:
        return None
    pixels = r.reshape(x, tuple(shape[axis] for axis in _TO_PIXELS))
    return r.make("transpose", pixels, axes=_TO_PLANES)


def _by_phase(r: Rewriter, value: int, phases: int) -> int | None:
    """A conv's result again, from its channels of blocks to blocks of channels."""
    source, channels = r.producer(value), r.shape(value)[1]
    if source is None or not r.is_private(value):
        return None
    order = r.graph.add_array(np.arange(channels).reshape(-1, phases).T.ravel())
    node, operands = source.node, list(source.operands)
    if source.op == CONV:
        plain = (node.attrs["groups"], node.attrs["data_layout"], node.attrs["kernel_layout"])
        if (
            plain != (1, "NCHW", "OIHW")
            or node.attrs["out_layout"]
            or not r.is_constant(operands[1])
        ):
            return None
        return r.remake(node, operands[0], r.make("take", operands[1], order))
    if source.op not in _POINTWISE or sum(not r.is_constant(v) for v in operands) != 1:
        return None
    for i, operand in enumerate(operands):
        sizes = (1,) * (4 - len(r.shape(operand))) + r.shape(operand)
        if not r.is_constant(operand):
            if sizes != r.shape(value) or (moved := _by_phase(r, operand, phases)) is None:
                return None
            operands[i] = moved
        elif sizes[1] > 1:
            operands[i] = r.make("take", r.reshape(operand, sizes), order, axis=1)
    return r.remake(node, *operands)


def _depth_to_space(r: Rewriter, node: Node) -> int | None:
    shape = r.shape(node)
    if len(shape) not in (3, 4) or shape[1] % _FEWEST_CHANNELS or not _is_worth_it(r, node):
        return None
    size = (1, *shape[2:])[-2:]
    for image, view in views_of(r, node.outputs[0]):
        sizes = r.shape(image)
        if len(sizes) != 4 or sizes[0] != shape[0] or sizes[1] == shape[1] or view.is_whole:
            continue
        (n, depth, h, w), block = sizes, (size[0] // sizes[2], size[1] // sizes[3])
        if depth != shape[1] * math.prod(block):
            continue
        whole, source = Strided.whole(view.size), None
        if view == whole.transposed((n, *block, shape[1], h, w), (0, 3, 4, 1, 5, 2)):
            source = image
        elif view == whole.transposed((n, shape[1], *block, h, w), (0, 1, 4, 2, 5, 3)):
            source = _by_phase(r, image, math.prod(block))
        if source is not None:
            return r.reshape(r.make(DEPTH_TO_SPACE, source, block=block, size=size), shape)
    return None


def _cropped(r: Rewriter, node: Node, x: int) -> int | None:
    """A transposed conv's padding is a slice of its result."""
    source, shape = r.producer(r.unshaped(x)), r.shape(node)
    if not source or source.op != DEPTH_TO_SPACE or not r.is_private(x) or len(shape) < 3:
        return None
    whole, size = r.shape(source.node), (1, *shape[2:])[-2:]
    view = next(
        (view for holder, view in views_of(r, node.outputs[0]) if holder == source.node.outputs[0]),
        None,
    )
    if view is None or shape[:2] != whole[:2] or len(shape) > 4:
        return None
    corner, crop = divmod(view.offset, whole[3]), Strided.whole(view.size).sliced
    rows, columns = (range(start, start + length) for start, length in zip(corner, size))
    lines = crop(whole, 2, rows) if rows.stop <= whole[2] and columns.stop <= whole[3] else None
    if lines is None or view != lines.sliced((*whole[:2], size[0], whole[3]), 3, columns):
        return None
    attrs = source.node.attrs | {"size": size}
    attrs["corner"] = tuple(a + b for a, b in zip(attrs["corner"], corner))
    return r.reshape(r.make(DEPTH_TO_SPACE, *source.operands, **attrs), shape)


TABLE: Table = [
    (Call("nn.softmax nn.log_softmax", "x"), _softmax_of_rows),
    (Call("take", constant("table"), "indices"), _lookup_of_rows),
    (Call(" ".join(REDUCTIONS), "x"), _in_runs),
    (Call("power", "x", "y"), _spread_power),
    (Call(" ".join(_POINTWISE)), _pointwise),
    (Call("transpose", "x"), _to_tokens),
    (Call("reshape", Call("transpose", "x", name="swap")), _from_tokens),
    (Call("reshape", Call("transpose", private=True)), _depth_to_space),
    (Call("strided_slice", "x"), _cropped),
]
