"""A `Runner` of an exported model, by the graph executor or the VM."""

import json
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.runtime import vm

from ..runner import InputTypes, Runner, view

version = tvm.__version__
load_module = tvm.runtime.load_module
get_global_func = tvm.get_global_func


def new_runner(library: Any, types: InputTypes) -> Runner:
    return (_vm_runner if is_vm(library) else _graph_runner)(library, types)


def parameter_names(library: Any) -> list[str]:
    if is_vm(library):
        count = library["get_function_arity"]("main")
        return [library["get_function_param_name"]("main", i) for i in range(count)]
    graph = json.loads(library["get_graph_json"]())
    return [graph["nodes"][node]["name"] for node in graph["arg_nodes"]]


def is_vm(library: Any) -> bool:
    return any(module.type_key == "VMExecutable" for module in [library, *library.imported_modules])


def _graph_runner(library: Any, types: InputTypes) -> Runner:
    executor = library["remove_params"]()["default"](tvm.cpu())
    graph = json.loads(library["get_graph_json"]())
    weights = library["get_graph_params"]()
    # Inputs come before the weights. By name, an input p0 would be taken for TVM's weight p0.
    count = len(graph["arg_nodes"]) - len(weights)
    # Executors share the library's weights, but for those that reach no kernel as they are.
    views = [node for node in graph["nodes"] if node.get("attrs", {}).get("func_name") == "__nop"]
    passed_on = {entry[0] for entry in graph["heads"] + [n["inputs"][0] for n in views]}
    for i, node in list(enumerate(graph["arg_nodes"]))[count:]:
        setter = "set_input" if node in passed_on else "set_input_zero_copy"
        executor[setter](i, weights[graph["nodes"][node]["name"]])
    inputs = [_view(executor["get_input"](i)) for i in range(count)]
    if [(x.shape, x.dtype) for x in inputs] != list(types.values()):
        raise ValueError(f"it takes {', '.join(f'{x.dtype} {x.shape}' for x in inputs)}")
    outputs = [_view(executor["get_output"](i)) for i in range(executor["get_num_outputs"]())]
    copies = [output.copy for output in outputs]
    return Runner(inputs, executor["run"], lambda _: [copy() for copy in copies])


def _vm_runner(library: Any, types: InputTypes) -> Runner:
    machine = vm.VirtualMachine(library, tvm.cpu()).module
    tensors = [tvm.nd.empty(shape, str(dtype)) for shape, dtype in types.values()]
    machine["set_input"]("main", *tensors)  # it keeps them, and copies nothing
    return Runner(list(map(_view, tensors)), partial(machine["invoke"], "main"), arrays_of)


def arrays_of(result: Any) -> list[np.ndarray]:
    """Copies of the tensors that the VM returned."""
    if isinstance(result, tvm.nd.NDArray):
        return [_view(result).copy()]
    return [array for item in result for array in arrays_of(item)]


def _view(tensor: Any) -> np.ndarray:
    fields = tensor.handle.contents
    shape = tuple(fields.shape[: fields.ndim]) if fields.ndim else ()
    address = (fields.data or 0) + fields.byte_offset
    return view(tensor, address, shape, np.dtype(str(fields.dtype)))
