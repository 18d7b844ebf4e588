"""Ops that the standard has withdrawn or never had, and that old exporters wrote."""

from collections.abc import Sequence

import numpy as np

from ...graph.builder import Tensor
from . import arithmetic
from .movement import flatten
from .products import matmul, transposed
from .table import add_converters, choose, converts

add_converters(
    {
        "Affine": arithmetic.affine,
        "ParametricSoftplus": arithmetic.parametric_softplus,
        "Scale": lambda x, scale=1.0: x * scale,
        "ScaledTanh": arithmetic.scaled_tanh,
    }
)


@converts("FC")
def _fully_connected(
    x: Tensor, weight: Tensor, bias: Tensor, axis: int = 1, axis_w: int = 1
) -> Tensor:
    y = matmul(flatten(x, axis), transposed(flatten(weight, axis_w))) + bias
    return y.reshape(*x.shape[:axis], y.shape[1])


@converts("SpatialBN")
def _spatial_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: int = 1,
    spatial: int = 1,
) -> Tensor:
    choose("is_test", is_test, {1: None})
    choose("spatial", spatial, {1: None})
    factor = scale * (variance + epsilon).apply("rsqrt")
    return x * factor.along(1, x.rank) + (bias - mean * factor).along(1, x.rank)


@converts("LinearRegressor", "ai.onnx.ml")
def _linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    targets: int,
    post_transform: str,
    intercepts: Sequence[float] = (0.0,),
) -> Tensor:
    rows = x.astype("float32").reshape(-1, x.shape[-1])
    y = matmul(rows, rows.like(np.reshape(coefficients, (targets, -1)).T)) + np.array(intercepts)
    choose("post_transform", post_transform, {"NONE": None})
    return y.declaring("float32")
