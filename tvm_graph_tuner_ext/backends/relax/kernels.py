"""Our kernels under today's TVM: as modules of their own, and as calls in Relax."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.tirx.build import tir_to_runtime

from ...graph.sizes import is_open
from ...kernels import families
from ...kernels.arguments import signature
from ...kernels.emit.builder import MOST_ELEMENTS, Array, Builder, Expr, Stmt
from ...kernels.emit.sizes import declared_shape
from ...kernels.spec import Kernel
from .sizes import SizeVariables

SYMBOL_PREFIX = "__tvm_ffi_"  # of a function's name to the linker
OPAQUE = 8  # the operator pattern that fusion leaves alone


class _RelaxBuilder(Builder):
    def dtype(self, value: Expr) -> str:
        return str(value.ty.dtype)

    def _bind(self, variable: Expr, value: Expr, body: Stmt) -> Stmt:
        return tirx.stmt_seq(tirx.Bind(variable, value), body)

    def _single(self, dtype: str) -> tuple[Any, Callable[[Stmt], Stmt]]:
        buffer = tirx.decl_buffer((1,), dtype, "register", scope="global")
        return buffer, partial(tirx.stmt_seq, tirx.AllocBuffer(buffer))

    def _reserve(self, buffer: Any, size: Expr, body: Stmt) -> Stmt:
        # Used through a view, or TVM would shrink it to the accesses that it can follow.
        memory = tirx.decl_buffer((size,), buffer.dtype, "memory")
        view = tirx.DeclBuffer(buffer, data=tirx.buffer_data(memory))
        return tirx.stmt_seq(tirx.AllocBuffer(memory), view, body)

    def _prefetch(self, address: Expr, *hints: Expr) -> Expr:
        return tirx.call_llvm_intrin("void", "llvm.prefetch", address, *hints)

    def _masked_load(self, buffer: Any, index: Expr, mask: Expr, dtype: str) -> Expr:
        return tirx.op.masked_load(dtype, buffer, index, mask)

    def _masked_store(self, buffer: Any, index: Expr, mask: Expr, value: Expr) -> Stmt:
        return tirx.Evaluate(tirx.op.masked_store(buffer, value, index, mask))

    def _string(self, text: str) -> Expr:
        return tvm.ir.StringImm(text)


def prim_func(kernels: Sequence[Kernel]) -> tirx.PrimFunc:
    arrays = signature(*kernels)
    buffers = [
        tirx.decl_buffer(declared_shape(tirx, shape), dtype, f"arg{i}")
        for i, (shape, dtype) in enumerate(arrays)
    ]
    flat = [
        tirx.decl_buffer((MOST_ELEMENTS if is_open(shape) else math.prod(shape),), dtype)
        for shape, dtype in arrays
    ]
    views = [tirx.DeclBuffer(v, data=tirx.buffer_data(whole)) for v, whole in zip(flat, buffers)]
    *arguments, out = map(Array, flat)
    builder = _RelaxBuilder(tirx)
    families.emit(builder, kernels, arguments, out)
    attrs = {"tirx.noalias": True, "tirx.is_scheduled": True, "op_pattern": OPAQUE, "s_tir": True}
    body = builder.finish()
    for size in buffers[-1].shape:
        if isinstance(size, tirx.Var):  # unlike a Program, the VM also calls it for no work
            body = tirx.IfThenElse(size > 0, body, None)
    # Relax's analyses expect a root block.
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*views, body))
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr(attrs)


@tirx.transform.prim_func_pass(opt_level=0)
def unaligned(function: Any, *_: Any) -> Any:
    """MakePackedAPI assumes that arguments lie on multiples of 64 bytes, and a caller's do not."""

    def without_alignment(statement: Any) -> Any:
        return statement.body if statement.attr_key == "storage_alignment" else statement

    return function.with_body(
        tvm_ffi.structural_map(function.body, (tirx.AttrStmt, without_alignment))
    )


def compile_kernels(
    kernels: Sequence[Kernel], target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """A module whose function takes the kernels' arguments, then their output, unchecked."""
    function = prim_func(kernels)
    target = target.with_host(target)
    passes = tirx.transform
    function = function.with_body(function.body.block.body).with_attr("global_symbol", symbol)
    # The code is low-level already, so it skips nearly all of the lowering.
    steps = [passes.BindTarget(target), passes.StmtSimplify(), passes.MakePackedAPI()]
    steps += [unaligned, passes.LowerTVMBuiltin(), passes.LowerIntrin()]
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        module = tvm.transform.Sequential(steps)(tvm.IRModule({symbol: function}))
        return tir_to_runtime(module, {}, target)


def call(
    builder: relax.BlockBuilder,
    kernels: Sequence[Kernel],
    args: Sequence[relax.Expr],
    sizes: SizeVariables,
) -> relax.Var:
    """Run the kernels, with their results side by side along the channels."""
    args = [builder.normalize(arg) for arg in args]
    result = sizes.tensor_type(signature(*kernels)[-1])
    function = builder.add_func(
        prim_func(kernels), f"graph_tuner_{families.function_name(kernels)}"
    )
    return builder.emit(relax.call_tir(function, args, result))
