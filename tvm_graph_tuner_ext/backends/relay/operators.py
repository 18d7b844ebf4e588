"""Declaring our own Relay operators."""

from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import relay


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
