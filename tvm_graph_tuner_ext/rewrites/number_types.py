"""Functions in number types other than float32, as ops that kernels run."""

from ..graph.builder import Tensor
from ..graph.epilogues import LIBRARY_OPS
from ..graph.sizes import may_reach
from .patterns import Call
from .rewriter import Operation, Rewriter, Table
from .shapes import WORTH_A_KERNEL

_SOFTMAXES = "nn.softmax nn.log_softmax"


def _is_large(node: Operation, dtype: str) -> bool:
    is_plain = node.spec is not None and node.result.dtype == dtype
    return is_plain and may_reach(node.result.size, WORTH_A_KERNEL)


def _in_float32(r: Rewriter, node: Operation) -> Tensor | None:
    """A CPU widens each float16 for the C library too."""
    if not _is_large(node, "float16"):
        return None
    first, *others = (x.astype("float32") for x in node.inputs)
    return first.apply(node.op, *others, name=node.name, **node.attrs).astype("float16")


def _spelled_softmax(r: Rewriter, node: Operation, x: Tensor) -> Tensor | None:
    if not _is_large(node, "float64"):
        return None
    axes = [node.attrs["axis"]]
    shifted = x - x.reduce("max", axes)
    powers = shifted.apply("exp", name=node.name)
    total = powers.reduce("sum", axes)
    return powers / total if node.op == "nn.softmax" else shifted - total.apply("log")


TABLE: Table = [
    (Call(" ".join([*LIBRARY_OPS, "nn.gelu", _SOFTMAXES])), _in_float32),
    (Call(_SOFTMAXES, "x"), _spelled_softmax),
]
