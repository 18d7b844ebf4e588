"""From a Relax module to a Graph, in one pass and with no compiling.

Calls are inlined and tuples dissolved. An expression reads as a tree whose leaves are the Graph's
values or literals (shapes, numbers, functions). What cannot be followed becomes an opaque node,
and those that must keep their order hand a token from one to the next.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from ...core.errors import warn
from ...core.walks import Steps, unwind
from ...graph.graph import OUTPUT_NAMES, Graph, Type
from ...graph.needs import needs_of
from ...graph.ops import OPS
from ...graph.ops.spec import Attrs, TensorType
from ...graph.sizes import is_open
from ...graph.trees import leaves, shaped
from ..runner import FIELD
from . import modules, open_ops, ops, recognise
from .sizes import NoSize, SizeVariables, is_check, requirements_of

# Ops that are not described by their attributes, or that must reach the compiler.
_SEALED = (
    "call_",
    "invoke_",
    "make_closure",
    "builtin.",
    "memory.",
    "vm.",
    "ccl.",
    "dist.",
    "grad.",
    "hint_on_device",
    "to_vdevice",
    "inspect.",
)
_IN_PLACE = ("relax.call_tir_inplace", "relax.call_inplace_packed")
_ONLY_READ = ("relax.print", "relax.assert_op")


class RelaxSource(NamedTuple):
    """The module that a Graph was read from."""

    module: Any
    variables: list[tuple[Any, Any]]  # the entry's remaining parameters, each with its values
    result: Any  # the tree of output values


class RelaxOrigin(NamedTuple):
    """A Node's origin: a Call or a MatchCast with its operands, or any expression with the values
    of its free `variables`. A node's further inputs only order it, and are its further outputs."""

    expr: Any
    operands: list[Any]
    result: Any
    variables: list[Any] | None = None


class _Unreadable(Exception):
    """The entry function must stay as it is."""


def read(model: Any, params: Mapping[str, Any] | None = None) -> Graph:
    """The entry's graph. Its parameters that `params` names are constants."""
    module = modules.as_module(model)
    try:
        return _RelaxReader(module).read(params, whole=False)
    except _Unreadable as reason:
        warn(f"the model {reason}, so it stays as written; move that out of the entry function")
        return _RelaxReader(module).read(params, whole=True)


class _RelaxReader:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.entry = module[modules.entry_name(module)]
        self.graph = Graph()
        self.known: dict[Any, Any] = {}
        self.in_use: set[Any] = set()  # functions that are running, or have returned a closure
        self.token: tuple[int, ...] = ()
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.renamed: dict[int, int] = {}  # a tensor before and after a call that may write to it
        self.recursive = {v for group in relax.analysis.detect_recursion(module) for v in group}
        self.sizes = SizeVariables()
        self.has_order = False

    def read(self, params: Mapping[str, Any] | None, whole: bool) -> Graph:
        loaders = modules.loaders(self.module, params)
        self.sizes = SizeVariables(var for var in self.entry.params if var not in loaders)
        for var in self.entry.params:
            modules.require_shape(
                var.name, var.ty, SizeVariables() if var in loaders else self.sizes
            )
        self.has_order = self._has_order(self.entry.body)
        variables = []
        for var in self.entry.params:
            types = self._types(var.ty)
            if var in loaders:
                values = list(map(self.graph.add_constant, leaves(types), loaders[var]))
            else:
                values = list(map(self.graph.add_input, _names(var.name, types), leaves(types)))
                variables.append((var, shaped(types, values)))
            self.known[var] = shaped(types, values)
        body = self.entry.body
        result = self._whole(body) if whole else unwind(self._sequence(body))
        self.graph.outputs = [*self._values(result), *self.token]
        self.graph.output_names = tuple(json.loads(str(self.entry.attrs.get(OUTPUT_NAMES, "[]"))))
        self.graph.origin = RelaxSource(self.module, variables, result)
        return self.graph.pruned()

    def _types(self, type_: Any) -> Any:
        return modules.type_tree(type_, self.sizes)

    def _sequence(self, sequence: Any) -> Steps[Any]:
        for block in sequence.blocks:
            for binding in block.bindings:
                self.known[binding.var] = yield from self._binding(binding)
        return self._leaf(sequence.body)

    def _binding(self, binding: Any) -> Steps[Any]:
        if isinstance(binding.var.ty, tvm.ir.PrimType):
            raise _Unreadable("computes a scalar that is no tensor")  # shapes may refer to it
        tree = yield from self._value(binding)
        if isinstance(binding, relax.MatchCast) and self._defines_symbols(binding):
            return self._in_order(
                RelaxOrigin(binding, [tree], self._types(binding.ty)), writes=False
            )
        return tree

    def _value(self, binding: Any) -> Steps[Any]:
        value = binding.value
        if isinstance(value, relax.Call):
            return (yield from self._call(value))
        if isinstance(value, relax.If):
            if self._has_order(value.true_branch) or self._has_order(value.false_branch):
                return self._whole(value)
            true = self._values((yield self._sequence(value.true_branch)))
            false = self._values((yield self._sequence(value.false_branch)))
            types = self._types(value.ty)
            if not len(true) == len(false) == len(leaves(types)):
                raise _Unreadable("has an If whose branches differ in structure")
            inputs = [*self._values(self._leaf(value.cond)), *true, *false]
            return shaped(types, self._add("if", inputs, leaves(types)))
        if isinstance(value, relax.Function) and (
            not self._is_inlinable(value) or binding.var in set(relax.analysis.free_vars(value))
        ):
            raise _Unreadable("has a local function that cannot be inlined")
        return self._leaf(value)

    def _leaf(self, expr: Any) -> Any:
        if isinstance(expr, relax.Var):
            tree = self.known.get(expr, expr)  # a symbolic size stands for itself
            return shaped(tree, list(map(self._latest, leaves(tree)))) if self.renamed else tree
        if isinstance(expr, relax.Tuple):
            return [self._leaf(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._leaf(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            type_ = self._types(expr.ty)
            if type_[0] == ():
                return self.graph.add_array(expr.value.numpy())
            if expr not in self.known:
                self.known[expr] = self.graph.add_constant(type_, expr.value.numpy)
            return self.known[expr]
        return expr

    def _latest(self, leaf: Any) -> Any:
        while isinstance(leaf, int) and leaf in self.renamed:
            leaf = self.renamed[leaf]
        return leaf

    def _values(self, tree: Any) -> list[int]:
        """The tree's leaves, with a node for each literal."""
        return [
            leaf if isinstance(leaf, int) else self._opaque(RelaxOrigin(None, [leaf], (None, "")))
            for leaf in leaves(tree)
        ]

    def _call(self, call: Any) -> Steps[Any]:
        operands = [self._leaf(arg) for arg in call.args]
        callee = self._leaf(call.op)
        origin = RelaxOrigin(call, [callee, *operands], self._types(call.ty))
        if self._is_check(call):
            sizes = list(map(self.sizes.size_of, call.args))
            self.graph.requirements += requirements_of(self.module[callee], sizes)
            return []
        if _writes_or_shows(call):
            return self._in_order(origin, getattr(callee, "name", "") not in _ONLY_READ)
        if isinstance(callee, tvm.ir.Op):
            return self._operator(callee.name, origin)
        if isinstance(callee, relax.GlobalVar) and callee not in self.recursive:
            callee = self._with_callers_sizes(self.module[callee], call.args)
        if not isinstance(callee, relax.Function) or not self._is_inlinable(callee):
            return self._opaque(origin)
        if callee in self.in_use:  # `known` has room for one call of each function
            raise _Unreadable("calls a function again while an earlier call's values are in use")
        self.in_use.add(callee)
        self.known.update(zip(callee.params, operands))
        result = yield self._sequence(callee.body)
        if not any(isinstance(leaf, relax.Function) for leaf in leaves(result)):
            self.in_use.remove(callee)
        return result

    def _with_callers_sizes(self, function: Any, arguments: Sequence[Any]) -> Any:
        """The function with the arguments' sizes for its own symbols, if it takes their types."""
        if not isinstance(function, relax.Function) or not (own := _symbols_of(function)):
            return function
        sizes: dict[Any, Any] = {}
        for parameter, argument in zip(function.params, arguments):
            shapes = (getattr(x.ty, "shape", None) for x in (parameter, argument))
            pairs = zip(*(getattr(shape, "values", ()) for shape in shapes))
            sizes = {size: given for size, given in pairs if size in own} | sizes
        if sizes.keys() != own:
            return function
        # TVM wants a parameter to define each of the caller's symbols.
        callers = relax.Var("sizes", relax.ShapeType(list(_symbols_of(self.entry))))
        bound = modules.with_body(function, [*function.params, callers], function.body)
        bound = bound.bind_symbolic_vars(sizes)
        given, taken = ([self._types(x.ty) for x in row] for row in (arguments, bound.params))
        return bound if given == taken[:-1] else function

    def _operator(self, op: str, origin: RelaxOrigin) -> Any:
        call = origin.expr
        inputs = _inputs(origin)
        types = leaves(origin.result)
        shapes = [self.graph.values[value].shape for value in inputs]
        if op == "relax.shape_of" and None not in shapes:
            return relax.ShapeExpr(self.sizes.within(shapes[0]))
        is_plain = None not in shapes and not isinstance(origin.result, list)
        is_plain = is_plain and types[0][0] is not None
        if is_plain and (found := self._recognise(op, origin)) is not None:
            return found
        # In a function with effects, a fresh tensor may be written to.
        if op.removeprefix("relax.").startswith(_SEALED) or (self.has_order and not inputs):
            return self._opaque(origin)
        try:
            blanks = [None if isinstance(x, int) else x for x in leaves(origin.operands[1:])]
            literals = ops.plain(shaped(origin.operands[1:], blanks), self.sizes)
            attrs = {k: ops.plain(v, self.sizes) for k, v in ops.fields(call.attrs).items()}
        except NoSize:
            return self._opaque(origin)
        if op == "relax.shape_to_tensor" and not inputs and not is_open(literals):
            return self.graph.add_array(np.array(literals[0], "int64"))
        if is_plain and ops.graph_name(op) in ops.RESHAPES:
            attrs = {"newshape": types[0][0]}
            self._require("reshape", attrs, shapes[0], types)
            return self._add("reshape", inputs[:1], types, attrs)[0]
        name, attrs = ops.describe(op, attrs, literals)
        if None not in shapes and is_open((shapes, attrs)):
            return self._open_operator(name, attrs, origin)
        return shaped(origin.result, self._add(name, inputs, types, attrs, origin=origin))

    def _open_operator(self, name: str, attrs: Attrs, origin: RelaxOrigin) -> Any:
        graph = self.graph
        inputs = _inputs(origin)
        types = leaves(origin.result)
        first = len(graph.nodes)
        if (value := open_ops.spelled(graph, name, inputs, attrs, types[0])) is not None:
            for node in (node for node in graph.nodes[first:] if node.op == "reshape"):
                source, result = map(graph.static_type, node.inputs + node.outputs)
                self._require(node.op, node.attrs, source[0], [result])
            for operand in inputs if self.has_order else ():
                self.readers[operand].append(value)
            return value
        given = [TensorType(*graph.static_type(value)) for value in inputs]
        if not open_ops.is_as_in_table(name, given, attrs, types):
            return self._opaque(origin)
        outputs = self._add(name, inputs, types, attrs, origin=origin)
        if name in OPS and OPS[name].describes(attrs):
            self._require(name, attrs, given[0].shape, types)
        return shaped(origin.result, outputs)

    def _require(self, op: str, attrs: Attrs, data: Any, results: Sequence[Type]) -> None:
        for shape, _ in results:
            needs = needs_of(op, attrs, data, shape or (), f"an op {op}")
            self.graph.requirements += (need for need in needs if is_open(need.gap))

    def _recognise(self, op: str, origin: RelaxOrigin) -> int | None:
        call = origin.expr
        inputs = _inputs(origin)
        shape = origin.result[0]
        found = None
        if op == "relax.layout_transform":
            found = recognise.relayout(call.attrs.index_map, self.graph.shape(inputs[0]), shape)
        elif (
            op == "relax.call_tir"
            and isinstance(call.args[0], relax.GlobalVar)
            and not is_open(shape)
        ):
            found = recognise.primitive(call, self.module[call.args[0]])
        if found is None:
            return None
        inputs += [] if found.operand is None else [self.graph.add_array(found.operand)]
        return self._add(found.op, inputs, [origin.result], found.attrs)[0]

    def _add(self, op: str, inputs: list[int], *args: Any, **details: Any) -> tuple[int, ...]:
        outputs = self.graph.add_node(op, inputs, *args, **details)
        for value in inputs if self.has_order else ():
            self.readers[value] += outputs
        return outputs

    def _opaque(self, origin: RelaxOrigin) -> Any:
        details = dict(opaque=True, origin=origin, name=_label(origin))
        outputs = self._add("opaque", _inputs(origin), leaves(origin.result), **details)
        return shaped(origin.result, outputs)

    def _in_order(self, origin: RelaxOrigin, writes: bool = True) -> Any:
        """A node that stays behind the last of its kind. If it `writes` to its operands, it also
        comes after their readers so far, and later readers get their tensors from it."""
        inputs = _inputs(origin)
        types = leaves(origin.result)
        if writes:
            inputs += [self._latest(v) for value in inputs for v in self.readers.pop(value, ())]
        passed = inputs if writes else []
        all_types = [*types, *(self.graph.values[value][:2] for value in passed), (None, "")]
        details: dict[str, Any] = dict(opaque=True, origin=origin, name=_label(origin))
        outputs = self.graph.add_node("opaque", [*inputs, *self.token], all_types, **details)
        for before, after in zip(passed, outputs[len(types) :]):
            if self.graph.values[before].is_data:
                self.renamed[before] = after
        self.token = outputs[-1:]
        return shaped(origin.result, outputs)

    def _whole(self, expr: Any) -> Any:
        variables = [var for var in relax.analysis.free_vars(expr) if var in self.known]
        operands = list(map(self._leaf, variables))
        return self._in_order(RelaxOrigin(expr, operands, self._types(expr.ty), variables))

    def _defines_symbols(self, cast: Any) -> bool:
        """Whether a MatchCast says more than that a tensor has its own type."""
        types = self._types(cast.ty)
        return types != self._types(cast.value.ty) or any(s is None for s, _ in leaves(types))

    def _is_check(self, call: Any) -> bool:
        return isinstance(call.op, relax.GlobalVar) and is_check(self.module[call.op])

    def _has_order(self, sequence: Any) -> bool:
        """Whether the order of some bindings matters beyond the flow of their values."""
        waiting = [sequence]
        while waiting:
            for binding in (b for block in waiting.pop().blocks for b in block.bindings):
                value = binding.value
                if isinstance(binding, relax.MatchCast) and self._defines_symbols(binding):
                    return True
                is_call = isinstance(value, relax.Call) and not self._is_check(value)
                if is_call and _writes_or_shows(value):
                    return True
                if isinstance(value, relax.If):
                    waiting += [value.true_branch, value.false_branch]
        return False

    def _is_inlinable(self, function: Any) -> bool:
        sealed = any(key in function.attrs for key in ("Codegen", "Composite", "Primitive"))
        symbolic = not _symbols_of(function) <= _symbols_of(self.entry)
        scalar = any(isinstance(var.ty, tvm.ir.PrimType) for var in function.params)
        return not (sealed or symbolic or scalar or self._has_order(function.body))


def _inputs(origin: RelaxOrigin) -> list[int]:
    operands = leaves(origin.operands)
    if any(isinstance(leaf, relax.Function) for leaf in operands):
        raise _Unreadable("passes a local function as a value")
    return [leaf for leaf in operands if isinstance(leaf, int)]


def _label(origin: RelaxOrigin) -> str:
    """The function that an opaque node calls."""
    for leaf in leaves(origin.operands):
        if isinstance(leaf, relax.GlobalVar | relax.ExternFunc):
            return str(getattr(leaf, "name_hint", None) or leaf.global_symbol)
    return ""


def _names(name: str, types: Any) -> list[str]:
    if not isinstance(types, list):
        return [name]
    return [part for i, item in enumerate(types) for part in _names(f"{name}{FIELD}{i}", item)]


def _symbols_of(function: Any) -> set[Any]:
    return {size for var in function.params for size in relax.analysis.tir_vars_in_type(var.ty)}


def _writes_or_shows(call: Any) -> bool:
    if isinstance(call.op, tvm.ir.Op):
        return call.op.name in _IN_PLACE or not call.op.get_attr("FPurity")
    return not getattr(call.op.ty, "purity", False)
