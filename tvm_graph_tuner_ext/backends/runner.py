"""What serving needs from a TVM. The modules relay.serving and relax.serving provide it."""

import ctypes
import math
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ..core.layouts import Shape
from .toolchain import load_runtime

InputTypes = Mapping[str, tuple[Shape, np.dtype]]  # in the order of the library's arguments


class Runner(NamedTuple):
    """One executor or VM, which must serve one call at a time."""

    inputs: list[np.ndarray]  # the memory that it reads, to be filled before a run
    run: Callable[[], Any]  # TVM's own function
    outputs: Callable[[Any], list[np.ndarray]]  # copies of them, given what `run` returned


def new_runner(library: Any, types: InputTypes) -> Runner:
    """Raises ValueError, or an error of TVM's, if the library is no model with these inputs."""
    serving = import_module(f"{__package__}.{load_runtime().name}.serving")
    return serving.new_runner(library, types)


def view(tensor: Any, address: int | None, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A tensor's memory as an array, which is read and written with no call into TVM."""
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 0)
    memory.owner = tensor
    return np.ndarray(shape, dtype, memory)
