"""What a quantized model comes to, however it was written: exact sums, then one rounding."""

from collections.abc import Sequence

import numpy as np

from ..layouts import broadcast_shapes
from .images import BY_NAME, CONV_ATTRS, POOL_ATTRS, conv_type, pool_type
from .reductions import dense_type
from .spec import ELEMENTWISE, REQUIRED, Attrs, OpSpec, TensorType

INTEGER_CONV = "graph_tuner.integer_conv2d"
INTEGER_DENSE = "graph_tuner.integer_dense"
INTEGER_POOL = "graph_tuner.integer_avg_pool2d"
AFFINE = "graph_tuner.affine"
QUANTIZE = "graph_tuner.quantize"
WIDEN = "graph_tuner.widen"


def unpacked(codes: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code along the last axis. Within a byte the first has the lowest bits."""
    fields = codes[..., None] >> np.arange(0, 8, bits, dtype="uint8") & (1 << bits) - 1
    return fields.reshape(*codes.shape[:-1], codes.shape[-1] * 8 // bits)


def packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpacked`."""
    fields = codes.astype("uint8").reshape(*codes.shape[:-1], -1, 8 // bits)
    return np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype="uint8"), -1)


def _widened(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int, columns: int, **_: object
) -> np.ndarray:
    blocks = unpacked(codes, bits).reshape(*scales.shape, -1)
    values = (blocks - zeros[..., None]) * scales[..., None]
    return values.reshape(*codes.shape[:-1], -1)[..., :columns]


def _widened_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    codes, scales, _ = types
    if codes.shape[-1] * 8 != scales.shape[-1] * attrs["block"] * attrs["bits"]:
        raise ValueError(f"codes of {codes.shape} do not suit scales of {scales.shape}")
    return TensorType((*codes.shape[:-1], attrs["columns"]), "float32")


def _affine_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    return TensorType(broadcast_shapes(*(type_.shape for type_ in types)), "float32")


OPS = [
    # Their inputs are bytes, a weight, and the bytes' zero point.
    OpSpec(INTEGER_CONV, conv_type, CONV_ATTRS | {"out_dtype": "int32"}),
    OpSpec(INTEGER_DENSE, dense_type, {"out_dtype": "int32"}),
    OpSpec(
        INTEGER_POOL,
        lambda types, attrs: pool_type(types, attrs)._replace(dtype="float32"),
        {**POOL_ATTRS, "count_include_pad": False},
        role=BY_NAME,
    ),
    # x * scale + shift in float32, for an x of any type.
    OpSpec(AFFINE, _affine_type, {}, role=ELEMENTWISE),
    # Rows of codes of 4 or 8 bits, as floats. Each `block` of a row has a scale and a zero point,
    # and there may be one zero point for all. If it `rounds`, a product by these rows may round the
    # same blocks of its other operand to bytes.
    OpSpec(
        WIDEN,
        _widened_type,
        {"bits": REQUIRED, "block": REQUIRED, "columns": REQUIRED, "rounds": False},
        numpy=_widened,
    ),
    # The nearest value of a byte type, with ties to even.
    OpSpec(
        QUANTIZE,
        lambda types, attrs: types[0]._replace(dtype=attrs["dtype"]),
        {"dtype": REQUIRED},
        role=ELEMENTWISE,
    ),
]
