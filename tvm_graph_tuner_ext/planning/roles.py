"""A released import path."""

from ..graph.ops.spec import Attrs, Move
from ..graph.ops.spec import LayoutRule as Rule
from ..graph.roles import ELEMENTWISE, OPT_OUT_OP, RULES, register_role

__all__ = ["ELEMENTWISE", "OPT_OUT_OP", "RULES", "Attrs", "Move", "Rule", "register_role"]
