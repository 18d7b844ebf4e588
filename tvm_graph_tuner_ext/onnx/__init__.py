"""Models that come as ONNX: files, and the built-in ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends.backend import Params, load_backend
from ..backends.toolchain import load_toolchain
from ..core.errors import TunerError, one_line
from ..core.files import PathLike
from ..core.layouts import Shape
from ..graph.graph import Graph
from .files import BUILT_IN, input_shapes_of, load_onnx
from .origins import remember

__all__ = ["BUILT_IN", "load_model", "load_onnx", "read_graph"]


def read_graph(model: PathLike, input_shapes: Mapping[str, Shape] | None = None) -> Graph:
    """The Graph of an ONNX file or a built-in name. It is the same under both TVMs."""
    return _graph_of(load_onnx(model, external_data=False), model, input_shapes)


def _graph_of(proto: Any, model: PathLike, input_shapes: Mapping[str, Shape] | None) -> Graph:
    from .old_opsets import upgraded  # they need the onnx package
    from .reader import read

    proto = upgraded(proto)
    shapes = input_shapes_of(proto.graph, input_shapes)
    return read(proto, shapes, str(Path(model).parent), str(model))


def load_model(
    model: PathLike, input_shapes: Mapping[str, Shape] | None = None
) -> tuple[Any, Params]:
    """The module and params of an ONNX file or a built-in name, for the installed TVM."""
    backend, proto = load_backend(), load_onnx(model, external_data=False)
    graph = _graph_of(proto, model, input_shapes)
    try:
        module = backend.write(graph, load_toolchain().target())
    except Exception as error:  # TVM raises many types
        raise TunerError(
            f"TVM does not take {model} ({one_line(error)}); replace the operator that it names"
        ) from error
    remember(module, model, proto, graph.inputs)
    return module, {}
