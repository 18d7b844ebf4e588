"""Running a tuned model: `gt.load(folder)(name=array, ...)`."""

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
from ..backends.runner import Runner, load_runtime
from ..backends.thread_pool import run_on
from ..backends.toolchain import has_compiler
from ..core import arguments
from ..core.errors import TunerError, WrongTVM, one_line, suggest, warn
from ..core.files import PathLike
from ..core.hardware import this_machine, this_processor, usable_cores
from ..core.publishing import locked
from ..graph.layouts import Shape
from .plan import Plan

_ARRAY = np.ndarray
# An input's name, its memory in a runner, that memory's type, and the range if it holds indices.
_Slot = tuple[str, Any, Shape, np.dtype, tuple[int, int] | None]
_TUNE_AGAIN = "copy the whole folder that tune wrote, or tune again"


class Model:
    """A tuned model, from `load`. Any number of threads may call it at once."""

    def __init__(self, plan: Plan, library: Any, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self.inputs = {name: _tensor_type(name, *type_) for name, type_ in plan.inputs.items()}
        self._library, self._outputs = library, plan.outputs
        self._idle = [self._new_runner()]

    def _new_runner(self) -> tuple[Runner, list[_Slot]]:
        runner = load_runtime().new_runner(self._library, self.inputs)
        ranges = self.plan.index_ranges
        pairs = zip(self.inputs, runner.inputs)
        return runner, [
            (n, x, x.shape, x.dtype, ranges.get(n) if x.size else None) for n, x in pairs
        ]

    def __call__(
        self, inputs: Mapping[str, np.ndarray] | None = None, /, **named: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The outputs by name, as new arrays. Give inputs in a dict, as keywords, or both."""
        # A model empties the caches, so every step here costs microseconds.
        if inputs is not None:
            named = inputs if type(inputs) is dict and not named else _merged(inputs, named)
        try:
            taken = self._idle.pop()  # atomic, so no two calls share one
        except IndexError:
            taken = self._new_runner()
        runner, slots = taken
        try:
            if len(named) != len(slots):
                raise self._wrong_names(named)
            for name, memory, shape, dtype, limits in slots:
                array = named.get(name)
                if type(array) is not _ARRAY or array.dtype is not dtype or array.shape != shape:
                    self._check(named, name, memory)
                memory[...] = array
                if limits:  # the copy is checked, as the caller's array may change under us
                    _check_indices(name, memory, *limits)
        except TunerError:
            self._idle.append(taken)
            raise
        try:
            outputs = runner.outputs(run_on(self.threads, runner.run))
        except Exception as error:  # the runner is dropped: a VM that stopped midway is unsound
            raise TunerError(
                f"the model failed ({one_line(error)}); check the inputs' values, and that "
                "model.so and plan.json are from one run of tune"
            ) from error
        self._idle.append(taken)
        if len(outputs) != len(self._outputs):
            self._number_outputs(len(outputs))
        if len(outputs) == 1:
            return {self._outputs[0]: outputs[0]}
        return dict(zip(self._outputs, outputs))

    def _number_outputs(self, count: int) -> None:
        """A VM tells how many there are only by running."""
        if named := len(self.plan.outputs):
            raise TunerError(f"model.so has {count} outputs and plan.json {named}; {_TUNE_AGAIN}")
        self._outputs = tuple(f"output_{i}" for i in range(count))

    def _check(self, arrays: Mapping[str, Any], name: str, memory: np.ndarray) -> None:
        if name not in arrays:
            raise self._wrong_names(arrays)
        if not isinstance(array := arrays[name], np.ndarray | np.generic):
            raise arguments.wrong(f"input {name!r}", array, f"a NumPy array of {_type(memory)}")
        if array.shape != memory.shape or array.dtype != memory.dtype:
            raise TunerError(f"input {name!r} is {_type(array)}; give {_type(memory)}")

    def _wrong_names(self, given: Mapping[str, Any]) -> TunerError:
        wanted = ", ".join(map(repr, self.inputs)) or "no inputs"
        missing = [name for name in self.inputs if name not in given]
        for name in given:
            if name not in self.inputs:
                cure = suggest(str(name), missing) or f"; give {wanted}"
                return TunerError(f"the model has no input {name!r}{cure}")
        return TunerError(f"input {missing[0]!r} is missing; give {wanted}")

    def __repr__(self) -> str:
        inputs = (f"{name}: {dtype} {shape}" for name, (shape, dtype) in self.inputs.items())
        return f"<Model({', '.join(inputs)}), threads={self.threads}>"


def load(folder: PathLike, *, threads: int | None = None) -> Model:
    """The model in a folder that `tune` wrote.

    Args:
        folder: It holds model.so and plan.json. Later changes to them do not reach the model.
        threads: Those that one call runs on. None is as many as it was tuned for.
    """
    folder = arguments.path("folder", folder)
    threads = None if threads is None else arguments.count("threads", threads)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            with locked(folder, shared=True):
                plan = _runnable_plan(folder)
                # The loader answers a path that it has seen with the old library, and a mapped
                # file that is overwritten crashes its process. A private copy is safe from both.
                copy = Path(shutil.copyfile(folder / "model.so", Path(scratch, "model.so")))
            if not _is_whole(copy):
                raise TunerError(f"{folder / 'model.so'} is not a whole library; {_TUNE_AGAIN}")
            library = _library(copy, folder)
            _release_pages(copy)
    except OSError as error:
        raise TunerError(
            f"cannot load {error.filename or folder}: {error.strerror}; give a folder that tune "
            "wrote, and leave room for a copy of model.so in TMPDIR"
        ) from error
    threads = threads or _tuned_threads(plan)
    try:
        return Model(plan, library, threads)
    except TunerError:
        raise
    except Exception as error:
        raise TunerError(
            f"{folder / 'model.so'} is not the model of its plan.json ({one_line(error)}); "
            f"{_TUNE_AGAIN}"
        ) from error


def _runnable_plan(folder: Path) -> Plan:
    for name in ("plan.json", "model.so"):
        if not (folder / name).is_file():
            raise TunerError(f"{folder} has no {name}; give a whole folder that tune wrote")
    plan = Plan.load(folder / "plan.json")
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
    return plan


def _is_whole(library: Path) -> bool:
    """Loading a truncated ELF file kills the process. Its last part is the table of sections."""
    with open(library, "rb") as file:
        header = file.read(64)
    if not header.startswith(b"\x7fELF\x02\x01"):  # the loader judges any other kind of file
        return len(header) == 64
    start, size, count = struct.unpack("<40xQ10xHH2x", header.ljust(64, b"\xff"))
    return start + size * count <= library.stat().st_size


def _library(copy: Path, folder: Path) -> Any:
    try:
        return load_runtime().load_module(str(copy))
    except Exception as error:
        raise TunerError(
            f"TVM cannot load {folder / 'model.so'} ({one_line(error)}); tune again here, "
            "or set TMPDIR to a folder that allows running code"
        ) from error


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


def _tuned_threads(plan: Plan) -> int:
    tuned, cores = plan.cpu.threads, usable_cores()
    if tuned > cores:  # TVM's threads spin, so extra ones only get in each other's way
        warn(f"the model was tuned for {tuned} threads and runs on the {cores} available here")
    return min(tuned, cores)


def _tensor_type(name: str, shape: Shape | None, dtype: str) -> tuple[Shape, np.dtype]:
    if shape is None:
        raise TunerError(f"input {name!r} is not a tensor; run this model.so with TVM's own VM")
    return shape, np.dtype(dtype)


def _merged(inputs: Any, named: dict[str, Any]) -> dict[str, Any]:
    arguments.instance("the argument", inputs, Mapping, "arrays by name, in a dict or as keywords")
    for name in named:
        if name in inputs:
            raise TunerError(f"input {name!r} is given twice; give it once")
    return {**inputs, **named}


def _check_indices(name: str, indices: np.ndarray, least: int, greatest: int) -> None:
    for index in (int(indices.min()), int(indices.max())):
        if not least <= index <= greatest:
            raise TunerError(
                f"input {name!r} holds the index {index}, which is outside its table; "
                f"give values from {least} to {greatest}"
            )


def _type(array: Any) -> str:
    return f"{array.dtype} {array.shape}"
