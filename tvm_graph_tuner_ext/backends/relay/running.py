"""Running an exported model, by the graph executor or the VM."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.contrib.graph_executor import GraphModule
from tvm.runtime import profiler_vm, vm

from ...core.files import PathLike
from ..backend import Call

Inputs = Mapping[str, np.ndarray]


def load_model(path: PathLike, inputs: Inputs) -> tuple[Callable[[], Any], list[np.ndarray]]:
    library = tvm.runtime.load_module(str(path))
    if _is_vm(library):
        machine = vm.VirtualMachine(library, tvm.cpu())
        machine.set_input("main", *inputs.values())
        return machine.run, _arrays(machine.run())
    executor = _executor(library, library["default"](tvm.cpu()), inputs)
    executor.run()
    return executor.run, [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def start_model(
    library: Any, inputs: Inputs, device: Any
) -> tuple[Callable[[], float], list[np.ndarray]]:
    """`Toolchain.start_model`. Only tensors cross RPC, so results are fetched one by one."""
    try:
        create = library["default"]
    except AttributeError:  # a remote module does not tell its type
        machine = vm.VirtualMachine(library, device)
        machine.invoke_stateful("main", *(tvm.nd.array(x, device) for x in inputs.values()))
        outputs = [output.numpy() for output in machine.get_outputs()]
        timer = partial(machine.module.time_evaluator, "invoke_stateful", device, number=1)
        return lambda: timer()("main").mean, outputs
    executor = _executor(library, create(device), inputs)
    executor.run()
    outputs = [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]
    return lambda: executor.module.time_evaluator("run", device, number=1)().mean, outputs


def load_tracer(path: PathLike, inputs: Inputs) -> Callable[[], list[Call]]:
    library = tvm.runtime.load_module(str(path))
    if _is_vm(library):
        machine = profiler_vm.VirtualMachineProfiler(vm.Executable(library), tvm.cpu())
        return lambda: _calls(machine.profile(*inputs.values()))
    executor = _executor(library, library["debug_create"]("default", tvm.cpu()), inputs)
    return lambda: _calls(executor.module["profile"]([]))


def _is_vm(library: Any) -> bool:
    return any(module.type_key == "VMExecutable" for module in [library, *library.imported_modules])


def _executor(library: Any, module: Any, inputs: Inputs) -> GraphModule:
    """By name, an input called p0 would be taken for the weight that TVM calls so."""
    executor, graph = GraphModule(module), json.loads(library["get_graph_json"]())
    names = [graph["nodes"][node]["name"] for node in graph["arg_nodes"]]
    for name, array in inputs.items():
        if name in names:  # the compiler drops an unused input
            executor.get_input(names.index(name)).copyfrom(array)
    return executor


def _arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, tvm.nd.NDArray):
        return [result.numpy()]
    return [array for item in result for array in _arrays(item)]


def _calls(report: Any) -> list[Call]:
    calls = []
    for row in json.loads(report.json())["calls"]:
        name = re.sub(r"^(tvmgen_default|vm_mod)_fused_(graph_tuner_)?", "", row["Name"]["string"])
        if not name.startswith("VM::"):
            shapes = re.findall(r"\[[0-9, ]*\]", row["Argument Shapes"]["string"])
            seconds = row["Duration (us)"]["microseconds"] * 1e-6
            calls.append(Call(name, list(map(json.loads, shapes)), seconds))
    return calls
