"""Mends what TVM's own schedules emit: what the LLVM that it links rejects, and what saturates."""

from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import relay, tir
from tvm.target import codegen

from ...graph.workloads import BYTES
from .walk import Functions

# From LLVM 22 on these take vectors of bytes, and abort the process when given words.
_TAKE_BYTES = [f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)]
# These add pairs of products of bytes in 16 bits, and TVM then widens the sums.
_SATURATING = ["ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"]
_SAFE_WEIGHT = 64  # twice 255 times this still fits


def may_saturate(module: Any) -> bool:
    """Unless all its int8 constants are small, and there are some."""
    nodes = (node for dag in Functions(module).dags.values() for node in dag)
    constants = [x for x in nodes if isinstance(x, relay.Constant) and x.data.dtype in BYTES]
    arrays = [x.data.numpy() for x in constants if x.data.shape]
    are_small = (
        x.dtype == "int8" and np.abs(x, dtype="int16").max() <= _SAFE_WEIGHT for x in arrays
    )
    return not (arrays and all(are_small))


@cache
def exact_sums() -> tuple[int, Any]:
    """A lowering pass, which multiplies each input's top bit apart from its other seven."""
    identifiers = {codegen.llvm_lookup_intrinsic_id(f"llvm.x86.{name}") for name in _SATURATING}
    intrinsic = tvm.ir.Op.get("tir.call_llvm_pure_intrin")

    def is_intrinsic(call: Any) -> bool:
        return isinstance(call, tir.Call) and call.op.same_as(intrinsic)

    def mended(call: Any) -> Any:
        if not is_intrinsic(call) or len(call.args) != 4:
            return None
        *outer, pairs, ones = call.args
        if not is_intrinsic(pairs) or int(pairs.args[0]) not in identifiers:
            return None
        *inner, inputs, weights = pairs.args
        halves = (inputs & tir.const(bits, inputs.dtype) for bits in (127, -128))
        products = (tir.Call(pairs.dtype, intrinsic, [*inner, half, weights]) for half in halves)
        low, high = (tir.Call(call.dtype, intrinsic, [*outer, x, ones]) for x in products)
        return low + high

    return _on_integer_code(mended, ["tir.Call"], "ExactSums")


def _on_integer_code(mended: Any, kinds: list[str], name: str) -> tuple[int, Any]:
    def mend(function: Any, *_: Any) -> Any:
        if not any("int" in buffer.dtype for buffer in function.buffer_map.values()):
            return function  # the walk calls back into Python, which is slow
        return function.with_body(tir.stmt_functor.ir_transform(function.body, None, mended, kinds))

    return 3, tir.transform.prim_func_pass(mend, 0, name)


@cache
def lowering_passes() -> list[tuple[int, Any]]:
    """The passes to give to the option tir.add_lower_pass."""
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

    kinds = ["tir.Call", "tir.FloorDiv", "tir.FloorMod"]
    return [_on_integer_code(mended, kinds, "MendIntrinsics")]


def _by_truncation(node: Any) -> Any:
    """TVM's own lowering of a floor division binds vectors, whose debug information is invalid."""
    a = node.a
    b = node.b
    is_positive = isinstance(number := getattr(b, "value", None), tir.IntImm) and number.value > 0
    if is_positive or not node.dtype.startswith("int") or "x" not in node.dtype:
        return None
    rest = tir.Mod(a, b)
    zero = tir.const(0, node.dtype)
    too_high = tir.Or(tir.And(rest < zero, b > zero), tir.And(rest > zero, b < zero))
    if isinstance(node, tir.FloorMod):
        return tir.Select(too_high, rest + b, rest)
    return tir.Div(a, b) - too_high.astype(node.dtype)
