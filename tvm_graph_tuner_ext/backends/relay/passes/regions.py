"""Cutting the regions around layout transforms out of a function, and putting new ones in.

All else (fixed ops, calls, bindings, dynamic shapes) stays where it is, so the planner is shown
plain data flow, in which a value that enters or leaves a region keeps its written layout.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import tvm
from tvm import relay

from ....core.walks import post_order
from ....graph.roles import RULES
from ....planning.orientation import LAYOUT_TRANSPOSES
from ..trees import leaves, type_tree
from ..walk import Dag, arguments, op_name, operands, rebuild, rewrite, sealed_nodes, users_in

_AXES = {layouts: axes for axes, layouts in LAYOUT_TRANSPOSES.items()}


@dataclass(eq=False)
class Region:
    members: set[relay.Expr] = field(default_factory=set)
    transforms: list[relay.Expr] = field(default_factory=list)
    inputs: dict[relay.Expr, relay.Var] = field(default_factory=dict)  # and their stand-ins
    outputs: list[relay.Expr] = field(default_factory=list)


def written_transforms(dag: Dag) -> list[relay.Call]:
    ops = tvm.ir.Op.get("layout_transform"), tvm.ir.Op.get("transpose")
    found = [node for node, parts in dag.items() if parts and parts[0] in ops]
    return [node for node in found if isinstance(node, relay.Call) and _is_transform(node)]


def _is_transform(call: relay.Call) -> bool:
    if op_name(call) == "layout_transform":
        return True
    return tuple(int(a) + 4 * (int(a) < 0) for a in call.attrs.axes or ()) in LAYOUT_TRANSPOSES


class Regions:
    """The regions of one type-checked function."""

    def __init__(self, dag: Dag) -> None:
        self.dag = dag
        self.all = list[Region]()
        self._transforms = dict.fromkeys(written_transforms(dag))
        if not self._transforms:
            return
        self._users = users_in(dag)
        self._sealed = sealed_nodes(dag)
        self._rank = cache(self._rank_of)
        self._is_flexible = cache(self._flexible)
        self._constant: set[relay.Expr] = set()
        for node, parts in dag.items():
            computed = isinstance(node, relay.Constant | relay.Tuple | relay.TupleGetItem) or (
                isinstance(node, relay.Call) and isinstance(parts[0], tvm.ir.Op)
            )
            if computed and self._constant.issuperset(arguments(dag, node)):
                self._constant.add(node)
        self._region_of: dict[relay.Expr, Region] = {}
        for seed in self._transforms:
            if seed not in self._region_of and self._is_flexible(seed):
                self.all.append(self._grow(seed))

    @staticmethod
    def _rank_of(node: relay.Expr) -> int | None:
        """The highest rank among a value's tensors; None unless they all have static shapes."""
        shapes = [shape for shape, _ in leaves(type_tree(node.checked_type))]
        return None if None in shapes else max(map(len, shapes), default=0)

    def _flexible(self, node: relay.Expr) -> bool:
        if node in self._constant or node in self._sealed:
            return False
        if isinstance(node, relay.Tuple):  # such as a concat's, but not a function's result
            users = (user for user in self._users[node] if not isinstance(user, relay.Tuple))
            carries = any(map(self._is_flexible, users))
        else:
            carries = isinstance(node, relay.If | relay.TupleGetItem) or node in self._transforms
        if not carries and op_name(node) not in RULES:
            return False
        static = None not in map(self._rank, arguments(self.dag, node))
        return static and (self._rank(node) or 0) >= 4

    def _grow(self, seed: relay.Expr) -> Region:
        region = Region()
        pending = [seed]
        while pending:
            node = pending.pop()
            if node in region.members or node in region.inputs or node in self._constant:
                continue
            if self._is_flexible(node):
                region.members.add(node)
                self._region_of[node] = region
                pending += arguments(self.dag, node)
                if node in self._transforms:
                    region.transforms.append(node)
                if not all(map(self._is_flexible, self._users[node])):
                    region.outputs.append(node)
            else:
                name = f"input_{len(self.all)}_{len(region.inputs)}"
                region.inputs[node] = relay.Var(name, _widened(node.checked_type))
            # Even an input's readers are one region, as they may share a transform of it.
            if node in region.members or (self._rank(node) or 0) >= 4:
                pending += filter(self._is_flexible, self._users[node])
        return region

    def as_function(self) -> relay.Function:
        """All the regions side by side, from their inputs to their outputs."""
        new: dict[relay.Expr, relay.Expr] = {}
        for node, old in self.dag.items():
            if region := self._region_of.get(node):
                parts = [region.inputs.get(part, new.get(part, part)) for part in old]
                new[node] = rebuild(node, old, parts)
        params = [var for region in self.all for var in region.inputs.values()]
        outputs = [new[output] for region in self.all for output in region.outputs]
        return relay.Function(params, relay.Tuple(outputs))

    def replaced(self, chosen: set[Region], by: relay.Function) -> relay.Function:
        """The function with the `chosen` regions taken from `by`, a rewrite of `as_function`."""
        inputs = [value for region in self.all for value in region.inputs]
        same = dict(zip(by.params[:], inputs))
        for var, value in same.items():
            if added := (self._rank_of(var) or 0) - (self._rank(value) or 0):
                same[var] = relay.expand_dims(value, 0, added)
        outputs = [(region, output) for region in self.all for output in region.outputs]
        spelled = defaultdict(list)
        for (region, output), value in zip(outputs, by.body.fields[:]):
            if region in chosen:
                same[output] = value
                spelled[all(op_name(t) == "transpose" for t in region.transforms)].append(value)
        # A model that is written with transposes gets transposes back.
        transposing = post_order(spelled[True], operands)

        def below(node: relay.Expr) -> list[relay.Expr]:
            if node in same:
                return [same[node]]
            return self.dag.get(node) or transposing.get(node) or operands(node)

        def make(node: relay.Expr, old: list[relay.Expr], parts: list[relay.Expr]) -> relay.Expr:
            if node in same:
                return parts[0]
            axes = node in transposing and _as_axes(node)
            return relay.transpose(parts[1], axes) if axes else rebuild(node, old, parts)

        root = next(reversed(self.dag))
        return rewrite(post_order([root], below), {}, make)[root]


def _widened(of: relay.Type) -> relay.Type:
    """A broadcast operand needs all four axes to be transformed; a vector is only reshaped."""
    shape = of.concrete_shape if isinstance(of, relay.TensorType) else ()
    if len(shape) >= 4 or sum(size > 1 for size in shape) < 2:
        return of
    return relay.TensorType((1,) * (4 - len(shape)) + shape, of.dtype)


def _as_axes(node: relay.Expr) -> tuple[int, ...] | None:
    if op_name(node) != "layout_transform":
        return None
    return _AXES.get((node.attrs.src_layout, node.attrs.dst_layout))
