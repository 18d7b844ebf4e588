"""Ops that rewrites recognise for a kernel to run. Without one, graph.emission spells them out."""

import math
from collections.abc import Sequence

import numpy as np

from ..layouts import PLAIN
from .elementwise import broadcast_type
from .spec import ELEMENTWISE, REQUIRED, Attrs, OpSpec, TensorType, unchanged

GELU = "nn.gelu"
CHOICE = "graph_tuner.choice"
NORM = "graph_tuner.norm"
GROUP_NORM = "graph_tuner.group_norm"
DEPTH_TO_SPACE = "graph_tuner.depth_to_space"
PRODUCT = "graph_tuner.product"
ATTENTION = "graph_tuner.attention"
TOP = "graph_tuner.top"
SCATTER = "graph_tuner.scatter"


def _gelu_of_array(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


def _spread_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    images, channels = types[0].shape[:2]
    return types[0]._replace(shape=(images, channels // math.prod(attrs["block"]), *attrs["size"]))


def sums_of(dtype: str) -> str:
    """The number type of a product of matrices."""
    return "int32" if dtype == "int16" else dtype


def _flat_result(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    if [type_.shape for type_ in types] != [(view.size,) for view in attrs["views"][:-1]]:
        raise ValueError("each must be flat, and as long as its view says")
    return TensorType((attrs["views"][-1].size,), sums_of(types[0].dtype))


def _top_type(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    batch, _, columns = types[0].shape
    return TensorType((batch, attrs["count"], columns), attrs["dtype"])


_VIEWS = {"sizes": REQUIRED, "views": REQUIRED}

OPS = [
    OpSpec(GELU, unchanged, {}, role=ELEMENTWISE, numpy=_gelu_of_array),
    # A `where` with its test, "less" or "less_equal", so that no booleans lie between them.
    OpSpec(CHOICE, broadcast_type, {"test": REQUIRED}, role=ELEMENTWISE),
    # Over the last axis, with no scale or shift. An RMS norm is not centred.
    OpSpec(NORM, unchanged, {"epsilon": REQUIRED, "centred": True}),
    OpSpec(
        GROUP_NORM,
        unchanged,
        {"groups": REQUIRED, "epsilon": REQUIRED, "layout": PLAIN},
    ),
    # The attributes of the rest are those of their Workloads.
    OpSpec(
        DEPTH_TO_SPACE,
        _spread_type,
        {"block": REQUIRED, "corner": (0, 0), "size": REQUIRED, "layout": PLAIN},
    ),
    OpSpec(TOP, _top_type, {"count": REQUIRED, "largest": False, "dtype": "int64"}),
    OpSpec(SCATTER, unchanged, {"way": "update"}),
    OpSpec(PRODUCT, _flat_result, _VIEWS),
    # Its inputs are queries, keys, values, a scale, and an operand for each step.
    OpSpec(ATTENTION, _flat_result, {**_VIEWS, "steps": (), "zeros_for_nan": False}),
]
