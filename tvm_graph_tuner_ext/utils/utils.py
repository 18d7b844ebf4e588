"""An import path of the stock tuner."""

from ..backends.relay.stock.ancestry import has_multiple_inputs, is_boundary_node, is_skipped_node
from ..backends.relay.stock.nodes import bind_inputs

__all__ = ["bind_inputs", "has_multiple_inputs", "is_boundary_node", "is_skipped_node"]
