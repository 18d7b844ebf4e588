"""Telling whether a module is still what it was."""

from typing import Any

import tvm


def structural_hash(module: Any) -> int:
    """A hash of a module or a function, with the values of its constants."""
    if hasattr(tvm.ir, "structural_hash"):
        return int(tvm.ir.structural_hash(module))
    import tvm_ffi

    return int(tvm_ffi.structural_hash(module))
