"""What each kernel must compute, in float64 numpy, and random arguments to try it on."""

import numpy as np
from scipy import special

from tvm_graph_tuner_ext.graph.epilogues import TENSORS
from tvm_graph_tuner_ext.graph.layouts import to_layout
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.graph.workloads import BYTES, MATRIX, REDUCTIONS, BatchedProduct
from tvm_graph_tuner_ext.kernels.arguments import pack_channel, pack_weight
from tvm_graph_tuner_ext.kernels.families import is_bfloat16

_ANGLES = "sin", "cos", "tan", "sinh", "cosh", "tanh"
STEPS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
    "sigmoid": special.expit,
    **{name: getattr(np, name) for name in ("exp", "log", "power", "floor", "ceil")},
    **{name: getattr(np, name) for name in _ANGLES},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _ANGLES},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "if_less": lambda x, y, yes, no: np.where(x < y, yes, no),
    "if_less_equal": lambda x, y, yes, no: np.where(x <= y, yes, no),
    "erf": special.erf,
    "gate": lambda x, by: x * special.expit(by),
    "gelu": lambda x: x * special.ndtr(x),
    "sqrt": np.sqrt,
    "abs": np.abs,
    "negative": np.negative,
    "multiply_add": lambda x, y, z: x * y + z,
    "round_even": np.rint,
    "float32": lambda x: x,
    "uint8": lambda x: np.rint(x).clip(0, 255),
    "int8": lambda x: np.rint(x).clip(-128, 127),
}


def in_bfloat16(array):
    """Rounded to 8 binary digits, with ties to even."""
    fraction, exponent = np.frexp(array)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def _pad(data, padding, fill=0.0):
    top, left, bottom, right = map(int, padding)
    return np.pad(data, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)


def _windows(w, padded):
    """Axes: image, channel, row, column, window row, window column."""
    span = [(size - 1) * step + 1 for size, step in zip(w.window, w.dilation)]
    view = np.lib.stride_tricks.sliding_window_view(padded, span, (2, 3))
    return view[:, :, :: w.strides[0], :: w.strides[1], :: w.dilation[0], :: w.dilation[1]]


def operator(w, data, weight):
    if w.op == "dense":
        return data @ weight.T
    if w.op == "conv2d":
        inputs = np.split(_windows(w, _pad(data, w.padding)), w.groups, 1)
        parts = [
            np.tensordot(x, k, [(1, 4, 5), (1, 2, 3)])
            for x, k in zip(inputs, np.split(weight, w.groups))
        ]
        return np.concatenate(parts, 3).transpose(0, 3, 1, 2)
    if w.op == "max_pool2d":
        return _windows(w, _pad(data, w.padding, -np.inf)).max((4, 5))
    if w.op == "avg_pool2d":
        counted = _pad(np.ones_like(data), w.counted_padding, 1)
        counted = _pad(counted, np.subtract(w.padding, w.counted_padding))
        return _windows(w, _pad(data, w.padding)).sum((4, 5)) / _windows(w, counted).sum((4, 5))
    if w.op == "lrn":
        size = w.size
        bias = w.bias
        alpha = w.alpha
        beta = w.beta
        squares = np.pad(data**2, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])
        total = sum(squares[:, i : i + w.channels] for i in range(size))
        return data / (bias + alpha / size * total) ** beta
    if w.op == "channel_shuffle":
        return data.reshape(len(data), w.groups, -1, *w.shape[2:]).swapaxes(1, 2).reshape(w.shape)
    if w.op.endswith("softmax"):
        return getattr(special, w.op)(data, 1)
    if w.op in REDUCTIONS:
        return getattr(data, w.op)(1).ravel()
    if w.op.endswith("_norm"):
        rows = data.reshape(len(data) * (w.groups if w.op == "group_norm" else 1), -1)
        rows = rows if w.op == "rms_norm" else rows - rows.mean(1, keepdims=True)
        return (rows / np.sqrt((rows**2).mean(1, keepdims=True) + w.epsilon)).reshape(w.shape)
    if w.op == "depth_to_space":
        top, left = w.corner
        n, c, height, width = w.out_shape
        blocks = data.reshape(n, *w.block, c, *w.shape[2:]).transpose(0, 3, 4, 1, 5, 2)
        whole = blocks.reshape(n, c, w.shape[2] * w.block[0], -1)
        return whole[:, :, top : top + height, left : left + width]
    for axis in (2, 3) if w.op.startswith("resize") else ():
        data = _resized(w, data, axis)
    return data


def _resized(w, data, axis):
    size = w.shape[axis]
    count = w.out_shape[axis]
    places = {
        "asymmetric": np.arange(count) * size / count,
        "half_pixel": (np.arange(count) + 0.5) * size / count - 0.5,
        "pytorch_half_pixel": ((np.arange(count) + 0.5) * size / count - 0.5) * (count > 1),
        "align_corners": np.linspace(0, size - 1, count),
    }[w.coordinates].clip(0)
    places = np.floor(places + 1e-9) if w.op == "resize_nearest" else places
    return np.apply_along_axis(lambda line: np.interp(places, np.arange(size), line), axis, data)


def _stack_example(w, random, narrowed, change):
    arguments = [random(view.size, w.dtypes[0]) for view in w.views[:-1]]
    arguments[0] = change(arguments[0])
    for i, step in enumerate(w.score_steps if w.op == "attention" else (), 4):
        if step == "fill":
            arguments[i] = np.select([arguments[i] > 0, arguments[i] > -1], [np.inf, -np.inf], -2.0)
    stacks = zip(arguments, w.views, w.tensor_shapes)
    a, b, *rest = (np.broadcast_to(x[view.indices(shape)], shape) for x, view, shape in stacks)
    result = narrowed(a) @ narrowed(b)
    if w.op == "attention":
        values, scale, *operands = rest
        scores = result * scale
        for step, x in zip(w.score_steps, operands):
            scores = np.where(x == np.inf, scores, x) if step == "fill" else STEPS[step](scores, x)
        with np.errstate(invalid="ignore"):
            shares = special.softmax(scores, 2)
        result = (np.nan_to_num(shares) if w.zeros_for_nan else shares) @ values
    flat = np.empty(result.size)
    flat[w.views[-1].indices(result.shape)] = result
    return [x.astype(w.dtypes[0]) for x in arguments], flat


def laid_out(array, layout, dtype="float32"):
    return np.ascontiguousarray(array if layout == MATRIX else to_layout(array, layout), dtype)


def example(kernel, rng, change=np.asarray, point=None):
    """Arguments as the kernel takes them, and its result in logical order.

    `change` is applied to the data, which is the first argument. `point` has any open sizes.
    """
    arguments, result = _example(kernel, at(kernel.task.workload, point or {}), rng, change)
    sizes = [point[symbol.name] for symbol in kernel.task.workload.symbols]
    return [*arguments, np.array(sizes)] if sizes else arguments, result


def _example(kernel, w, rng, change):
    task, config = kernel

    def random(shape, dtype="float32"):
        if dtype == "float32":
            return rng.standard_normal(shape).astype("float32").astype("float64")
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in BYTES else (-255, 255)
        # Half are at the ends of the range, where an instruction that saturates would.
        return rng.integers(low - 128, high + 129, shape).clip(low, high).astype("float64")

    narrowed = in_bfloat16 if is_bfloat16(config) else np.asarray
    if isinstance(w, BatchedProduct):
        return _stack_example(w, random, narrowed, change)
    data = random(w.shape, "float32" if w.op == "lookup" else w.dtypes[0])
    weight = None
    data = change(data)
    arguments = [laid_out(data, config.in_layout, w.dtypes[0])]
    if w.op == "lookup":
        table = random((w.table_rows, w.channels))
        rows = rng.integers(-3 * w.table_rows, 3 * w.table_rows, len(data))
        data = table[rows % w.table_rows]
        arguments = [rows.astype(w.dtypes[0]), table.astype("float32")]
    if w.has_weight:
        weight = random(w.weight_shape, w.dtypes[1])
        weight /= np.sqrt(np.prod(w.weight_shape[1:])) if w.dtypes[1] == "float32" else 1
        arguments.append(pack_weight(task.workload, config, weight := weight.astype(w.dtypes[1])))
        data = narrowed(data)
        weight = narrowed(weight.astype("float64"))
    if w.has_weight and w.has_zero_point:
        arguments.append(random(1, w.dtypes[0]).astype("int32"))
        data = data - arguments[-1]
    extras = []
    for kind in task.epilogue_arguments:
        if kind in TENSORS:
            extras.append(random(w.out_shape, TENSORS[kind]))
            arguments.append(laid_out(extras[-1], config.out_layout, TENSORS[kind]))
        elif kind == "plane":
            extras.append(random((*w.out_shape[:2], 1, 1) if w.shape[2:] else w.channels))
            arguments.append(extras[-1].ravel().astype("float32"))
        else:
            extras.append(random([w.channels] + [1] * (len(w.shape) - 2)))
            arguments.append(pack_channel(w, config, extras[-1]))
    results = [operator(w, data, weight)]
    for step in task.epilogue:
        operands = [
            v if kind == "scalar" else (results if kind == "step" else extras)[v]
            for kind, v in step.operands
        ]
        results.append(STEPS[step.op](*operands))
    return arguments, results[-1]
