"""What TVM's templates for CUDA need of a graph."""

from ..graph.builder import Tensor
from ..graph.ops import CONV
from ..graph.ops.quantized import INTEGER_CONV
from ..graph.workloads import BYTES
from .patterns import Call
from .rewriter import Operation, Rewriter, Table

_GROUP = 4  # channels in one dot product of bytes


def _whole_groups(r: Rewriter, node: Operation) -> Tensor | None:
    """Pad the channels of a conv on bytes. The weights of the new ones are zero."""
    x, weight, *zero_point = node.inputs
    attrs = node.attrs
    is_plain = (
        node.spec and x.rank == 4 and (attrs["groups"], attrs["kernel_layout"]) == (1, "OIHW")
    )
    if not (is_plain and weight.is_constant and x.dtype in BYTES and weight.dtype in BYTES):
        return None
    outputs, inputs = weight.shape[:2]
    if not (outputs % _GROUP or inputs % _GROUP):
        return None
    axis = attrs["data_layout"].index("C")
    x = x.pad([(0, -inputs % _GROUP if i == axis else 0) for i in range(4)])
    weight = weight.pad([(0, -outputs % _GROUP), (0, -inputs % _GROUP), (0, 0), (0, 0)])
    sums = x.apply(node.op, weight, *zero_point, name=node.name, **attrs)
    return sums.slice(axis, 0, outputs)


TABLE: Table = [(Call(f"{CONV} {INTEGER_CONV}"), _whole_groups)]
