"""The constants of tvm.autotvm.graph_tuner._base. The tuners here use only OPT_OUT_OP."""

from .graph.roles import OPT_OUT_OP

__all__ = ["INVALID_LAYOUT_TIME", "MAX_OUTPUT_NODES", "OPT_OUT_OP"]

INVALID_LAYOUT_TIME = 1e10
MAX_OUTPUT_NODES = 16
