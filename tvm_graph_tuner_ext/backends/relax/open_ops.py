"""A Relax op with open sizes as ops of the table.

Relax leaves unsaid what such an op needs of its sizes, and cuts a slice to fit as it runs.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from ...graph.builder import GraphBuilder, Tensor, where
from ...graph.graph import Graph, Type
from ...graph.ops import OPS
from ...graph.ops.spec import Attrs, TensorType
from ...graph.sizes import Undecided, is_open

_FILLS = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}


def spelled(graph: Graph, op: str, inputs: Sequence[int], attrs: Attrs, type_: Type) -> int | None:
    """The result of an op that the table has in other terms."""
    builder = GraphBuilder(graph)
    tensors = list(map(builder.tensor, inputs))
    with suppress(Undecided):
        if (result := _spelled(builder, op, tensors, attrs, type_)) is not None:
            return result.value
    return None


def _spelled(
    builder: GraphBuilder, op: str, inputs: Sequence[Tensor], attrs: Attrs, type_: Type
) -> Tensor | None:
    shape, dtype = type_
    literals = attrs.get("literals", ())
    if op == "strided_slice" and not is_open(attrs["strides"] or ()):
        (x,) = inputs
        steps = attrs["strides"] or itertools.repeat(1)
        for axis, *cut in zip(attrs["axes"], attrs["begin"], attrs["end"], steps):
            x = x.slice(axis, *cut)
        return x if shape is None else x.reshape(*shape)
    if shape is None:
        return None
    if op in _FILLS:
        return builder.full(shape, _FILLS[op], dtype)
    if op in ("full", "full_like"):
        return inputs[-1].astype(dtype).broadcast_to(shape)
    if op == "shape_to_tensor" and not inputs:
        return builder.sizes(literals[0])
    if op == "arange" and not any(isinstance(number, float) for number in literals):
        start, _, step = literals
        places = builder.arange(shape[0])
        return (places if (start, step) == (0, 1) else places * step + start).astype(dtype)
    if op in ("tril", "triu") and len(inputs) == 1:
        rows, columns = map(builder.arange, shape[-2:])
        ahead = columns - rows.along(0, 2)
        offset = literals[1] if literals else attrs["k"]
        return where(ahead <= offset if op == "tril" else ahead >= offset, inputs[0], 0)
    return None


def is_as_in_table(
    op: str, inputs: Sequence[TensorType], attrs: Attrs, results: Sequence[Type]
) -> bool:
    """Whether the op's sizes are proved to suit each other."""
    spec = OPS.get(op)
    if op == "matmul":  # Relax's has any ranks
        left, right = (type_.shape for type_ in inputs)
        return left[-1] == right[-2:][0]
    if not spec or not spec.shape or not spec.describes(attrs):
        return True
    try:
        types = spec.shape(inputs, attrs)
    except (ValueError, IndexError, Undecided):
        return False
    return list(results) == (types if isinstance(types, list) else [types])
