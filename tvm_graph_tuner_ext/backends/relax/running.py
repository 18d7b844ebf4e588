"""Running an exported model in the VM."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...core.files import PathLike
from ...runtime.model import TimedCall
from .serving import arrays_of, load_module, nested

Inputs = Mapping[str, np.ndarray]


def start_library(path: PathLike, inputs: Inputs) -> tuple[Callable[[], Any], list[np.ndarray]]:
    main = relax.VirtualMachine(load_module(str(path)), tvm.cpu())["main"]
    args = _arguments(inputs)
    return lambda: main(*args), arrays_of(main(*args))


def start_model(
    library: Any, inputs: Inputs, device: Any
) -> tuple[Callable[[], float], list[np.ndarray]]:
    """`Toolchain.start_model`. Only tensors cross RPC, so results are fetched one by one."""
    machine = relax.VirtualMachine(library, device)
    machine.set_input("main", *_arguments(inputs, device))
    machine.invoke_stateful("main")
    outputs = arrays_of(machine.get_outputs("main"))
    return lambda: machine.time_evaluator("invoke_stateful", device, number=1)("main").mean, outputs


def load_tracer(path: PathLike, inputs: Inputs) -> Callable[[], list[TimedCall]]:
    machine = relax.VirtualMachine(load_module(str(path)), tvm.cpu())
    args = _arguments(inputs)
    calls: list[TimedCall] = []
    started = 0.0

    def watch(_: Any, name: str, before: bool, __: Any, *operands: Any) -> int:
        nonlocal started
        seconds = time.perf_counter() - started
        if not before and not name.startswith("vm.builtin"):
            shapes = [list(map(int, x.shape)) for x in operands if hasattr(x, "shape")]
            calls.append(TimedCall(str(name), shapes, seconds))
        started = time.perf_counter()
        return 0  # let the call run

    def trace() -> list[TimedCall]:
        calls.clear()
        machine["main"](*args)
        return list(calls)

    machine.set_instrument(watch)
    return trace


def _arguments(inputs: Inputs, device: Any = None) -> list[Any]:
    return nested(
        (name, None if array is None else tvm.runtime.tensor(array, device or tvm.cpu()))
        for name, array in inputs.items()
    )
