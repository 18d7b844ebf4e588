"""From a Relay module to a Graph, in one pass and with no compiling.

Calls are inlined and tuples dissolved. What cannot be followed (recursion, Match, references)
becomes an opaque node that is written back as it was.
"""

import json
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
from tvm import relay

from ...core.arguments import op_names
from ...core.errors import TunerError, suggest
from ...graph.constants import parameter
from ...graph.graph import OUTPUT_NAMES, Graph, check_size
from ...graph.ops import IMPLIED, in_table_terms
from ...graph.ops.elementwise import RELAY_ROUND_EVEN
from ..size import check_inlined_size
from .attributes import op_attr, plain_attrs
from .inference import typed
from .trees import leaves, shaped, type_tree

# Attributes that the op table lacks, and the values at which they say nothing.
_IDLE = {
    **dict.fromkeys(("channels", "kernel_size", "units", "allowzero"), IMPLIED),
    **dict.fromkeys(("dtype", "out_dtype"), ""),
    **dict.fromkeys(("batch_dims", "exclusive", "cubic_exclude", "extrapolation_value"), 0),
    **{"slice_mode": "end", "roi": (0, 0, 0, 0), "cubic_alpha": -0.5},
}


class RelaySource(NamedTuple):
    """The module that a Graph was read from."""

    module: Any
    variables: list[tuple[Any, Any]]  # main's remaining parameters, each with its tree of values
    result: Any  # the tree of output values
    needs_vm: bool


class RelayOrigin(NamedTuple):
    """A Node's origin: a Call with its operands, or an expression with its free variables."""

    expr: Any
    operands: list[Any]  # nested as they were written
    result: Any
    variables: list[Any] | None = None


@dataclass
class _Frame:
    """One inlined call."""

    function: Any = None
    caller: "_Frame | None" = None
    scope: "_Frame | None" = None  # where the function was written
    known: dict[Any, Any] = field(default_factory=dict)


class _Closure(NamedTuple):
    function: Any
    scope: _Frame | None


class _Either(NamedTuple):
    """A function chosen by a condition."""

    condition: int
    true: Any
    false: Any


class _Opaque(Exception):
    """Reading must start again, this time without looking into `function`."""

    def __init__(self, function: Any) -> None:
        self.function = function


# Steps yield (expression, frame) to have it read, so deep graphs need no deep Python stack.
_Steps = Generator[tuple[Any, _Frame], Any, Any]


def as_module(model: Any) -> Any:
    """A module of our own, so that nothing done to it reaches the caller's."""
    if isinstance(model, relay.Function):
        return tvm.IRModule.from_expr(model)
    if not isinstance(model, tvm.IRModule):
        raise TunerError(f"expected a Relay IRModule or Function, not {type(model).__name__}")
    if not any(name.name_hint == "main" for name in model.get_global_vars()):
        raise TunerError("the module has no function named main; name its entry point main")
    if not isinstance(model["main"], relay.Function):
        raise TunerError("main is not a Relay function; for Relax, install the relax extra")
    return tvm.IRModule(dict(model.functions.items()), model.type_definitions)


def check_operator_count(module: Any) -> None:
    """Refuse a module that has too many once its calls are inlined."""
    main = module["main"]
    bound = len(relay.analysis.bound_vars(main.body))
    # TVM counts much faster, but follows no call, and a long chain of lets overflows its stack.
    check_size(bound or sum(map(int, relay.analysis.list_op_freqs(module).values())))
    if bound or len(module.functions) > 1:
        check_inlined_size(module, main, shares=True)


def check_op_names(ops: Collection[Any]) -> tuple[str, ...]:
    """The names of ops given as names or as Op objects."""
    known = [str(name) for name in tvm.ir.Op.list_op_names()]
    names = tuple(op_names("ops", ops))
    for name in names:
        if name not in known:
            raise TunerError(f"Relay has no operator named {name!r}{suggest(name, known)}")
    return names


def read(
    model: Any, params: Mapping[str, Any] | None = None, reader: "type[Reader] | None" = None
) -> Graph:
    """Main's graph. Its parameters named in `params` are constants; None stands for no value."""
    module = as_module(model)
    check_operator_count(module)
    module = typed(module)
    opaque = list[Any]()
    while True:
        try:
            return (reader or Reader)(module, opaque).read(params or {}).pruned()
        except _Opaque as stop:
            opaque.append(stop.function)


class Reader:
    def __init__(self, module: Any, opaque: list[Any]) -> None:
        self.module = module
        self.main = module["main"]
        self.opaque = opaque
        self.graph = Graph()
        self.needs_vm = False

    def read(self, params: Mapping[str, Any]) -> Graph:
        frame = _Frame(self.main)
        variables = []
        for var in self.main.params:
            name = str(var.name_hint)
            types = type_tree(var.checked_type)
            if name in params:
                load = parameter(name, params[name], types)
                frame.known[var] = self.graph.add_constant(types, load)
                continue
            _require_static(name, var.checked_type)
            frame.known[var] = shaped(types, [self.graph.add_input(name, t) for t in leaves(types)])
            variables.append((var, frame.known[var]))
        if self.main in self.opaque:
            result = self._run(self._whole(self.main.body, frame))
        else:
            result = self._run(self._expr(self.main.body, frame))
        self.graph.outputs = self._values(result)
        attrs = self.main.attrs or {}
        if OUTPUT_NAMES in attrs:
            self.graph.output_names = tuple(json.loads(str(attrs[OUTPUT_NAMES])))
        self.needs_vm |= any(value.shape is None for value in self.graph.values)
        self.graph.origin = RelaySource(self.module, variables, result, self.needs_vm)
        return self.graph

    def _run(self, steps: _Steps) -> Any:
        stack: list[tuple[_Steps, Any, dict[Any, Any]]] = [(steps, None, {})]
        result = None
        while stack:
            steps, expr, known = stack[-1]
            try:
                expr, frame = steps.send(result)
            except StopIteration as done:
                result = known[expr] = done.value
                stack.pop()
                continue
            if (result := self._known(expr, frame)) is None:
                stack.append((self._expr(expr, frame), expr, frame.known))
        return result

    def _known(self, expr: Any, frame: _Frame | None) -> Any:
        while frame is not None:
            if (result := frame.known.get(expr)) is not None:
                return result
            frame = frame.scope
        return None

    def _values(self, tree: Any) -> list[int]:
        values = leaves(tree)
        if not all(isinstance(value, int) for value in values):
            raise _Opaque(self.main)  # a function escapes to where it cannot be followed
        return values

    def _expr(self, expr: Any, frame: _Frame) -> _Steps:
        if isinstance(expr, relay.Let):
            while isinstance(expr, relay.Let):
                frame.known[expr.var] = self._crossing((yield expr.value, frame))
                expr = expr.body
            return self._crossing((yield expr, frame))
        if (known := self._known(expr, frame)) is not None:
            return known
        if isinstance(expr, relay.Call):
            return (yield from self._call(expr, frame))
        if isinstance(expr, relay.Constant):
            return self._constant(expr)
        if isinstance(expr, relay.Tuple):
            return (yield from self._each(expr.fields, frame))
        if isinstance(expr, relay.TupleGetItem):
            return (yield expr.tuple_value, frame)[expr.index]
        if isinstance(expr, relay.If):
            parts = [expr.cond, expr.true_branch, expr.false_branch]
            condition, true, false = yield from self._each(parts, frame)
            return self._branch(condition, true, false, type_tree(expr.checked_type))
        if isinstance(expr, relay.Function):
            return _Closure(expr, frame)
        if isinstance(expr, relay.GlobalVar):
            return _Closure(self.module[expr], None)
        if isinstance(expr, relay.Match) and _only_chooses(expr):
            return (yield from self._choice(expr, frame))
        if isinstance(expr, relay.Match) and not _has_effects(expr):
            return (yield from self._whole(expr, frame))
        raise _Opaque(self.main)  # references: their order of effects is not in the data flow

    def _each(self, exprs: Any, frame: _Frame) -> _Steps:
        results = []
        for expr in exprs:
            results.append((yield expr, frame))
        return results

    def _constant(self, expr: Any) -> int:
        shape, dtype = type_tree(expr.checked_type)
        if shape:
            return self.graph.add_constant((shape, dtype), expr.data.numpy)
        return self.graph.add_array(expr.data.numpy())

    def _branch(self, condition: int, true: Any, false: Any, types: Any) -> Any:
        self.needs_vm = True
        if isinstance(true, _Closure | _Either):
            return _Either(condition, true, false)
        inputs = self._values([condition, true, false])
        return shaped(types, self.graph.add_node("if", inputs, leaves(types)))

    def _choice(self, match: Any, frame: _Frame) -> _Steps:
        """A Match that binds nothing, as a chain of branches."""
        clauses = list(match.clauses)
        types = type_tree(match.checked_type)
        data, *results = yield from self._each([match.data, *(c.rhs for c in clauses)], frame)
        result = results.pop()
        for index in reversed(range(len(results))):
            var = relay.Var("index", match.data.checked_type)
            answers = [relay.Clause(c.lhs, relay.const(i == index)) for i, c in enumerate(clauses)]
            test = relay.Function([var], relay.Match(var, answers, match.complete))
            taken = self._node("opaque", RelayOrigin(relay.Call(test, []), [data], ((), "bool")))
            result = self._branch(taken, results[index], result, types)
        return result

    def _whole(self, expr: Any, frame: _Frame) -> _Steps:
        self.needs_vm = True
        variables = list(relay.analysis.free_vars(expr))
        operands = yield from self._each(variables, frame)
        return self._node(
            "opaque", RelayOrigin(expr, operands, type_tree(expr.checked_type), variables)
        )

    def _call(self, call: Any, frame: _Frame) -> _Steps:
        callee = call.op
        types = type_tree(call.checked_type)
        operands = yield from self._each(call.args, frame)
        if isinstance(callee, tvm.ir.Op):
            return self._operator(str(callee.name), RelayOrigin(call, operands, types))
        function = self.module[callee] if isinstance(callee, relay.GlobalVar) else callee
        inlined = isinstance(function, relay.Function) and "Inline" in (function.attrs or ())
        self.needs_vm |= not (inlined or isinstance(callee, relay.Function))
        if self._stays_a_call(function):
            if isinstance(function, relay.Function) and _has_effects(function):
                raise _Opaque(self.main)
            return self._node("opaque", RelayOrigin(call, operands, types))
        return (yield from self._apply((yield callee, frame), operands, types, frame))

    def _stays_a_call(self, function: Any) -> bool:
        if not isinstance(function, relay.Function):
            return isinstance(function, relay.Constructor | tvm.tir.PrimFunc)
        attrs = dict(function.attrs.items()) if function.attrs else {}
        sealed = not {"Composite", "Primitive", "Compiler"}.isdisjoint(attrs)
        sealed = sealed and attrs.get("graph_tuner.role") != "flexible"
        hidden = sealed or bool(function.type_params) or function in self.opaque
        return hidden and not relay.analysis.free_vars(function)

    def _apply(self, callee: Any, operands: list[Any], types: Any, frame: _Frame) -> _Steps:
        if isinstance(callee, _Either):
            true = yield from self._apply(callee.true, operands, types, frame)
            false = yield from self._apply(callee.false, operands, types, frame)
            return self._branch(callee.condition, true, false, types)
        if not isinstance(callee, _Closure) or callee.function in self.opaque:
            raise _Opaque(self.main)
        function = callee.function
        if function.type_params:
            raise _Opaque(self.main)
        caller: _Frame | None = frame
        while caller is not None:
            if function.same_as(caller.function):
                raise _Opaque(function)
            caller = caller.caller
        operands = self._crossing(operands)
        inner = _Frame(function, frame, callee.scope, dict(zip(function.params, operands)))
        return self._crossing((yield function.body, inner))

    def _crossing(self, tree: Any) -> Any:
        """Values as they enter or leave a let or a call. A subclass may mark them."""
        return tree

    def _operator(self, op: str, origin: RelayOrigin) -> Any:
        call = origin.expr
        attrs = plain_attrs(op, origin.expr.attrs)
        name = str(call.span.source_name.name) if isinstance(call.span, tvm.ir.Span) else ""
        # Random and debugging ops have effects, and annotations must reach the compiler.
        opaque = op_attr(op, "TOpIsStateful") or op.startswith(("annotation.", "on_device"))
        pointwise = op_attr(op, "TOpPattern") in (0, 1)
        details: dict[str, Any] = dict(name=name, pointwise=pointwise)
        if op == RELAY_ROUND_EVEN:
            op = "round_even"
        elif op == "reshape" and origin.result[0] is not None:
            attrs["newshape"] = origin.result[0]
        elif op == "qnn.requantize":  # a build writes its defaults into the caller's module
            attrs["rounding"] = attrs["rounding"].replace("None", "UPWARD")
            del attrs["compute_dtype"]
        elif op == "nn.pad":
            attrs["pad_value"] = fill = self.graph.number(origin.operands[1])
            if fill is not None and ("float" in origin.result[1] or abs(fill) < 2**53):
                origin = origin._replace(operands=origin.operands[:1])
                details["changed"] = ("pad_value",)  # so the table writes it, from the attribute
        return self._node(op, origin, in_table_terms(op, attrs, _IDLE), bool(opaque), **details)

    def _node(
        self, op: str, origin: RelayOrigin, attrs: Any = None, opaque: bool = True, **details: Any
    ) -> Any:
        inputs = self._values(origin.operands)
        types = leaves(origin.result)
        outputs = self.graph.add_node(
            op, inputs, types, attrs, opaque=opaque, origin=origin, **details
        )
        return shaped(origin.result, outputs)


def _require_static(name: str, type_: Any) -> None:
    for axis, size in enumerate(type_.shape if isinstance(type_, relay.TensorType) else ()):
        if not isinstance(size, tvm.tir.IntImm):
            raise TunerError(
                f"axis {axis} of the input {name!r} is dynamic; give the input a fixed shape"
            )


def _only_chooses(match: Any) -> bool:
    patterns = [clause.lhs for clause in match.clauses]
    for pattern in patterns:
        patterns += getattr(pattern, "patterns", ())
    return bool(patterns) and not any(isinstance(p, relay.PatternVar) for p in patterns)


def _has_effects(expr: Any) -> bool:
    found: list[Any] = []
    relay.analysis.post_order_visit(expr, found.append)
    return any(isinstance(e, relay.RefCreate | relay.RefRead | relay.RefWrite) for e in found)
