"""FlattenTupleArgs: functions take the leaves of their tuple parameters, and calls follow."""

from collections.abc import Hashable

import tvm
from tvm import relay

from ....core.walks import Steps, each, unwind
from ..inference import infer
from ..walk import Dag, Functions, rebuild, rewrite
from .flow import RESULT, Flow
from .kinds import Typed, convert, leaf_types, leaves


def flatten_tuple_args(program: Functions) -> tuple[Functions, int]:
    """The flattened program, and the number of functions that changed. Both are type-checked."""
    takers = [
        node
        for name, dag in program.dags.items()
        for node, parts in dag.items()
        if isinstance(node, relay.Function)
        and not (name.name_hint == "main" and node == program.functions[name])
        and _has_tuple(parts[:-1])
    ]
    if not takers:
        return program, 0
    flow = Flow(program)
    count = sum(not flow.escapes(function) for function in takers)
    if not count:
        return program, 0
    rewriter = _Rewriter(flow)
    for name, function in program.functions.items():
        # A GlobalVar caches its type, so the caller's cannot serve for a new signature.
        same = tvm.ir.structural_equal(rewriter.new_type(function), function.checked_type)
        rewriter.new[name] = name if same else relay.GlobalVar(name.name_hint)
    for dag in program.dags.values():
        rewriter.rewrite(dag)
    functions = {rewriter.new[name]: rewriter.new[f] for name, f in program.functions.items()}
    return Functions(infer(program.with_functions(functions))), count


def _has_tuple(values: list[relay.Expr]) -> bool:
    return any(isinstance(value.checked_type, relay.TupleType) for value in values)


class _Rewriter:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.new: dict[relay.Expr, relay.Expr] = {}
        self.leaf_params: dict[relay.Var, list[relay.Var]] = {}
        self.packed: set[relay.Expr] = set()  # what stands for a flattened parameter, or its part

    def new_type(self, node: relay.Expr) -> relay.Type:
        return unwind(self._retype(node, node.checked_type))

    def _retype(self, value: Hashable, old: relay.Type) -> Steps[relay.Type]:
        flow = self.flow
        if not isinstance(old, relay.TupleType | relay.FuncType) or flow.escapes(value):
            return old
        inner = old.fields if isinstance(old, relay.TupleType) else old.arg_types
        new = yield each(self._retype(flow.part(value, i), of) for i, of in enumerate(inner))
        if isinstance(old, relay.TupleType):
            return relay.TupleType(new)
        result = yield self._retype(flow.part(value, RESULT), old.ret_type)
        return relay.FuncType(leaf_types(new), result)

    def rewrite(self, dag: Dag) -> None:
        for node, parts in dag.items():
            if isinstance(node, relay.Function) and not self.flow.escapes(node):
                for param in parts[:-1]:
                    if _has_tuple([param]) and param not in self.new:
                        self._split(param)
        rewrite(dag, self.new, self._node)

    def _split(self, param: relay.Var) -> None:
        whole = self.new_type(param)
        types = leaf_types([whole])
        params = [relay.Var(f"{param.name_hint}_{i}", of) for i, of in enumerate(types)]
        self.leaf_params[param] = params
        (self.new[param],) = convert([Typed(*pair) for pair in zip(params, types)], [whole])
        self.packed.add(self.new[param])

    def _node(self, node: relay.Expr, old: list[relay.Expr], new: list[relay.Expr]) -> relay.Expr:
        if isinstance(node, relay.TupleGetItem) and new[0] in self.packed:
            field = new[0].fields[node.index]
            if isinstance(field, relay.Tuple):
                self.packed.add(field)
            return field
        if isinstance(node, relay.Call) and not self.flow.escapes(old[0]) and _has_tuple(old[1:]):
            args = [Typed(expr, arg.checked_type) for expr, arg in zip(new[1:], old[1:])]
            return _flat_call(node, new[0], args)
        if isinstance(node, relay.Var) and not self.flow.escapes(node):
            retyped = self.new_type(node)
            same = tvm.ir.structural_equal(retyped, node.checked_type)
            return node if same else relay.Var(node.name_hint, retyped, node.span)
        if isinstance(node, relay.Function) and not self.flow.escapes(node):
            params = [
                p for was, now in zip(old[:-1], new) for p in self.leaf_params.get(was, [now])
            ]
            result = self.new_type(node).ret_type
            return relay.function.FunctionWithFields(node, params, new[-1], result)
        return rebuild(node, old, new)


def _flat_call(call: relay.Call, callee: relay.Expr, args: list[Typed]) -> relay.Expr:
    flat = convert(args, leaf_types([arg.type for arg in args]))
    result = relay.Call(callee, flat, call.attrs, span=call.span)
    # An empty tuple has no leaves to pass, but computing it may write to a reference.
    for expr, of in reversed(leaves(args, keep_empty=True)):
        if isinstance(of, relay.TupleType) and not isinstance(expr, relay.Var | relay.Tuple):
            result = relay.Let(relay.Var("unit", of), expr, result)
    return result
