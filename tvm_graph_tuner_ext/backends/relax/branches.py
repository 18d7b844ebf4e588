"""Gives each branch of an If a function of its own.

TVM plans a function's memory as if all its branches ran: it reuses storage that only one of them
allocates, and the virtual machine crashes when that one is not taken.
"""

from typing import Any

from tvm import relax
from tvm.ir import is_prim_var


def _giving(result: Any, branch: Any) -> Any:
    """`branch` with another result."""
    builder = relax.BlockBuilder()
    var = relax.Var("result", builder.normalize(result).ty)
    last = relax.BindingBlock([relax.VarBinding(var, result)])
    return builder.normalize(relax.SeqExpr([*builder.normalize(branch).blocks, last], var))


def lift_branches(module: Any) -> Any:
    builder = relax.BlockBuilder(module)
    waiting = [name for name, f in module.functions_items() if isinstance(f, relax.Function)]

    def lifted(branch: Any) -> Any:
        if not branch.blocks:
            return branch
        variables = [v for v in relax.analysis.free_vars(branch) if not is_prim_var(v)]
        # The machine also fails on a function that returns nothing.
        is_void = branch.ty == relax.TupleType([])
        body = _giving(relax.Tuple([relax.const(0)]), branch) if is_void else branch
        is_pure = not relax.analysis.contains_impure_call(branch)
        function = relax.Function(variables, body, is_pure=is_pure)
        if relax.analysis.free_symbolic_vars(function):
            return branch
        waiting.append(builder.add_func(relax.utils.copy_with_new_vars(function), "branch"))
        call = relax.SeqExpr([], relax.Call(waiting[-1], variables))
        return _giving(relax.Tuple([]), call) if is_void else call

    def rebound(binding: Any) -> Any:
        value = binding.value
        if not isinstance(value, relax.If):
            return binding
        sides = lifted(value.true_branch), lifted(value.false_branch)
        return relax.VarBinding(binding.var, relax.If(value.cond, *sides))

    done = set()
    while waiting:
        name = waiting.pop()
        old = builder.get()[name]
        blocks = list(old.body.blocks)
        branching = any(isinstance(b.value, relax.If) for x in blocks for b in x.bindings)
        if branching and name not in done:  # two like branches share a function
            done.add(name)
            blocks = [type(block)(list(map(rebound, block.bindings))) for block in blocks]
            body = relax.SeqExpr(blocks, old.body.body)
            new = relax.Function(old.params, body, old.ret_ty, old.is_pure, old.attrs)
            builder.update_func(name, new)
    return relax.transform.Normalize()(builder.get()) if done else module
