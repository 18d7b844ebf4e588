"""A model's library: writing it under the installed TVM, and running it whichever kind it is."""

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen.compiler import SET_SEED, NeedsExecutor
from ..codegen.description import describe_module
from ..codegen.library import write_for_executor, write_program
from ..core.targets import TargetInfo
from ..graph.graph import Graph
from ..runtime.model import Library, Model, TimedCall
from .backend import Params, load_backend
from .reading import untuned_graph, untuned_module
from .toolchain import load_toolchain

CHECK_SEED = 0  # of the draws that a check gives to the reference too
Inputs = Mapping[str, np.ndarray]  # in the order of the library's, whatever their names


def write_tuned(graph: Graph, info: TargetInfo, threads: int, path: Path) -> None:
    """Write the library of a lowered graph."""
    backend = load_backend()
    try:
        write_program(backend, graph, info, threads, path)
    except NeedsExecutor as reason:
        write_for_executor(backend, graph, info, path)
        describe_module(path, graph, info, threads, str(reason))


def write_untuned(
    mod: Any, params: Params | None, info: TargetInfo, threads: int, path: Path
) -> None:
    """Write a library with TVM's own code for every op."""
    graph = untuned_graph(mod, params)
    try:
        write_program(load_backend(), graph, info, threads, path, tuned=False)
    except NeedsExecutor as reason:
        write_tvms_own(mod, params, info, path)
        describe_module(path, graph, info, threads, str(reason))


def write_tvms_own(mod: Any, params: Params | None, info: TargetInfo, path: Path) -> None:
    """What TVM builds without this package."""
    backend = load_backend()
    backend.export(backend.build_untuned(untuned_module(mod, params, info), None, info), path, info)


class TracedModel(Model):
    """A Program that times its calls."""

    def __init__(self, library: Library) -> None:
        super().__init__(library, seed=CHECK_SEED)
        assert library.description
        self.symbols: list[str] = library.description["symbols"]  # of each call's function

    def tracing(self, inputs: Inputs) -> tuple[Callable[[], Any], Callable[[], np.ndarray]]:
        """A function that runs it, and one that then gives what `timed` does."""
        seconds = (ctypes.c_double * (1 + len(self.symbols)))()
        array = np.ctypeslib.as_array(seconds)

        def take() -> np.ndarray:
            trace = array.copy()
            array[:] = 0
            return trace

        named = dict(zip(self.inputs, inputs.values(), strict=True))
        return partial(self.in_order, named, {}, seconds), take

    def timed(self, inputs: Inputs) -> np.ndarray:
        """Run it. Gives the seconds of the whole run, and then of each call."""
        run, take = self.tracing(inputs)
        run()
        return take()


def start(path: Path, inputs: Inputs) -> tuple[Callable[[], Any], list[np.ndarray]]:
    """A function that runs a library on `inputs`, and its outputs."""
    if not (model := _program_in(path)):
        return load_backend().start_library(path, inputs)
    run = partial(model.in_order, dict(zip(model.inputs, inputs.values(), strict=True)), {})
    return run, run()


def tracer(path: Path, inputs: Inputs) -> Callable[[], list[TimedCall]]:
    """A function that runs a library once, and times each kernel in it."""
    if model := _program_in(path):
        return partial(model.trace, dict(zip(model.inputs, inputs.values(), strict=True)))
    trace = load_backend().load_tracer(path, inputs)
    return lambda: [call._replace(name=_kind_of(call.name)) for call in trace()]


def start_on_board(
    library: Any, path: Path, inputs: Inputs, device: Any
) -> tuple[Callable[[], float], list[np.ndarray]]:
    """`Toolchain.start_model`, for the `library` that a board has loaded from that file."""
    description = Library(path).description or {}
    if description.get("is_random"):
        library.get_function(SET_SEED, True)(CHECK_SEED)
    tensors = [*description.get("inputs", ()), *description.get("outputs", ())]
    has_open_sizes = any(isinstance(n, str) for tensor in tensors for n in tensor["shape"] or ())
    open_program = description if has_open_sizes and not description["needs_tvm"] else None
    return load_toolchain().start_model(library, inputs, device, open_program)


def _program_in(path: Path) -> Model | None:
    library = Library(path)
    return None if library.needs_tvm else Model(library, seed=CHECK_SEED)


def _kind_of(function: str) -> str:
    """The name of one of our kernels, without the rest of its symbol."""
    return re.sub(r"^graph_tuner_|_[0-9a-f]{20}$", "", function)
