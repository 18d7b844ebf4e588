"""Mends what TVM's own schedules emit and the LLVM that it links rejects."""

from functools import cache
from typing import Any

import tvm
from tvm import tir
from tvm.target import codegen

# From LLVM 22 on these take vectors of bytes, and abort the process when given words.
_TAKE_BYTES = [f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)]


@cache
def lowering_passes() -> list[tuple[int, Any]]:
    """For the option tir.add_lower_pass."""
    if codegen.llvm_version_major() < 22:
        return []
    identifiers = set(map(codegen.llvm_lookup_intrinsic_id, _TAKE_BYTES))
    intrinsic = tvm.ir.Op.get("tir.call_llvm_pure_intrin")

    def mended(call: Any) -> Any:
        if not isinstance(call, tir.Call):
            return _by_truncation(call)
        if not call.op.same_as(intrinsic) or int(call.args[0]) not in identifiers:
            return None
        *head, a, b = call.args
        in_bytes = f"int8x{4 * tvm.DataType(call.dtype).lanes}"
        factors = [tir.call_intrin(in_bytes, "tir.reinterpret", factor) for factor in (a, b)]
        return tir.Call(call.dtype, call.op, [*head, *factors])

    def mend(function: Any, *_: Any) -> Any:
        if not any("int" in buffer.dtype for buffer in function.buffer_map.values()):
            return function  # the walk calls back into Python, which is slow
        kinds = ["tir.Call", "tir.FloorDiv", "tir.FloorMod"]
        return function.with_body(tir.stmt_functor.ir_transform(function.body, None, mended, kinds))

    return [(3, tir.transform.prim_func_pass(mend, 0, "MendIntrinsics"))]


def _by_truncation(node: Any) -> Any:
    """TVM's own lowering of a floor division binds vectors, whose debug information is invalid."""
    a, b = node.a, node.b
    is_positive = isinstance(number := getattr(b, "value", None), tir.IntImm) and number.value > 0
    if is_positive or not node.dtype.startswith("int") or "x" not in node.dtype:
        return None
    rest, zero = tir.Mod(a, b), tir.const(0, node.dtype)
    too_high = tir.Or(tir.And(rest < zero, b > zero), tir.And(rest > zero, b < zero))
    if isinstance(node, tir.FloorMod):
        return tir.Select(too_high, rest + b, rest)
    return tir.Div(a, b) - too_high.astype(node.dtype)
