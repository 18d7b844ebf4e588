"""Weights of a few bits, with a scale for each block of them."""

import numpy as np

from ...graph.builder import Tensor
from ...graph.ops.quantized import WIDEN, packed, unpacked
from ...graph.sizes import ceil_div
from ..draft import Unsupported, draft_of
from ..number_types import integer_range
from .products import matmul
from .table import MICROSOFT, choose, converts

IN_BYTES = 4  # the `accuracy_level` that lets a product round its data to them


def widened(
    codes: np.ndarray,
    scales: Tensor,
    zeros: np.ndarray,
    bits: int,
    block: int,
    columns: int,
    rounds: bool = False,
) -> Tensor:
    """Rows of floats. Unless the graph is for a module, they stay codes until a kernel runs."""
    draft = draft_of(scales)
    if bits < 4:
        codes = packed(unpacked(codes, bits), 4)
        bits = 4
    zeros = zeros.astype("float32")
    zeros = zeros if np.ptp(zeros) else zeros.flat[0]
    parts = [draft.constant(x) for x in (codes, scales.known().astype("float32"), zeros)]
    if not draft.fallback.is_for_module:
        parts = [draft.tensor(part.value) for part in parts]
    attrs = dict(bits=bits, block=block, columns=columns, rounds=rounds)
    return draft.apply(WIDEN, *parts, **attrs)[0].declaring(scales.declared)


def dequantized_blocks(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int
) -> Tensor:
    """As DequantizeLinear, of constants of 8 bits at most whose blocks fill whole bytes."""
    name = x.declared or x.dtype
    least, greatest = integer_range(name)
    bits = 4 if greatest - least < 16 else 8
    codes = (np.moveaxis(x.known(), axis, -1).astype("int16") - least).astype("uint8")
    columns = codes.shape[-1]
    codes = np.pad(codes, [(0, 0)] * (x.rank - 1) + [(0, -columns % block)])
    zeros = np.moveaxis(zero.known(), axis, -1).astype("float32") if zero else np.zeros(())
    scales = scale.moveaxis(axis, -1).declaring(scale.declared)
    return widened(packed(codes, bits), scales, zeros - least, bits, block, columns).moveaxis(
        -1, axis
    )


def _zero_points(zeros: Tensor | None, scales: Tensor, bits: int) -> np.ndarray:
    """One for each scale. Those that are bytes are packed as the codes are."""
    if zeros is None:
        return np.array(2 ** (bits - 1))
    if zeros.is_float:
        return zeros.known().reshape(scales.shape)
    return unpacked(zeros.known().reshape(*scales.shape[:-1], -1), bits)[..., : scales.shape[-1]]


@converts("MatMulNBits", MICROSOFT)
def _matmul_of_blocks(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    choose("bits", bits, dict.fromkeys((2, 4, 8)))
    choose("weight_prepacked", weight_prepacked, {0: None})
    scales = scales.reshape(N, ceil_div(K, block_size)).declaring(scales.declared)
    points = _zero_points(zeros, scales, bits)
    rows = codes.known().reshape(N, -1)
    if groups is not None:  # each input's block, where the inputs of one lie apart
        order = np.argsort(groups.known()[:K], kind="stable")
        if not np.array_equal(groups.known()[order], np.arange(K) // block_size):
            raise Unsupported("its g_idx makes blocks of unequal sizes", "quantize the model again")
        fields = unpacked(rows, bits)
        fields[:, :K] = fields[:, order]
        rows = packed(fields, bits)
        x = x.take(order, -1)
    weight = widened(rows, scales, points, bits, block_size, K, accuracy_level == IN_BYTES)
    y = matmul(x, weight.transpose(1, 0))
    return y + bias if bias else y


@converts("GatherBlockQuantized", MICROSOFT)
def _gather_of_blocks(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if (codes.declared or codes.dtype) != "uint8":
        table = dequantized_blocks(codes, scales, zeros, quantize_axis, block_size)
        return table.take(indices, gather_axis)
    choose("bits", bits, dict.fromkeys((2, 4, 8)))
    choose("quantize_axis", codes.axis(quantize_axis), {codes.rank - 1: None})
    rows = codes.known()
    columns = rows.shape[-1] * 8 // bits
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -columns % block_size * bits // 8)]
    points = _zero_points(zeros, scales, bits)
    rows = np.pad(rows, padding) if padding[-1][1] else rows
    return widened(rows, scales, points, bits, block_size, columns).take(indices, gather_axis)


def _quantiles() -> np.ndarray:
    """NormalFloat4: 0, with 7 quantiles of the normal distribution below and 8 above it."""
    from scipy.special import ndtri

    last = 0.9677083
    below, above = (ndtri(np.linspace(last, 0.5, count)) for count in (8, 9))
    return np.r_[-below, above[-2::-1]] / above[0]


@converts("MatMulBnb4", MICROSOFT)
def _matmul_of_small_floats(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Its codes stand for unevenly spaced numbers, so the weight is widened beforehand."""
    sizes = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    table = choose("quant_type", quant_type, {0: np.r_[sizes, -sizes], 1: _quantiles()})
    fields = unpacked(codes.known().reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
    values = table.astype("float32")[fields] * scales.known().ravel().repeat(block_size)[: N * K]
    weight = x.like(values.reshape(N, K))
    return matmul(x, weight.transpose(1, 0) if transB else weight)
