"""Walking and rebuilding Relay expressions with no recursion.

TVM's Python visitors and its `post_order_visit` both recurse once per node.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import tvm
from tvm import relay

from ...core.walks import post_order

Dag = dict[relay.Expr, list[relay.Expr]]  # each node's operands; operands come before their users
Forms = dict[relay.Expr, relay.Expr]  # what each node becomes


def operands(node: relay.Expr) -> list[relay.Expr]:
    """What `node` is made of. A call's callee comes first, a function's body last."""
    if isinstance(node, relay.Call):
        return [node.op, *node.args[:]]  # a slice makes half as many calls into TVM
    if isinstance(node, relay.Tuple):
        return node.fields[:]
    if isinstance(node, relay.TupleGetItem):
        return [node.tuple_value]
    if isinstance(node, relay.Function):
        return [*node.params, node.body]
    if isinstance(node, relay.Let):
        return [node.var, node.value, node.body]
    if isinstance(node, relay.If):
        return [node.cond, node.true_branch, node.false_branch]
    if isinstance(node, relay.Match):
        return [node.data, *(clause.rhs for clause in node.clauses)]
    if isinstance(node, relay.RefCreate):
        return [node.value]
    if isinstance(node, relay.RefRead):
        return [node.ref]
    if isinstance(node, relay.RefWrite):
        return [node.ref, node.value]
    return []


def rebuild(node: relay.Expr, old: Sequence[relay.Expr], new: Sequence[relay.Expr]) -> relay.Expr:
    """`node` with the operands `new` in place of `old`; the same object if they are the same."""
    if old == new:
        return node
    if isinstance(node, relay.Call):
        return relay.Call(new[0], new[1:], node.attrs, span=node.span)
    if isinstance(node, relay.Tuple):
        return relay.Tuple(new, node.span)
    if isinstance(node, relay.TupleGetItem):
        return relay.TupleGetItem(new[0], node.index, node.span)
    if isinstance(node, relay.Function):
        return relay.function.FunctionWithFields(node, new[:-1], new[-1])
    if isinstance(node, relay.Match):
        clauses = [relay.Clause(clause.lhs, rhs) for clause, rhs in zip(node.clauses, new[1:])]
        return relay.Match(new[0], clauses, node.complete)
    return type(node)(*new, node.span)


def rewrite(dag: Dag, new: Forms, make: Callable[..., relay.Expr] = rebuild) -> Forms:
    """Add to `new` a form for each node that it lacks. `make` takes what `rebuild` takes."""
    for node, old in dag.items():
        if node not in new:
            new[node] = make(node, old, [new.get(part, part) for part in old])
    return new


def dag_of(root: relay.Expr) -> Dag:
    return post_order([root], operands)


def arguments(dag: Dag, node: relay.Expr) -> list[relay.Expr]:
    """A node's operands, less its callee."""
    return dag[node][1:] if isinstance(node, relay.Call) else dag[node]


def users_in(dag: Dag) -> Dag:
    users: Dag = {node: [] for node in dag}
    for node, parts in dag.items():
        for part in parts:
            users[part].append(node)
    return users


def op_name(node: relay.Expr) -> str | None:
    """The operator that `node` calls, if it calls one."""
    callee = node.op if isinstance(node, relay.Call) else None
    return callee.name if isinstance(callee, tvm.ir.Op) else None


def is_sealed(function: relay.Function) -> bool:
    """Whether a function is one unit to the compiler, whose inside is no longer ours."""
    return any(key in (function.attrs or ()) for key in ("Primitive", "Composite", "Compiler"))


def sealed_nodes(dag: Dag) -> Dag:
    functions = [node for node in dag if isinstance(node, relay.Function) and is_sealed(node)]
    return post_order(functions, dag.__getitem__)


class Functions:
    """A module and one walk of it, which passes that change nothing hand on to the next."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.mod = mod

    @cached_property
    def functions(self) -> dict[relay.GlobalVar, relay.Function]:
        named = sorted(self.mod.functions.items(), key=lambda item: item[0].name_hint)
        return {name: func for name, func in named if isinstance(func, relay.Function)}

    @cached_property
    def dags(self) -> dict[relay.GlobalVar, Dag]:
        return {name: dag_of(function) for name, function in self.functions.items()}

    @cached_property
    def _callees(self) -> dict[relay.GlobalVar, list[relay.GlobalVar]]:
        defined = set(self.mod.get_global_vars())
        return {name: [n for n in dag if n in defined] for name, dag in self.dags.items()}

    def callees_first(self, roots: Iterable[relay.GlobalVar] = ()) -> list[relay.GlobalVar]:
        """The functions that `roots` reach, or all of them."""
        return list(post_order(roots or self.functions, lambda name: self._callees.get(name, [])))

    def with_functions(self, functions: dict[relay.GlobalVar, relay.Function]) -> tvm.IRModule:
        """A new module in which `functions` replace those of the same names."""
        mod = self.mod
        merged = {name.name_hint: (name, f) for name, f in mod.functions.items()}
        merged.update({name.name_hint: (name, f) for name, f in functions.items()})
        return tvm.IRModule(dict(merged.values()), mod.type_definitions, mod.attrs)
