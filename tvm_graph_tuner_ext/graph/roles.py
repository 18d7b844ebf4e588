"""What each op may do about layouts: the op table's word, unless a user registers another.

A *tuned* op has kernel candidates. A *flexible* op runs in any layout that its rule accepts.
Every other op is *fixed* to its written layout, so an unknown op is never wrong.
"""

from ..core.errors import TunerError
from .ops import OPS
from .ops.spec import ELEMENTWISE, LayoutRule

# The ops that the tuners look through unless told otherwise.
OPT_OUT_OP = ["layout_transform"]

RULES: dict[str, LayoutRule] = {name: spec.role for name, spec in OPS.items() if spec.role}


def register_role(op: str, role: str | LayoutRule) -> None:
    """Declare an op "elementwise" (it runs in any layout) or "fixed", or give it a rule."""
    if not isinstance(op, str):
        raise TunerError(f"op is {op!r}; give an operator's name, such as 'nn.relu'")
    if isinstance(role, LayoutRule) and callable(role.move):
        RULES[op] = role
    elif isinstance(role, str) and role == "elementwise":
        RULES[op] = ELEMENTWISE
    elif isinstance(role, str) and role == "fixed":
        RULES.pop(op, None)
    else:
        raise TunerError(f"unknown role {role!r} for {op}; use 'elementwise', 'fixed' or a Rule")
