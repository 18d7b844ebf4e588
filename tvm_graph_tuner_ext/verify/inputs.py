"""The inputs that a user gives for a check."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import arguments
from ..core.errors import TunerError, one_line, suggest
from ..graph.graph import Type
from ..graph.layouts import Shape
from ..graph.sizes import at
from ..onnx.files import inputs_of
from .sizes import point_of

Arrays = dict[str, Any]  # an input that is no tensor has None
Ranges = Mapping[str, tuple[int, int]]

_SAVE = "write it with numpy.savez(FILE, NAME=array, ...)"


def read_inputs(given: Any) -> Arrays | None:
    """`inputs=` as arrays by name."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        given = _read_file(given)
    arrays = arguments.by_name("inputs", given, "arrays by name, in a dict or an .npz file")
    for name, array in arrays.items():
        arguments.instance(f"inputs[{name!r}]", array, np.ndarray | np.generic, "a NumPy array")
    return {n: np.array(x, x.dtype.newbyteorder("="), order="C") for n, x in arrays.items()}


def _read_file(path: Any) -> Arrays:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except OSError as error:
        cause = error.strerror or one_line(error)
        raise TunerError(f"cannot read the inputs {path} ({cause}); {_SAVE}") from error
    except Exception as error:  # zipfile's, zlib's and numpy's own types
        raise TunerError(
            f"the inputs {path} are not an .npz file of plain arrays ({one_line(error)}); {_SAVE}"
        ) from error


def shapes_of(arrays: Arrays, proto: Any) -> dict[str, Shape]:
    """The shapes that the arrays give to the inputs of an ONNX model."""
    shapes = {}
    types = {name: type_.tensor_type for name, type_ in inputs_of(proto, arrays).items()}
    _check_names(arrays, types)
    for name, type_ in types.items():
        shape = arrays[name].shape
        dims = type_.shape.dim
        if not type_.HasField("shape"):
            shapes[name] = shape
        elif len(dims) != len(shape):
            raise TunerError(f"inputs[{name!r}] has shape {shape}; give {len(dims)} axes")
        else:
            shapes[name] = tuple(d.dim_value if d.dim_value > 0 else n for d, n in zip(dims, shape))
    return shapes


def checked(arrays: Arrays, types: Mapping[str, Type], ranges: Ranges) -> Arrays:
    """The arrays in the model's order, if they suit it."""
    _check_names(arrays, {name: None for name, (_, dtype) in types.items() if dtype})
    shapes = {name: shape for name, (shape, _) in types.items()}
    types = at(types, point_of(shapes, {name: array.shape for name, array in arrays.items()}))
    for name, array in arrays.items():
        shape, dtype = types[name]
        if (array.shape, str(array.dtype)) != (shape, dtype):
            raise TunerError(
                f"inputs[{name!r}] is {array.dtype} {array.shape}; give {dtype} {shape}"
            )
        if name in ranges and array.size:
            least, greatest = ranges[name]
            if int(array.min()) < least or int(array.max()) > greatest:
                raise TunerError(
                    f"inputs[{name!r}] holds an index outside its table; give values from "
                    f"{least} to {greatest}"
                )
    return {name: arrays.get(name) for name in types}


def _check_names(arrays: Arrays, wanted: Mapping[str, Any]) -> None:
    missing = [name for name in wanted if name not in arrays]
    listing = ", ".join(wanted) or "none"
    for name in (name for name in arrays if name not in wanted):
        cure = suggest(name, missing) or f"; name the arrays as its inputs: {listing}"
        raise TunerError(f"inputs has {name!r}, which the model does not take{cure}")
    if missing:
        raise TunerError(f"inputs lacks {missing[0]!r}; give an array for each of {listing}")
