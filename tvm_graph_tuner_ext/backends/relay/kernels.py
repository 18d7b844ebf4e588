"""Our kernels under TVM 0.19: as modules of their own, and as Relay operators."""

import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import tvm
from tvm import relay, te, tir

from ...graph.epilogues import Task
from ...kernels import families
from ...kernels.arguments import check_arguments, signature
from ...kernels.emit.builder import Array, Builder, Expr, Stmt
from ...kernels.emit.sizes import declared_shape
from ...kernels.spec import Config, Kernel
from .context import unaligned
from .operators import declare

OP_PREFIX = "graph_tuner.kernel."


# Each call into TVM 0.19 takes some 10 us and a kernel has hundreds of registers, so what they
# share is converted once.
_ONE, _NONE, _NO_NOTES = map(tvm.runtime.convert, ([tir.const(1)], [], {}))
_ALWAYS = tir.const(1, "bool")


@cache
def _pointer_to(dtype: str) -> tvm.ir.Type:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")


class _RelayBuilder(Builder):
    def __init__(self) -> None:
        super().__init__(tir)
        self._origin = tvm.runtime.convert(self._origin)

    def dtype(self, value: Expr) -> str:
        return value.dtype

    def _bind(self, variable: Expr, value: Expr, body: Stmt) -> Stmt:
        return tir.LetStmt(variable, value, body)

    def _single(self, dtype: str) -> tuple[Any, Callable[[Stmt], Stmt]]:
        data = tir.Var("register", _pointer_to(dtype))
        buffer = tir.decl_buffer(_ONE, dtype, "register", data, _NONE, axis_separators=_NONE)
        return buffer, partial(tir.Allocate, data, dtype, _ONE, _ALWAYS, annotations=_NO_NOTES)

    def _reserve(self, buffer: Any, size: Expr, body: Stmt) -> Stmt:
        return tir.Allocate(buffer.data, buffer.dtype, [size], _ALWAYS, body)

    def _prefetch(self, address: Expr, *hints: Expr) -> Expr:
        return tir.call_intrin("int32", "tir.prefetch", address, *hints)

    def _masked_load(self, buffer: Any, index: Expr, mask: Expr, dtype: str) -> Expr:
        return tir.BufferLoad(buffer, [index], mask)

    def _masked_store(self, buffer: Any, index: Expr, mask: Expr, value: Expr) -> Stmt:
        return tir.BufferStore(buffer, value, [index], mask)

    def _string(self, text: str) -> Expr:
        return tir.StringImm(text)


def _body(kernels: Sequence[Kernel], buffers: Sequence[tir.Buffer]) -> tir.Stmt:
    builder = _RelayBuilder()
    *arguments, out = (Array(buffer.get_flattened_buffer()) for buffer in buffers)
    families.emit(builder, kernels, arguments, out)
    return builder.finish()


def prim_func(kernels: Sequence[Kernel]) -> tir.PrimFunc:
    buffers = [
        tir.decl_buffer(declared_shape(tir, shape), dtype, f"arg{i}")
        for i, (shape, dtype) in enumerate(signature(*kernels))
    ]
    return tir.PrimFunc(buffers, _body(kernels, buffers))


def compile_kernels(
    kernels: Sequence[Kernel], target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """A module whose function takes the kernels' arguments, then their output, unchecked."""
    function = prim_func(kernels).with_attr({"global_symbol": symbol, "tir.noalias": True})
    # The code is low-level already, so it skips nearly all of the lowering.
    module = unaligned(tir.transform.Simplify()(tvm.IRModule({symbol: function})))
    target = tvm.target.Target(target, target.host or target)
    with tvm.transform.PassContext(config={"tir.disable_assert": True}):
        return tvm.get_global_func("driver.tir_to_runtime")({target: module}, target.host)


def call(kernels: Sequence[Kernel], args: Sequence[relay.Expr]) -> relay.Expr:
    """Run the kernels, with their results side by side along the channels."""
    for task, config in kernels:
        families.family_of(task.workload, config)
    text = json.dumps([[task.to_json(), config.to_json()] for task, config in kernels])
    attrs = tvm.ir.make_node("DictAttrs", kernels=text)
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
    result = te.extern(
        [shape],
        list(inputs),
        lambda ins, outs: _body(kernels, [*ins, *outs]),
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
