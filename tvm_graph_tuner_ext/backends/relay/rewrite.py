"""From a Graph back to a Relay module."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from ...codegen.checks import CHECK
from ...codegen.compiler import EXTERN
from ...core.targets import TargetInfo
from ...graph.emission import emitted
from ...graph.graph import OUTPUT_NAMES, Graph, Node
from ...graph.ops.spec import OpCall
from . import kernels, shuffle, templates  # noqa: F401 (shuffle declares its op)
from .context import offline, pass_context
from .read import RelayOrigin, RelaySource
from .trees import leaves, pack, shaped, unpack


def source_of(graph: Graph) -> RelaySource:
    """What a graph was read from, or else an empty module that suits it."""
    if graph.origin:
        return graph.origin
    types = graph.input_types()
    variables = [(relay.var(n, relay.TensorType(*types[n])), v) for n, v in graph.inputs.items()]
    result = graph.outputs[0] if len(graph.outputs) == 1 else list(graph.outputs)
    dynamic = not all(map(graph.has_shapes, graph.nodes))
    branches = any(node.op in ("if", "opaque") for node in graph.nodes)
    return RelaySource(
        tvm.IRModule.from_expr(relay.Tuple([])), variables, result, dynamic or branches
    )


def write(graph: Graph, info: TargetInfo | None = None) -> Any:
    """A module with the graph as its main, and the other functions of any that it was read from.

    Only a graph with templates needs their target.
    """
    source = source_of(graph)
    exprs: dict[int, Any] = {}
    for var, tree in source.variables:
        exprs.update(zip(leaves(tree), unpack(var, tree)))

    def expr_of(value: int) -> Any:
        if value not in exprs:
            array = graph.constants[value]()
            span = _span(graph.constant_names.get(value, ""))
            exprs[value] = (  # a library that holds an empty constant does not load
                relay.Constant(tvm.nd.array(array), span)
                if array.size
                else relay.zeros(array.shape, array.dtype.name)
            )
        return exprs[value]

    linked: dict[str, tuple[Any, Any]] = {}  # each function's name in the module, and declaration
    for node in graph.nodes:
        args = list(map(expr_of, node.inputs))
        types = [graph.values[v] for v in node.inputs]
        if node.op == EXTERN:
            symbol = node.attrs["symbol"]
            if symbol not in linked:
                linked[symbol] = relay.GlobalVar(symbol), _declaration(graph, node)
            # Calling the name itself would make a call of Relax's if there are no arguments.
            results = unpack(relay.Call(linked[symbol][0], args), _tree_of(node))
        elif node.op == "template":
            assert info is not None
            results = [_template(node, args, info)]
        else:
            results = _emit(node, args, types)
        exprs.update(zip(node.outputs, results))
    body = pack(shaped(source.result, [expr_of(value) for value in graph.outputs]))
    old = source.module
    main = relay.Function([var for var, _ in source.variables], body, attrs=old["main"].attrs)
    if graph.output_names:
        main = main.with_attr(OUTPUT_NAMES, json.dumps(graph.output_names))
    others = {name: f for name, f in old.functions.items() if name.name_hint != "main"}
    others.update(linked.values())
    # A new name for main, since type inference writes the new signature into it.
    module = tvm.IRModule({**others, relay.GlobalVar("main"): main}, old.type_definitions)
    return relay.transform.InferType()(relay.transform.RemoveUnusedFunctions()(module))


def _template(node: Node, args: list[Any], info: TargetInfo) -> Any:
    data, weight, *zero = args
    array = weight.data.numpy()
    if order := node.attrs["kernel_layout"]:
        array = array.transpose([order.index(axis) for axis in "OIHW"])
    return templates.apply(node.attrs["kernel"], data, array, zero[0] if zero else None, info)


def _tree_of(node: Node) -> Any:
    return list(node.outputs) if len(node.outputs) > 1 else node.outputs[0]


def _declaration(graph: Graph, node: Node) -> Any:
    """Declare a function that is linked in. Relay checks its calls, and compiles nothing."""
    variables = [
        relay.var("argument", relay.TensorType(*graph.static_type(v))) for v in node.inputs
    ]
    zeros = [relay.zeros(*graph.static_type(value)) for value in node.outputs]
    types = [relay.TensorType(*graph.static_type(value)) for value in node.outputs]
    result = relay.TupleType(types) if len(types) > 1 else types[0]
    body = pack(shaped(_tree_of(node), zeros))
    return relay.Function(variables, body, result).with_attr("Extern", 1)


def evaluate(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run one node on constants."""
    results = _emit(node, [relay.Constant(tvm.nd.array(array)) for array in arrays], arrays)
    module = tvm.IRModule.from_expr(relay.Tuple(results))
    with offline(), pass_context(["FoldConstant", "AlterOpLayout"]):
        outputs = relay.create_executor("graph", module, tvm.cpu(), "llvm").evaluate()()
    return [output.numpy() for output in outputs]


def _span(name: str) -> Any:
    return relay.Span(relay.SourceName(name), 0, 0, 0, 0) if name else None


def _emit(node: Node, args: list[Any], types: Sequence[Any]) -> list[Any]:
    """`types` have each argument's shape and dtype."""
    origin: RelayOrigin | None = node.origin
    if node.op == "if":
        count = len(node.outputs)
        tree = _tree_of(node)
        true, false = (pack(shaped(tree, args[start:])) for start in (1, 1 + count))
        return unpack(relay.If(args[0], true, false), tree)
    if node.op == CHECK:
        return args
    if node.op == "kernel":
        return [kernels.call(node.attrs["kernels"], args)]
    if node.emitter:
        call = emitted("relay", node.op, OpCall.of(tvm, relay, args, types, node.attrs))
        if isinstance(call, relay.Call):
            call = relay.Call(call.op, call.args, call.attrs, span=_span(node.name))
        return unpack(call, list(node.outputs)) if node.op == "split" else [call]
    assert origin is not None
    operands = [pack(tree) for tree in shaped(origin.operands, args)]
    if origin.variables is not None:
        # A function of its own binds each variable once, however often this was inlined.
        function = tvm.get_global_func("relay._transform.dedup")(
            relay.Function(origin.variables, origin.expr)
        )
        return unpack(
            relay.bind(function.body, dict(zip(function.params, operands))), origin.result
        )
    call = origin.expr
    attrs = _changed_attrs(call.attrs, node) if node.changed else call.attrs
    return unpack(relay.Call(call.op, operands, attrs, span=call.span), origin.result)


def _changed_attrs(attrs: Any, node: Node) -> Any:
    fields = {str(key): attrs[key] for key in attrs.keys()}  # noqa: SIM118
    for name in node.changed:
        value = node.attrs[name]
        if isinstance(value, tuple):
            value = [tvm.tir.IntImm("int32", item) for item in value]
        fields[name] = value
    if isinstance(attrs, tvm.ir.DictAttrs):
        return tvm.ir.make_node("DictAttrs", **fields)
    return tvm.ir.make_node(str(attrs).partition("(")[0], **fields)  # it prints as Type(address)
