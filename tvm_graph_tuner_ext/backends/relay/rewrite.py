"""From a Graph back to a Relay module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from ...core.layouts import Shape
from ...graph.graph import Graph, Node
from . import kernels, templates
from .context import offline, pass_context
from .read import Origin, Source
from .trees import leaves, pack, shaped, unpack

# Ops that the tuner makes or changes, from (arguments, attributes, result shape). Other changed
# ops get a copy of their attribute node, which suits strings and flat lists of numbers.
_BUILDERS: dict[str, Callable[[Sequence[Any], dict[str, Any], Shape], Any]] = {
    "layout_transform": lambda x, a, _: relay.layout_transform(x[0], **a),
    "reshape": lambda x, _, shape: relay.reshape(x[0], shape),
    "transpose": lambda x, a, _: relay.transpose(x[0], a["axes"]),
    "nn.global_avg_pool2d": lambda x, a, _: relay.nn.global_avg_pool2d(x[0], a["layout"]),
    "nn.pad": lambda x, a, _: relay.nn.pad(x[0], a["pad_width"], x[1], a["pad_mode"]),
    "split": lambda x, a, _: relay.split(x[0], **a).astuple(),
    "strided_slice": lambda x, a, _: relay.strided_slice(x[0], **a),
    "kernel": lambda x, a, _: kernels.call(a["kernels"], x),
    "template": lambda x, a, _: _template(a["kernel"], *x),
}


def write(graph: Graph) -> Any:
    """The module that `graph` was read from, with the graph as its main."""
    source: Source = graph.origin
    exprs: dict[int, Any] = {}
    for var, tree in source.variables:
        exprs.update(zip(leaves(tree), unpack(var, tree)))

    def expr_of(value: int) -> Any:
        if value not in exprs:
            exprs[value] = relay.Constant(tvm.nd.array(graph.constants[value]()))
        return exprs[value]

    for node in graph.nodes:
        shape = graph.values[node.outputs[0]].shape or ()
        exprs.update(zip(node.outputs, _emit(node, [expr_of(v) for v in node.inputs], shape)))
    body = pack(shaped(source.result, [expr_of(value) for value in graph.outputs]))
    old = source.module
    main = relay.Function([var for var, _ in source.variables], body, attrs=old["main"].attrs)
    others = {name: f for name, f in old.functions.items() if name.name_hint != "main"}
    # A new name for main, since type inference writes the new signature into it.
    module = tvm.IRModule({**others, relay.GlobalVar("main"): main}, old.type_definitions)
    return relay.transform.InferType()(relay.transform.RemoveUnusedFunctions()(module))


def evaluate(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run one node on constants."""
    results = _emit(node, [relay.Constant(tvm.nd.array(array)) for array in arrays], ())
    module = tvm.IRModule.from_expr(relay.Tuple(results))
    with offline(), pass_context(["FoldConstant"]):
        outputs = relay.create_executor("graph", module, tvm.cpu(), "llvm").evaluate()()
    return [output.numpy() for output in outputs]


def _emit(node: Node, args: list[Any], shape: Shape) -> list[Any]:
    origin: Origin | None = node.origin
    if node.op == "if":
        count = len(node.outputs)
        tree = list(node.outputs) if count > 1 else node.outputs[0]
        true, false = (pack(shaped(tree, args[start:])) for start in (1, 1 + count))
        return unpack(relay.If(args[0], true, false), tree)
    if origin is None or (node.changed and node.op in _BUILDERS):
        if node.op in _BUILDERS:
            expr = _BUILDERS[node.op](args, node.attrs, shape)
        else:
            expr = relay.Call(relay.op.get(node.op), args)
        return unpack(expr, origin.result) if origin else [expr]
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
        fields[name] = tvm.tir.IntImm("int32", value) if name == "channels" else value
    if isinstance(attrs, tvm.ir.DictAttrs):
        return tvm.ir.make_node("DictAttrs", **fields)
    return tvm.ir.make_node(str(attrs).partition("(")[0], **fields)  # it prints as Type(address)


def _template(kernel: Any, data: Any, weight: Any) -> Any:
    workload, config = kernel.task.workload, kernel.config
    packed = templates.pack_weight(workload, config, weight.data.numpy())
    return templates.call(workload, config, data, relay.Constant(tvm.nd.array(packed)))
