"""Finding the instances of scope rules in a function, and checking them against their rules."""

from collections import defaultdict
from dataclasses import dataclass, field

import tvm
from tvm import relay

from ..walk import Dag, arguments, op_name, sealed_nodes
from .rules import IGNORED, Mismatch, Ports, Rule, Scope, ScopeFinder

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_ALREADY_FUSED = ("nn.batch_norm", "graph_tuner.channel_shuffle")


@dataclass(eq=False)
class Instance:
    rule: Rule
    name: str
    nodes: dict[relay.Expr, str] = field(default_factory=dict)  # what it computes, and the child
    leaves: dict[relay.Expr, str] = field(default_factory=dict)  # constants and variables


def name_of(node: relay.Expr) -> str:
    span = node.span
    if isinstance(span, tvm.ir.SequentialSpan):  # TVM merged several nodes: the last gave the value
        span = span.spans[-1] if span.spans else None
    return "" if span is None or span.source_name is None else span.source_name.name


def _is_leaf(node: relay.Expr) -> bool:
    return isinstance(node, relay.Var | relay.Constant)


def find_instances(dag: Dag, finder: ScopeFinder) -> list[Instance]:
    sealed = sealed_nodes(dag)
    instances: dict[str, Instance] = {}
    owner: dict[relay.Expr, Instance] = {}
    for node, parts in dag.items():
        if not isinstance(node, relay.Call | relay.Tuple | relay.TupleGetItem) or node in sealed:
            continue
        if isinstance(node, relay.TupleGetItem) and parts[0] in owner:
            instance = owner[parts[0]]  # an output of that child, whatever its name
            instance.nodes[node] = instance.nodes[parts[0]]
        elif place := finder.place(name_of(node)):
            instance = instances.setdefault(place.scope, Instance(place.rule, place.scope))
            instance.nodes[node] = place.child
            for leaf in filter(_is_leaf, arguments(dag, node)):
                if child := _leaf_child(leaf, instance, place.child, finder):
                    instance.leaves[leaf] = child
        else:
            continue
        owner[node] = instance
    return list(instances.values())


def _leaf_child(leaf: relay.Expr, instance: Instance, user: str, finder: ScopeFinder) -> str | None:
    """The child that a constant or variable stands for. Weights named `bn/gamma` are none.

    It may be named for another instance of the rule, because exporters merge equal constants.
    """
    name = name_of(leaf)
    # The importers name a weight "<its first user>.<its own name>".
    names = [leaf.name_hint, name] if isinstance(leaf, relay.Var) else [name]
    names += [name[at + 1 :] for at, letter in enumerate(name) if letter == "."]
    for place in filter(None, map(finder.place, names)):
        declared = place.child in instance.rule.known_children
        if place.rule is instance.rule and (declared or place.child == user):
            return place.child
    return None


def is_settled(instance: Instance, dag: Dag) -> bool:
    """Whether an exporter or importer has already folded or fused the scope."""
    rule = instance.rule
    present = set(instance.nodes.values())
    calls = [node for node in instance.nodes if isinstance(node, relay.Call)]
    if len(calls) == 1 and op_name(calls[0]) in _ALREADY_FUSED:
        return True
    if any(all(isinstance(a, relay.Constant) for a in arguments(dag, call)) for call in calls):
        return False  # folding would not have left this
    ported = {child for child, _ in rule.inputs or {}}
    if not present <= rule.known_children or not ported - present:
        return False
    # Children are gone, and beyond its ports the rest reads only what they were folded into.
    mapped = {_input(instance, dag, *port) for port in rule.inputs or {}}
    rest = [value for value in reads_of(instance, dag) if value not in mapped]
    return bool(rest) and all(isinstance(v, relay.Constant) or v in instance.leaves for v in rest)


def check(instance: Instance, dag: Dag, users: dict[relay.Expr, list[relay.Expr]]) -> Scope:
    """The instance with its ports resolved. Raises `Mismatch`."""
    rule = instance.rule
    children = defaultdict(list)
    for node, child in (instance.leaves | instance.nodes).items():
        children[child].append(node)
    if missing := [child for child in rule.required if child not in children]:
        raise Mismatch(f"it has no child {', '.join(missing)}")
    if len(children) not in rule.counts:
        allowed = " or ".join(map(str, rule.counts))
        raise Mismatch(f"it has {len(children)} children, not {allowed}")

    if rule.outputs is None:
        outputs = [next(reversed(instance.nodes))]
    else:
        found = {port: _output(instance, users, *port) for port in rule.outputs}
        outputs = _by_port(rule.outputs, found, "output")
    for node, child in instance.nodes.items():
        if node not in outputs and any(user not in instance.nodes for user in users[node]):
            raise Mismatch(f"its inner value {child} is used outside it")

    reads = reads_of(instance, dag)
    own = [value for value in reads if value in instance.leaves]
    if rule.inputs is None:
        inputs = [v for v in reads if not (v in own and isinstance(v, relay.Constant))]
    else:
        found = {port: _input(instance, dag, *port) for port in rule.inputs}
        inputs = _by_port(rule.inputs, found, "input")
        accounted = {*found.values(), *own}
        for node, child in instance.nodes.items():
            for value in arguments(dag, node):
                if value not in instance.nodes and value not in accounted:
                    raise Mismatch(f"its child {child} reads a value that is no port of the rule")
    return Scope(instance.name, dict(children), inputs, outputs)


def reads_of(instance: Instance, dag: Dag) -> list[relay.Expr]:
    """The values that the scope reads and does not compute, in order of first use."""
    used = (value for node in instance.nodes for value in arguments(dag, node))
    return list(dict.fromkeys(value for value in used if value not in instance.nodes))


def _by_port(ports: Ports, found: dict, side: str) -> list[relay.Expr]:
    values: dict[int | str, relay.Expr] = {}
    for (child, index), port in ports.items():
        if port == IGNORED:
            continue
        value = found[child, index]
        if value is None:
            raise Mismatch(f"its child {child} has no {side} {index} at the edge of the scope")
        if values.setdefault(port, value) != value:
            raise Mismatch(f"two different values map to {side} {port}")
    return [values[port] for port in range(len(values))]


def _input(instance: Instance, dag: Dag, child: str, index: int) -> relay.Expr | None:
    nodes = [node for node, name in instance.nodes.items() if name == child]
    values = [
        value
        for node in nodes
        for value in arguments(dag, node)
        if child not in (instance.nodes.get(value), instance.leaves.get(value))
    ]
    if not 0 <= index < len(values):
        return None
    inner = [value in instance.nodes or value in instance.leaves for value in values]
    if inner[index] and len(values) == 2 and op_name(nodes[-1]) in _COMMUTATIVE:
        index = 1 - index
    return None if values[index] in instance.nodes else values[index]


def _output(instance: Instance, users: dict, child: str, index: int) -> relay.Expr | None:
    ends = [
        node
        for node, name in instance.nodes.items()
        if name == child and any(instance.nodes.get(user) != child for user in users[node])
    ]
    fields = {node.index: node for node in ends if isinstance(node, relay.TupleGetItem)}
    if fields and isinstance(ends[-1], relay.TupleGetItem):
        return fields.get(index)
    return ends[-1] if ends and index == 0 else None
