"""ONNX files, and the shapes of their inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core import arguments
from ..core.errors import TunerError, one_line, suggest
from ..core.files import PathLike
from ..graph.graph import TooManyOperators
from ..graph.layouts import Shape
from ..graph.sizes import Symbol, is_open
from .size import check_file_size

BUILT_IN = ("resnet-18", "mobilenet-v2")
GivenShape = tuple[int | None, ...]  # None leaves a size open
_LARGE_FILE = 256 << 20  # bytes
_FIRST_WITH_DEFAULTS = 4  # before this IR version, every weight was listed as an input too
_NO_NAMES = "none", "null", "unk", "unknown", "dynamic"  # what exporters call any open size


def is_built_in(model: PathLike) -> bool:
    return str(model) in BUILT_IN and not Path(model).is_file()


class OnnxFile(NamedTuple):
    proto: Any  # its external data is not read
    folder: str  # where that lies


def load_onnx(model: PathLike) -> Any:
    """The model, with its external data in it."""
    proto, folder = open_onnx(model)
    from .external import inline  # it needs the onnx package

    for tensor in tensors_within(proto):
        inline(tensor, folder)
    return proto


def open_onnx(model: PathLike) -> OnnxFile:
    path = arguments.path("model", model)
    try:
        import onnx
    except ImportError as error:
        raise TunerError(
            "reading ONNX needs the onnx package; run pip install 'onnx<1.19'"
        ) from error
    if is_built_in(model):
        from .networks import NETWORKS

        return OnnxFile(NETWORKS[str(model)](), "")
    if not path.is_file():
        nearest = "" if path.suffix else suggest(str(model), BUILT_IN)
        cure = nearest or f"; give an ONNX file, or {' or '.join(BUILT_IN)}"
        raise TunerError(f"no such model file: {model}{cure}")
    try:
        check_file_size(path)
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except TooManyOperators:
        raise
    except Exception as error:  # OSError, or protobuf's and onnx's own types
        raise TunerError(
            f"cannot read {model} as ONNX ({one_line(error)}); export or copy it again"
        ) from error
    if not proto.graph.output:
        raise TunerError(f"{model} holds no ONNX graph; export or copy it again")
    from .external import left_in_file, resolve

    folder = resolve(tensors_within(proto), path)
    if path.stat().st_size >= _LARGE_FILE:
        proto = left_in_file(proto, path, folder)
    return OnnxFile(proto, folder)


def tensors_within(proto: Any) -> Iterator[Any]:
    """Every weight and constant of a model."""
    from .functions import nodes_within  # it needs the onnx package

    graphs = [proto.graph]
    sparse = []
    for holder in (proto.graph, *proto.functions):
        for attribute in (a for node in nodes_within(holder) for a in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                graphs.append(attribute.g)
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
    for graph in graphs:
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def inputs_of(proto: Any, named: Collection[str] = ()) -> dict[str, Any]:
    """The type of each input. One that has a default value is a weight, unless it is `named`."""
    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    if proto.ir_version >= _FIRST_WITH_DEFAULTS:
        weights -= set(named)
    return {value.name: value.type for value in graph.input if value.name not in weights}


def input_shapes_of(
    proto: Any, given: Mapping[str, GivenShape] | None, left_open: Collection[str] = ()
) -> dict[str, Shape]:
    """The shape of each input: the one `given`, or else the file's, with symbols for open sizes.

    The sizes that are named in `left_open` stay so, whatever is given for them.
    """
    given = arguments.by_name("input_shapes", given, "a dict from input names to shapes")
    inputs = inputs_of(proto, given)
    for name in given.keys() - inputs.keys():
        raise TunerError(f"the model has no input {name!r}; its inputs are {', '.join(inputs)}")
    for name in (name for name, type_ in inputs.items() if not type_.HasField("tensor_type")):
        raise TunerError(f"the input {name!r} is no tensor; export the model with tensors alone")
    types = {name: type_.tensor_type for name, type_ in inputs.items()}
    chosen = {name: _given_shape(name, sizes, types[name]) for name, sizes in given.items()}
    # A size that has a name is the same in every input, unless those given say otherwise.
    seen = defaultdict(set)
    for name, shape in chosen.items():
        for dim, size in zip(types[name].shape.dim, shape):
            seen[dim.dim_param].add(size)
    named = {name: size for name, (size, *others) in seen.items() if _is_name(name) and not others}
    shapes = {}
    for name, type_ in types.items():
        dims = type_.shape.dim
        if name not in chosen and not type_.HasField("shape"):
            raise TunerError(
                f"the input {name!r} has no rank; give its shape, as in --input-shape "
                f"{name}=1,3,?,?, or give --inputs"
            )
        own = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else named.get(d.dim_param)
            for d in dims
        ]
        sizes = []
        for axis, size in enumerate(chosen.get(name, own)):
            word = dims[axis].dim_param if dims else ""
            symbol = Symbol(word if _is_name(word) else f"{name}.axis{axis}")
            sizes.append(symbol.size if size is None or symbol.name in left_open else size)
        shapes[name] = tuple(sizes)
    return shapes


def _is_name(text: str) -> bool:
    """Marks such as "?" and "-1" say only that a size is open."""
    return any(map(str.isalpha, text)) and text.lower() not in _NO_NAMES


def _given_shape(name: str, given: Any, type_: Any) -> GivenShape:
    label = f"input_shapes[{name!r}]"
    sizes = arguments.items(label, given, "a shape, such as (1, 3, 224, 224)")
    shape = tuple(
        n if n is None or n == 0 or is_open(n) else arguments.count(f"a size in {label}", n)
        for n in sizes
    )
    if type_.HasField("shape") and len(shape) != (rank := len(type_.shape.dim)):
        raise TunerError(f"the input {name!r} has {rank} axes; give that many sizes")
    return shape
