"""Ops that work along whole axes: reductions, scans, sorts and matrix products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..layouts import PLAIN
from .movement import along_axis
from .spec import (
    FIRST,
    Attrs,
    LayoutRule,
    Move,
    OpCall,
    OpSpec,
    TensorType,
    read_only,
    unchanged,
)

DENSE = "nn.dense"
Types = Sequence[TensorType]

_WHOLE_AXIS = LayoutRule(lambda m: None if m.block else along_axis(m), FIRST)


def reduced_axes(rank: int, axis: Sequence[int] | None, exclude: bool) -> tuple[int, ...]:
    listed = {i % rank for i in axis or ()}
    return tuple(i for i in range(rank) if axis is None or (i in listed) != exclude)


def _reduced(types: Types, attrs: Attrs) -> TensorType:
    shape, dtype = types[0]
    axes = reduced_axes(len(shape), attrs["axis"], attrs["exclude"])
    kept = (i for i in range(len(shape)) if attrs["keepdims"] or i not in axes)
    return TensorType(tuple(1 if i in axes else shape[i] for i in kept), dtype)


def _move_reduction(m: Move) -> Attrs | None:
    listed = {m.letter(axis) for axis in m.attrs["axis"] or ()}
    letters = set(PLAIN) - listed if m.attrs["exclude"] else listed
    if not listed or not letters or not m.attrs["keepdims"] or (m.block and "C" in letters):
        return None
    return {"axis": tuple(sorted(map(m.layout.index, letters))), "exclude": False}


def _reduction(name: str) -> OpSpec:
    def relax(c: OpCall) -> Any:
        axes = reduced_axes(len(c.types[0].shape), c.attrs["axis"], c.attrs["exclude"])
        return getattr(c.ops, name)(*c.inputs, list(axes), c.attrs["keepdims"])

    def numpy(x: np.ndarray, axis: Any, keepdims: bool, exclude: bool) -> np.ndarray:
        return getattr(np, name)(x, reduced_axes(x.ndim, axis, exclude), keepdims=keepdims)

    attrs = {"axis": None, "keepdims": False, "exclude": False}
    return OpSpec(name, _reduced, attrs, LayoutRule(_move_reduction), relax=relax, numpy=numpy)


def _scan(name: str) -> OpSpec:
    def relay(c: OpCall) -> Any:
        return getattr(c.ops, name)(*c.inputs, **c.attrs, exclusive=False)

    return OpSpec(name, unchanged, {"axis": 0}, relay=relay, numpy=getattr(np, name))


def dense_type(types: Types, attrs: Attrs) -> TensorType:
    data, dtype = types[0]
    outputs, inputs = types[1].shape
    if data[-1] != inputs:
        raise ValueError(f"rows of {data[-1]} cannot be multiplied by columns of {inputs}")
    return TensorType((*data[:-1], outputs), attrs["out_dtype"] or dtype)


def _relax_dense(c: OpCall) -> Any:
    x, weight = c.inputs
    if not isinstance(weight, c.tvm.ir.GenericConst):
        return c.ops.linear(x, weight, **c.attrs)
    made = {} if c.made is None else c.made
    if weight not in made:  # or it is transposed in every run
        made[weight] = c.tvm.relax.const(c.tvm.runtime.tensor(weight.value.numpy().T))
    return c.ops.matmul(x, made[weight], **c.attrs)


def _matmul_type(types: Types, attrs: Attrs) -> TensorType:
    (batch, rows, inner), (other_batch, other_inner, columns) = (type_.shape for type_ in types)
    if (batch, inner) != (other_batch, other_inner):
        raise ValueError(f"{types[0].shape} cannot be multiplied by {types[1].shape}")
    return TensorType((batch, rows, columns), attrs["out_dtype"] or types[0].dtype)


def _relay_matmul(c: OpCall) -> Any:
    x, y = c.inputs
    return c.ops.nn.batch_matmul(x, c.ops.transpose(y, (0, 2, 1)), **c.attrs)


OPS = [
    *map(_reduction, ("sum", "mean", "max", "min", "prod")),
    OpSpec("nn.softmax", unchanged, {"axis": -1}, _WHOLE_AXIS),
    OpSpec("nn.log_softmax", unchanged, {"axis": -1}, _WHOLE_AXIS),
    *map(_scan, ("cumsum", "cumprod")),
    # Equal elements keep their order.
    OpSpec(
        "argsort",
        lambda types, attrs: types[0]._replace(dtype=attrs["dtype"]),
        {"axis": -1, "is_ascend": True, "dtype": "int64"},
        relax=lambda c: c.ops.argsort(
            *c.inputs, c.attrs["axis"], not c.attrs["is_ascend"], c.attrs["dtype"]
        ),
    ),
    # The weight is outputs by inputs.
    OpSpec(
        DENSE,
        dense_type,
        {"out_dtype": ""},
        relay=lambda c: c.ops.nn.dense(*c.inputs, c.types[1].shape[0], **c.attrs),
        relax=_relax_dense,
    ),
    # Of two batches of as many matrices.
    OpSpec("matmul", _matmul_type, {"out_dtype": ""}, relay=_relay_matmul),
    *read_only("nn.bias_add nn.batch_norm nn.prelu", _WHOLE_AXIS),
]
