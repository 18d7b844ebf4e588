"""The helpers of tvm.autotvm.graph_tuner.utils, under their stock import paths."""

from .. import stock  # noqa: F401 (it explains a missing Relay)
from .._base import OPT_OUT_OP
from .traverse_graph import expr2graph, get_direct_ancestor, get_in_nodes, get_out_nodes
from .utils import bind_inputs, has_multiple_inputs, is_boundary_node, is_skipped_node

__all__ = [
    "OPT_OUT_OP",
    "bind_inputs",
    "expr2graph",
    "get_direct_ancestor",
    "get_in_nodes",
    "get_out_nodes",
    "has_multiple_inputs",
    "is_boundary_node",
    "is_skipped_node",
]
