"""Whether a workload or a config makes sense on its own. Either may come from an edited file."""

import math
from typing import Any

from ..graph.strided import Strided, is_run
from ..graph.workloads import (
    BYTES,
    COORDINATES,
    FLOAT64_FUNCTIONS,
    ON_LINES,
    ON_ROWS,
    ON_STACKS,
    RESAMPLING,
    SCATTERS,
    SCORE_STEPS,
    Workload,
)
from .spec import Config

_LIMIT = 1 << 31  # of any index
_LONGEST_NAME = 64
_LONGEST_LRN = 1 << 12  # its window is unrolled
_MOST_AXES = 32
_IN_STACKS = (*ON_STACKS, *ON_LINES, *FLOAT64_FUNCTIONS, "transpose", "join")
_NO_WINDOW = ((1, 1), (1, 1), (0, 0, 0, 0), (1, 1))
# How many whole numbers an operator's parameters are, and how many of the first are sizes.
_SIZES = {
    "attention": (2, 1),
    "lookup": (1, 1),
    "top": (2, 1),
    "scatter": (3, 1),
    "depth_to_space": (4, 2),
    "resize_nearest": (3, 2),
    "resize_linear": (3, 2),
}


def workload_fault(w: Workload) -> str | None:
    """Why a workload describes no operator, if it does not."""
    if not _names((w.op,), 1) or not _names(w.dtypes, 3):
        return "a workload names its operator and three number types"
    rank = 3 if w.op in _IN_STACKS else 2 if w.op in ON_ROWS else 4
    if w.op == "map" and _whole(w.shape, 4, 1):
        rank = 4
    sizes = {
        "shape": (w.shape, rank, 1),
        "channels and groups": ((w.channels, w.groups), 2, 1),
        "window": (w.window, 2, 1),
        "strides": (w.strides, 2, 1),
        "padding": (w.padding, 4, 0),
        "dilation": (w.dilation, 2, 1),
    }
    for name, (values, count, least) in sizes.items():
        if not _whole(values, count, least):
            return f"the {name} must be {count} whole numbers of at least {least}"
    if type(w.extra) is not tuple or not all(map(_number, w.extra)):
        return "the operator's parameters must be finite numbers"
    count, least = _SIZES.get(w.op, (0, 0))
    if least and not (_whole(w.extra, count, 0) and min(w.extra[:least]) > 0):
        return f"{w.op} needs {count} whole numbers as its parameters"
    if fault := _view_fault(w):
        return fault
    if w.shape[1] % w.groups or w.channels % w.groups:
        return f"{w.groups} groups do not divide the channels"
    if min(w.out_shape) < 1:
        return "the window is larger than the padded input"
    reach = [
        max(size + w.padding[i] + w.padding[i + 2], w.strides[i], w.dilation[i])
        for i, size in enumerate(w.shape[2:])
    ]
    tensors = [(*w.shape[:2], *reach), w.out_shape, w.weight_shape if w.has_weight else ()]
    if max(map(math.prod, tensors)) >= _LIMIT:
        return "a tensor is too large"
    return _operator_fault(w)


def _view_fault(w: Workload) -> str | None:
    steps = w.score_steps
    if w.op not in ON_STACKS:
        return None if (w.views, steps) == ((), ()) else f"{w.op} has no views"
    if type(steps) is not tuple or not all(step in SCORE_STEPS for step in steps):
        return f"a score step is one of {', '.join(SCORE_STEPS)}"
    if type(w.views) is not tuple or len(w.views) != len(w.stacks):
        return f"{w.op} needs a view of each operand and of its result"
    matrices = 2 if w.op == "matmul" else 3
    for i, (view, shape) in enumerate(zip(w.views, w.stacks)):
        whole = type(view) is Strided and _whole(view[:2], 2, 0) and type(view.steps) is tuple
        if not (whole and all(_whole(step, 2, 0) for step in view.steps) and view.is_in_bounds):
            return "a view must lie within its tensor"
        if not view.holds_matrices(shape, or_transposed=i < matrices):
            return f"a view does not hold a stack of {shape}"
    result = w.views[-1]
    if result.size != result.elements or not is_run((result.axes(w.stacks[-1]) or [()])[-1]):
        return "a result must fill its tensor, row by row"
    return None


def _operator_fault(w: Workload) -> str | None:
    geometry = (1, 1) if w.op == "depth_to_space" else w.window, w.strides, w.padding, w.dilation
    if w.op != "conv2d" and not w.op.endswith("pool2d") and geometry != _NO_WINDOW:
        return f"{w.op} has no window, strides, padding or dilation"
    if w.groups > 1 and w.op not in ("conv2d", "channel_shuffle", "group_norm"):
        return f"{w.op} has no groups"
    if w.op == "depth_to_space":
        ends = zip(w.corner, w.out_shape[2:], w.shape[2:], w.window)
        within = all(start + size <= inputs * block for start, size, inputs, block in ends)
        if not within or w.channels * math.prod(w.window) != w.shape[1]:
            return "depth_to_space cannot make more than its input holds"
    elif not w.has_weight and not w.views and w.channels != w.shape[2 if w.op in _IN_STACKS else 1]:
        return f"{w.op} cannot change the number of channels"
    elif w.op in RESAMPLING and w.extra[2] >= len(COORDINATES):
        return "a resize has no such coordinates"
    elif w.op == "top" and w.count > w.shape[1]:
        return "top cannot give more than a line holds"
    elif w.op == "scatter" and w.extra[1] >= len(SCATTERS):
        return "a scatter has no such way to update"
    elif w.op == "scatter" and w.shape[0] * w.count * w.channels >= _LIMIT:
        return "a tensor is too large"
    if w.op.endswith("pool2d"):
        spans = [(size - 1) * step + 1 for size, step in zip(w.window, w.dilation)]
        if any(pad >= span for pad, span in zip(w.padding, spans * 2)):
            return "a pool's window may hold nothing but padding"
    if w.op == "lrn":
        if len(w.extra) != 4 or w.lrn != w.extra or not 1 <= w.lrn.size <= _LONGEST_LRN:
            return f"lrn needs a size from 1 to {_LONGEST_LRN}, a bias, alpha and beta"
    elif w.op == "avg_pool2d" and w.extra:
        within = all(0 <= counted <= pad for counted, pad in zip(w.counted_padding, w.padding))
        if len(w.extra) != 4 or w.counted_padding != w.extra or not within:
            return "an average can count only padding that it has"
    elif w.op.endswith("_norm"):
        if len(w.extra) != 1:
            return f"{w.op} needs an epsilon"
    elif w.op == "transpose":
        shape, order = w.permutation
        permutes = sorted(order) == list(range(len(shape))) and len(shape) <= _MOST_AXES
        if not (permutes and min(shape, default=0) > 0 and math.prod(shape) == math.prod(w.shape)):
            return "a transpose needs a shape of its size, and an order of those axes"
    elif w.op == "join":
        if w.shape[0] != 1 or min(w.widths, default=0) < 1 or sum(w.widths) != w.channels:
            return "a join's parts must fill its rows"
    elif w.has_zero_point:
        if w.dtypes[0] not in BYTES:
            return "only bytes have a zero point"
    elif w.extra and w.op not in _SIZES:
        return f"{w.op} takes no parameters"
    return None


def form_fault(config: Config) -> str | None:
    """Why a config is not a kernel's name, two layouts and named knobs, if it is not."""
    if not _names((config.kernel, config.in_layout, config.out_layout), 3):
        return "a config names a kernel and two layouts"
    knobs = config.knobs
    pairs = type(knobs) is tuple and all(type(knob) is tuple and len(knob) == 2 for knob in knobs)
    if not pairs or not all(isinstance(name, str) for name, _ in knobs):
        return "a knob is a name and a value"
    return "a knob is given twice" if len(dict(knobs)) < len(knobs) else None


def _names(values: Any, count: int) -> bool:
    fits = type(values) is tuple and len(values) == count
    return fits and all(isinstance(v, str) and len(v) <= _LONGEST_NAME for v in values)


def _whole(values: Any, count: int, least: int) -> bool:
    fits = type(values) is tuple and len(values) == count
    return fits and all(type(v) is int and least <= v < _LIMIT for v in values)


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 3e38  # a finite float32
