"""Serving on TVM's executor: a model that a Program cannot express, or a folder of plan 1 or 2."""

import ctypes
import mmap
import shutil
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import require_ir
from ..backends.runner import Runner, in_argument_order, load_runtime
from ..backends.thread_pool import run_on
from ..backends.toolchain import has_compiler
from ..core.errors import TunerError, WrongTVM, one_line
from ..core.hardware import this_machine, this_processor, usable_cores
from ..graph.graph import Type
from ..graph.layouts import Shape
from ..graph.sizes import named_sizes, usual
from ..runtime.model import COPY_AGAIN, Inputs, Library
from .plan import Plan


class ExecutorModel:
    """It is called as the loader's Model is. Each call under way has an executor of its own."""

    def __init__(self, library: Library, threads: int | None, plan: Plan) -> None:
        _require_runnable(plan, library.path.parent)
        self.plan = plan
        self.tuned_threads = plan.cpu.threads
        # TVM's threads spin, so extra ones only get in each other's way.
        self.threads = threads or min(self.tuned_threads, usable_cores())
        self._outputs = plan.outputs
        self._module = _load_module(library.path)
        try:
            types = _input_types(library, self._module, plan)
            self._usual = {name: _tensor_type(name, *type_) for name, type_ in usual(types).items()}
            self.inputs = {
                name: (tuple(named_sizes(types[name][0] or ())), dtype)
                for name, (_, dtype) in self._usual.items()
            }
            self._idle = [self._new_runner()]
        except TunerError:
            raise
        except Exception as error:
            raise TunerError(
                f"{library.path} is not the model of its plan.json ({one_line(error)}); "
                f"{COPY_AGAIN}"
            ) from error
        self._inputs = Inputs(self.inputs, TunerError)

    def _new_runner(self) -> Runner:
        return load_runtime().new_runner(self._module, self._usual)

    def __call__(
        self, inputs: Mapping[str, np.ndarray] | None = None, /, **named: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The outputs by name, as new arrays. Give inputs in a dict, as keywords, or both."""
        arrays = self._inputs.in_order(inputs, named)
        try:
            runner = self._idle.pop()  # atomic, so no two calls share one
        except IndexError:
            runner = self._new_runner()
        if runner.resized and any(a.shape != b.shape for a, b in zip(arrays, runner.inputs)):
            runner = runner.resized({n: (x.shape, x.dtype) for n, x in zip(self.inputs, arrays)})
        try:
            for name, memory, array in zip(self.inputs, runner.inputs, arrays):
                memory[...] = array
                # The copy is checked, as the caller's array may change under us.
                if memory.size and (limits := self.plan.index_ranges.get(name)):
                    _check_indices(name, memory, *limits)
        except TunerError:
            self._idle.append(runner)
            raise
        try:
            outputs = runner.outputs(run_on(self.threads, runner.run))
        except Exception as error:  # the runner is dropped: a VM that stopped midway is unsound
            raise TunerError(
                f"the model failed ({one_line(error)}); check the inputs' sizes and values, and "
                "that model.so and plan.json are from one run of tune"
            ) from error
        self._idle.append(runner)
        if len(outputs) != len(self._outputs):
            self._number_outputs(len(outputs))
        return dict(zip(self._outputs, outputs))

    def _number_outputs(self, count: int) -> None:
        """A VM tells how many there are only by running."""
        if named := len(self.plan.outputs):
            raise TunerError(f"model.so has {count} outputs and plan.json {named}; {COPY_AGAIN}")
        self._outputs = tuple(f"output_{i}" for i in range(count))

    def __repr__(self) -> str:
        inputs = (f"{name}: {dtype} {shape}" for name, (shape, dtype) in self.inputs.items())
        return f"<Model({', '.join(inputs)}) on TVM's executor, threads={self.threads}>"


def _require_runnable(plan: Plan, folder: Path) -> None:
    require_ir(plan)
    if plan.tvm_version not in ("", version := load_runtime().version):
        raise WrongTVM(
            f"{folder} was built by TVM {plan.tvm_version}, and this is {version}; "
            "install that one, or tune again here"
        )
    target: object
    # Only LLVM knows what a target implies, so for a process without it the plan lists that.
    if has_compiler() or not (plan.instructions and this_processor().flags):
        runs_here = (target := plan.target_here()).native
    else:
        target = " ".join(plan.instructions)
        runs_here = {this_machine().arch, *this_processor().flags}.issuperset(plan.instructions)
    if not runs_here:
        raise TunerError(
            f"{folder} was built for {target}, which has instructions that this CPU "
            f"({this_machine()}) lacks; tune again for this CPU"
        )


def _input_types(library: Library, module: Any, plan: Plan) -> dict[str, Type]:
    """The inputs in the library's order. That of plan.json is lost when a tool sorts its keys."""
    if library.description:
        names = [tensor["name"] for tensor in library.description["inputs"]]
    else:
        names = in_argument_order(module, list(plan.inputs))
    return {name: plan.inputs[name] for name in names}


def _load_module(path: Path) -> Any:
    """The loader answers a path that it has seen with the old library, and a mapped file that is
    overwritten crashes its process. A private copy is safe from both."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copyfile(path, Path(scratch, "model.so")))
        if not _is_whole(copy):
            raise TunerError(f"{path} is not a whole library; {COPY_AGAIN}")
        try:
            module = load_runtime().load_module(str(copy))
        except Exception as error:
            raise TunerError(
                f"TVM cannot load {path} ({one_line(error)}); tune again here, "
                "or set TMPDIR to a folder that allows running code"
            ) from error
        _release_pages(copy)
    return module


def _is_whole(library: Path) -> bool:
    """Loading a truncated ELF file kills the process. Its last part is the table of sections."""
    with open(library, "rb") as file:
        header = file.read(64)
    if not header.startswith(b"\x7fELF\x02\x01"):  # the loader judges any other kind of file
        return len(header) == 64
    start, size, count = struct.unpack("<40xQ10xHH2x", header.ljust(64, b"\xff"))
    return start + size * count <= library.stat().st_size


def _release_pages(library: Path) -> None:
    """TVM has copied the weights out of the file, so its pages need not count as ours."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text().splitlines() if maps.exists() else ():
        span, rights, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        # A small read-only part may hold relocations, which the file does not.
        if (rights, name) == ("r--p", str(library.resolve())) and end - start > 1 << 20:
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)


def _tensor_type(name: str, shape: Shape | None, dtype: str) -> tuple[Shape, np.dtype]:
    if shape is None:
        raise TunerError(f"input {name!r} is not a tensor; run this model.so with TVM's own VM")
    return shape, np.dtype(dtype)


def _check_indices(name: str, indices: np.ndarray, least: int, greatest: int) -> None:
    for index in (int(indices.min()), int(indices.max())):
        if not least <= index <= greatest:
            raise TunerError(
                f"input {name!r} holds the index {index}, which is outside its table; "
                f"it takes values from {least} to {greatest}"
            )
