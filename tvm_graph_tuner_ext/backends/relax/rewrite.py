"""From a Graph back to a Relax module."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from ...codegen.checks import CHECK
from ...codegen.compiler import EXTERN, OUTPUT_SIZES, WHOLE_MODEL
from ...core.errors import TunerError
from ...core.targets import TargetInfo
from ...graph.branches import Branch, nodes_by_branch, walk_branches
from ...graph.emission import emitted
from ...graph.graph import OUTPUT_NAMES, Graph, Node
from ...graph.layouts import Transform, logical_shape
from ...graph.needs import distinct, needs_of_tensor
from ...graph.ops.spec import OpCall
from ...graph.sizes import Requirement, is_open
from ...graph.spellings import FOR_RELAX, spelled_out
from ...graph.trees import joined, leaves, parts, shaped
from ...kernels.arguments import check_arguments
from . import kernels, modules, ops
from .branches import lift_branches
from .read import RelaxOrigin, RelaxSource
from .serving import arrays_of
from .sizes import SizeVariables, is_check
from .transforms import transform_func

# The attribute in which a transform's function names its two layouts.
LAYOUTS = "graph_tuner.layouts"
_OF_A_PROGRAM = WHOLE_MODEL, OUTPUT_SIZES  # they test their sizes themselves


def empty_source(graph: Graph) -> RelaxSource:
    """An empty module that suits a graph which was read from none."""
    types = graph.input_types()
    sizes = SizeVariables()
    variables = [(relax.Var(n, sizes.tensor_type(types[n])), v) for n, v in graph.inputs.items()]
    result = graph.outputs[0] if len(graph.outputs) == 1 else list(graph.outputs)
    main = relax.Function([var for var, _ in variables], relax.Tuple([]), relax.TupleType([]))
    return RelaxSource(
        tvm.IRModule({"main": main.with_attr("global_symbol", "main")}), variables, result
    )


def write(graph: Graph, info: TargetInfo) -> Any:
    """A module with the graph as its entry, and the other functions of any it was read from."""
    source: RelaxSource = graph.origin or empty_source(graph)
    name = modules.entry_name(source.module)
    entry = source.module[name]
    variables = [var for var, _ in source.variables]
    own = source.module.get_global_var(name)
    for function in source.module.functions.values():
        if isinstance(function, relax.Function) and own in set(
            relax.analysis.all_global_vars(function)
        ):
            raise TunerError(f"the module calls its own entry {name}; call a helper from both")
    builder = relax.BlockBuilder(modules.without(source.module, name))
    builder.begin_scope(variables)
    requirements = _requirements_of(graph)
    if graph.symbols and not graph.measured:
        graph = spelled_out(graph, FOR_RELAX, lambda n: bool(n.spec) and graph.is_open(n)).pruned()
    body = _Writer(graph, builder, info, SizeVariables(variables)).body(source, requirements)
    builder.end_scope()
    if requirements and entry.is_pure:  # though the check may raise
        entry = entry.with_attr("relax.force_pure", True)
    if graph.output_names:
        entry = entry.with_attr(OUTPUT_NAMES, json.dumps(graph.output_names))
    builder.add_func(modules.with_body(entry, variables, body), name)
    module = builder.get()
    for var, function in module.functions_items():
        is_new = isinstance(function, tirx.PrimFunc) and var.name_hint not in source.module
        if is_new and not is_check(function):
            module[var] = _in_root_block(function)
    module = relax.transform.ConvertToDataflow(min_size=1)(lift_branches(module))
    return relax.transform.DeadCodeElimination([name])(module)


def _requirements_of(graph: Graph) -> list[Requirement]:
    if not graph.symbols:
        return []
    needs = list(graph.requirements)
    for node in graph.nodes:
        if node.op in ("kernel", EXTERN) and node.attrs.get("symbol") not in _OF_A_PROGRAM:
            shapes = map(graph.shape, node.inputs + node.outputs)
            needs += (need for shape in shapes for need in needs_of_tensor(shape))
    return distinct(needs)


def _in_root_block(function: Any) -> Any:
    """The function with a root block, on which Relax's passes insist."""
    if isinstance(function.body, s_tir.SBlockRealize):
        return function
    root = s_tir.SBlock([], [], [], "root", function.body)
    return function.with_body(s_tir.SBlockRealize([], True, root))


def evaluate(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run one node on constants."""
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        result = _expression(node, list(map(modules.constant, arrays)), arrays, {})
        builder.emit_func_output(builder.emit(result))
    machine = relax.VirtualMachine(relax.build(builder.get(), "llvm"), tvm.cpu())
    return arrays_of(machine["main"]())


class _Writer:
    def __init__(self, graph: Graph, builder: Any, info: TargetInfo, sizes: SizeVariables) -> None:
        self.sizes = sizes
        self.graph = graph
        self.builder = builder
        self.info = info
        self.members = nodes_by_branch(graph)
        self.exprs: dict[int, Any] = {}
        self.made: dict[Any, Any] = {}
        self.defined: set[Any] = set()  # the variables of the old function that the new one has

    def body(self, source: RelaxSource, requirements: Sequence[Requirement]) -> Any:
        self.builder._begin_binding_block()
        if requirements:
            function, sizes = self.sizes.check_of(requirements)
            self.builder.emit(relax.Call(self.builder.add_func(function, "check_sizes"), sizes))
        for var, tree in source.variables:
            self.exprs.update(zip(leaves(tree), self._parts(var, tree)))
            self.defined.add(var)
        walk_branches(self._branch)
        return self._close(source.result, self.graph.outputs)

    def _close(self, tree: Any, values: Sequence[int]) -> Any:
        result = joined(shaped(tree, list(map(self._expr, values))), relax.Tuple)
        result = self.builder.emit(result)
        return self.builder.normalize(relax.SeqExpr([self.builder._end_block()], result))

    def _expr(self, value: int) -> Any:
        if value not in self.exprs:
            self.exprs[value] = modules.constant(self.graph.constants[value]())
        return self.exprs[value]

    def _parts(self, var: Any, tree: Any) -> list[Any]:
        return parts(var, tree, lambda whole, i: self.builder.emit(relax.TupleGetItem(whole, i)))

    def _branch(self, branch: Branch) -> Iterator[Branch]:
        """Emit a branch's nodes. It yields each inner branch when that is due."""
        for i in self.members[branch]:
            node = self.graph.nodes[i]
            count = len(self.graph.nodes[i].outputs)
            if node.op != "if":
                self.exprs.update(
                    zip(node.outputs, map(self._typed, node.outputs, self._emit(node)))
                )
                continue
            tree = list(node.outputs) if count > 1 else node.outputs[0]
            sides = []
            for side in (0, 1):
                self.builder._begin_binding_block()
                yield Branch(branch.depth + 1, i, side)
                sides.append(self._close(tree, node.inputs[1 + side * count :][:count]))
            result = self.builder.emit(relax.If(self._expr(node.inputs[0]), *sides))
            self.exprs.update(zip(node.outputs, self._parts(result, tree)))

    def _emit(self, node: Node) -> list[Any]:
        builder = self.builder
        args = list(map(self._expr, node.inputs))
        origin: RelaxOrigin | None = node.origin
        if node.op == CHECK:
            return args
        if node.op == EXTERN:
            return self._linked(node, args)
        if node.op == "kernel":
            check_arguments(node.attrs["kernels"], list(map(self.graph.shape, node.inputs)))
            return [kernels.call(builder, node.attrs["kernels"], args, self.sizes)]
        if node.op == "layout_transform":
            return [self._transform(node, args[0])]
        if origin and origin.variables is not None:
            for var, operand in zip(origin.variables, _operands(origin, args)):
                if var not in self.defined:
                    self.defined.add(var)
                    builder.emit_normalized(relax.VarBinding(var, builder.normalize(operand)))
            result = builder.emit(origin.expr)
        elif origin and isinstance(origin.expr, relax.MatchCast):
            result = builder.match_cast(*_operands(origin, args), origin.expr.ty)
        else:
            types = [self.graph.values[value] for value in node.inputs]
            node = replace(node, attrs=self.sizes.within(node.attrs))
            result = builder.emit(_expression(node, args, types, self.made))
        if origin is None:
            return self._parts(result, list(node.outputs)) if node.outputs[1:] else [result]
        # The last of a node's further outputs is the token, which has no expression.
        return [*self._parts(result, origin.result), *args, None]

    def _typed(self, value: int, expr: Any) -> Any:
        """Relax cannot tell that two forms of an open size are equal, so all get ours."""
        type_ = self.graph.values[value][:2]
        if not is_open(type_):
            return expr
        wanted = self.sizes.tensor_type(type_)
        is_alike = tvm_ffi.structural_equal(self.builder.normalize(expr).ty, wanted)
        return expr if is_alike else self.builder.match_cast(expr, wanted)

    def _linked(self, node: Node, args: Sequence[Any]) -> list[Any]:
        types = [self.sizes.tensor_type(self.graph.static_type(value)) for value in node.outputs]
        call = relax.call_dps_packed(
            node.attrs["symbol"], relax.Tuple(args), types if len(types) > 1 else types[0]
        )
        result = self.builder.emit(call)
        if node.defines:
            unknown = relax.ShapeType(ndim=len(node.defines))
            shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", result, ty_args=unknown)
            self.builder.match_cast(shape, relax.ShapeType(self.sizes.within(node.defines)))
        return self._parts(result, list(node.outputs)) if len(types) > 1 else [result]

    def _transform(self, node: Node, x: Any) -> Any:
        src = node.attrs["src_layout"]
        dst = node.attrs["dst_layout"]
        shape = self.graph.shape(node.outputs[0])
        dtype = self.graph.values[node.outputs[0]].dtype
        function = transform_func(Transform(logical_shape(shape, dst), src, dst, dtype), self.info)
        name = self.builder.add_func(
            function.with_attr(LAYOUTS, [src, dst]), f"layout_transform_{src}_to_{dst}"
        )
        return self.builder.emit(relax.call_tir(name, [x], relax.TensorType(shape, dtype)))


def _operands(origin: RelaxOrigin, args: Sequence[Any]) -> list[Any]:
    rest = iter(args)
    filled = [next(rest) if isinstance(leaf, int) else leaf for leaf in leaves(origin.operands)]
    return [joined(tree, relax.Tuple) for tree in shaped(origin.operands, filled)]


def _expression(node: Node, args: Sequence[Any], types: Sequence[Any], made: dict[Any, Any]) -> Any:
    """`types` have each argument's shape and dtype."""
    if node.emitter:
        call = OpCall.of(tvm, relax.op, args, types, node.attrs)
        return emitted("relax", node.op, call._replace(made=made))
    origin: RelaxOrigin = node.origin
    first, *operands = _operands(origin, args)
    call = origin.expr
    if call is None:  # a literal
        return first
    changes = {name: node.attrs[name] for name in node.changed}
    attrs = ops.changed_attrs(call.attrs, changes) if changes else call.attrs
    return relax.Call(first, operands, attrs, call.ty_args, call.span)
