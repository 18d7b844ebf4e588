"""An import path of the stock tuner."""

# Nothing here traces a build, but TVM's tests of these helpers import this name.
from tvm.autotvm.graph_tuner.utils.traverse_graph import _replace_device_with_tracing

from ..backends.relay.stock.ancestry import get_direct_ancestor, get_in_nodes, get_out_nodes
from ..backends.relay.stock.nodes import expr2graph

__all__ = [
    "_replace_device_with_tracing",
    "expr2graph",
    "get_direct_ancestor",
    "get_in_nodes",
    "get_out_nodes",
]
