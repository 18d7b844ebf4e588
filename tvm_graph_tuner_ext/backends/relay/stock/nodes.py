"""The stock helpers that turn a Relay function into a list of node dicts."""

from collections.abc import Collection, Mapping
from typing import Any

import tvm
from tvm import relay

from ....core.arguments import op_names, wrong
from ....core.errors import TunerError
from ..inference import typed
from ..walk import dag_of, op_name
from .ancestry import Entry
from .errors import parsed_target, stock_helper
from .queries import templates_of


@stock_helper
def bind_inputs(
    expr: relay.Function,
    input_shapes: Mapping[str, Any] | None = None,
    input_dtypes: str | Mapping[str, str] = "float32",
) -> relay.Function:
    """`expr` with the named parameters given these shapes and types, and its types inferred."""
    if input_shapes is None:
        return expr
    dtypes = input_dtypes
    if isinstance(dtypes, str):
        dtypes = dict.fromkeys(input_shapes, dtypes)
    if not isinstance(expr, relay.Function):
        raise wrong("expr", expr, "a Relay Function")
    if missing := input_shapes.keys() - dtypes.keys():
        raise wrong("input_dtypes", dtypes, f"a type for {min(missing)!r} too")
    return typed(tvm.IRModule.from_expr(rebound(expr, input_shapes, dtypes)))["main"]


def rebound(
    function: relay.Function, shapes: Mapping[str, Any], dtypes: Mapping[str, str]
) -> relay.Function:
    fresh = {name: relay.var(name, shape=shapes[name], dtype=dtypes[name]) for name in shapes}
    params = (param for param in function.params if param.name_hint in fresh)
    return relay.bind(function, {param: fresh[param.name_hint] for param in params})


@stock_helper
def expr2graph(
    expr: relay.Expr,
    target_ops: Collection[Any],
    node_dict: dict[relay.Expr, int],
    node_list: list[Entry],
    tvm_target: Any = "llvm",
) -> None:
    """Append a dict for each node of `expr` to `node_list`, and its index to `node_dict`.

    A dict has "node", "op", "name", "types" and "inputs" ([node index, output index, 0] each).
    That of a target op also has autotvm's "workloads" and "topi_op". A let has no node of its
    own: its variable stands for its value.
    """
    target = parsed_target("tvm_target", tvm_target)
    targets = op_names("target_ops", target_ops)
    order = list(dag_of(expr))
    lets = [node for node in order if isinstance(node, relay.Let)]
    meanings = {let.var: let.value for let in lets} | {let: let.body for let in lets}

    def edges(operand: relay.Expr) -> list[list[int]]:
        while operand in meanings:
            operand = meanings[operand]
        if operand not in node_dict:  # a function passed as a value
            return []
        if isinstance(operand, relay.Tuple | relay.TupleGetItem):
            return node_list[node_dict[operand]]["inputs"]
        return [[node_dict[operand], 0, 0]]

    for node, twin in zip(order, _twins(expr, order)):
        if node in node_dict or node in meanings or isinstance(node, _NOT_NODES):
            continue
        entry: Entry = {"node": node, "inputs": [], "types": [], "op": None, "name": None}
        operands = []
        if isinstance(node, relay.Call):
            operands = node.args
            result = twin.checked_type
            entry.update(op=node.op, types=list(getattr(result, "fields", [result])))
            if op_name(node) in targets:
                workloads = templates_of(twin, target)[:1]
                entry.update(workloads=workloads, topi_op=[task[0] for task in workloads])
        elif isinstance(node, relay.Var):
            entry.update(name=node.name_hint, types=[node.type_annotation])
        elif isinstance(node, relay.Constant):
            entry.update(name=f"Constant_{len(node_list)}", types=[twin.checked_type])
        elif isinstance(node, relay.TupleGetItem):
            whole = node.tuple_value
            while whole in meanings:
                whole = meanings[whole]
            entry["inputs"] = [[node_dict[whole], node.index, 0]]
        elif isinstance(node, relay.Tuple):
            operands = node.fields
        elif isinstance(node, relay.If):
            operands = [node.cond, node.true_branch, node.false_branch]
        else:
            raise TunerError(f"expr2graph cannot list a {type(node).__name__}; use tune() instead")
        entry["inputs"] += [edge for operand in operands for edge in edges(operand)]
        node_dict[node] = len(node_list)
        node_list.append(entry)


_NOT_NODES = (tvm.ir.Op, relay.Function, relay.GlobalVar)


def _twins(expr: relay.Expr, order: list[relay.Expr]) -> list[relay.Expr]:
    """The typed twin of each node in `order`, from at most one run of type inference."""
    if expr._checked_type_ is not None:
        return order
    main = typed(tvm.IRModule.from_expr(expr))["main"]
    return list(dag_of(main if isinstance(expr, relay.Function) else main.body))
