"""InsertTypeTransforms: convert arguments that are of another kind than their parameters.

TVM infers types for a whole module or not at all, so this pass works them out itself, node by
node. A type that it cannot know is left open, and a value of an open type is never converted.
"""

import tvm
from tvm import relay

from ....core.errors import TunerError
from ....core.walks import post_order
from ..inference import infer, result_type
from ..walk import Functions, rebuild
from .kinds import Impossible, Kind, Typed, convert, dims, is_open, kind_of, leaf_types, suits

# Operators do not declare the kinds of their parameters. Those not listed take tensors.
_TUPLE_PORTS = {
    **dict.fromkeys(["concatenate", "stack", "meshgrid", "einsum", "adv_index"], (0,)),
    "qnn.concatenate": (0, 1, 2),
}
_SCALAR_PORTS = {
    "full": (0,),
    "dyn.full": (0,),
    "full_like": (1,),
    "nn.pad": (1,),
    "one_hot": (1, 2),
    "arange": (0, 1, 2),
}
_OPEN = relay.IncompleteType()


def insert_type_transforms(mod: tvm.IRModule) -> tuple[Functions, int]:
    """A type-checked program, and the number of calls whose arguments were converted."""
    try:
        program = Functions(infer(mod))
        unary = (n for dag in program.dags.values() for n, parts in dag.items() if len(parts) == 2)
        calls = (node for node in unary if isinstance(node, relay.Call))
        if not any(_passes_tuple_on(call, call.checked_type) for call in calls):
            return program, 0
    except TunerError:
        if not isinstance(mod, tvm.IRModule):
            raise
    mender = _Mender(Functions(mod))
    # What a recursive function returns is known only after a first round.
    unknown = None
    while True:
        functions = mender.round()
        before = unknown
        unknown = mender.open_results
        if unknown == 0 or (before is not None and unknown >= before):
            return Functions(infer(mender.program.with_functions(functions))), mender.converted


def _passes_tuple_on(call: relay.Call, result: relay.Type) -> bool:
    """TVM lets an op like relu take a tuple, as "any type in, the same out", but cannot run it."""
    if not _is_tuple(result) or not isinstance(call.op, tvm.ir.Op):
        return False
    return call.op.get_attr("TOpPattern") == relay.op.OpPattern.ELEMWISE


class _Mender:
    def __init__(self, program: Functions) -> None:
        self.program = program
        self.types: dict[relay.Expr, relay.Type] = {}  # of the original nodes, once mended
        self.bound: dict[relay.Expr, relay.Expr] = dict(program.functions)
        self.op_results: dict[tuple, relay.Type | None] = {}
        self.converted = self.open_results = 0
        for dag in program.dags.values():
            for node, parts in dag.items():
                if isinstance(node, relay.Let):
                    self.bound[parts[0]] = parts[1]
                elif isinstance(node, relay.Match):
                    self._type_patterns(node)

    def _type_patterns(self, match: relay.Match) -> None:
        patterns = [clause.lhs for clause in match.clauses]
        for pattern in post_order(patterns, lambda p: list(getattr(p, "patterns", []))):
            if isinstance(pattern, relay.PatternConstructor):
                for part, of in zip(pattern.patterns, pattern.constructor.inputs):
                    if isinstance(part, relay.PatternVar):
                        self.types[part.var] = of

    def round(self) -> dict[relay.GlobalVar, relay.Function]:
        self.converted = self.open_results = 0
        dags = self.program.dags
        functions = {}
        for name in filter(dags.__contains__, self.program.callees_first()):
            new: dict[relay.Expr, relay.Expr] = {}
            for node, old in dags[name].items():
                parts = [new[part] for part in old]
                if isinstance(node, relay.Call):
                    values = [Typed(*pair) for pair in zip(parts, map(self._type, old))]
                    parts[1:], self.types[node] = self._call(node, values[0], values[1:], name)
                elif old or isinstance(node, relay.Tuple):
                    self.types[node] = _type_from_parts(node, [self._type(part) for part in old])
                new[node] = rebuild(node, old, parts)
            functions[name] = new[self.program.functions[name]]
        return functions

    def _type(self, node: relay.Expr) -> relay.Type:
        seen = set()
        while node not in self.types and node not in seen:
            seen.add(node)
            if isinstance(node, relay.Var) and node.type_annotation is not None:
                self.types[node] = node.type_annotation
            elif isinstance(node, relay.Constant):
                self.types[node] = relay.TensorType(node.data.shape, node.data.dtype)
            elif isinstance(node, relay.Constructor):
                self.types[node] = relay.FuncType(node.inputs, relay.TypeCall(node.belong_to, []))
            elif isinstance(node, relay.Function):  # called from its own body
                return _type_from_parts(node, [*map(self._type, node.params), _OPEN])
            else:
                node = self.bound.get(node, node)
        return self.types.get(node, _OPEN)

    def _call(
        self, call: relay.Call, callee: Typed, args: list[Typed], inside: relay.GlobalVar
    ) -> tuple[list[relay.Expr], relay.Type]:
        """The arguments that the call should have, and the type of its result."""
        exprs = [arg.expr for arg in args]
        types = [arg.type for arg in args]
        result = None
        if isinstance(callee.expr, tvm.ir.Op):
            if any(map(is_open, leaf_types(types))):
                return exprs, _OPEN
            result = self._op_result(call, types)
            if result is not None and not _passes_tuple_on(call, result):
                return exprs, result
            needs = _op_needs(callee.expr, types)
            result = None
        elif isinstance(callee.type, relay.FuncType):
            needs = list(callee.type.arg_types)
            result = callee.type.ret_type
            self.open_results += is_open(result)
        else:
            return exprs, _OPEN
        if not suits(types, needs):
            try:
                exprs = convert([self._constant_if_bound(arg) for arg in args], needs)
            except Impossible as error:
                raise TunerError(_complaint(call, inside, error)) from None
            self.converted += 1
        if result is None:
            result = self._op_result(call, needs)
        return exprs, _OPEN if result is None else result

    def _constant_if_bound(self, value: Typed) -> Typed:
        bound = self.bound.get(value.expr, value.expr)
        parts = bound.fields if isinstance(bound, relay.Tuple) else [bound]
        constant = all(isinstance(part, relay.Constant) for part in parts)
        return Typed(bound, value.type) if constant else value

    def _op_result(self, call: relay.Call, types: list[relay.Type]) -> relay.Type | None:
        attrs = [] if call.attrs is None else [call.attrs]
        key = (call.op, *map(tvm.ir.save_json, [*attrs, *types]))
        if key not in self.op_results:
            self.op_results[key] = result_type(call, types)
        return self.op_results[key]


def _type_from_parts(node: relay.Expr, parts: list[relay.Type]) -> relay.Type:
    if isinstance(node, relay.Tuple):
        return relay.TupleType(parts)
    if isinstance(node, relay.TupleGetItem):
        known = isinstance(parts[0], relay.TupleType) and 0 <= node.index < len(parts[0].fields)
        return parts[0].fields[node.index] if known else _OPEN
    if isinstance(node, relay.Function):
        return relay.FuncType(parts[:-1], parts[-1] if node.ret_type is None else node.ret_type)
    if isinstance(node, relay.If | relay.Match):
        return next((branch for branch in parts[1:] if not is_open(branch)), _OPEN)
    if isinstance(node, relay.RefCreate):
        return relay.RefType(parts[0])
    if isinstance(node, relay.RefRead):
        return parts[0].value if isinstance(parts[0], relay.RefType) else _OPEN
    return parts[-1] if isinstance(node, relay.Let) else relay.TupleType([])


def _op_needs(op: tvm.ir.Op, given: list[relay.Type]) -> list[relay.Type]:
    """The types nearest to those `given` that are of the kinds which `op` takes."""
    types = list(given)
    tuple_ports = _TUPLE_PORTS.get(op.name, ())
    if len(given) > op.num_inputs == 1:
        types = [relay.TupleType(types)]
    elif len(given) < op.num_inputs:
        spread = [field for of in types for field in (of.fields if _is_tuple(of) else [of])]
        types = spread if len(spread) == op.num_inputs else leaf_types(types)
    for port, have in enumerate(types):
        kind = kind_of([have])
        if port in tuple_ports and kind is Kind.TUPLE:
            types[port] = relay.TupleType(leaf_types([have]))
        elif port in tuple_ports and kind in (Kind.TENSOR, Kind.SCALAR):
            row = relay.TensorType(list(have.shape)[1:], have.dtype)
            types[port] = relay.TupleType([row] * ((dims(have) or [1])[0] or 1))
        elif kind is not Kind.OTHER:
            types[port] = _as_tensor(have, scalar=port in _SCALAR_PORTS.get(op.name, ()))
    return types


def _is_tuple(of: relay.Type) -> bool:
    return isinstance(of, relay.TupleType)


def _as_tensor(have: relay.Type, scalar: bool) -> relay.Type:
    shape = []
    first = have
    while _is_tuple(first) and first.fields:
        shape.append(len(first.fields))
        first = first.fields[0]
    if not isinstance(first, relay.TensorType):
        return have
    return relay.TensorType([] if scalar else [*shape, *first.shape], first.dtype)


def _complaint(call: relay.Call, inside: relay.GlobalVar, error: Impossible) -> str:
    callee = call.op
    if isinstance(callee, tvm.ir.Op):
        name = callee.name
    elif isinstance(callee, relay.GlobalVar):
        name = f"@{callee.name_hint}"
    else:
        name = getattr(callee, "name_hint", "a local function")
    if isinstance(call.span, relay.Span):
        name += f" ({call.span.source_name.name})"
    at = error.arguments
    which = f"argument {at[0]}" if at else "no arguments"
    if len(at) > 1:
        which = f"arguments {at[0]} to {at[-1]}"
    reason = " ".join(error.reason.split())
    return (
        f"in @{inside.name_hint}, the call of {name} cannot convert {which} "
        f"from {error.have.value} to {error.need.value}: {reason}"
    )
