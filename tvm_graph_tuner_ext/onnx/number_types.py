"""ONNX's number types as the Graph's.

Short floats are computed in float32, as ONNX Runtime does on a CPU, and rounded only where the
model casts. Integers of under eight bits are held in a byte.
"""

import re
from typing import Any

import numpy as np
from onnx import TensorProto

from ..graph.builder import Tensor
from .draft import Draft, Unsupported
from .external import array_of

# Those that a library can take and give.
PLAIN = {"bool", "float16", "float32", "float64"}
PLAIN |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def type_name(code: int) -> str:
    if code not in TensorProto.DataType.values():
        raise Unsupported(f"its type is number {code}", "upgrade onnx to one that knows it")
    name = TensorProto.DataType.Name(code).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def carried_as(name: str) -> str:
    """The type of a library's input or output that has this type in the file."""
    return name if name in PLAIN else held_as(name)


def numpy_type(name: str) -> Any:
    if name in PLAIN:
        return np.dtype(name)
    import ml_dtypes

    suffix = "fn" if "4e2" in name else ""
    return getattr(ml_dtypes, re.sub(r"(float[48])e", r"\1_e", name) + suffix)


def held_as(name: str) -> str:
    if name in PLAIN and name != "float16":
        return name
    if "float" in name:
        return "float32"
    if "int" in name:
        return "uint8" if name.startswith("u") else "int8"
    raise Unsupported(f"its type is {name}", "keep such tensors outside the model")


def integer_range(name: str) -> tuple[int, int]:
    bits = int(name.lstrip("uint"))
    return (0, 2**bits - 1) if name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def constant_of(draft: Draft, proto: Any, folder: str) -> Tensor:
    """`folder` holds the model's external data."""
    name = type_name(proto.data_type)
    held = held_as(name)
    if 0 in proto.dims:
        return draft.constant(np.zeros(proto.dims, held)).declaring(name)
    array = array_of(proto, folder)
    draft.graph.has_halves |= name == "float16"
    if name not in PLAIN and array.dtype.fields:  # onnx 1.18 gives these as their bits
        array = array.view(numpy_type(name) if "float" in name else held)
    return draft.constant(array.astype(held, copy=False)).declaring(name)


def sparse_constant_of(draft: Draft, proto: Any, folder: str) -> Tensor:
    values = constant_of(draft, proto.values, folder)
    shape = tuple(proto.dims)
    places = array_of(proto.indices, folder)
    array = np.zeros(shape, values.dtype)
    array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, shape)] = values.array
    return draft.constant(array).declaring(values.declared)


def cast(x: Tensor, name: str) -> Tensor:
    if name == "float16":
        x = x.astype("float16").astype("float32")
    elif name == "bfloat16":
        x = _to_bfloat16(x.astype("float32"))
    elif name in PLAIN:
        x = x.astype(name)
    else:
        raise Unsupported(f"it casts to {name}", "export the model with types that numpy has")
    return x.declaring(name)


def _to_bfloat16(x: Tensor) -> Tensor:
    """Round to 8 significant bits. Float64 holds every step exactly."""
    wide = x.astype("float64")
    size = abs(wide).clip(2.0**-126, float(np.finfo("float32").max))
    # An exponent that is one off only moves a power of two, which rounds to itself anyway.
    exponent = (size.apply("log") * (1 / np.log(2))).apply("floor")
    step = wide.like(2).apply("power", exponent - 7)
    return ((wide / step).apply("round_even") * step).astype("float32")
