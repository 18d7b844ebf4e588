"""An op of the table as an expression of either IR.

An op that a TVM lacks is spelled out in others. That happens only where no kernel of ours runs it.
"""

from typing import Any

from .builder import GraphBuilder
from .graph import Graph
from .ops import OPS, composites
from .ops.spec import OpCall, TensorType
from .spellings import COMPOSITES


def emitted(ir: str, op: str, call: OpCall) -> Any:
    if op not in COMPOSITES or (op == composites.GELU and ir == "relax"):
        if ir == "relax":
            attrs = {name: None if value == "" else value for name, value in call.attrs.items()}
            call = call._replace(attrs=attrs)
        return OPS[op].emit(ir, call)
    graph = Graph()
    builder = GraphBuilder(graph)
    inputs = [builder.tensor(graph.add_input("x", type_)) for type_ in call.types]
    result = COMPOSITES[op](*inputs, **call.attrs)
    exprs = dict(zip(graph.inputs.values(), call.inputs))
    for value, load in graph.constants.items():
        exprs[value] = getattr(call.tvm, ir).const(load(), graph.values[value].dtype)
    for node in graph.nodes:
        step = call._replace(
            inputs=[exprs[value] for value in node.inputs],
            types=[TensorType(*graph.static_type(value)) for value in node.inputs],
            attrs=node.attrs,
        )
        exprs[node.outputs[0]] = emitted(ir, node.op, step)
    return exprs[result.value]
