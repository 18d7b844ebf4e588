"""What the reader must know of the installed TVM."""

from typing import NamedTuple

from ..graph.constants import Evaluator


class Fallback(NamedTuple):
    ir: str | None
    evaluate: Evaluator  # for constants that numpy cannot compute
    # Whether the graph is to become a module, which has no loops and no cache that stays in place.
    is_for_module: bool = False
