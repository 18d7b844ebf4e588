"""Short ways to write workloads."""

import math
from dataclasses import astuple, replace

import numpy as np

from tvm_graph_tuner_ext.graph.strided import Strided
from tvm_graph_tuner_ext.graph.workloads import (
    Attention,
    DepthToSpace,
    Join,
    Lookup,
    Matmul,
    Scatter,
    Top,
    Transpose,
    Workload,
)


def keeping_channels(op, shape, *parameters, **named):
    return Workload(op, shape, shape[1], *parameters, **named)


def in_plain_order(product):
    views = (Strided.whole(math.prod(shape)) for shape in product.tensor_shapes)
    return replace(product, views=tuple(views))


def matmul_of(batch, rows, depth, columns):
    return in_plain_order(Matmul("matmul", (batch, rows, depth), columns))


def attention_of(batch, queries, depth, keys, columns, steps=(), zeros_for_nan=False):
    shape = batch, queries, depth
    return in_plain_order(Attention("attention", shape, columns, keys, steps, zeros_for_nan))


def lookup_of(count, table, index_type):
    rows, columns = table
    dtypes = index_type, "float32", "float32"
    return Lookup("lookup", (count, columns), columns, rows, dtypes=dtypes)


def depth_to_space_of(shape, block, corner, plane):
    return DepthToSpace("depth_to_space", shape, shape[1] // math.prod(block), plane, block, corner)


def lines_of(op, shape, dtype):
    return Workload(op, shape, shape[2], dtypes=(dtype,) * 3)


def top_of(shape, dtype, count, largest, index_type):
    return Top("top", shape, shape[2], count, largest, dtypes=(dtype, dtype, index_type))


def scatter_of(shape, dtype, indices, way):
    whole_rows = indices[2] < shape[2]
    dtypes = dtype, "int64", dtype
    return Scatter("scatter", shape, shape[2], indices[1], way, whole_rows, dtypes=dtypes)


def transpose_of(sizes, order, dtype):
    size = math.prod(sizes)
    return Transpose("transpose", (1, 1, size), size, sizes, order, dtypes=(dtype,) * 3)


def join_of(rows, widths, dtype):
    return Join("join", (1, rows, sum(widths)), sum(widths), widths, dtypes=(dtype,) * 3)


def codes_for(w):
    """The operands of a WIDEN that gives a dense layer's weight."""
    rng = np.random.default_rng(0)
    bits, block, has_zeros, _ = astuple(w.storage)
    shape = w.channels, -(-w.shape[1] // block)
    codes = rng.integers(0, 256, (w.channels, shape[1] * block * bits // 8), "uint8")
    zeros = rng.integers(0, 2**bits, shape) if has_zeros else np.array(2 ** (bits - 1))
    scales = rng.uniform(-1, 1, shape) / 2**bits
    return codes, scales.astype("float32"), zeros.astype("float32")
