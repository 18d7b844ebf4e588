"""Loops in C for the ops that have no kernel, in a model with open sizes.

TVM compiles such ops for fixed sizes. These are the same under both TVMs, and fuse as TVM would.
"""

from .fusing import LOOP, with_loops
from .source import Function, source_file

__all__ = ["LOOP", "Function", "source_file", "with_loops"]
