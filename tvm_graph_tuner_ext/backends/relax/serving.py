"""A `Runner` of an exported model, by the VM."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from ..runner import InputTypes, Runner, view

FIELD = ", field "  # in the name of an input that is part of a tuple
_TENSOR, _shared = tvm.runtime.Tensor, np.from_dlpack  # with cold caches, each look-up counts


def new_runner(library: Any, types: InputTypes) -> Runner:
    machine = VirtualMachine(library, tvm.cpu())
    tensors = [tvm.runtime.empty(shape, str(dtype)) for shape, dtype in types.values()]
    main, arguments = machine["main"], nested(zip(types, tensors))
    if (count := machine["get_function_arity"]("main")) != len(arguments):
        raise ValueError(f"it takes {count} inputs, not {len(arguments)}")
    inputs = [view(t, t.data_ptr(), *type_) for t, type_ in zip(tensors, types.values())]
    return Runner(inputs, partial(main, *arguments), arrays_of)


def nested(inputs: Iterable[tuple[str, Any]]) -> list[Any]:
    """Main's arguments: the inputs, with those that are named as fields back in their tuples."""
    arguments: list[Any] = []
    for name, tensor in inputs:
        fields, holder = list(map(int, name.rstrip("'").split(FIELD)[1:])), arguments
        for depth in range(len(fields)):
            if not any(fields[depth:]):  # the first leaf of a tuple
                holder.append([])
            holder = holder[-1]
        holder.append(tensor)
    return arguments


def arrays_of(result: Any) -> list[np.ndarray]:
    """Copies of the tensors, numbers and shapes that the VM returned."""
    if isinstance(result, _TENSOR):
        try:  # the quick way knows only local memory and NumPy's types
            return [_shared(result).copy()]
        except (BufferError, RuntimeError):
            return [result.numpy()]
    if isinstance(result, int | float):
        return [np.array(result)]
    if isinstance(result, tvm.runtime.ShapeTuple):
        return [np.array(result, "int64")]
    items = result if isinstance(result, Sequence) and not isinstance(result, str) else ()
    return [array for item in items for array in arrays_of(item)]
