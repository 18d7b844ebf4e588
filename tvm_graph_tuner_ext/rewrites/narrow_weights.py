"""Weights that a file holds in fewer bits than float32's stay so, for kernels to widen.

Such a weight is a constant node: a WIDEN, or a cast from float16.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ..graph.builder import Tensor
from ..graph.constants import Constants
from ..graph.graph import FROM_HALVES, Graph
from ..graph.ops import CONV, DENSE
from ..graph.ops.quantized import WIDEN
from ..graph.workloads import BYTES
from .patterns import Call, constant
from .rewriter import Operation, Rewriter, Table

_FEWEST = 1 << 10  # elements of a weight that is worth it
_LONGEST_BLOCK = 256
_SHORTEST_BLOCK = 16


def widened(graph: Graph) -> Graph:
    """The graph with plain constants in place of its narrow weights."""
    narrow = graph.narrow_weights()
    if not narrow and not graph.has_halves:
        return graph
    arrays = Constants(graph, lambda node, arrays: ())
    loaders = {value: partial(arrays.__getitem__, value) for value in narrow}
    nodes = [node for node in graph.nodes if node.outputs[0] not in narrow]
    return replace(graph, nodes=nodes, constants=graph.constants | loaders, has_halves=False)


def is_narrow(r: Rewriter, weight: Tensor) -> bool:
    source = r.source(weight)
    return source is not None and (source.op == WIDEN or source.name == FROM_HALVES)


def _as_halves(r: Rewriter, weight: Tensor) -> Tensor | None:
    """The weight in float16, if that holds all its numbers."""
    if not r.graph.has_halves or weight.dtype != "float32" or weight.size < _FEWEST:
        return None
    if weight not in r.memo:
        r.memo[weight] = None
        if (array := r.array(weight)) is not None:
            with np.errstate(over="ignore"):
                halves = array.astype("float16").reshape(weight.shape)
            if np.array_equal(halves.ravel(), array.ravel()):
                r.memo[weight] = r.constant(halves)
    return r.memo[weight]


def _half_layer(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    if (halves := _as_halves(r, weight)) is None:
        return None
    return r.remake(node, x, halves.apply("cast", dtype="float32", name=FROM_HALVES))


def _lookup(r: Rewriter, node: Operation, table: Tensor, indices: Tensor) -> Tensor | None:
    """Only the rows that are looked up are widened."""
    if table.rank != 2 or node.attrs["axis"] != 0:
        return None

    def rows(of: Tensor) -> Tensor:
        return of.apply("take", indices, name=node.name, **node.attrs) if of.rank == 2 else of

    if (halves := _as_halves(r, table)) is not None:
        return rows(halves).astype("float32")
    source = r.source(table)
    if source is None or source.op != WIDEN:
        return None
    return r.apply(WIDEN, *map(rows, source.inputs), name=node.name, **source.attrs)[0]


def _before(r: Rewriter, x: Tensor, op: str) -> tuple[Tensor, Tensor | None]:
    """The operands of the op that gives `x`, or else `x` itself."""
    source = r.source(x)
    return (source.inputs[0], source.inputs[-1]) if source and source.op == op else (x, None)


def _dequantized_layer(r: Rewriter, node: Operation, x: Tensor, weight: Tensor) -> Tensor | None:
    """Floats times bytes that have one scale for each output, which no integer layer has taken."""
    scaled, is_transposed = _before(r, weight, "transpose")
    centred, scale = _before(r, scaled, "multiply")
    wide, zero = _before(r, centred, "subtract")
    codes, is_cast = _before(r, wide, "cast")
    arrays = [np.zeros((), "float32") if y is None else r.array(y) for y in (codes, scale, zero)]
    if scale is None or is_cast is None or codes.dtype not in BYTES or codes.shape != scaled.shape:
        return None
    outputs, depth = weight.shape
    row = (outputs,) if is_transposed else (outputs, 1)
    if weight.size < _FEWEST or any(y and y.size > 1 and y.shape != row for y in (scale, zero)):
        return None
    bytes_, scales, zeros = arrays
    if bytes_ is None or scales is None or zeros is None or weight.dtype != "float32":
        return None
    bytes_ = bytes_.reshape(codes.shape)
    least = np.iinfo(codes.dtype).min
    lengths = range(_LONGEST_BLOCK, 0, -_SHORTEST_BLOCK)
    block = min(lengths, key=lambda length: -depth % length + 8 * depth / length)
    unsigned = ((bytes_.T if is_transposed else bytes_).astype("int16") - least).astype("uint8")
    unsigned = np.pad(unsigned, [(0, 0), (0, -depth % block)])
    shape = outputs, unsigned.shape[1] // block
    scales, zeros = (np.broadcast_to(y.reshape(-1, 1), shape) for y in (scales, zeros - least))
    parts = map(r.constant, (unsigned, scales, zeros if np.ptp(zeros) else zeros[0, 0]))
    return r.remake(node, x, r.apply(WIDEN, *parts, bits=8, block=block, columns=depth)[0])


TABLE: Table = [
    (Call(f"{CONV} {DENSE}", "x", constant("weight")), _half_layer),
    (Call(DENSE, "x", constant("weight")), _dequantized_layer),
    (Call("take", constant("table"), "indices"), _lookup),
]
