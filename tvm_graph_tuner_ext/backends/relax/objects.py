"""Relax's compiled functions as object files for a Program, which then needs no VM."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.tirx.build import tir_to_runtime

from ...codegen.compiler import EXTERN, CompiledOps, NeedsExecutor
from ...graph.graph import Graph
from ...graph.trees import leaves
from .kernels import SYMBOL_PREFIX, unaligned
from .modules import type_tree


def ops_of(module: Any, part: Graph, target: Any, folder: Path) -> CompiledOps:
    """The module's main computes `part`, and all its ops are lowered to functions."""
    reader = _CallReader(module)
    graph = reader.graph
    inputs = [graph.add_input(name, type_) for name, type_ in part.input_types().items()]
    graph.outputs = leaves(reader.result_of(module["main"], inputs))
    if not reader.functions:
        return CompiledOps(graph, [])
    _compiled(reader.functions, target).write_to_file(str(folder / "ops.o"))
    return CompiledOps(graph, [folder / "ops.o"])


def _compiled(functions: dict[str, Any], target: Any) -> Any:
    """Compile as tirx.build does for a CPU, but assume no alignment."""
    target = target.with_host(target)
    named = {name: f.with_attr("global_symbol", name) for name, f in functions.items()}
    lower, finish, _ = tirx.get_tir_pipeline("default")
    steps = [tirx.transform.BindTarget(target), lower, unaligned, finish()]
    with target, tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        return tir_to_runtime(tvm.transform.Sequential(steps)(tvm.IRModule(named)), {}, target)


class _CallReader:
    """Follows a function's bindings. A value is a number of the graph's, or a list of such."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.graph = Graph()
        self.functions: dict[str, Any] = {}  # those that are called, by their new names
        self.names: dict[Any, str] = {}

    def result_of(self, function: Any, arguments: Sequence[Any]) -> Any:
        bound = dict(zip(function.params, arguments, strict=True))
        for block in function.body.blocks:
            for binding in block.bindings:
                if not isinstance(binding, relax.VarBinding):
                    raise NeedsExecutor("it matches shapes as it runs")
                bound[binding.var] = self._value(binding.value, bound)
        return self._value(function.body.body, bound)

    def _value(self, expr: Any, bound: dict[Any, Any]) -> Any:
        if isinstance(expr, relax.Var) and expr in bound:
            return bound[expr]
        if isinstance(expr, relax.Tuple):
            return [self._value(field, bound) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value, bound)[expr.index]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return self.graph.add_constant(type_tree(expr.ty), expr.value.numpy)
        if isinstance(expr, relax.Call):
            return self._call(expr, bound)
        raise NeedsExecutor(f"it has a {type(expr).__name__}")

    def _call(self, call: Any, bound: dict[Any, Any]) -> Any:
        if isinstance(call.op, relax.GlobalVar):
            callee = self.module[call.op]
            if isinstance(callee, relax.Function):
                return self.result_of(callee, [self._value(x, bound) for x in call.args])
        op = str(call.op.name) if isinstance(call.op, tvm.ir.Op) else "a packed function"
        types = type_tree(call.ty)
        if op == "relax.reshape":
            source = self._value(call.args[0], bound)
            return self.graph.add_node("reshape", [source], [types], opaque=True)[0]
        if op != "relax.call_tir" or len(call.args) != 2:
            raise NeedsExecutor(f"it calls {op}")
        callee, arguments = call.args
        flat = types if isinstance(types, list) else [types]
        outputs = self.graph.add_node(
            EXTERN,
            self._value(arguments, bound),
            flat,
            {"symbol": SYMBOL_PREFIX + self._name(callee)},
            opaque=True,
            name=callee.name_hint.removeprefix("fused_"),
        )
        return list(outputs) if isinstance(types, list) else outputs[0]

    def _name(self, callee: Any) -> str:
        if callee not in self.names:
            function = self.module[callee]
            if not isinstance(function, tirx.PrimFunc) or _needs_more_than_itself(function):
                raise NeedsExecutor(f"its function {callee.name_hint} asserts, or calls another")
            self.names[callee] = f"op{len(self.names)}"
            self.functions[self.names[callee]] = function
        return self.names[callee]


def _needs_more_than_itself(function: Any) -> bool:
    found: list[Any] = []
    tvm_ffi.structural_walk(function.body, ((tirx.AssertStmt, tvm.ir.GlobalVar), found.append))
    return bool(found)
