"""Models that come as ONNX: files, and the built-in ones."""

from collections.abc import Mapping

from ..graph.graph import Graph
from ..graph.usual import Usual, with_usual
from .fallback import Fallback
from .files import BUILT_IN, GivenShape, OnnxFile, input_shapes_of, load_onnx

__all__ = ["BUILT_IN", "graph_of", "load_onnx"]


def graph_of(
    file: OnnxFile,
    label: str,
    input_shapes: Mapping[str, GivenShape] | None,
    fallback: Fallback,
    usual: Usual | None = None,
) -> Graph:
    """`label` names the model in a refusal."""
    from .old_opsets import upgraded  # they need the onnx package
    from .reader import read

    shapes = input_shapes_of(file.proto, input_shapes, usual or ())
    return with_usual(read(upgraded(file.proto), shapes, file.folder, label, fallback), usual)
