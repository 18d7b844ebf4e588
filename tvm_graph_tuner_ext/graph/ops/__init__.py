"""The op table: each op's attributes, shape rule, role, and an emitter for each IR.

Ops and attributes carry Relay's names. Any other op of a module is written back as it was read.
"""

from collections.abc import Mapping
from typing import Any

from . import composites, dynamic, elementwise, images, movement, open_sizes, quantized, reductions
from .images import CONV, four_sides
from .movement import SHUFFLE
from .reductions import DENSE
from .spec import Attrs, OpSpec

__all__ = ["CONV", "DENSE", "IMPLIED", "OPS", "SHUFFLE", "four_sides", "in_table_terms"]

_PARTS = elementwise, movement, reductions, images, composites, quantized, open_sizes, dynamic
OPS: dict[str, OpSpec] = {spec.name: spec for part in _PARTS for spec in part.OPS}

IMPLIED: Any = object()  # whatever its value, the attribute adds nothing to the tensors' types


def in_table_terms(op: str, attrs: Attrs, idle: Mapping[str, Any]) -> Attrs:
    """A TVM call's attributes as the table has them.

    One that the table lacks is dropped if it has its `idle` value, and otherwise stays, so that
    the node is not taken for the table's op.
    """
    spec = OPS.get(op)
    if spec is None or spec.shape is None:
        return attrs
    known = {}
    for name, default in spec.attrs.items():
        value = attrs.get(name, default)
        known[name] = type(default)(value or "") if type(default) in (bool, str) else value
    rest = {name: value for name, value in attrs.items() if name not in known}
    return known | {k: v for k, v in rest.items() if idle.get(k, [v]) not in (v, IMPLIED)}
