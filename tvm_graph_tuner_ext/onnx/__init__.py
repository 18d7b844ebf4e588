"""Models that come as ONNX: files, and the built-in ones."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends.backend import Params, load_backend
from ..core.errors import TunerError, one_line, suggest
from ..core.files import PathLike
from ..core.layouts import Shape

BUILT_IN = ("resnet-18", "mobilenet-v2")


def load_model(
    model: PathLike, input_shapes: Mapping[str, Shape] | None = None
) -> tuple[Any, Params]:
    """The module and params of an ONNX file or a built-in name, for the installed TVM."""
    backend = load_backend()
    proto = load_onnx(model)
    shapes = _fix_shapes(proto.graph, input_shapes or {})
    expected = _output_shapes(proto)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the importers' remarks are not for our users
            mod, params = backend.import_onnx(proto, shapes)
    except Exception as error:  # each converter fails in its own way
        raise TunerError(
            f"TVM cannot import {model} ({one_line(error)}); export it with standard ONNX "
            "operators, or with another opset"
        ) from error
    # The final check compares two builds of the import, so it cannot see a fault in the import.
    graph = backend.read(mod, params)
    for (name, shape), value in zip(expected.items(), graph.outputs):
        found = graph.values[value].shape
        if shape and found and math.prod(found) != math.prod(shape):
            raise TunerError(
                f"TVM imports {model} wrongly: the output {name!r} has the shape {found}, not "
                f"{shape}; export it with another opset, such as 13"
            )
    return mod, params


def _output_shapes(proto: Any) -> dict[str, Shape | None]:
    """Each output's shape, where ONNX's own rules settle it."""
    from onnx import shape_inference

    for output in proto.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")  # what exporters declare is often stale
    try:
        outputs = shape_inference.infer_shapes(proto).graph.output
    except Exception:  # as for a model over 2 GB
        return {}
    sizes = {o.name: tuple(d.dim_value for d in o.type.tensor_type.shape.dim) for o in outputs}
    return {name: shape if all(shape) else None for name, shape in sizes.items()}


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
        nearest = "" if path.suffix else suggest(str(model), BUILT_IN)
        cure = nearest or f"; give an ONNX file, or {' or '.join(BUILT_IN)}"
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
    del graph.value_info[:]  # it may be for other shapes
    return shapes
