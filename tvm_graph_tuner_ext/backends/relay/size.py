"""Counting a module's operators before any work that grows with them."""

from typing import Any

import tvm
from tvm import relay

from ...graph.graph import check_size
from .walk import operands, post_order


def check_operator_count(module: Any) -> None:
    """Refuse a module that has too many once its calls are inlined."""
    check_size(sum(map(int, relay.analysis.list_op_freqs(module).values())))
    main = module["main"]
    if len(module.functions) == 1 and not relay.analysis.bound_vars(main.body):
        return  # it calls nothing but operators, so that count was the whole
    meanings, own = dict(module.functions.items()), {}

    def callees(function: Any) -> list[Any]:
        """One for each call."""
        body = post_order([function.body], lambda e: [] if _is_function(e) else operands(e))
        meanings.update({e.var: e.value for e in body if isinstance(e, relay.Let)})
        called = [parts[0] for e, parts in body.items() if isinstance(e, relay.Call)]
        own[function] = sum(isinstance(callee, tvm.ir.Op) for callee in called)
        return list(filter(_is_function, (meanings.get(callee, callee) for callee in called)))

    totals: dict[Any, int] = {}
    for function, called in post_order([main], callees).items():
        # A recursive function stays a call.
        totals[function] = max(own[function] + sum(totals.get(f, 1) for f in called), 1)
        check_size(totals[function])


def _is_function(expr: Any) -> bool:
    return isinstance(expr, relay.Function)
