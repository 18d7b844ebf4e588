"""From an ONNX file to a Graph or a module, and from a module to what the planner sees."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen.checks import with_checks
from ..codegen.lowering import NO_MODULE, for_module, guarded
from ..core.errors import TunerError, one_line, warn
from ..core.files import PathLike
from ..graph.graph import Graph, Node
from ..graph.usual import Usual, at_usual_sizes, usual_of, with_usual
from ..onnx import graph_of
from ..onnx.fallback import Fallback
from ..onnx.files import GivenShape, OnnxFile, is_built_in, open_onnx
from ..planning.anchors import with_kernels
from ..planning.network import Network
from ..planning.plan import PlanRecord
from ..rewrites import REVISION, simplify, simplify_for_gpu
from .backend import Params, load_backend
from .origins import OnnxGraph, open_origin, remember
from .toolchain import TargetInfo, installed_ir, load_toolchain

Shapes = Mapping[str, GivenShape] | None


def read_graph(
    model: PathLike,
    input_shapes: Shapes = None,
    usual: Usual | None = None,
    is_for_module: bool = False,
) -> Graph:
    """The Graph of an ONNX file or a built-in name. It is the same under both TVMs."""
    return graph_of(open_onnx(model), str(model), input_shapes, fallback(is_for_module), usual)


def load_model(model: PathLike, input_shapes: Shapes = None) -> tuple[Any, Params]:
    """The module and params of an ONNX file or a built-in name, for the installed TVM.

    Where no module can hold the model, a stand-in for one comes, which only `tune` takes.
    """
    load_backend()  # a missing TVM is reported before any fault of the file
    file = open_onnx(model)
    graph = graph_of(file, str(model), input_shapes, fallback(is_for_module=True))
    if not graph.needs_program:
        return _module_of(graph, model, file), {}
    warn(f"{model} {NO_MODULE}, so only tune takes what load_model gives for it")
    return read_model(model, input_shapes), {}


def read_model(
    model: PathLike,
    input_shapes: Shapes = None,
    usual: Usual | None = None,
    is_for_module: bool = False,
) -> Any:
    """An ONNX model as tuning takes it: an OnnxGraph, unless TVM has a part in reading it."""
    file = open_onnx(model)
    graph = graph_of(file, str(model), input_shapes, fallback(is_for_module), usual)
    if needs_module(graph):
        return _module_of(graph, model, file)
    return OnnxGraph(graph, str(model if is_built_in(model) else Path(model).absolute()))


def needs_module(graph: Graph) -> bool:
    """Whether a graph from ONNX must be read again as a module, since TVM has a part in it."""
    return not graph.is_dynamic and load_backend().may_prepare(graph)


def _module_of(graph: Graph, model: PathLike, file: OnnxFile) -> Any:
    if graph.symbols and installed_ir() == "relay":
        names = ", ".join(symbol.name for symbol in graph.symbols)
        raise TunerError(
            f"{model} has open sizes ({names}), which a Relay module does not take; fix them with "
            "input_shapes, or tune the file itself and run it with load or the C API"
        )
    try:
        module = load_backend().write(graph, load_toolchain().target())
    except Exception as error:  # TVM raises many types
        raise TunerError(
            f"TVM does not take {model} ({one_line(error)}); replace the operator that it names"
        ) from error
    remember(module, model, file, graph)
    return module


def read_network(
    mod: Any,
    params: Params | None,
    opt_out_ops: Any,
    revision: int = REVISION,
    usual: Usual | None = None,
) -> tuple[Network, list[str]]:
    """A module as the planner sees it, and what was changed on the way."""
    names = load_backend().check_op_names(opt_out_ops)
    graph, notes = _prepared_graph(mod, params)
    return with_kernels(Network(simplify(with_usual(graph, usual), revision), names)), notes


def read_as_planned(mod: Any, params: Params | None, plan: PlanRecord) -> Network:
    """As `read_network`, in the way in which a plan's own model was read."""
    names = load_backend().check_op_names(plan.opt_out_ops)
    graph, _ = _prepared_graph(mod, params)
    usual = {name: values for name, values in plan.usual.items() if name in usual_of(graph)}
    graph = simplify(with_usual(graph, usual), plan.revision, plan.has_narrow_weights)
    return with_kernels(Network(graph, names))


def read_gpu_network(
    mod: Any, params: Params | None, opt_out_ops: Any
) -> tuple[Network, list[str]]:
    """As `read_network`. A GPU has no kernels of ours, and so no fusion groups."""
    names = load_backend().check_op_names(opt_out_ops)
    graph, notes = _prepared_graph(mod, params)
    if graph.needs_program:
        raise TunerError(f"the model {NO_MODULE}; tune the part before them for a GPU")
    for symbol in graph.symbols:
        raise TunerError(
            f"a plan for a GPU takes no open sizes, such as {symbol.name}; fix it with input_shapes"
        )
    return Network(simplify_for_gpu(graph), names), notes


def _prepared_graph(mod: Any, params: Params | None) -> tuple[Graph, list[str]]:
    if isinstance(mod, OnnxGraph):
        return mod.graph, []
    prepared, notes = load_backend().prepare(mod)
    graph = load_backend().read(prepared, params)
    # Relax spells out some ops with open sizes, so the file says more than its module.
    if origin := open_origin(mod, graph):
        return read_graph(origin.model, origin.open_shapes, is_for_module=True), notes
    return graph, notes


def untuned_module(mod: Any, params: Params | None, info: TargetInfo) -> Any:
    """The module with its params as constants, for TVM's own build.

    One from an ONNX file keeps that file's meaning for NaN and infinities. Any other stays as it
    was written, so that its build owes nothing to our reading of it. A file's open sizes get their
    usual values.
    """
    backend = load_backend()
    if isinstance(mod, OnnxGraph):
        return backend.write(at_usual_sizes(for_module(untuned_graph(mod, params))), info)
    module = backend.bind(mod, params)
    graph = backend.read(module, None)
    return backend.write(for_module(guarded(graph)), info) if graph.output_names else module


def untuned_graph(mod: Any, params: Params | None) -> Graph:
    """`untuned_module` for a Program, which no rewrite of ours has touched."""
    if isinstance(mod, OnnxGraph):
        return _guarded(mod.graph.pruned())
    backend = load_backend()
    return _guarded(backend.read(backend.bind(mod, params), None).pruned())


def _guarded(graph: Graph) -> Graph:
    return guarded(graph) if graph.output_names else with_checks(graph)


def fallback(is_for_module: bool = False) -> Fallback:
    """TVM is imported only if the reader turns to it."""
    return Fallback(installed_ir(), _evaluate, is_for_module)


def _evaluate(node: Node, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    return load_backend().evaluate(node, arrays)
