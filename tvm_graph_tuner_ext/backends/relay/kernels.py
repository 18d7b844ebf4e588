"""Our kernels under TVM 0.19: as modules of their own, and as Relay operators."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import relay, te, tir

from ...core.configs import Config, Kernel
from ...core.workloads import Task
from ...kernels import families
from ...kernels.builder import Array, Builder, Expr, Stmt
from ...kernels.packing import check_arguments, signature
from .operators import declare

OP_PREFIX = "graph_tuner.kernel."


class _Builder(Builder):
    def dtype(self, value: Expr) -> str:
        return value.dtype

    def _bind(self, variable: Expr, value: Expr, body: Stmt) -> Stmt:
        return tir.LetStmt(variable, value, body)

    def _allocate(self, buffer: Any, body: Stmt) -> Stmt:
        return self._reserve(buffer, buffer.shape[0], body)

    def _reserve(self, buffer: Any, size: int, body: Stmt) -> Stmt:
        return tir.Allocate(buffer.data, buffer.dtype, [size], tir.const(1, "bool"), body)

    def _prefetch(self, address: Expr, locality: int) -> Expr:
        return tir.call_intrin("int32", "tir.prefetch", address, 0, locality, 1)

    def _string(self, text: str) -> Expr:
        return tir.StringImm(text)


def _body(kernels: Sequence[Kernel], buffers: Sequence[tir.Buffer]) -> tir.Stmt:
    builder = _Builder(tir)
    *arguments, out = (Array(buffer.get_flattened_buffer()) for buffer in buffers)
    families.emit(builder, kernels, arguments, out)
    return builder.finish()


def compile_kernels(
    kernels: Sequence[Kernel], target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """A module whose function takes the kernels' arguments, then their output, unchecked."""
    buffers = [tir.decl_buffer(*array, f"arg{i}") for i, array in enumerate(signature(*kernels))]
    function = tir.PrimFunc(buffers, _body(kernels, buffers))
    function = function.with_attr({"global_symbol": symbol, "tir.noalias": True})
    # The code is low-level already, so it skips nearly all of the lowering.
    module = tir.transform.Simplify()(tvm.IRModule({symbol: function}))
    target = tvm.target.Target(target, target.host or target)
    with tvm.transform.PassContext(config={"tir.disable_assert": True}):
        return tvm.get_global_func("driver.tir_to_runtime")({target: module}, target.host)


def call(kernels: Sequence[Kernel], args: Sequence[relay.Expr], symbol: str = "") -> relay.Expr:
    """Run the kernels, with their results side by side along the channels.

    With a `symbol` their code is left out, and must be linked in.
    """
    for task, config in kernels:
        families.family_of(task.workload, config)
    text = json.dumps([[task.to_json(), config.to_json()] for task, config in kernels])
    attrs = tvm.ir.make_node("DictAttrs", kernels=text, symbol=symbol)
    return relay.Call(_operator(families.function_name(kernels)), [relay.Tuple(list(args))], attrs)


def kernels_of(attrs: tvm.ir.DictAttrs) -> list[Kernel]:
    """The kernels of a call that `call` made."""
    pairs = json.loads(str(attrs["kernels"]))
    return [Kernel(Task.from_json(task), Config.from_json(config)) for task, config in pairs]


@cache
def _operator(kind: str) -> tvm.ir.Op:
    """One operator for each kind of kernel, since TVM names a built function after it."""
    name = OP_PREFIX + kind
    op = declare(name, {"arguments": "Tuple"}, _result_type, relay.op.OpPattern.OPAQUE)
    strategy = tvm.target.get_native_generic_func(f"{name}.strategy")
    strategy.set_default(_strategy)
    relay.op.op.register_strategy(name, strategy)
    return op


def _result_type(types: Sequence[relay.Type], attrs: tvm.ir.DictAttrs) -> relay.Type:
    return _type_of(str(attrs["kernels"]))


@lru_cache(maxsize=4096)  # types are inferred again after every pass
def _type_of(text: str) -> relay.Type:
    return relay.TensorType(*signature(*kernels_of({"kernels": text}))[-1])


def _compute(attrs: Any, inputs: Sequence[te.Tensor], out_type: relay.Type) -> list[te.Tensor]:
    kernels = kernels_of(attrs)
    check_arguments(kernels, [tuple(map(int, tensor.shape)) for tensor in inputs])
    *arguments, (shape, dtype) = signature(*kernels)

    def body(ins: Sequence[tir.Buffer], outs: Sequence[tir.Buffer]) -> Any:
        if symbol := str(attrs["symbol"]):
            return tir.call_cpacked(
                symbol, *ins, *outs, tir.reinterpret("handle", tir.const(0, "uint64"))
            )
        return _body(kernels, [*ins, *outs])

    result = te.extern(
        [shape],
        list(inputs),
        body,
        dtype=dtype,
        in_buffers=[tir.decl_buffer(t.shape, kind) for t, (_, kind) in zip(inputs, arguments)],
        out_buffers=[tir.decl_buffer(shape, dtype)],
    )
    return [result]


def _strategy(attrs: Any, inputs: Any, out_type: Any, target: Any) -> relay.op.OpStrategy:
    strategy = relay.op.OpStrategy()
    strategy.add_implementation(
        _compute, lambda attrs, outs, target: te.create_schedule(outs[0].op), OP_PREFIX + "extern"
    )
    return strategy
