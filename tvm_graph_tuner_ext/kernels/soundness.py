"""Whether a workload or a config makes sense on its own. Either may come from an edited file."""

import math
from typing import Any

from ..core.configs import Config
from ..core.workloads import Workload

_LIMIT = 1 << 31  # of any index
_LONGEST_NAME = 64
_LONGEST_LRN = 1 << 12  # its window is unrolled
_NO_WINDOW = ((1, 1), (1, 1), (0, 0, 0, 0), (1, 1))


def workload_fault(w: Workload) -> str | None:
    """Why a workload describes no operator, if it does not."""
    if not _names((w.op,), 1) or not _names(w.dtypes, 3):
        return "a workload names its operator and three number types"
    sizes = {
        "shape": (w.shape, 2 if w.op == "dense" else 4, 1),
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


def _operator_fault(w: Workload) -> str | None:
    windowless = w.op in ("dense", "lrn", "channel_shuffle", "copy")
    if windowless and (w.window, w.strides, w.padding, w.dilation) != _NO_WINDOW:
        return f"{w.op} has no window, strides, padding or dilation"
    if w.groups > 1 and w.op not in ("conv2d", "channel_shuffle"):
        return f"{w.op} has no groups"
    if not w.has_weight and w.channels != w.shape[1]:
        return f"{w.op} cannot change the number of channels"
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
    elif w.extra:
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
