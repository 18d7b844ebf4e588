"""The questions that a build puts to autotvm, in order, found without building.

ApplyGraphBest answers each question with its next record, whatever is asked. On x86 a conv asks
once, in AlterOpLayout. A dense, or a conv on ARM or CUDA, asks there twice per template and then
for the one that it picked. Before that, an op on constants alone asks while FoldConstant
compiles it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import autotvm, relay, te
from tvm.autotvm.task.space import ConfigEntity, FallbackConfigEntity

from ....core.walks import post_order
from ....graph.ops import CONV, DENSE
from .. import strategies
from ..context import offline
from ..walk import op_name, operands

# The operand of which the compiler keeps only the type, so that it may never be computed.
_TYPE_ONLY = {
    **dict.fromkeys(("shape_of", "ndarray_size", "zeros_like", "ones_like", "full_like"), 0),
    **dict.fromkeys(("reshape_like", "broadcast_to_like", "collapse_sum_like", "cast_like"), 1),
}


@dataclass(frozen=True)
class Query:
    task: tuple
    default: dict[str, Any] = field(compare=False)  # TVM's fallback config, in JSON form


class AskingCall(NamedTuple):
    """A call that asks. The last query is for the template that runs."""

    call: relay.Call
    queries: list[Query]  # if there are no records
    queries_for: Callable[[Query], list[Query]]  # if that query's template has the fastest one


def sites(
    functions: Sequence[relay.Function], params: Collection[Any], target: Any
) -> list[AskingCall]:
    """Every call that asks once convs are legalized. `params` are the variables to be bound."""
    early = []
    late = []
    askers: dict[tuple, Callable[[Query | None], list[Query]]] = {}
    for function in functions:
        for call, is_constant in _calls(function, params):
            if is_constant and call.op.get_attr("TOpPattern") == _COMPLEX:
                early.append((call, cache(partial(_ask_folding, call, target))))
            elif call.op.name in (CONV, DENSE):
                key = tuple(map(tvm.ir.structural_hash, [call.attrs, *_types(call)]))
                askers.setdefault(key, cache(partial(_ask_altering, call, target)))
                late.append((call, askers[key]))
    return [AskingCall(call, queries, ask) for call, ask in early + late if (queries := ask(None))]


def templates_of(call: relay.Call, target: Any) -> list[tuple]:
    """The autotvm workloads of the templates that can run a typed call."""
    return [query.task for query in _ask_templates(call, target)[1]]


_COMPLEX = relay.op.OpPattern.OUT_ELEMWISE_FUSABLE  # ops with a template have this pattern


class Listener(autotvm.task.DispatchContext):
    """Notes each query, and lets the template fill in its fallback. Only `winner` has a record."""

    def __init__(self, winner: Query | None = None) -> None:
        super().__init__()
        self._tasks: list[tuple] = []
        self._configs: dict[tuple, Any] = {}
        if winner:
            self._configs[winner.task] = ConfigEntity.from_json_dict(winner.default)
            self._configs[winner.task].cost = 0

    def _query_inside(self, target: Any, workload: tuple) -> Any:
        self._tasks.append(workload)
        self._target = target
        return self._configs.setdefault(workload, FallbackConfigEntity())

    def update(self, target: Any, workload: tuple, cfg: Any) -> None:
        pass

    def queries(self) -> list[Query]:
        return [Query(task, self._default(task)) for task in self._tasks]

    def _default(self, task: tuple) -> dict[str, Any]:
        if self._target.kind.name == "cuda":  # its schedules have knobs that no compute defines
            with suppress(*strategies.REFUSALS):
                return strategies.first_entity(task, self._target)
        return ConfigEntity(-1, None, self._configs[task]._entity_map, []).to_json_dict()


def _types(call: relay.Call) -> list[Any]:
    return [arg.checked_type for arg in call.args]


def _tensors(call: relay.Call) -> list[te.Tensor]:
    return [te.placeholder(type_.shape, type_.dtype) for type_ in _types(call)]


def _ask_templates(call: relay.Call, target: Any) -> tuple[str, list[Query]]:
    """The name of the call's first implementation, and a query for each template."""
    if not all(isinstance(type_, relay.TensorType) for type_ in _types(call)):
        return call.op.name, []
    given = (call.attrs, _tensors(call), call.checked_type)
    with target, offline(listener := Listener()):
        found = relay.backend.te_compiler.get_valid_implementations(call.op, *given, target)
        for implementation in found:
            implementation.compute(*given)
    return str(found[0].name), listener.queries()


def _ask_altering(call: relay.Call, target: Any, winner: Query | None) -> list[Query]:
    if call.op.name == CONV and not {"arm_cpu", "cuda"} & {*target.keys}:
        # A conv with no template still takes a record, and ignores it.
        name, queries = _ask_templates(call, target)
        task = autotvm.task.args_to_workload(_tensors(call), name)
        return queries[:1] or [Query(task, {"index": -1, "code_hash": None, "entity": []})]
    alter = call.op.get_attr("FTVMAlterOpLayout")
    with target, offline(listener := Listener(winner)):
        alter(call.attrs, call.args, _tensors(call), call.checked_type)
    return listener.queries()


def _ask_folding(call: relay.Call, target: Any, winner: Query | None) -> list[Query]:
    if not templates_of(call, target):
        return []
    zeros = [relay.const(np.zeros(t.concrete_shape, t.dtype)) for t in _types(call)]
    with target, offline(listener := Listener(winner)):
        module = tvm.IRModule.from_expr(relay.Call(call.op, zeros, call.attrs))
        relay.transform.FoldConstant()(module)
    return listener.queries()


def _calls(function: relay.Function, params: Collection[Any]) -> Iterator[tuple[relay.Call, bool]]:
    """The calls of ops in the order of TVM's passes, each with whether it folds to a constant."""
    dag = post_order([function.body], _parts)
    constants = set(params)
    bound = {let.var: let.value for let in dag if isinstance(let, relay.Let)}
    for expr, parts in dag.items():
        is_op = op_name(expr) is not None
        if is_op or isinstance(expr, relay.Tuple | relay.TupleGetItem):
            folds = bool(parts) and constants.issuperset(parts)
        else:
            folds = isinstance(expr, relay.Constant) or bound.get(expr) in constants
        if folds:
            constants.add(expr)
        if is_op:
            yield expr, folds


def _parts(expr: Any) -> list[Any]:
    """The subexpressions that are left after FoldConstant and SimplifyExpr."""
    if name := op_name(expr):
        return [arg for i, arg in enumerate(expr.args) if i != _TYPE_ONLY.get(name)]
    if isinstance(expr, relay.TupleGetItem):
        path: list[int] = []
        while isinstance(expr, relay.TupleGetItem) or (path and isinstance(expr, relay.Tuple)):
            if isinstance(expr, relay.Tuple):
                expr = expr.fields[path.pop()]
            else:
                path.append(expr.index)
                expr = expr.tuple_value
        return [expr]
    if isinstance(expr, relay.If) and isinstance(expr.cond, relay.Constant):
        return [expr.true_branch if expr.cond.data.numpy() else expr.false_branch]
    return [expr.value, expr.body] if isinstance(expr, relay.Let) else operands(expr)
