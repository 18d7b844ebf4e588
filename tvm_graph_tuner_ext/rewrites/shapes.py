"""Tensors of any rank as the matrices and images that kernels know.

A reshape sinks below the element-wise ops after a kernel, so they fuse into it. A transpose
between channels and tokens becomes one between NCHW and NHWC, which is the solver's to place.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from ..graph.builder import Tensor
from ..graph.layouts import Shape, as_batch, is_vector
from ..graph.ops import CONV, DENSE, OPS
from ..graph.ops.composites import DEPTH_TO_SPACE, GROUP_NORM, NORM
from ..graph.ops.movement import slice_places
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE
from ..graph.ops.reductions import reduced_axes
from ..graph.ops.spec import ELEMENTWISE
from ..graph.sizes import at_large, is_open, may_reach
from ..graph.strided import Strided, repeats
from ..graph.workloads import NUMBERS, REDUCTIONS
from .patterns import Call, constant
from .rewriter import Operation, Rewriter, Table
from .views import views_of

# With fewer elements an op takes microseconds however it runs, and TVM may fuse it.
WORTH_A_KERNEL = 1 << 12
_FEWEST_CHANNELS = 4  # for a kernel whose vectors run over them
_TO_PIXELS = (0, 2, 3, 1)
_TO_PLANES = (0, 3, 1, 2)
_ANCHORS = (CONV, DENSE, NORM, GROUP_NORM, DEPTH_TO_SPACE, "nn.softmax", "nn.log_softmax", "take")
_INTEGER_ANCHORS = (INTEGER_CONV, INTEGER_DENSE)
_POINTWISE = [name for name, spec in OPS.items() if spec.role is ELEMENTWISE and spec.shape]
_LONGEST = 64  # a quantized layer may round three times, in eight ops each


def _is_worth_it(node: Operation) -> bool:
    return node.result.dtype == "float32" and may_reach(node.result.size, WORTH_A_KERNEL)


def _softmax_of_rows(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    if not _is_worth_it(node) or not node.spec:
        return None
    axis = x.axis(node.attrs["axis"])
    before, size, after = as_batch(x.shape, [axis])
    if after != 1:  # the axis becomes the channels of an image, and then its pixels' rows
        planes = x.shape if (x.rank, axis) == (4, 1) else (before, size, 1, after)
        x = x.reshape(*planes).transpose(*_TO_PIXELS)
    y = x.reshape(-1, size).apply(node.op, name=node.name, axis=1).reshape(*x.shape)
    return (y.transpose(*_TO_PLANES) if after != 1 else y).reshape(*node.shape)


def _lookup_of_rows(r: Rewriter, node: Operation, table: Tensor, indices: Tensor) -> Tensor | None:
    if not _is_worth_it(node) or table.rank != 2 or node.attrs["axis"] != 0:
        return None
    rows = table.apply("take", indices.reshape(-1), name=node.name, **node.attrs)
    return rows.reshape(*node.shape)


def _in_runs(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """A reduction over axes that are not neighbours, as one for each run of them that are."""
    if not node.spec or x.dtype not in NUMBERS or not may_reach(x.size, WORTH_A_KERNEL):
        return None
    axes = reduced_axes(x.rank, node.attrs["axis"], node.attrs["exclude"])
    runs = [tuple(a for _, a in run) for _, run in groupby(enumerate(axes), lambda p: p[1] - p[0])]
    if len(runs) < 2 or (node.op == "mean" and not x.is_float):  # each run would round its mean
        return None
    for run in reversed(runs):
        x = x.apply(node.op, name=node.name, axis=run, keepdims=True)
    return x.reshape(*node.shape)


def _spread_power(r: Rewriter, node: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    """A kernel takes only some broadcasts, and a copy costs far less than the library's power."""
    partial = [v for v in (x, y) if v.size not in (1, node.result.size) and not v.is_constant]
    if not partial or not _is_worth_it(node):
        return None
    base, exponent = (v.broadcast_to(node.shape) if v in partial else v for v in (x, y))
    return base.apply("power", exponent, name=node.name)


def _anchor(r: Rewriter, x: Tensor) -> int:
    """The position of the kernel into which the tensor's op would fuse, or -1."""
    for _ in range(_LONGEST):
        if (source := r.source(x)) is None or x.is_constant:
            break
        if source.op in _INTEGER_ANCHORS:
            return r.position(x)
        if source.op in _ANCHORS:
            return r.position(x) if x.rank in (2, 4) and x.dtype == "float32" else -1
        if source.op not in _POINTWISE and source.attrs.get("axes") != _TO_PIXELS:
            break
        x = max(source.inputs, key=lambda operand: _likeliest(r, operand))
    return -1


def _likeliest(r: Rewriter, operand: Tensor) -> tuple[bool, int, bool, int]:
    """A residual has mostly been reshaped to meet the kernel's result."""
    is_own = r.unshaped(operand) is operand
    return not operand.is_constant, at_large(operand.size), is_own, r.position(operand)


def _reshaped_operand(operand: Tensor, written: Shape, shape: Shape) -> Tensor | None:
    """What broadcasts to `shape` as the operand does to `written`."""
    if operand.size == 1:
        return operand.reshape()
    if operand.size == math.prod(shape):
        return operand.reshape(*shape)
    view = Strided.whole(operand.size).broadcast(operand.shape, written)
    if view is None or (axes := view.axes(shape)) is None:
        return None
    sizes = tuple(1 if repeats(steps) else size for steps, size in zip(axes, shape))
    if math.prod(sizes) == view.size:
        return operand.reshape(*sizes)
    return operand.reshape(-1).take(view.indices(shape), 0) if operand.is_constant else None


def _sunk(
    r: Rewriter, node: Operation, operands: Sequence[Tensor], written: Shape
) -> Tensor | None:
    """The op on the latest kernel's result, in that one's shape."""
    whole = (r.unshaped(x) for x in operands if x.size == math.prod(written))
    anchors = ((_anchor(r, x), x.shape) for x in whole)
    position, shape = max(anchors, key=at_large, default=(-1, written))
    if position < 0 or shape == written:
        return None
    tried = [_reshaped_operand(operand, written, shape) for operand in operands]
    moved = [x for x in tried if x is not None]
    if len(moved) < len(operands):
        return None
    return r.apply(node.op, *moved, name=node.name, **node.attrs)[0].reshape(*written)


def _pixels_of(r: Rewriter, x: Tensor) -> Tensor | None:
    """The NHWC tensor that an NCHW one is the transpose of."""
    source = r.source(x)
    if source and source.op == "transpose" and source.attrs["axes"] == _TO_PLANES:
        return source.inputs[0]
    return None


def _as_pixels(r: Rewriter, operand: Tensor) -> Tensor:
    """An operand of an op in NCHW, for the same op in NHWC."""
    if (pixels := _pixels_of(r, operand)) is not None:
        return pixels
    image = operand.reshape(*(1,) * (4 - operand.rank), *operand.shape)
    if operand.size == 1:
        return operand.reshape()
    if is_vector(operand.shape):
        return operand.reshape(*(image.shape[axis] for axis in _TO_PIXELS))
    return image.transpose(*_TO_PIXELS)


def _pointwise(r: Rewriter, node: Operation) -> Tensor | None:
    if not node.spec or not node.result.size:
        return None
    sources = (_pixels_of(r, x) for x in node.inputs if x.shape == node.shape)
    rows = (r.unshaped(x) for x in sources if x is not None)
    if not any(x.rank == 2 and _anchor(r, x) >= 0 for x in rows):
        return _sunk(r, node, node.inputs, node.shape)
    operands = [_as_pixels(r, x) for x in node.inputs]
    result = _sunk(r, node, operands, tuple(node.shape[axis] for axis in _TO_PIXELS))
    return None if result is None else result.transpose(*_TO_PLANES)


def _to_tokens(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    image = r.unshaped(x)
    if node.attrs["axes"] != (0, 2, 1) or image.rank != 4 or image.shape[:2] != x.shape[:2]:
        return None
    pixels = _pixels_of(r, image) or image.transpose(*_TO_PIXELS)
    return pixels.reshape(*node.shape)


def _from_tokens(r: Rewriter, node: Operation, x: Tensor, swap: Operation) -> Tensor | None:
    shape = node.shape
    if swap.attrs["axes"] != (0, 2, 1) or len(shape) != 4 or shape[:2] != swap.shape[:2]:
        return None
    return x.reshape(*(shape[axis] for axis in _TO_PIXELS)).transpose(*_TO_PLANES)


def _by_phase(r: Rewriter, x: Tensor, phases: int) -> Tensor | None:
    """A conv's result again, from its channels of blocks to blocks of channels."""
    node = r.source(x)
    if node is None or not r.is_private(x):
        return None
    order = r.constant(np.arange(x.shape[1]).reshape(-1, phases).T.ravel())
    operands = list(node.inputs)
    if node.op == CONV:
        data, weight = operands
        form = [node.attrs[name] for name in ("groups", "data_layout", "kernel_layout")]
        if form != [1, "NCHW", "OIHW"] or node.attrs["out_layout"] or not weight.is_constant:
            return None
        return r.remake(node, data, weight.take(order, 0))
    if node.op not in _POINTWISE or sum(not operand.is_constant for operand in operands) != 1:
        return None
    for i, operand in enumerate(operands):
        sizes = (1,) * (4 - operand.rank) + operand.shape
        if not operand.is_constant:
            if sizes != x.shape or (moved := _by_phase(r, operand, phases)) is None:
                return None
            operands[i] = moved
        elif sizes[1] > 1:
            operands[i] = operand.reshape(*sizes).take(order, 1)
    return r.remake(node, *operands)


def _depth_to_space(r: Rewriter, node: Operation) -> Tensor | None:
    shape = node.shape
    if len(shape) not in (3, 4) or shape[1] % _FEWEST_CHANNELS or not _is_worth_it(node):
        return None
    size = (1, *shape[2:])[-2:]
    for image, view in views_of(r, node.result):
        if image.rank != 4 or view.is_whole:
            continue
        n, depth, h, w = image.shape
        block = size[0] // h, size[1] // w
        if (
            is_open(block)
            or n != shape[0]
            or depth == shape[1]
            or depth != shape[1] * math.prod(block)
        ):
            continue
        whole = Strided.whole(view.size)
        source = None
        if view == whole.transposed((n, *block, shape[1], h, w), (0, 3, 4, 1, 5, 2)):
            source = image
        elif view == whole.transposed((n, shape[1], *block, h, w), (0, 1, 4, 2, 5, 3)):
            source = _by_phase(r, image, math.prod(block))
        if source is not None:
            return source.apply(DEPTH_TO_SPACE, block=block, size=size).reshape(*shape)
    return None


def _cropped(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    """A transposed conv's padding is a slice of its result."""
    source = r.source(r.unshaped(x))
    shape = node.shape
    if not source or source.op != DEPTH_TO_SPACE or not r.is_private(x) or len(shape) not in (3, 4):
        return None
    whole = source.shape
    if shape[:2] != whole[:2] or x.shape[:2] != whole[:2] or not node.spec:
        return None
    size = (1, *shape[2:])[-2:]
    cuts = slice_places(x.shape, node.attrs)
    if (1, *x.shape[2:])[-2:] != whole[2:] or any(cut.step != 1 for cut in cuts.values()):
        return None
    corner = (0, *(cuts[axis].start if axis in cuts else 0 for axis in range(2, x.rank)))[-2:]
    attrs = source.attrs | {"size": size}
    attrs["corner"] = tuple(a + b for a, b in zip(attrs["corner"], corner))
    return source.inputs[0].apply(DEPTH_TO_SPACE, **attrs).reshape(*shape)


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
