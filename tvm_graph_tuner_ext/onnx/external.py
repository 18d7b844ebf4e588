"""Weights that lie in files beside the model."""

import math
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..core.errors import TunerError
from ..core.files import PathLike

_LARGE_TENSOR = 1 << 16  # bytes
# By the start of their names, the types whose size numpy does not tell.
_BITS = {"BFLOAT16": 16, "FLOAT8": 8, "FLOAT4": 4, "INT4": 4, "UINT4": 4, "INT2": 2, "UINT2": 2}


def resolve(tensors: Iterable[Any], model: PathLike) -> str:
    """Give each external tensor its length, and a location without links. Returns their folder.

    As in ONNX Runtime, a file must be in the model's folder, or in the folder that a link to the
    model leads to, as in Hugging Face's cache. So a model cannot name just any file of its user's.
    """
    folder = Path(model).absolute().parent
    homes = folder.resolve(), Path(model).resolve().parent
    root = Path(os.path.commonpath(homes))
    for tensor in tensors:
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        entries = _entries(tensor)
        location = entries.get("location", "")
        file = (folder / location).resolve()
        if not any(map(file.is_relative_to, homes)):
            raise TunerError(
                f"the weight {tensor.name!r} of {model} lies in {location!r}, which leads out of "
                "the model's folder; put that file beside the model"
            )
        entries["location"] = str(file.relative_to(root))
        if "length" not in entries and tensor.data_type in TensorProto.DataType.values():
            entries["length"] = str(_byte_count(tensor))
        del tensor.external_data[:]
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=value)
    return str(root)


def left_in_file(proto: Any, model: PathLike, folder: str) -> Any:
    """The model with its large weights as external data, which is where they lie in its own file.

    Reading and checking copy a model several times, and those then copy no weights.
    """
    path = Path(model).resolve()
    location = str(path.relative_to(folder))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        end = 0
        for tensor in proto.graph.initializer:
            data = tensor.raw_data
            if len(data) < _LARGE_TENSOR or (start := memory.find(data, end)) < 0:
                continue
            end = start + len(data)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            del tensor.external_data[:]
            for key, value in dict(location=location, offset=start, length=len(data)).items():
                tensor.external_data.add(key=key, value=str(value))
    return type(proto).FromString(proto.SerializeToString())  # protobuf frees only whole messages


def file_of(tensor: Any, folder: str) -> Path | None:
    is_external = tensor.data_location == TensorProto.EXTERNAL
    return Path(folder, _entries(tensor)["location"]) if is_external else None


def inline(tensor: Any, folder: str) -> None:
    """Read a resolved tensor's bytes into it."""
    if (path := file_of(tensor, folder)) is None:
        return
    entries = _entries(tensor)
    length = int(entries["length"])
    with open(path, "rb") as file:
        file.seek(int(entries.get("offset", 0)))
        data = file.read(length)
    if len(data) < length:
        raise OSError(f"{path} is cut short")
    tensor.raw_data = data
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def array_of(tensor: Any, folder: str) -> np.ndarray:
    if file_of(tensor, folder) is None:
        return numpy_helper.to_array(tensor)
    whole = TensorProto()
    whole.CopyFrom(tensor)
    inline(whole, folder)
    return numpy_helper.to_array(whole)


def _entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _byte_count(tensor: Any) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    known = [bits for start, bits in _BITS.items() if name.startswith(start)]
    bits = known[0] if known else 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)
