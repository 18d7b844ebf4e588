"""Gives each branch of an If a function of its own.

TVM plans a function's memory as if all its branches ran: it reuses storage that only one of them
allocates, and the virtual machine crashes when that one is not taken.
"""

from typing import Any

from tvm import relax
from tvm.ir import is_prim_var


def _returnable(branch: Any) -> Any:
    """The machine keeps no register for what a void call gives."""
    if branch.ty != relax.TupleType([]):
        return branch
    result = relax.Var("nothing", branch.ty)
    last = relax.BindingBlock([relax.VarBinding(result, relax.Tuple([]))])
    return relax.BlockBuilder().normalize(relax.SeqExpr([*branch.blocks, last], result))


def lift_branches(module: Any) -> Any:
    builder = relax.BlockBuilder(module)
    waiting = [name for name, f in module.functions_items() if isinstance(f, relax.Function)]

    def lifted(branch: Any) -> Any:
        if not branch.blocks:
            return branch
        variables = [v for v in relax.analysis.free_vars(branch) if not is_prim_var(v)]
        branch = _returnable(branch)
        is_pure = not relax.analysis.contains_impure_call(branch)
        function = relax.Function(variables, branch, is_pure=is_pure)
        if relax.analysis.free_symbolic_vars(function):
            return branch
        waiting.append(builder.add_func(relax.utils.copy_with_new_vars(function), "branch"))
        call = relax.Call(waiting[-1], variables)
        return _returnable(relax.BlockBuilder().normalize(relax.SeqExpr([], call)))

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
