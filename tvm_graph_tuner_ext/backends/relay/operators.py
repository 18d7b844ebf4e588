"""Declaring our own Relay operators."""

from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import relay, te

from ...graph.ops.elementwise import RELAY_ROUND_EVEN


def declare(
    name: str, arguments: Mapping[str, str], relation: Callable[..., Any], pattern: int
) -> tvm.ir.Op:
    """A pure op with DictAttrs. `arguments` maps each input's name to its kind."""
    tvm.ir.register_op_attr(name, "TOpIsStateful", False)
    op = tvm.ir.Op.get(name)
    op.set_num_inputs(len(arguments))
    for argument, kind in arguments.items():
        op.add_argument(argument, kind, "")
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(name, relation)
    relay.op.register_pattern(name, pattern)
    return op


def _round_even(attrs: Any, inputs: Any, _: Any) -> list[te.Tensor]:
    (x,) = inputs
    return [te.compute(x.shape, lambda *i: te.nearbyint(x(*i)), tag="elemwise")]


if RELAY_ROUND_EVEN not in tvm.ir.Op.list_op_names():
    _PATTERN = relay.op.OpPattern.ELEMWISE
    declare(RELAY_ROUND_EVEN, {"data": "Tensor"}, lambda types, _: types[0], _PATTERN)
    relay.op.register_compute(RELAY_ROUND_EVEN, _round_even)
    relay.op.op.register_injective_schedule(RELAY_ROUND_EVEN)
