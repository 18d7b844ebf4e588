"""What code generation needs from a TVM. Each backend provides it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..core.files import PathLike
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..graph.sizes import larger
from ..kernels.spec import Kernel

# The op that calls a function which is linked in: its `symbol` takes the inputs, then the outputs.
EXTERN = "extern"
WHOLE_MODEL = "model_tvm_run"


def as_one_call(graph: Graph) -> Graph:
    """The graph that TVM sees in the library of a Program. runtime/tvm_api.c has its function."""
    outer = replace(graph.emptied(), requirements=[])  # the function tests them
    inputs = list(graph.inputs.values())
    # TVM allocates the outputs before the function can refuse the inputs.
    types = [
        (tuple(larger(size, 0) for size in shape), dtype)
        for shape, dtype in map(graph.static_type, graph.outputs)
    ]
    outer.outputs += outer.add_node(EXTERN, inputs, types, {"symbol": WHOLE_MODEL}, opaque=True)
    return outer


class NeedsExecutor(Exception):
    """A Program cannot express the model. The message ends the sentence "..., as"."""


class CompiledOps(NamedTuple):
    """TVM's code for some ops."""

    graph: Graph  # with their inputs and outputs, and only EXTERN and "reshape" nodes
    objects: list[Path]


class Compiler(Protocol):
    """The functions in its object files check nothing, and need no more than natural alignment."""

    version: str  # of TVM
    symbol_prefix: str  # what the linker's name of a function has before TVM's
    c_options: tuple[str, ...]  # with which the C runtime calls such functions

    def write_kernels(
        self, kernels: Sequence[Kernel], symbol: str, info: TargetInfo, path: Path
    ) -> None:
        """An object file with a function of that name."""

    def compile_ops(self, graph: Graph, info: TargetInfo, folder: Path, tuned: bool) -> CompiledOps:
        """Compile a graph with no branch, into files in the folder. Raises NeedsExecutor.

        If it is `tuned`, no transform is added or removed. Otherwise TVM does as it would alone.
        """

    def write_module(self, graph: Graph, info: TargetInfo, folder: Path) -> list[Path]:
        """The files that make a library a TVM module, of `as_one_call`. Raises NeedsExecutor."""

    def build(self, graph: Graph, info: TargetInfo) -> Any:
        """Compile a lowered graph for TVM's executor, adding no transform and removing none."""

    def export(
        self, built: Any, path: PathLike, info: TargetInfo, objects: Sequence[Path] = ()
    ) -> None:
        """Link what `build` gave, with the `objects` that hold its EXTERN functions."""
