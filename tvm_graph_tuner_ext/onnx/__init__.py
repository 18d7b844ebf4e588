"""Models that come as ONNX: files, and the built-in ones."""

from collections.abc import Mapping
from typing import Any

from ..backends.backend import Params, load_backend
from ..backends.toolchain import load_toolchain
from ..core.errors import TunerError, one_line
from ..core.files import PathLike
from ..core.layouts import Shape
from ..graph.graph import Graph
from .files import BUILT_IN, OnnxFile, input_shapes_of, load_onnx, open_onnx
from .origins import remember

__all__ = ["BUILT_IN", "load_model", "load_onnx", "read_graph"]


def read_graph(model: PathLike, input_shapes: Mapping[str, Shape] | None = None) -> Graph:
    """The Graph of an ONNX file or a built-in name. It is the same under both TVMs."""
    return _graph_of(open_onnx(model), model, input_shapes)


def _graph_of(file: OnnxFile, model: PathLike, input_shapes: Mapping[str, Shape] | None) -> Graph:
    from .old_opsets import upgraded  # they need the onnx package
    from .reader import read

    shapes = input_shapes_of(file.proto, input_shapes)
    return read(upgraded(file.proto), shapes, file.folder, str(model))


def load_model(
    model: PathLike, input_shapes: Mapping[str, Shape] | None = None
) -> tuple[Any, Params]:
    """The module and params of an ONNX file or a built-in name, for the installed TVM."""
    backend = load_backend()
    file = open_onnx(model)
    graph = _graph_of(file, model, input_shapes)
    try:
        module = backend.write(graph, load_toolchain().target())
    except Exception as error:  # TVM raises many types
        raise TunerError(
            f"TVM does not take {model} ({one_line(error)}); replace the operator that it names"
        ) from error
    remember(module, model, file, graph.inputs)
    return module, {}
