"""A `Runner` of an exported model, by the VM.

It goes through `tvm_ffi` alone, since importing `tvm` takes 150 MB that a server has no use for.
"""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi import get_global_func

from ..runner import FIELD, InputTypes, Runner, view
from ..toolchain import import_tvm

__all__ = ["get_global_func"]

_CPU = tvm_ffi.device("cpu")
_POOLED = 2


def _load_libraries() -> str:
    """Gives TVM's version. Only a wheel's libraries lie where we can find them."""
    if "tvm" not in sys.modules and (spec := find_spec("tvm")) and spec.origin:
        with suppress(metadata.PackageNotFoundError, OSError):
            folder = Path(spec.origin).with_name("lib")
            found = metadata.version("apache-tvm")
            ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
            ctypes.CDLL(str(folder / "libtvm_runtime_extra.so"))  # it has the sorts
            return found
    return import_tvm().__version__


version = _load_libraries()


def load_module(path: str) -> Any:
    return tvm_ffi.load_module(path, keep_module_alive=False)  # or it would never be freed


def parameter_names(library: Any) -> list[str]:
    machine = _machine(library)
    count = machine["get_function_arity"]("main")
    return [machine["get_function_param_name"]("main", i) for i in range(count)]


def new_runner(library: Any, types: InputTypes) -> Runner:
    return _runner(_machine(library), types)


def _runner(machine: Any, types: InputTypes) -> Runner:
    empty = get_global_func("runtime.TVMTensorAllocWithScope")
    tensors = [
        empty(tvm_ffi.Shape(s), tvm_ffi.dtype(str(t)), _CPU, None) for s, t in types.values()
    ]
    main = machine["main"]
    arguments = nested(zip(types, tensors))
    if (count := machine["get_function_arity"]("main")) != len(arguments):
        raise ValueError(f"it takes {count} inputs, not {len(arguments)}")
    inputs = [view(t, t.data_ptr(), *type_) for t, type_ in zip(tensors, types.values())]
    return Runner(inputs, partial(main, *arguments), arrays_of, partial(_runner, machine))


def _machine(library: Any) -> Any:
    def started() -> Any:
        machine = library["vm_load_executable"]()
        machine["vm_initialization"](_CPU.dlpack_device_type(), _CPU.index, _POOLED)
        return machine

    try:
        return started()
    except RuntimeError:
        import_tvm()  # a few ops, such as unique, are written in its Python
        return started()


def nested(inputs: Iterable[tuple[str, Any]]) -> list[Any]:
    """Main's arguments: the inputs, with those that are named as fields back in their tuples."""
    arguments: list[Any] = []
    for name, tensor in inputs:
        fields = list(map(int, name.rstrip("'").split(FIELD)[1:]))
        holder = arguments
        for depth in range(len(fields)):
            if not any(fields[depth:]):  # the first leaf of a tuple
                holder.append([])
            holder = holder[-1]
        holder.append(tensor)
    return arguments


def arrays_of(result: Any) -> list[np.ndarray]:
    """Copies of the tensors, numbers and shapes that the VM returned."""
    if isinstance(result, tvm_ffi.Tensor):
        try:  # the quick way knows only local memory and NumPy's types
            return [np.from_dlpack(result).copy()]
        except (BufferError, RuntimeError):
            return [import_tvm().runtime.Tensor.numpy(result)]
    if isinstance(result, int | float):
        return [np.array(result)]
    if isinstance(result, tvm_ffi.Shape):
        return [np.array(result, "int64")]
    items = result if isinstance(result, Sequence) and not isinstance(result, str) else ()
    return [array for item in items for array in arrays_of(item)]
