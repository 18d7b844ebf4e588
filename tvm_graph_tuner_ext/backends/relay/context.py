"""The context in which Relay compiles for us."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import tvm
from tvm import autotvm
from tvm.relay.backend import te_compiler

from .folding import QuickFolding
from .intrinsics import exact_sums, lowering_passes

# Relay fetches them all again for each axis of each op that it lowers, which is slow.
build_options = cache(te_compiler.libinfo)


@tvm.tir.transform.prim_func_pass(opt_level=0)
def unaligned(function: Any, *_: Any) -> Any:
    """TVM assumes that arguments lie on multiples of 64 bytes, and a caller's arrays do not."""
    buffers = {
        var: tvm.tir.decl_buffer(
            old.shape,
            old.dtype,
            old.name,
            old.data,
            old.strides,
            old.elem_offset,
            data_alignment=(tvm.DataType(old.dtype).bits + 7) // 8,
            offset_factor=old.offset_factor,
        )
        for var, old in function.buffer_map.items()
    }
    return tvm.tir.PrimFunc(
        function.params, function.body, function.ret_type, buffers, function.attrs
    )


def pass_context(
    disabled: Sequence[str] = (), folds: bool = False, exact: bool = False, bare: bool = False
) -> tvm.transform.PassContext:
    """`folds` is for a module whose weights are not yet folded and packed.

    `exact` slows TVM's int8 schedules for x86 without VNNI, so that their sums do not saturate.
    `bare` is for functions that a Program calls: they check nothing, and assume no alignment.
    """
    # LLVM merges common subexpressions by itself, and LLVM 22 rejects the debug information that
    # TVM's own merging leaves on vectors and floats (as in a linear resize2d).
    passes = [*lowering_passes(), exact_sums()] if exact else lowering_passes()
    if bare:
        passes.append((3, unaligned))
    config = {"tir.disable_cse_tir": True, "tir.add_lower_pass": passes, "tir.disable_assert": bare}
    return tvm.transform.PassContext(
        opt_level=3,
        disabled_pass=list(disabled),
        instruments=[QuickFolding()] if folds else [],
        config=config,
    )


@contextmanager
def offline(dispatcher: Any = None) -> Iterator[None]:
    """Stop Relay from downloading TopHub's logs, and from remarking on each untuned op."""
    with (
        patch.object(autotvm.GLOBAL_SCOPE, "silent", True),
        # ARM's default schedules look there too, whatever the dispatcher.
        patch.object(autotvm.tophub, "load_reference_log", lambda *_: []),
        patch.object(te_compiler, "libinfo", build_options),
        dispatcher or autotvm.apply_history_best([]),
    ):
        yield
