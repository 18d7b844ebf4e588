"""Written by tvm-graph-tuner: it runs the model.so beside it, and needs only NumPy.

    import model

    tuned = model.load()
    outputs = tuned(input_ids=array)

A library ends with its description in JSON, and then a footer with a checksum of the whole file.
"""

import ctypes
import difflib
import fcntl
import json
import mmap
import os
import platform
import struct
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT = "tvm-graph-tuner/library"
VERSION = 1
MAGIC = b"graph-tuner\n"
FOOTER = struct.Struct("<QI12s")  # the description's length, the CRC-32 of all before, and MAGIC
# The hidden folders from which new files replace the old ones: before the first moves, and after.
WRITTEN = ".tvm-graph-tuner-written"
MOVING = ".tvm-graph-tuner-moving"
COPY_AGAIN = "copy the whole folder that tune wrote, or tune again"

_WORTH_SHARING = 4 << 20  # bytes of weights; fewer are copied
_MOST_REMEMBERED = 4096  # shapes of inputs, each with those of its outputs
_MANY_ALIKE = 8
_FILE_HAS_CHANGED = -2
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer first
_ARRAY = np.ndarray

Shape = tuple[int | str, ...]  # an open size is its name, or its formula
TensorType = tuple[Shape, np.dtype]


class ModelError(ValueError):
    """A folder that cannot be loaded, or a call that the model cannot take."""


class TimedCall(NamedTuple):
    """One kernel of a running model."""

    name: str
    shapes: Sequence[Sequence[int | str]]  # of its arguments, the results last
    seconds: float


class Library:
    """An open model.so. If it has a `description`, it matches its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.file).atexit = False
        self.status = os.fstat(self.file)
        self.description: dict[str, Any] | None = None
        self.digest = ""
        if self.status.st_size < FOOTER.size:
            return
        self.memory = mmap.mmap(self.file, 0, access=mmap.ACCESS_READ)
        length, self._checksum, magic = FOOTER.unpack(self.memory[-FOOTER.size :])
        if magic != MAGIC:
            return
        if not self.is_whole():
            raise ModelError(f"{path} is damaged; {COPY_AGAIN}")
        self.description = description = json.loads(
            self.memory[-FOOTER.size - length : -FOOTER.size]
        )
        self.digest = f"{len(self.memory)}-{self._checksum:08x}"
        if description["version"] > VERSION:
            raise ModelError(
                f"{path} has library format version {description['version']}, and this loader "
                f"reads up to {VERSION}; upgrade tvm-graph-tuner-ext, or use its own model.py"
            )

    @property
    def needs_tvm(self) -> bool:
        """Whether it runs on TVM's executor, as one with no description does."""
        return self.description is None or bool(self.description["needs_tvm"])

    def is_whole(self) -> bool:
        """Whether the file is still what it was when it was written."""
        self.status = os.fstat(self.file)
        if self.status.st_size != len(self.memory):
            return False
        return bool(zlib.crc32(memoryview(self.memory)[: -FOOTER.size]) == self._checksum)


@contextmanager
def reading(folder: Path) -> Iterator[dict[str, Path]]:
    """A folder's files by name. They are of one run, even if another is at work or was killed."""
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # some network file systems lock no folders
            fcntl.flock(lock, fcntl.LOCK_SH)
        places = [folder / WRITTEN] if (folder / WRITTEN).is_dir() else [folder, folder / MOVING]
        yield {path.name: path for place in places if place.is_dir() for path in place.iterdir()}
    finally:
        os.close(lock)


def open_folder(folder: Path, files: Mapping[str, Path]) -> tuple[Library, Any]:
    """The library, and the content of the plan.json that goes with it, if there is one."""
    if "model.so" not in files:
        raise ModelError(f"{folder} has no model.so; give a whole folder that tune wrote")
    library = Library(files["model.so"])
    if "plan.json" not in files:
        return library, None
    try:
        plan = json.loads(files["plan.json"].read_bytes())
        digest = plan.get("library_digest", "")
    except (ValueError, AttributeError, RecursionError) as error:
        raise ModelError(f"{files['plan.json']} is corrupt ({error}); {COPY_AGAIN}") from None
    if digest and not library.description:
        raise ModelError(f"{library.path} is not a whole library; {COPY_AGAIN}")
    if digest != library.digest:
        raise ModelError(f"{library.path} is not the model of its plan.json; {COPY_AGAIN}")
    return library, plan


def tensor_types(tensors: Sequence[Mapping[str, Any]]) -> list[tuple[str, TensorType]]:
    """The names and the types of a description's inputs or outputs."""
    return [(x["name"], (tuple(x["shape"]), np.dtype(x["type"]))) for x in tensors]


def _is_open(shape: Shape) -> bool:
    return any(isinstance(size, str) for size in shape)


class Inputs:
    """Turns a call's arguments into the model's inputs, or raises `error`."""

    def __init__(
        self, types: Mapping[str, TensorType], error: type[Exception], caches: Container[str] = ()
    ) -> None:
        """The `caches` are written to, so a copy of one would not do."""
        # The library itself checks the sizes of an input that has open ones.
        self._slots = [
            (name, shape, dtype, len(shape) if _is_open(shape) else None)
            for name, (shape, dtype) in types.items()
        ]
        self._names = list(types)
        self._error = error
        self._caches = caches

    def in_order(self, inputs: Any, named: Mapping[str, Any]) -> list[np.ndarray]:
        """The inputs in the model's order. One is a copy only if it was not row-major."""
        # A model empties the caches, so every step here costs microseconds.
        if inputs is not None:
            named = inputs if type(inputs) is dict and not named else self._merged(inputs, named)
        if len(named) != len(self._slots):
            raise self._wrong_names(named)
        arrays = []
        for name, shape, dtype, open_rank in self._slots:
            array = named.get(name)
            if not (
                type(array) is _ARRAY
                and array.dtype is dtype
                and (array.ndim == open_rank or array.shape == shape)
                and array.flags.carray
            ):
                array = self._unusual(named, name, shape, dtype)
            arrays.append(array)
        return arrays

    def _unusual(
        self, named: Mapping[str, Any], name: str, shape: Shape, dtype: np.dtype
    ) -> np.ndarray:
        if name not in named:
            raise self._wrong_names(named)
        array = named[name]
        if not isinstance(array, np.ndarray | np.generic):
            raise self._error(
                f"input {name!r} is a {type(array).__name__}; give a NumPy array of {dtype} {shape}"
            )
        fits = array.ndim == len(shape) and (_is_open(shape) or array.shape == shape)
        if not fits or array.dtype != dtype:
            raise self._error(
                f"input {name!r} is {array.dtype} {array.shape}; give {dtype} {shape}"
            )
        if name in self._caches and not (type(array) is _ARRAY and array.flags.carray):
            raise self._error(f"the cache {name!r} is not a writable array in row-major order")
        return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])

    def _merged(self, inputs: Any, named: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise self._error(
                f"the argument is a {type(inputs).__name__}; give arrays by name, in a dict or as "
                "keywords"
            )
        for name in named:
            if name in inputs:
                raise self._error(f"input {name!r} is given twice; give it once")
        return {**inputs, **named}

    def _wrong_names(self, given: Mapping[str, Any]) -> Exception:
        wanted = ", ".join(map(repr, self._names)) or "no inputs"
        missing = [name for name in self._names if name not in given]
        for name in given:
            if name not in self._names:
                nearest = difflib.get_close_matches(str(name), missing, n=1)
                cure = f"did you mean {nearest[0]!r}?" if nearest else f"give {wanted}"
                return self._error(f"the model has no input {name!r}; {cure}")
        return self._error(f"input {missing[0]!r} is missing; give {wanted}")


class Model:
    """A tuned model. Any number of threads may call it at once.

    Attributes:
        inputs: Each input's shape and dtype, by name. An open size stands in a shape as its name.
        outputs: The same for the outputs.
        caches: For each input that `in_place` updates, the output that it then is.
        threads: Those that one call runs on.
    """

    error: type[Exception] = ModelError  # what a call raises

    def __init__(
        self, library: Library, threads: int | None = None, seed: int | None = None
    ) -> None:
        description = _runnable(library)
        outputs = tensor_types(description["outputs"])
        self.inputs = dict(tensor_types(description["inputs"]))
        self.outputs = dict(outputs)
        self.tuned_threads: int = description["threads"]
        self._inputs = Inputs(self.inputs, self.error)
        self._output_names = [name for name, _ in outputs]
        self._output_types: list[Any] = [type_ for _, type_ in outputs]
        self._has_open_sizes = any(_is_open(shape) for shape, _ in self.inputs.values())
        self._known_calls: dict[tuple[Shape, ...], tuple[Any, list[TensorType]]] = {}
        self._has_late_outputs = description.get("has_late_outputs", False)
        caches: dict[int, int] = dict(description.get("caches", ()))
        names = list(self.inputs)
        self.caches = {names[old]: outputs[new][0] for new, old in caches.items()}
        self._cache_sources = [caches.get(number) for number in range(len(outputs))]
        self._inputs_in_place = Inputs(self.inputs, self.error, self.caches)
        commonest, count = Counter(self._output_types).most_common(1)[0]
        is_shared = count >= _MANY_ALIKE and _is_open(commonest[0])
        self._alike = [
            i for i, (_, type_) in enumerate(outputs) if is_shared and type_ == commonest
        ]
        self._calls = description["calls"]
        self._pack = struct.Struct(f"{len(self.inputs) + len(outputs)}P").pack
        with ExitStack() as undo:
            start, size = description["weights"]
            self._open(library, threads or 0, start, size, undo)
            # A shallow copy of the model shares `_inputs`, and so keeps the library open.
            # At exit a thread may still be in a call, and the system frees everything anyway.
            weakref.finalize(self._inputs, undo.pop_all().close).atexit = False
        if seed is not None and description.get("is_random"):
            self._code.model_seed(self._instance, ctypes.c_uint64(seed))

    def _open(self, library: Library, threads: int, start: int, size: int, undo: ExitStack) -> None:
        is_shared = size >= _WORTH_SHARING
        self._code = code = _load_code(library, start if is_shared else len(library.memory), undo)
        weights = np.frombuffer(library.memory, np.uint8).ctypes.data + start if is_shared else None
        self._instance = ctypes.c_void_p(code.model_python_open(threads, weights))
        if not self._instance:
            raise ModelError(self._last_error())
        undo.callback(code.model_destroy, self._instance)
        self.threads: int = code.model_threads(self._instance)
        self._run = code.model_python_run
        self._shared = library if is_shared else None
        self._watch()

    def __call__(
        self, inputs: Mapping[str, np.ndarray] | None = None, /, **named: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The outputs by name, as new arrays. Give inputs in a dict, as keywords, or both."""
        return dict(zip(self._output_names, self.in_order(inputs, named)))

    def in_order(
        self, inputs: Any, named: Mapping[str, np.ndarray], seconds: Any = None
    ) -> list[np.ndarray]:
        """Outputs as a list. `seconds` is a C array for the run's time, then each kernel's."""
        arrays = self._inputs.in_order(inputs, named)
        axes = None
        types = self._output_types
        if self._has_open_sizes or self._has_late_outputs:
            axes, types = self._sizes_of_call(arrays, seconds)
        outputs = self._allocate(types) if self._alike else [np.empty(*type_) for type_ in types]
        addresses = self._pack(*map(id, arrays), *map(id, outputs))
        while status := self._run(self._instance, addresses, _DATA_FIELD, seconds, axes):
            self._recover(status)
        return outputs

    def _allocate(self, types: list[Any]) -> list[np.ndarray]:
        """Many outputs of one shape, such as a decoder's caches, are parts of one array.

        The system takes smaller blocks back after each call, and is slow to map them again.
        """
        shape, dtype = types[self._alike[0]]
        parts = dict(zip(self._alike, np.empty((len(self._alike), *shape), dtype)))
        return [parts[i] if i in parts else np.empty(*type_) for i, type_ in enumerate(types)]

    def in_place(
        self, inputs: Mapping[str, np.ndarray] | None = None, /, **named: np.ndarray
    ) -> dict[str, np.ndarray]:
        """As a call, but each of the `caches` is updated where it lies, and is its own output."""
        if not self.caches:
            raise self.error("the model has no cache that it can update in place; call it instead")
        arrays = self._inputs_in_place.in_order(inputs, named)
        axes, types = self._sizes_of_call(arrays, None)
        outputs = []
        for source, (shape, dtype) in zip(self._cache_sources, types):
            array = np.empty(shape, dtype) if source is None else arrays[source]
            if array.shape != shape:
                name = list(self.inputs)[source or 0]
                raise self.error(f"the cache {name!r} is {array.shape}; give {shape} or more")
            outputs.append(array)
        if len(set(map(id, outputs))) < len(outputs):
            raise self.error("two caches are one array; give each its own")
        addresses = self._pack(*map(id, arrays), *map(id, outputs))
        while status := self._run(self._instance, addresses, _DATA_FIELD, None, axes):
            self._recover(status)
        return dict(zip(self._output_names, outputs))

    def _sizes_of_call(self, arrays: list[np.ndarray], seconds: Any) -> tuple[Any, list[Any]]:
        """The inputs' sizes as a C array, and the outputs' types. For late outputs, this runs."""
        shapes = tuple([array.shape for array in arrays])
        if known := self._known_calls.get(shapes):
            return known
        sizes = [size for shape in shapes for size in shape]
        axes = (ctypes.c_int64 * len(sizes))(*sizes)
        results = (ctypes.c_int64 * sum(len(shape) for shape, _ in self._output_types))()
        run = struct.pack(f"{len(arrays)}P", *map(id, arrays)), _DATA_FIELD, seconds
        while status := self._code.model_python_shapes(self._instance, axes, results, *run):
            self._recover(status)
        rest = iter(results)
        types = [(tuple(next(rest) for _ in shape), dtype) for shape, dtype in self._output_types]
        if len(self._known_calls) >= _MOST_REMEMBERED:
            self._known_calls.clear()
        if not self._has_late_outputs:
            self._known_calls[shapes] = axes, types
        return axes, types

    def trace(self, inputs: Mapping[str, np.ndarray]) -> list[TimedCall]:
        """Call the model, and time each kernel that runs."""
        seconds = (ctypes.c_double * (1 + len(self._calls)))(0, *[-1.0] * len(self._calls))
        self.in_order(inputs, {}, seconds)
        timed = zip(self._calls, seconds[1:])
        return [TimedCall(name, shapes, time) for (name, shapes), time in timed if time >= 0]

    def _recover(self, status: int) -> None:
        """Raises, unless the library's file was only touched."""
        if status != _FILE_HAS_CHANGED or not self._shared:
            raise self.error(self._last_error())
        if not self._shared.is_whole():
            raise self.error(
                f"{self._shared.path} was overwritten while its weights were in use; load it "
                "again, and replace such a file by renaming a new one over it"
            )
        self._watch()

    def _watch(self) -> None:
        if library := self._shared:
            stamp = library.status.st_size, library.status.st_mtime_ns
            self._code.model_python_watch(self._instance, library.file, *stamp)

    def _last_error(self) -> str:
        return str(self._code.model_last_error().decode(errors="replace"))

    def __repr__(self) -> str:
        inputs = (f"{name}: {dtype} {shape}" for name, (shape, dtype) in self.inputs.items())
        return f"<Model({', '.join(inputs)}), threads={self.threads}>"


def _runnable(library: Library) -> dict[str, Any]:
    description = library.description
    if description is None:
        raise ModelError(f"{library.path} is not a whole library; {COPY_AGAIN}")
    if description["needs_tvm"]:
        raise ModelError(
            f"{library.path} runs on TVM's executor, as {description['needs_tvm']}; "
            "load it with tvm_graph_tuner_ext.load"
        )
    if description["arch"] != platform.machine() and description["arch"] in ("x86_64", "aarch64"):
        raise ModelError(
            f"{library.path} has {description['arch']} instructions that this CPU "
            f"({platform.machine()}) lacks; tune again for this CPU"
        )
    return description


def _load_code(library: Library, length: int, undo: ExitStack) -> ctypes.CDLL:
    """Load a private copy of the file's first bytes.

    dlopen answers a path that it has seen with the old library, and code that is overwritten
    crashes its process. The copy stays open, so that no later one gets its name.
    """
    copy = os.memfd_create("model.so")
    undo.callback(os.close, copy)
    with open(copy, "wb", closefd=False) as file:
        file.write(memoryview(library.memory)[:length])
        file.truncate(len(library.memory))
    try:
        code = ctypes.CDLL(f"/proc/self/fd/{copy}")
    except OSError as error:
        raise ModelError(f"cannot load {library.path} ({error}); tune again here") from None
    undo.callback(ctypes.CDLL(None).dlclose, ctypes.c_void_p(code._handle))
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    wide = ctypes.c_int64
    code.model_python_open.argtypes = integer, pointer
    code.model_python_open.restype = pointer
    code.model_python_watch.argtypes = pointer, integer, wide, wide
    code.model_last_error.restype = ctypes.c_char_p
    return code


def lack_of_cores(tuned: int, threads: int) -> str:
    return f"the model was tuned for {tuned} threads and runs on the {threads} available here"


def check_seed(seed: Any) -> None:
    if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
        raise ModelError(f"seed is {seed!r}; give an integer from 0 to 2**64 - 1")


def load(
    folder: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    seed: int | None = None,
) -> Model:
    """The model in a folder that `tune` wrote, by default the one that holds this file.

    `threads` are those that one call runs on. None is as many as it was tuned for.
    With a `seed`, its random ops draw the same numbers after each load.
    """
    check_seed(seed)
    if threads is not None and (type(threads) is not int or not 0 < threads < 2**31):
        raise ModelError(f"threads is {threads!r}; give a positive integer")
    folder = Path(__file__).parent if folder is None else Path(folder)
    try:
        with reading(folder) as files:
            model = Model(open_folder(folder, files)[0], threads, seed)
    except OSError as error:
        raise ModelError(f"cannot load {error.filename or folder}: {error.strerror}") from error
    if threads is None and model.threads < model.tuned_threads:
        warnings.warn(lack_of_cores(model.tuned_threads, model.threads), stacklevel=2)
    return model
