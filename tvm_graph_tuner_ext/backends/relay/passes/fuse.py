"""FuseScopes: each valid scope becomes its rule's op, or a composite function."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import tvm
from tvm import relay

from ....core.walks import post_order
from ..inference import infer
from ..walk import Dag, Functions, dag_of, rebuild, rewrite, users_in
from .kinds import Typed, convert, leaf_types
from .rules import ROLE_ATTR, Mismatch, Rule, Scope, ScopeFinder
from .scopes import Instance, check, find_instances, is_settled, reads_of


@dataclass
class FusionSummary:
    fused: Counter[str] = field(default_factory=Counter)  # by the rule's label
    diagnostics: list[str] = field(default_factory=list)


class _Fusion(NamedTuple):
    instance: Instance
    scope: Scope
    reads: list[relay.Expr]  # the values that the parameters of `function` stand for
    function: relay.Function


def fuse_scopes(program: Functions, rules: Sequence[Rule]) -> tuple[Functions, FusionSummary]:
    """Fuse the scopes of a type-checked program."""
    fuser = _Fuser(program, ScopeFinder(rules))
    for name, function in program.functions.items():
        if fusions := fuser.valid_fusions(program.dags[name]):
            fuser.in_main = name.name_hint == "main"
            fuser.functions[name] = fuser.rewrite(function, program.dags[name], fusions)
    if fuser.functions:
        program = Functions(infer(program.with_functions(fuser.functions)))
    return program, fuser.outcome


class _Fuser:
    def __init__(self, program: Functions, finder: ScopeFinder) -> None:
        self.finder = finder
        self.outcome = FusionSummary()
        self.functions: dict[relay.GlobalVar, relay.Function] = {}
        self.taken = {name.name_hint for name in program.mod.get_global_vars()}
        self.numbers = count()
        self.in_main = False

    def _refuse(self, instance: Instance, reason: object) -> None:
        self.outcome.diagnostics.append(f"scope {instance.name!r} stays as it is: {reason}")

    def valid_fusions(self, dag: Dag) -> list[_Fusion]:
        instances = find_instances(dag, self.finder)
        if not instances:
            return []
        users = users_in(dag)
        fusions = []
        for instance in instances:
            if not is_settled(instance, dag):
                try:
                    scope = check(instance, dag, users)
                    make = _as_op if instance.rule.op else _as_composite
                    fusions.append(make(instance, scope, dag))
                except Mismatch as reason:
                    self._refuse(instance, reason)
        refused = _unplaceable(fusions, dag)
        for instance, why in refused.items():
            self._refuse(instance, why)
        return [fusion for fusion in fusions if fusion.instance not in refused]

    def rewrite(self, root: relay.Function, dag: Dag, fusions: list[_Fusion]) -> relay.Function:
        ports = {out: (f, i) for f in fusions for i, out in enumerate(f.scope.outputs)}
        results: dict[Instance, list[relay.Expr]] = {}

        def make(node: relay.Expr, old: list[relay.Expr], parts: list[relay.Expr]) -> relay.Expr:
            if node not in ports:
                return rebuild(node, old, parts)
            fusion, index = ports[node]
            if fusion.instance not in results:
                results[fusion.instance] = self._call(fusion, parts)
            return results[fusion.instance][index]

        order = post_order([root], lambda n: ports[n][0].reads if n in ports else dag[n])
        return rewrite(order, {}, make)[root]

    def _call(self, fusion: _Fusion, args: list[relay.Expr]) -> list[relay.Expr]:
        """The outputs of the fused scope, given what it reads."""
        rule = fusion.instance.rule
        function = fusion.function
        self.outcome.fused[rule.label or f"{rule.name} scope"] += 1
        values = [Typed(arg, read.checked_type) for arg, read in zip(args, fusion.reads)]
        args = convert(values, [param.type_annotation for param in function.params])
        span = relay.Span(relay.SourceName(fusion.scope.name), 0, 0, 0, 0)
        if rule.op:
            result = _substitute(function.body, dict(zip(function.params, args)), span)
        else:
            result = relay.Call(self._composite(function, rule), args, span=span)
        types = [output.checked_type for output in fusion.scope.outputs]
        return convert([Typed(result, _result_type(fusion.scope))], types)

    def _composite(self, function: relay.Function, rule: Rule) -> relay.GlobalVar:
        attrs = {"Composite": rule.name, ROLE_ATTR: rule.role}
        # `relay.build` cannot call a local function, but it inlines a global one that is so
        # marked and has one call. Outside main the VM is needed anyway.
        if self.in_main:
            attrs["Inline"] = tvm.tir.const(1)
        names = (re.sub(r"\W", "_", f"{rule.name}_{number}") for number in self.numbers)
        name = relay.GlobalVar(next(name for name in names if name not in self.taken))
        self.functions[name] = function.with_attr(attrs)
        return name


def _substitute(body: relay.Expr, new: dict, span: relay.Span) -> relay.Expr:
    def make(node: relay.Expr, old: list[relay.Expr], parts: list[relay.Expr]) -> relay.Expr:
        if isinstance(node, relay.Call):
            return relay.Call(parts[0], parts[1:], node.attrs, span=span)
        return rebuild(node, old, parts)

    return rewrite(dag_of(body), new, make)[body]


def _stand_ins(types: Sequence[relay.Type]) -> list[relay.Var]:
    return [relay.Var(f"p{index}", of) for index, of in enumerate(types)]


def _result_type(scope: Scope) -> relay.Type:
    types = [output.checked_type for output in scope.outputs]
    return types[0] if len(types) == 1 else relay.TupleType(types)


def _as_op(instance: Instance, scope: Scope, dag: Dag) -> _Fusion:
    assert instance.rule.op
    params = _stand_ins([value.checked_type for value in scope.inputs])
    body = instance.rule.op(scope, *params)
    body = body.astuple() if isinstance(body, relay.TupleWrapper) else body
    # The op may also use the scope's own constants, which can be parameters of the model.
    own = [leaf for leaf in relay.analysis.free_vars(body) if leaf not in params]
    if any(leaf not in instance.leaves for leaf in own):
        raise Mismatch("the rule's op uses a value that is not one of its inputs")
    function = relay.Function([*params, *own], body)
    expected = _result_type(scope)
    try:
        actual = infer(tvm.IRModule.from_expr(function))["main"].ret_type
    except ValueError as error:
        raise Mismatch(f"the rule's op rejects its inputs ({error})") from None
    if not tvm.ir.structural_equal(actual, expected):
        raise Mismatch(f"the rule's op gives {actual} where the scope gives {expected}")
    return _Fusion(instance, scope, [*scope.inputs, *own], function)


def _as_composite(instance: Instance, scope: Scope, dag: Dag) -> _Fusion:
    # Its body needs all that it reads, even at an ignored port; constants can stay inside.
    rest = (value for value in reads_of(instance, dag) if not isinstance(value, relay.Constant))
    reads = [*scope.inputs, *(value for value in rest if value not in scope.inputs)]
    types = [value.checked_type for value in reads]
    params = _stand_ins(leaf_types(types))
    new = dict(zip(reads, convert([Typed(p, p.type_annotation) for p in params], types)))
    for node in instance.nodes:
        if isinstance(node, relay.Call) and not isinstance(node.op, tvm.ir.Op):
            raise Mismatch(f"its child {instance.nodes[node]} calls a function, not an operator")
        new[node] = rebuild(node, dag[node], [new.get(part, part) for part in dag[node]])
    outputs = [new[output] for output in scope.outputs]
    body = outputs[0] if len(outputs) == 1 else relay.Tuple(outputs)
    return _Fusion(instance, scope, reads, relay.Function(params, body, _result_type(scope)))


def _unplaceable(fusions: list[_Fusion], dag: Dag) -> dict[Instance, str]:
    """Scopes whose several outputs cannot come from one call."""
    several = [fusion for fusion in fusions if len(fusion.scope.outputs) > 1]
    if not several:
        return {}
    from scipy.sparse import coo_array, csgraph

    root = next(reversed(dag))
    local = {node for node in dag if isinstance(node, relay.Var)} - set(dag[root])
    for node, parts in dag.items():
        if not local.isdisjoint(parts):
            local.add(node)
    index = {node: number for number, node in enumerate(dag)}
    edges = [(index[node], index[part]) for node, parts in dag.items() for part in parts]
    for fusion in several:
        edges += [(index[o], index[read]) for o in fusion.scope.outputs for read in fusion.reads]
    links = coo_array(([1] * len(edges), tuple(zip(*edges))), shape=(len(dag), len(dag)))
    _, component = csgraph.connected_components(links, connection="strong")
    found = {}
    for fusion in several:
        outputs = {component[index[output]] for output in fusion.scope.outputs}
        if any(component[index[read]] in outputs for read in fusion.reads):
            found[fusion.instance] = "one of its inputs depends on one of its outputs"
        elif not local.isdisjoint(fusion.reads):
            found[fusion.instance] = "it has several outputs and reads a locally bound variable"
    return found
