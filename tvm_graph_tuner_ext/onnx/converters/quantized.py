"""Quantized ops. Sums of integer products are exact, and all else is computed on real values."""

from collections.abc import Callable
from typing import Any

from ...graph.builder import Tensor, concat, where
from ...graph.workloads import BYTES
from ..draft import Unsupported
from ..number_types import held_as, integer_range, type_name
from . import arithmetic
from .convolution import conv
from .narrow_weights import dequantized_blocks
from .pooling import average_pool, global_average_pool, max_pool
from .products import matmul, transposed
from .reductions import over_axis, softmax
from .table import MICROSOFT, NodeView, add_converters, converts
from .windows import Sizes


def _spread(grid: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole tensor, for each slice, or for each block."""
    if grid.size == 1:
        return grid.reshape()
    if block_size:
        return grid.take(x.builder.arange(x.shape[axis]) / block_size, axis)
    return grid.along(x.axis(axis), x.rank)


def _unfolded(x: Tensor) -> Tensor:
    """A weight stays in bytes, so that the ops that read it can be recognised as quantized."""
    return x.builder.tensor(x.value) if x.rank > 1 and x.dtype in BYTES else x


def _rounded(steps: Tensor, zero: Tensor | None, name: str = "") -> Tensor:
    name = name or (zero.declared or zero.dtype if zero else "uint8")
    if "int" not in name:
        raise Unsupported(f"it quantizes to {name}", "quantize the model to integers")
    steps = steps.apply("round_even")
    steps = steps + zero.astype(steps.dtype) if zero else steps
    return steps.clip(*integer_range(name)).astype(held_as(name)).declaring(name)


# `saturate` is for floats of eight bits, and the division is never in less than float32.
@converts("QuantizeLinear")
@converts("QuantizeLinear", MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    working = "float64" if precision == 11 else "float32"
    steps = x.astype(working) / _spread(scale, x, axis, block_size).astype(working)
    name = type_name(output_dtype) if output_dtype else zero.declared if zero else ""
    return _rounded(steps, zero and _spread(zero, x, axis, block_size), name)


@converts("DequantizeLinear")
@converts("DequantizeLinear", MICROSOFT)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    declared = type_name(output_dtype) if output_dtype else scale.declared
    is_weight = x.dtype in BYTES and all(y is None or y.array is not None for y in (x, scale, zero))
    if is_weight and block_size and block_size % 2 == 0 and scale.size > 1:
        return dequantized_blocks(x, scale, zero, axis, block_size).declaring(declared)
    steps = _unfolded(x).astype("float32")
    if zero and not (zero.array is not None and not zero.array.any()):
        steps -= _spread(zero, x, axis, block_size).astype("float32")
    y = steps * _spread(scale, x, axis, block_size)
    return y.declaring(declared)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    flat = x.reshape(-1)
    low = flat.reduce("min", [0], False).minimum(0)
    high = flat.reduce("max", [0], False).maximum(0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero = _rounded(-low / scale, None)
    return [quantize(x, scale, zero), scale, zero]


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Any byte less any other fits in 16 bits."""
    x = _unfolded(x).astype("int16")
    if zero is None or (zero.array is not None and not zero.array.any()):
        return x
    return x - (zero if zero.rank > 1 and zero.size > 1 else _spread(zero, x, axis)).astype("int16")


@converts("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1), "int32")


@converts("MatMulInteger16", MICROSOFT)
def _wide_integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    dtype = "uint32" if a.dtype == b.dtype == "uint16" else "int32"
    return matmul(a.astype("int32"), b.astype("int32")).astype(dtype)


@converts("QLinearMatMul")
def _quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = integer_matmul(a, b, a_zero, b_zero).astype("float32")
    rows, columns = (
        s if s.rank > 1 else _spread(s, sums, axis) for s, axis in ((a_scale, -2), (b_scale, -1))
    )
    return _rounded(
        sums * (rows * columns / _spread(scale, sums, -2)), _spread(zero, sums, -2), zero.declared
    )


def _conv(finish: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(
        *inputs: Any,
        auto_pad: str = "NOTSET",
        group: int = 1,
        kernel_shape: Sizes = None,
        strides: Sizes = None,
        dilations: Sizes = None,
        pads: Sizes = None,
        channels_last: int = 0,  # only ONNX Runtime's own QLinearConv has it
    ) -> Tensor:
        def sums(
            x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, bias: Any = None
        ) -> Tensor:
            window: dict[str, Any] = dict(
                kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads
            )
            operands = _centred(x, x_zero, 1), _centred(w, w_zero, 0), bias
            return conv(*operands, auto_pad=auto_pad, group=group, **window)

        return _channels(lambda x: finish(sums, x, *inputs[1:]), channels_last)(inputs[0])

    return convert


def _requantized_conv(sums: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = sums(x, w, x_zero, w_zero, *bias).astype("float32")
    factor = x_scale.reshape() * _spread(w_scale, y, 1) / scale.reshape()
    return _rounded(y * factor, zero.reshape())


add_converters(
    {
        "ConvInteger": _conv(lambda sums, *inputs: sums(*inputs)),
        "QLinearConv": _conv(_requantized_conv),
    }
)


# What ONNX Runtime's quantizer writes in its operator format. Each tensor is followed by its
# scale and its zero point, and the result's two come last.


def _on_real_values(
    function: Callable[..., Tensor], inputs: tuple[Any, ...], count: int = 1
) -> Tensor:
    scale, zero, *_ = *inputs[3 * count :], None
    values = [dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(count)]
    return quantize(function(*values), scale, zero or inputs[0].like(0))


def _channels(function: Callable[[Tensor], Tensor], last: int) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.moveaxis(-1, 1)).moveaxis(1, -1) if last else function(x)


def _quantized_pool(
    *inputs: Any,
    kernel_shape: Any,
    strides: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    window = kernel_shape, strides, None, pads, auto_pad, ceil_mode, count_include_pad
    return _on_real_values(_channels(lambda x: average_pool(x, *window), channels_last), inputs)


def _max_pool_of_pixels(
    x: Tensor,
    *,
    kernel_shape: Any,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    node: NodeView,
) -> Tensor:
    window = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    return _channels(lambda y: max_pool(y, *window, node=node)[0], True)(x)


def _quantized_concat(scale: Tensor, zero: Tensor, *inputs: Any, axis: int) -> Tensor:
    return _on_real_values(lambda *xs: concat(xs, axis), (*inputs, scale, zero), len(inputs) // 3)


def _quantized_softmax(*inputs: Any, opset: int, axis: int | None = None) -> Tensor:
    along = (-1 if opset >= 13 else 1) if axis is None else axis
    return _on_real_values(lambda x: over_axis(softmax, x, along, opset), inputs)


def _quantized_gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero, *_ = *inputs, None, None, None
    sums = integer_matmul(transposed(a, transA), transposed(b, transB), a_zero, b_zero)
    y = (sums + bias if bias else sums).astype("float32")
    factor = a_scale.reshape() * _spread(b_scale, y, 1) * alpha
    return _rounded(y * (factor / scale.reshape()), zero.reshape()) if scale else y * factor


add_converters(
    {
        "QLinearAdd": lambda *inputs: _on_real_values(lambda a, b: a + b, inputs, 2),
        "QLinearMul": lambda *inputs: _on_real_values(lambda a, b: a * b, inputs, 2),
        "QLinearSigmoid": lambda *inputs: _on_real_values(lambda x: x.apply("sigmoid"), inputs),
        "QLinearLeakyRelu": lambda *inputs, alpha=0.01: _on_real_values(
            lambda x: arithmetic.leaky_relu(x, alpha), inputs
        ),
        "QLinearGlobalAveragePool": lambda *inputs, channels_last=0: _on_real_values(
            _channels(global_average_pool, channels_last), inputs
        ),
        "QLinearAveragePool": _quantized_pool,
        "QLinearConcat": _quantized_concat,
        "QLinearSoftmax": _quantized_softmax,
        "QGemm": _quantized_gemm,
        "QLinearConv": _conv(_requantized_conv),
        "QLinearWhere": lambda condition, *inputs: _on_real_values(
            lambda a, b: where(condition, a, b), inputs, 2
        ),
        "NhwcMaxPool": _max_pool_of_pixels,
    },
    MICROSOFT,
)
