"""Puts the uses of a symbolic size back behind the MatchCast that defines it.

FuseOps orders bindings by their tensors alone, so it may move a use ahead.
"""

from typing import Any

from tvm import relax

from .modules import with_body


def defined_before_use(module: Any, _: Any) -> Any:
    module = module.clone()
    for name, function in module.functions_items():
        blocks = function.body.blocks if isinstance(function, relax.Function) else ()
        if any(isinstance(b, relax.MatchCast) for block in blocks for b in block.bindings):
            known = {symbol for var in function.params for symbol in _symbols(var)}
            blocks = [type(block)(_ordered(list(block.bindings), known)) for block in blocks]
            body = relax.SeqExpr(blocks, function.body.body)
            module[name] = with_body(
                function, function.params, relax.BlockBuilder().normalize(body)
            )
    return module


def _symbols(var: Any) -> set[Any]:
    return set(relax.analysis.tir_vars_in_type(var.ty))


def _ordered(bindings: list[Any], known: set[Any]) -> list[Any]:
    """`known` holds the sizes that are defined so far, and gains this block's."""
    gives = {}
    ordered = []
    for binding in bindings:
        new = _symbols(binding.var) - known if isinstance(binding, relax.MatchCast) else set()
        gives[binding.var] = {binding.var, *new}
        known |= new
    missing = set().union(*gives.values())
    while bindings:
        waiting = []
        for binding in bindings:
            uses = {*relax.analysis.free_vars(binding.value), *_symbols(binding.var)}
            if missing & (uses - gives[binding.var]):
                waiting.append(binding)
            else:
                ordered.append(binding)
                missing -= gives[binding.var]
        if len(waiting) == len(bindings):  # a cycle, which the compiler will name
            return ordered + waiting
        bindings = waiting
    return ordered
