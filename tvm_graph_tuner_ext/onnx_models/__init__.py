"""Models that come as ONNX: files, and the built-in ones."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backend import Params, load_backend
from ..errors import TunerError, one_line, suggest
from ..files import PathLike
from ..planning.layouts import Shape

BUILT_IN = ("resnet-18", "mobilenet-v2")


def load_model(
    model: PathLike, input_shapes: Mapping[str, Shape] | None = None
) -> tuple[Any, Params]:
    """The module and params of an ONNX file or a built-in name, for the installed TVM."""
    backend = load_backend()
    proto = load_onnx(model)
    shapes = _fix_shapes(proto.graph, input_shapes or {})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the importers' remarks are not for our users
            return backend.import_onnx(proto, shapes)
    except Exception as error:  # each converter fails in its own way
        raise TunerError(
            f"TVM cannot import {model} ({one_line(error)}); export it with standard ONNX "
            "operators, or with another opset"
        ) from error


def load_onnx(model: PathLike) -> Any:
    try:
        import onnx
    except ImportError as error:
        raise TunerError(
            "reading ONNX needs the onnx package; run pip install 'onnx<1.19'"
        ) from error
    path = Path(model)
    if str(model) in BUILT_IN and not path.is_file():
        from .networks import NETWORKS

        return NETWORKS[str(model)]()
    if not path.is_file():
        cure = suggest(str(model), BUILT_IN) or f"; give an ONNX file, or {' or '.join(BUILT_IN)}"
        raise TunerError(f"no such model file: {model}{cure}")
    try:
        proto = onnx.load(path, format="protobuf")
    except Exception as error:  # OSError, or protobuf's and onnx's own types
        raise TunerError(
            f"cannot read {model} as ONNX ({one_line(error)}); export or copy it again"
        ) from error
    if not proto.graph.output:
        raise TunerError(f"{model} holds no ONNX graph; export or copy it again")
    return proto


def _fix_shapes(graph: Any, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of each input, which is also written into the graph."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {
        value.name: value.type.tensor_type for value in graph.input if value.name not in weights
    }
    for name in given.keys() - inputs.keys():
        raise TunerError(f"the model has no input {name!r}; its inputs are {', '.join(inputs)}")
    shapes = {}
    for name, tensor in inputs.items():
        dims, ranked = tensor.shape.dim, tensor.HasField("shape")
        loose = [dim.dim_param or f"axis {i}" for i, dim in enumerate(dims) if dim.dim_value < 1]
        if name not in given and (loose or not ranked):
            example = ",".join(str(max(dim.dim_value, 1)) for dim in dims) or "1,3,224,224"
            raise TunerError(
                f"the input {name!r} has a dynamic shape ({', '.join(loose) or 'no rank'}); "
                f"fix it, as in --input-shape {name}={example}"
            )
        shapes[name] = tuple(given.get(name, [dim.dim_value for dim in dims]))
        if ranked and len(shapes[name]) != len(dims):
            raise TunerError(f"the input {name!r} has {len(dims)} axes; give that many sizes")
        del dims[:]
        for size in shapes[name]:
            dims.add().dim_value = size
    if given:
        del graph.value_info[:]  # inferred for the old shapes
    return shapes
