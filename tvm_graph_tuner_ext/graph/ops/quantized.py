"""What a quantized model comes to, however it was written: exact sums, then one rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .images import BY_NAME, CONV, CONV_ATTRS, POOL_ATTRS, conv_type, pool_type
from .reductions import DENSE, dense_type
from .spec import ELEMENTWISE, REQUIRED, Attrs, OpSpec, ShapeRule, TensorType
from .spelled import Term, spelled

INTEGER_CONV = "graph_tuner.integer_conv2d"
INTEGER_DENSE = "graph_tuner.integer_dense"
INTEGER_POOL = "graph_tuner.integer_avg_pool2d"
AFFINE = "graph_tuner.affine"
QUANTIZE = "graph_tuner.quantize"


def _product(name: str, op: str, shape: ShapeRule, attrs: Attrs) -> OpSpec:
    """Of bytes less a zero point, which is the third input, and a weight."""

    def spell(*inputs: Term, **attrs: Any) -> Term:
        x, weight, zero = (term.apply("cast", dtype="int16") for term in inputs)
        return x.apply("subtract", zero).apply(op, weight, **attrs)

    return spelled(name, shape, attrs | {"out_dtype": "int32"}, spell)


def _pool(x: Term, **attrs: Any) -> Term:
    return x.apply("cast", dtype="float32").apply("nn.avg_pool2d", **attrs)


def _affine(x: Term, scale: Term, shift: Term) -> Term:
    return x.apply("cast", dtype="float32").apply("multiply", scale).apply("add", shift)


def _affine_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    return TensorType(np.broadcast_shapes(*(type_.shape for type_ in types)), "float32")


def _quantize(x: Term, dtype: str) -> Term:
    """TVM's maximum gives its second operand for NaN, so NaN is the least, as in our kernels."""
    ends = np.iinfo(dtype)
    within = x.apply("round_even").apply("maximum", ends.min).apply("minimum", ends.max)
    return within.apply("cast", dtype=dtype)


OPS = [
    _product(INTEGER_CONV, CONV, conv_type, CONV_ATTRS),
    _product(INTEGER_DENSE, DENSE, dense_type, {}),
    spelled(
        INTEGER_POOL,
        lambda types, attrs: pool_type(types, attrs)._replace(dtype="float32"),
        {**POOL_ATTRS, "count_include_pad": False},
        _pool,
        role=BY_NAME,
    ),
    # x * scale + shift in float32, for an x of any type.
    spelled(AFFINE, _affine_type, {}, _affine, role=ELEMENTWISE),
    # The nearest value of a byte type, with ties to even.
    spelled(
        QUANTIZE,
        lambda types, attrs: types[0]._replace(dtype=attrs["dtype"]),
        {"dtype": REQUIRED},
        _quantize,
        role=ELEMENTWISE,
    ),
]
