"""The file that each module from `load_model` was read from, so that builds can be checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.files import PathLike, file_digest
from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..onnx.files import OnnxFile, is_built_in, tensors_within


class FileOrigin(NamedTuple):
    model: str  # an absolute path, or a built-in name
    inputs: frozenset[str]
    digests: Mapping[Path, str | None]  # of the file and its external data
    open_shapes: Mapping[str, Shape] | None  # of its inputs, if a size is open


class OnnxGraph(NamedTuple):
    """An ONNX model as it was read. It stands wherever a module may, and is no copy in TVM."""

    graph: Graph
    model: str  # an absolute path, or a built-in name


_known: dict[int, FileOrigin] = {}


def remember(module: Any, model: PathLike, file: OnnxFile, graph: Graph) -> None:
    from ..onnx.external import file_of  # and this the onnx package
    from .hashing import structural_hash  # it needs TVM

    inputs = frozenset(graph.inputs)
    shapes = {name: graph.shape(v) for name, v in graph.inputs.items()} if graph.symbols else None
    if is_built_in(model):
        origin = FileOrigin(str(model), inputs, {}, shapes)
    else:
        path = Path(model).absolute()
        external = (file_of(tensor, file.folder) for tensor in tensors_within(file.proto))
        digests = {each: _digest(each) for each in {path, *filter(None, external)}}
        origin = FileOrigin(str(path), inputs, digests, shapes)
    for form in (module, module["main"]):
        _known[structural_hash(form)] = origin


def origin_of(module: Any, graph: Graph) -> tuple[str | None, str]:
    """The model that a module still equals. Else None, and what changed if it came from one.

    `graph` is the module as it was read with its params.
    """
    if isinstance(module, OnnxGraph):
        return module.model, ""
    from .hashing import structural_hash

    origin = _known.get(structural_hash(module)) if _known else None
    if origin is None:
        if not graph.output_names:  # it never came from ONNX
            return None, ""
        return None, "the module's graph or weights are not as load_model gave them"
    if replaced := sorted(origin.inputs - graph.inputs.keys()):
        return None, f"the input {replaced[0]!r} of {origin.model} is renamed or set by params"
    for file, digest in origin.digests.items():
        if (now := _digest(file)) != digest:
            return None, f"{file} was {'changed' if now else 'removed'} after load_model read it"
    return origin.model, ""


def open_origin(module: Any, graph: Graph) -> FileOrigin | None:
    """The file with open sizes that a module still equals."""
    from .hashing import structural_hash

    is_file = bool(graph.symbols and origin_of(module, graph)[0])
    return _known[structural_hash(module)] if is_file else None


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None
