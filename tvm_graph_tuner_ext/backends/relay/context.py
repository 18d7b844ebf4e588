"""The context in which Relay compiles for us."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import autotvm

from .folding import QuickFolding
from .intrinsics import lowering_passes


def pass_context(disabled: Sequence[str] = (), folds: bool = False) -> tvm.transform.PassContext:
    """`folds` is for a module whose weights are not yet folded and packed."""
    # LLVM merges common subexpressions by itself, and LLVM 22 rejects the debug information that
    # TVM's own merging leaves on vectors and floats (as in a linear resize2d).
    config = {"tir.disable_cse_tir": True, "tir.add_lower_pass": lowering_passes()}
    return tvm.transform.PassContext(
        opt_level=3,
        disabled_pass=list(disabled),
        instruments=[QuickFolding()] if folds else [],
        config=config,
    )


@contextmanager
def offline(dispatcher: Any = None) -> Iterator[None]:
    """Stop Relay from downloading TopHub's logs, and from remarking on each untuned op."""
    scope, tophub = autotvm.GLOBAL_SCOPE, autotvm.tophub
    before = scope.silent, tophub.load_reference_log
    # ARM's default schedules look there too, whatever the dispatcher.
    scope.silent, tophub.load_reference_log = True, lambda *_: []
    try:
        with dispatcher or autotvm.apply_history_best([]):
            yield
    finally:
        scope.silent, tophub.load_reference_log = before
