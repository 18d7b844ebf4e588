"""What the reader asks of the installed TVM."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..graph.constants import Evaluator
from ..graph.graph import Graph


class Fallback(NamedTuple):
    ir: str | None
    evaluate: Evaluator  # for constants that numpy cannot compute
    # What TVM's converter makes of a model. If its flag is set, None unless all shapes are static.
    convert: Callable[[Any, bool], Graph | None]
