"""A `Runner` of an exported model, by the graph executor or the VM."""

import json
from typing import Any

import numpy as np
import tvm
from tvm.runtime import vm

from ..runner import InputTypes, Runner, view


def new_runner(library: Any, types: InputTypes) -> Runner:
    if any(module.type_key == "VMExecutable" for module in [library, *library.imported_modules]):
        return _vm_runner(library, types)
    return _graph_runner(library, types)


def _graph_runner(library: Any, types: InputTypes) -> Runner:
    executor, names = library["default"](tvm.cpu()), _input_names(library)
    if len(names) == len(types):
        names = list(types)
    # The compiler drops an unused input, which then gets memory that nothing reads.
    inputs = {name: np.empty(*type_) for name, type_ in types.items()}
    for i, name in enumerate(names):
        inputs[name] = array = _view(executor["get_input"](i))
        if (array.shape, array.dtype) != types.get(name):
            raise ValueError(f"its input {i} is {array.dtype} {array.shape}")
    outputs = [_view(executor["get_output"](i)) for i in range(executor["get_num_outputs"]())]
    execute = executor["run"]

    def run() -> list[np.ndarray]:
        execute()
        return [output.copy() for output in outputs]

    return Runner(list(inputs.values()), run)


def _input_names(library: Any) -> list[str]:
    """The arguments before the weights. A look-up by name would take an input p0 for a weight."""
    graph = json.loads(library["get_graph_json"]())
    count = len(graph["arg_nodes"]) - len(library["get_graph_params"]())
    return [graph["nodes"][node]["name"] for node in graph["arg_nodes"][:count]]


def _vm_runner(library: Any, types: InputTypes) -> Runner:
    machine = vm.VirtualMachine(library, tvm.cpu()).module
    tensors = [tvm.nd.empty(shape, str(dtype)) for shape, dtype in types.values()]
    machine["set_input"]("main", *tensors)  # it keeps them, and copies nothing
    invoke = machine["invoke"]
    return Runner(list(map(_view, tensors)), lambda: _arrays(invoke("main")))


def _arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, tvm.nd.NDArray):
        return [_view(result).copy()]
    return [array for item in result for array in _arrays(item)]


def _view(tensor: Any) -> np.ndarray:
    fields = tensor.handle.contents
    shape = tuple(fields.shape[: fields.ndim]) if fields.ndim else ()
    address = (fields.data or 0) + fields.byte_offset
    return view(tensor, address, shape, np.dtype(str(fields.dtype)))
