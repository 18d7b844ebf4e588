"""Functions in number types other than float32, as ops that kernels run."""

import math

from ..graph.graph import Node
from ..graph.workloads import LIBRARY_OPS
from .patterns import Call
from .rewriter import Rewriter, Table
from .shapes import WORTH_A_KERNEL

_SOFTMAXES = "nn.softmax nn.log_softmax"


def _is_large(r: Rewriter, node: Node, *dtypes: str) -> bool:
    is_plain = node.spec is not None and r.dtype(node.outputs[0]) in dtypes
    return is_plain and math.prod(r.shape(node)) >= WORTH_A_KERNEL


def _in_float32(r: Rewriter, node: Node) -> int | None:
    """A CPU widens each float16 for the C library too."""
    if not _is_large(r, node, "float16"):
        return None
    inputs = (r.cast(x, "float32") for x in node.inputs)
    return r.cast(r.make(node.op, *inputs, name=node.name, **node.attrs), "float16")


def _spelled_softmax(r: Rewriter, node: Node, x: int) -> int | None:
    if not _is_large(r, node, "float64"):
        return None
    along = dict(axis=(node.attrs["axis"] % len(r.shape(x)),), keepdims=True)
    shifted = r.make("subtract", x, r.make("max", x, **along))
    total = r.make("sum", powers := r.make("exp", shifted, name=node.name), **along)
    if node.op == "nn.softmax":
        return r.make("divide", powers, total)
    return r.make("subtract", shifted, r.make("log", total))


TABLE: Table = [
    (Call(" ".join([*LIBRARY_OPS, "nn.gelu", _SOFTMAXES])), _in_float32),
    (Call(_SOFTMAXES, "x"), _spelled_softmax),
]
