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

from ...codegen.compiler import OUTPUT_SIZES, WHOLE_MODEL
from ...core.files import PathLike
from ...runtime.model import TimedCall
from .serving import arrays_of, is_vm, load_module

Inputs = Mapping[str, np.ndarray]  # in the order of the library's arguments


def start_library(path: PathLike, inputs: Inputs) -> tuple[Callable[[], Any], list[np.ndarray]]:
    library = load_module(str(path))
    if is_vm(library):
        machine = vm.VirtualMachine(library, tvm.cpu())
        machine.set_input("main", *inputs.values())
        return machine.run, arrays_of(machine.run())
    executor = _executor(library["default"](tvm.cpu()), inputs)
    return executor.run, _outputs(executor)


def start_model(
    library: Any, inputs: Inputs, device: Any, open_program: Any = None
) -> tuple[Callable[[], float], list[np.ndarray]]:
    """`Toolchain.start_model`. Only tensors cross RPC, so results are fetched one by one."""
    if open_program is not None:  # no executor takes open sizes, so the Program is called itself
        return _start_program(library, inputs, device, open_program)
    try:
        create = library["default"]
    except AttributeError:  # a remote module does not tell its type
        machine = vm.VirtualMachine(library, device)
        machine.invoke_stateful("main", *(tvm.nd.array(x, device) for x in inputs.values()))
        outputs = [output.numpy() for output in machine.get_outputs()]
        timer = partial(machine.module.time_evaluator, "invoke_stateful", device, number=1)
        return lambda: timer()("main").mean, outputs
    executor = _executor(create(device), inputs)
    timer = partial(executor.module.time_evaluator, "run", device, number=1)
    return lambda: timer()().mean, _outputs(executor)


def _start_program(
    library: Any, inputs: Inputs, device: Any, description: Any
) -> tuple[Callable[[], float], list[np.ndarray]]:
    outputs = description["outputs"]
    is_late = description.get("has_late_outputs")
    tensors = [tvm.nd.array(x, device) for x in inputs.values()]
    axes = tvm.nd.empty([sum(len(output["shape"]) for output in outputs)], "int64", device)
    library[OUTPUT_SIZES](*tensors, axes)
    sizes = iter(axes.numpy().tolist())
    results = [tvm.nd.empty([next(sizes) for _ in x["shape"]], x["type"], device) for x in outputs]
    library[WHOLE_MODEL](*tensors, *results)
    # Where the data decide the outputs' sizes, the first function does the work.
    name, last = (OUTPUT_SIZES, [axes]) if is_late else (WHOLE_MODEL, results)
    clock = library.time_evaluator(name, device, number=1)
    return lambda: clock(*tensors, *last).mean, [result.numpy() for result in results]


def load_tracer(path: PathLike, inputs: Inputs) -> Callable[[], list[TimedCall]]:
    library = load_module(str(path))
    if is_vm(library):
        machine = profiler_vm.VirtualMachineProfiler(vm.Executable(library), tvm.cpu())
        return lambda: _calls(machine.profile(*inputs.values()))
    executor = _executor(library["debug_create"]("default", tvm.cpu()), inputs)
    return lambda: _calls(executor.module["profile"]([]))


def _executor(module: Any, inputs: Inputs) -> GraphModule:
    executor = GraphModule(module)
    for i, array in enumerate(inputs.values()):
        executor.get_input(i).copyfrom(array)
    return executor


def _outputs(executor: GraphModule) -> list[np.ndarray]:
    executor.run()
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def _calls(report: Any) -> list[TimedCall]:
    calls = []
    for row in json.loads(report.json())["calls"]:
        name = re.sub(r"^(tvmgen_default|vm_mod)_fused_", "", row["Name"]["string"])
        if not name.startswith("VM::"):
            shapes = re.findall(r"\[[0-9, ]*\]", row["Argument Shapes"]["string"])
            seconds = row["Duration (us)"]["microseconds"] * 1e-6
            calls.append(TimedCall(name, list(map(json.loads, shapes)), seconds))
    return calls
