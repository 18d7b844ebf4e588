"""What a quantized model comes to, however it was written: exact sums, then one rounding."""

from collections.abc import Sequence

from ..layouts import broadcast_shapes
from .images import BY_NAME, CONV_ATTRS, POOL_ATTRS, conv_type, pool_type
from .reductions import dense_type
from .spec import ELEMENTWISE, REQUIRED, Attrs, OpSpec, TensorType

INTEGER_CONV = "graph_tuner.integer_conv2d"
INTEGER_DENSE = "graph_tuner.integer_dense"
INTEGER_POOL = "graph_tuner.integer_avg_pool2d"
AFFINE = "graph_tuner.affine"
QUANTIZE = "graph_tuner.quantize"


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
    # The nearest value of a byte type, with ties to even.
    OpSpec(
        QUANTIZE,
        lambda types, attrs: types[0]._replace(dtype=attrs["dtype"]),
        {"dtype": REQUIRED},
        role=ELEMENTWISE,
    ),
]
