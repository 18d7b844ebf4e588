"""What serving needs from a TVM. The modules relay.serving and relax.serving provide it."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from ..graph.layouts import Shape
from .toolchain import import_tvm, required_ir

FIELD = ", field "  # in the name of an input that is part of a tuple
InputTypes = Mapping[str, tuple[Shape, np.dtype]]  # in the order of the library's arguments


class Runner(NamedTuple):
    """One executor or VM, which must serve one call at a time."""

    inputs: list[np.ndarray]  # the memory that it reads, to be filled before a run
    run: Callable[[], Any]  # TVM's own function
    outputs: Callable[[Any], list[np.ndarray]]  # copies of them, given what `run` returned
    resized: Callable[[InputTypes], "Runner"] | None = None  # the same VM, for other open sizes


class Runtime(Protocol):
    version: str  # of TVM

    def load_module(self, path: str) -> Any: ...

    def get_global_func(self, name: str) -> Any: ...

    def parameter_names(self, library: Any) -> list[str]:
        """The library's names for its arguments. Those of any weights come last."""

    def new_runner(self, library: Any, types: InputTypes) -> Runner:
        """Raises ValueError, or an error of TVM's, if the library is no model with these inputs."""


@cache
def load_runtime() -> Runtime:
    if (ir := required_ir()) == "relay":
        import_tvm()
    return cast(Runtime, import_module(f"{__package__}.{ir}.serving"))


def in_argument_order(library: Any, names: Sequence[str]) -> list[str]:
    """A plan's inputs, in the order of the library's arguments. Raises ValueError."""
    parameters = load_runtime().parameter_names(library)[: len(names)]

    def position(name: str) -> tuple[int, ...]:
        """A name that was taken has gained a prime."""
        if name in parameters:
            return (parameters.index(name),)
        base, *fields = name.rstrip("'").split(FIELD)
        places = [i for i, parameter in enumerate(parameters) if parameter == base]
        primes = len(name) - len(name.rstrip("'"))
        if primes >= len(places):
            raise ValueError(f"it takes {', '.join(parameters)}")
        return places[primes], *map(int, fields)

    return sorted(names, key=position)


def view(tensor: Any, address: int | None, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A tensor's memory as an array, which is read and written with no call into TVM."""
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 0)
    memory.owner = tensor
    return np.ndarray(shape, dtype, memory)
