"""Ops that only a graph with open sizes has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..layouts import logical_shape, physical_shape
from .spec import FIRST, REQUIRED, Attrs, LayoutRule, Move, OpCall, OpSpec, TensorType

SIZES = "graph_tuner.sizes"
ARANGE = "graph_tuner.arange"
STRETCH = "graph_tuner.stretch"


def _stretched(types: Sequence[TensorType], attrs: Attrs) -> TensorType:
    if len(types[0].shape) != len(attrs["shape"]):
        raise ValueError(f"{types[0].shape} cannot be stretched to {attrs['shape']}")
    return types[0]._replace(shape=attrs["shape"])


def _move_stretch(m: Move) -> Attrs | None:
    shape = logical_shape(m.attrs["shape"], m.written)
    return {"shape": physical_shape(shape, m.layout)} if shape[1] == m.channels else None


def _relax_sizes(c: OpCall) -> Any:
    """TVM cannot compile the tensor of a shape in which a variable stands twice."""
    shapes = (c.tvm.relax.ShapeExpr([size]) for size in c.attrs["sizes"])
    first, *others = map(c.ops.shape_to_tensor, shapes)
    return c.ops.concat([first, *others]) if others else first


OPS = [
    # A vector of the values that the sizes have in this call.
    OpSpec(
        SIZES,
        lambda types, attrs: TensorType((len(attrs["sizes"]),), "int64"),
        {"sizes": REQUIRED},
        relay=lambda c: c.ops.const(np.array(c.attrs["sizes"]), "int64"),
        relax=_relax_sizes,
    ),
    OpSpec(
        ARANGE,
        lambda types, attrs: TensorType((attrs["count"],), "int64"),
        {"count": REQUIRED},
        relay=lambda c: c.ops.const(np.arange(c.attrs["count"]), "int64"),
        relax=lambda c: c.ops.arange(0, c.attrs["count"], 1, "int64"),
    ),
    # A broadcast that only a call tells from no change: each size is the result's, or else 1.
    OpSpec(
        STRETCH,
        _stretched,
        {"shape": REQUIRED},
        LayoutRule(_move_stretch, FIRST),
        relay=lambda c: c.ops.broadcast_to(*c.inputs, **c.attrs),
        relax=lambda c: c.ops.broadcast_to(*c.inputs, **c.attrs),
    ),
]
