"""What code generation needs from a TVM. Each backend provides it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..core.files import PathLike
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..graph.sizes import Symbol, is_open, larger, symbols_in
from ..kernels.spec import Kernel

# The op that calls a function which is linked in: its `symbol` takes the inputs, then the outputs.
EXTERN = "extern"
# The functions of runtime/tvm_api.c.
WHOLE_MODEL = "model_tvm_run"
OUTPUT_SIZES = "model_tvm_sizes"
SET_SEED = "model_tvm_seed"


def has_late_outputs(graph: Graph) -> bool:
    """Whether only a run tells the size of an output."""
    return not set(graph.symbols).issuperset(symbols_in(list(map(graph.shape, graph.outputs))))


def as_one_call(graph: Graph) -> Graph:
    """The graph that TVM sees in the library of a Program. runtime/tvm_api.c has its function."""
    outer = replace(graph.emptied(), requirements=[])  # the function tests them
    inputs = list(graph.inputs.values())
    # TVM allocates the outputs before the function can refuse the inputs.
    types = [
        (tuple(larger(size, 0) for size in shape), dtype)
        for shape, dtype in map(graph.static_type, graph.outputs)
    ]
    if has_late_outputs(graph):
        types = [(_as_symbols(shape, i), dtype) for i, (shape, dtype) in enumerate(types)]
        axes = tuple(size for shape, _ in types for size in shape)
        attrs = {"symbol": OUTPUT_SIZES, "defines": axes}
        outer.add_node(EXTERN, inputs, [((len(axes),), "int64")], attrs, opaque=True)
    outer.outputs += outer.add_node(EXTERN, inputs, types, {"symbol": WHOLE_MODEL}, opaque=True)
    return outer


def _as_symbols(shape: Shape, output: int) -> Shape:
    symbols = (Symbol(f"output{output}.axis{axis}").size for axis in range(len(shape)))
    return tuple(symbol if is_open(size) else size for size, symbol in zip(shape, symbols))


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
