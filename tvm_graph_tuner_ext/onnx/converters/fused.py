"""The convs and products into which ONNX Runtime's optimiser fuses the ops around them."""

from collections.abc import Sequence
from typing import Any

from ...graph.builder import Tensor
from . import arithmetic
from .convolution import conv
from .products import gemm, matmul, transposed
from .quantized import integer_matmul, quantize_dynamically
from .recurrent import QuantizedWeight, activation_of, lstm
from .table import MICROSOFT, converts
from .windows import Sizes


def _activated(x: Tensor, name: str, numbers: Sequence[float | None]) -> Tensor:
    given = [number for number in numbers if number is not None]
    if name == "Clip":
        return x.clip(*given)
    if name == "Selu":
        return arithmetic.elu(x, *given[:1] or [1.67326319]) * (given[1:] or [1.05070102])[0]
    if name == "ParametricSoftplus":
        return arithmetic.parametric_softplus(x, given[0], given[1])
    if name == "HardSwish":
        return x * arithmetic.hard_sigmoid(x, 1 / 6)
    return activation_of(name, given[:1], given[1:])(x) if name else x


@converts("FusedConv", MICROSOFT)
def _fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> Tensor:
    window = dict(kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads)
    y = conv(x, weight, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(y + residual if residual else y, activation, activation_params)


@converts("FusedGemm", MICROSOFT)
def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, (activation_alpha, activation_beta, activation_gamma))


@converts("FusedMatMul TransposeMatMul", MICROSOFT)
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a = a.moveaxis(0, -2) if transBatchA else a
    b = b.moveaxis(0, -2) if transBatchB else b
    y = matmul(transposed(a, transA), transposed(b, transB))
    return y if alpha == 1 else y * alpha


@converts("MatMulIntegerToFloat", MICROSOFT)
def _integers_to_floats(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scales = (x.reshape() if x.size == 1 else x for x in (a_scale, b_scale))
    y = integer_matmul(a, b, a_zero, b_zero).astype("float32") * (next(scales) * next(scales))
    return y + bias if bias else y


@converts("DynamicQuantizeMatMul", MICROSOFT)
def _quantizing_matmul(
    a: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    bytes_, own_scale, own_zero = quantize_dynamically(a)
    return _integers_to_floats(bytes_, b, own_scale, scale, own_zero, zero, bias)


def _quantized_weights(codes: Tensor, scales: Tensor, zeros: Tensor) -> list[QuantizedWeight]:
    """One for each direction."""

    def weight(b: Tensor, scale: Tensor, zero: Tensor) -> QuantizedWeight:
        return QuantizedWeight(lambda x: _quantizing_matmul(x, b, scale, zero), b.shape[::-1])

    return list(map(weight, codes.unstack(0), scales.unstack(0), zeros.unstack(0)))


@converts("DynamicQuantizeLSTM", MICROSOFT)
def _quantizing_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *others: Any,
    direction: str = "forward",
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    input_forget: int = 0,
) -> list[Tensor]:
    *states, w_scale, w_zero, r_scale, r_zero = others
    return lstm(
        x,
        _quantized_weights(w, w_scale, w_zero),
        _quantized_weights(r, r_scale, r_zero),
        *states,
        direction=direction,
        hidden_size=hidden_size,
        clip=clip,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        input_forget=input_forget,
    )
