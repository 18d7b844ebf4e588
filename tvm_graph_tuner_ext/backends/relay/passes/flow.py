"""Which functions can reach which calls, by unification (Steensgaard's analysis).

Values that can flow into one another share a class, and so do their parts: the fields of tuples,
and the parameters and results of functions. Functions of one class must keep one signature.
"""

from collections.abc import Hashable

import tvm
from tvm import relay

from ..walk import Functions, is_sealed

RESULT = "result"  # the other parts of a value are numbered


class Flow:
    def __init__(self, program: Functions) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self._parts: dict[Hashable, dict[Hashable, Hashable]] = {}
        self._outside = object()  # the class of all that goes where it cannot be followed
        bound = set(program.functions)
        for name, function in program.functions.items():
            self._unify(name, function)
            if name.name_hint == "main" or "global_symbol" in (function.attrs or ()):
                self._unify(name, self._outside)
        for dag in program.dags.values():
            for node, parts in dag.items():
                self._connect(node, parts)
                if isinstance(node, relay.Function | relay.Let):
                    bound.update(parts[:-1] if isinstance(node, relay.Function) else parts[:1])
        for dag in program.dags.values():
            for node in dag:
                if isinstance(node, relay.Var | relay.GlobalVar) and node not in bound:
                    self._unify(node, self._outside)

    def escapes(self, value: Hashable) -> bool:
        return self._find(value) is self._outside

    def part(self, value: Hashable, key: Hashable) -> Hashable:
        """The class of a field, a parameter or the result of `value`."""
        root = self._find(value)
        if root is self._outside:
            return root
        return self._parts.setdefault(root, {}).setdefault(key, object())

    def _connect(self, node: relay.Expr, parts: list[relay.Expr]) -> None:
        if isinstance(node, relay.Call):
            self._connect_signature(parts[0], parts[1:], node)
        elif isinstance(node, relay.Function):
            self._connect_signature(node, parts[:-1], parts[-1])
            if node.type_params or is_sealed(node):
                self._unify(node, self._outside)
        elif isinstance(node, relay.Tuple):
            for index, field in enumerate(parts):
                self._unify(self.part(node, index), field)
        elif isinstance(node, relay.TupleGetItem):
            self._unify(self.part(parts[0], node.index), node)
        elif isinstance(node, relay.Let):
            self._unify(parts[0], parts[1])
            self._unify(node, parts[2])
        elif isinstance(node, relay.If | relay.Match):
            self._unify(parts[0], self._outside)
            for branch in parts[1:]:
                self._unify(node, branch)
        elif parts or isinstance(node, tvm.ir.Op | relay.Constructor):  # `parts`: of a reference
            for value in (node, *parts):
                self._unify(value, self._outside)

    def _connect_signature(self, function: relay.Expr, inputs: list, output: relay.Expr) -> None:
        for index, value in enumerate(inputs):
            self._unify(self.part(function, index), value)
        self._unify(self.part(function, RESULT), output)

    def _find(self, value: Hashable) -> Hashable:
        path = []
        while (parent := self._parent.get(value)) is not None:
            path.append(value)
            value = parent
        for passed in path[:-1]:
            self._parent[passed] = value
        return value

    def _unify(self, first: Hashable, second: Hashable) -> None:
        pending = [(first, second)]
        while pending:
            kept, merged = map(self._find, pending.pop())
            if merged is self._outside:
                kept, merged = merged, kept
            if kept is not merged and kept != merged:
                self._parent[merged] = kept
                parts = self._parts.pop(merged, {})
                pending += [(self.part(kept, key), part) for key, part in parts.items()]
