"""Writing model.so: a Program with its runtime, or else a module for TVM's executor."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..core.files import replacing
from ..core.isolation import compiling_apart
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..kernels import arguments
from ..rewrites.non_finite import in_ieee_terms
from . import linking
from .compiler import EXTERN, Compiler, NeedsExecutor
from .description import describe_program
from .loops import LOOP, source_file, with_loops
from .loops.expressions import NUMBER_TYPES
from .lowering import for_module
from .memory import write_weights
from .objects import compiling_kernels, linker_name, symbol_of
from .program import Program
from .render import WEIGHTS_FILE, render
from .sequencing import functions_of, program_of
from .tvm_ops import with_compiled_ops

_MOST_AXES = 16  # MODEL_MAX_RANK in model.h


def write_program(
    compiler: Compiler, graph: Graph, info: TargetInfo, threads: int, path: Path, tuned: bool = True
) -> Program:
    """Write a graph's library. A `tuned` graph is a lowered one. Raises NeedsExecutor."""
    _require_plain_tensors(graph)
    looped = in_ieee_terms(with_loops(graph)) if graph.is_dynamic else graph
    loops = [node.attrs["function"] for node in looped.nodes if node.op == LOOP]
    functions = [f for node in graph.nodes if node.op == "kernel" for f in functions_of(node)]

    with tempfile.TemporaryDirectory() as scratch, replacing(path) as library:
        folder = Path(scratch)
        with (
            compiling_kernels(compiler, functions, info, folder) as kernels,
            compiling_apart([partial(linking.write_runtime, compiler, info, folder)]),
            linking.compiling_loops(source_file(loops) if loops else "", info, folder) as ours,
        ):
            module = compiler.write_module(graph, info, folder)
            compiled, ops = with_compiled_ops(compiler, looped, info, folder, tuned)
            linking.check_needs_no_tvm(ops)
            _require_plain_tensors(compiled)
            program = program_of(compiled, partial(linker_name, compiler, info=info))
            weights = write_weights(program, folder / WEIGHTS_FILE)
            source = folder / "program.c"
            source.write_text(render(program, weights, threads, info.flags))
            steps = linking.compile_c(source, info, folder)
            (folder / WEIGHTS_FILE).unlink()
        objects = [folder / "runtime.o", steps, *kernels, *ours, *ops, *module]
        linking.link(objects, info, folder, library)
        start = linking.seal(library)
        describe_program(
            library, graph, program, info, threads, range(start, start + weights.bytes)
        )
    return program


def _require_plain_tensors(graph: Graph) -> None:
    ends = [*graph.inputs.values(), *graph.outputs]
    for value in (*ends, *(v for node in graph.nodes for v in node.inputs + node.outputs)):
        shape, dtype, _ = graph.values[value]
        if shape is None:
            raise NeedsExecutor("some of its values are not tensors of known sizes")
        if dtype not in NUMBER_TYPES:
            raise NeedsExecutor(f"it has tensors of {dtype}")
    if any(len(graph.shape(value)) > _MOST_AXES for value in ends):
        raise NeedsExecutor(f"an input or an output has over {_MOST_AXES} axes")
    if not graph.outputs:
        raise NeedsExecutor("it has no output")


def write_for_executor(compiler: Compiler, graph: Graph, info: TargetInfo, path: Path) -> None:
    """Write the library of a lowered graph that a Program cannot express."""
    graph = for_module(graph)
    functions = []
    nodes = []
    for node in graph.nodes:
        if node.op == "kernel":
            kernels = node.attrs["kernels"]
            arguments.check_arguments(kernels, [graph.shape(value) for value in node.inputs])
            functions.append(kernels)
            node = replace(node, op=EXTERN, attrs={"symbol": symbol_of(compiler, kernels, info)})
        nodes.append(node)
    with tempfile.TemporaryDirectory() as scratch:
        with compiling_kernels(compiler, functions, info, Path(scratch)) as objects:
            built = compiler.build(replace(graph, nodes=nodes), info)
        compiler.export(built, path, info, objects)
