"""The job of timing kernels inside a running Program, where they take turns with its own.

A rival runs just before the call that it would replace, on the same memory and threads. It finds
the caches as that call would. The call then overwrites what it wrote, so it may read a weight in
the wrong packing, or a tensor in another layout, and the rest of the run is still right.
"""

import ctypes
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import load_backend
from ..backends.libraries import TracedModel
from ..codegen.linking import HOOKS
from ..codegen.memory import ALIGNMENT
from ..codegen.objects import link_kernels, linker_name, write_kernel
from ..graph.epilogues import Task
from ..graph.layouts import Shape
from ..graph.workloads import Weighted
from ..kernels.arguments import packing_of, signature, trial_kernel
from ..kernels.spec import Config, Kernel
from ..runtime.model import Library, ModelError
from .device import ThisMachine
from .jobs import Job, Site, Stage
from .models import read_inputs, write_inputs

_COMPILE_SECONDS = 120
_HUNG_SECONDS = 600
_MOST_CALLS = 3  # of one kernel, in which its rivals are timed
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 25
_WANTED_SECONDS = 1.25
_HOPELESS = 1.2  # times the call's own; such a rival sits out the later rounds


class CallTime(NamedTuple):
    each: float  # seconds of one call
    total: float  # of all its calls in one run


class RivalTimes(NamedTuple):
    own: dict[Kernel, CallTime]  # of the Program's kernels that ran
    ratios: dict[Kernel, float]  # each rival's time over that of the kernel that it stood in for
    failures: dict[Kernel, str]  # of the rivals that did not compile


class RunningProgram:
    """A library on this machine, and the sets of inputs that it is timed on."""

    def __init__(
        self, device: ThisMachine, library: Path, inputs: Sequence[Mapping[str, Any]]
    ) -> None:
        self._device = device
        self._library = library
        self._symbols = set((Library(library).description or {}).get("symbols", ()))
        self._folder = Path(tempfile.mkdtemp(dir=library.parent))
        self._names = list(inputs[0])
        self._inputs = [str(self._folder / f"{i}.npz") for i in range(len(inputs))]
        for path, arrays in zip(self._inputs, inputs):
            write_inputs(path, arrays)

    def calls(self, kernel: Kernel) -> bool:
        """Whether the kernel is a function of its own in the Program."""
        return linker_name(load_backend(), [kernel], self._device.info) in self._symbols

    def race(self, rivals: Mapping[Kernel, Sequence[Config]], deadline: float) -> RivalTimes:
        """Time some of its kernels, and the rivals of each. Raises TrialFailed.

        A rival that is not compiled by the `deadline` is left out.
        """
        wanted = [Kernel(own.task, config) for own, row in rivals.items() for config in row]
        stages: dict[Hashable, Stage] = {
            (self._folder, kernel): Stage(
                _compile,
                (kernel.task.to_json(), kernel.config.to_json(), str(self._folder)),
                _COMPILE_SECONDS,
            )
            for kernel in wanted
        }
        errors = self._device.build(stages, deadline)
        unbuilt = {k: errors[self._folder, k] for k in wanted if (self._folder, k) in errors}
        built = {
            own: [config for config in row if Kernel(own.task, config) not in unbuilt]
            for own, row in rivals.items()
        }
        is_late = time.monotonic() >= deadline
        failures = {k: str(e) for k, e in unbuilt.items() if not (e.timed_out and is_late)}
        times = RivalTimes({}, {}, failures)
        for (own, row), result in zip(built.items(), self._run(built, deadline)):
            if result:
                each, total, ratios = result
                times.own[own] = CallTime(each, total)
                times.ratios.update({Kernel(own.task, c): x for c, x in zip(row, ratios)})
        return times

    def _run(self, rivals: Mapping[Kernel, Sequence[Config]], deadline: float) -> Any:
        rows = [
            (task.to_json(), [config.to_json() for config in (own, *others)])
            for (task, own), others in rivals.items()
        ]
        seconds = deadline - time.monotonic()
        arguments = str(self._library), self._names, self._inputs, rows, str(self._folder), seconds
        return self._device.result_of(Job("rivals", Stage(_race, arguments, _HUNG_SECONDS)))


# The rest runs in a worker.


class _RivalEntry(ctypes.Structure):
    """`struct rival` of runtime/steps.c."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("count", ctypes.c_int),
        ("operands", ctypes.POINTER(ctypes.c_int)),
        ("own", ctypes.POINTER(ctypes.c_void_p)),
        ("seconds", ctypes.c_double),
        ("calls", ctypes.c_int64),
    )


class _Rival:
    """One kernel in the place of some calls, with its ratio to them in each round so far."""

    def __init__(self, site: Site, code: Any, own: Kernel, config: Config, calls: list[int]):
        kernel = trial_kernel(Kernel(own.task, config))
        function = code[linker_name(load_backend(), [kernel], site.info)]
        types = load_backend().trial_signature(kernel, site.info)
        operands = _shared_operands(own, kernel, types)
        self.ratios: list[float] = []
        self.entries = {}
        self._arrays = []
        for call in calls:  # each has its own arrays, as each layer has its own weight
            arrays = [_aligned_ones(*type_) if i < 0 else None for i, type_ in zip(operands, types)]
            addresses = [None if x is None else x.ctypes.data for x in arrays]
            self._arrays += arrays
            self.entries[call] = _RivalEntry(
                ctypes.cast(function, ctypes.c_void_p),
                len(types),
                (ctypes.c_int * len(types))(*operands),
                (ctypes.c_void_p * len(types))(*addresses),
            )

    @property
    def ratio(self) -> float:
        """The median, but a lead counts only by as much as it passes its standard error."""
        low, median, high = np.percentile(self.ratios, [25, 50, 75])
        error = (high - low) / math.sqrt(len(self.ratios))
        return float(max(median, min(median + error, 1.0)))

    @property
    def is_hopeless(self) -> bool:
        return len(self.ratios) > 1 and min(self.ratios) > _HOPELESS


def _aligned_ones(shape: Shape, dtype: str) -> np.ndarray:
    """They begin at a cache line, as a Program's weights do."""
    size = math.prod(shape)
    array = np.ones(size + ALIGNMENT, dtype)
    return array[-array.ctypes.data % ALIGNMENT // array.itemsize :][:size]


def _shared_operands(own: Kernel, rival: Kernel, types: Sequence[Any]) -> list[int]:
    """For each of the rival's arguments, the call's operand that can serve as it, or -1."""
    theirs = [(math.prod(shape), dtype) for shape, dtype in signature(own)]
    places = [*range(len(types) - 1), len(theirs) - 1]
    found = [
        place if theirs[place : place + 1] == [(math.prod(shape), dtype)] else -1
        for place, (shape, dtype) in zip(places, types)
    ]
    workload = own.task.workload
    if isinstance(workload, Weighted) and workload.is_narrow:
        # Codes that are read as scales may be subnormal, and those are slow.
        is_same = packing_of(workload, own.config) == packing_of(workload, rival.config)
        found[1] = found[1] if is_same else -1
    return found


class _Host(TracedModel):
    """A Program that lets rivals run in it."""

    def lend_threads(self, code: ctypes.CDLL) -> None:
        for name, address in zip(HOOKS, self._set_rivals(None)):
            with suppress(ValueError):  # no kernel needs this one
                ctypes.c_void_p.in_dll(code, name).value = address

    def _set_rivals(self, table: Any) -> Any:
        hooks = (ctypes.c_void_p * len(HOOKS))()
        self._code.model_python_rivals(self._instance, table, hooks)
        return hooks

    def run_with(self, rivals: Sequence[_Rival], inputs: Sequence[Any]) -> tuple[Any, Any]:
        """Run each set of inputs. Gives the calls' own seconds, and their rivals' entries."""
        table = (_RivalEntry * len(self.symbols))()
        for rival in rivals:
            for call, entry in rival.entries.items():
                table[call] = entry
        self._set_rivals(table)
        seconds = sum(self.timed(arrays)[1:] for arrays in inputs)
        self._set_rivals(None)
        return seconds, table


def _compile(site: Site, task: dict[str, Any], config: dict[str, Any], folder: str) -> None:
    kernel = trial_kernel(Kernel(Task.from_json(task), Config.from_json(config)))
    write_kernel(load_backend(), kernel, site.info, Path(folder))


def _race(
    site: Site,
    library: str,
    names: list[str],
    files: list[str],
    rows: list[Any],
    folder: str,
    seconds: float,
) -> list[tuple[float, float, list[float]] | None]:
    """For each row its `CallTime` and its rivals' ratios, or None if no run gets to it."""
    deadline = time.monotonic() + seconds
    host = _Host(Library(Path(library)))
    inputs = _taken(host, [read_inputs(file, names) for file in files])
    kernels = [
        [Kernel(Task.from_json(task), Config.from_json(c)) for c in row] for task, row in rows
    ]
    code = _loaded(site, [kernel for row in kernels for kernel in row[1:]], Path(folder))
    if code:
        host.lend_threads(code)

    _, counts = host.run_with([], inputs)
    reached = defaultdict(list)
    for call, symbol in enumerate(host.symbols):
        if counts[call].calls:
            reached[symbol].append(call)
    calls = [reached[linker_name(load_backend(), row[:1], site.info)] for row in kernels]
    rivals = [
        [_Rival(site, code, own, other.config, _some(places)) for other in others if places]
        for (own, *others), places in zip(kernels, calls)
    ]
    rounds = _rounds(host, rivals, inputs, deadline)

    results: list[tuple[float, float, list[float]] | None] = []
    for places, row in zip(calls, rivals):
        total = float(np.median(rounds[:, places].sum(axis=1)))
        count = sum(counts[call].calls for call in places)
        ratios = [rival.ratio for rival in row]
        results.append((total / count, total / len(inputs), ratios) if places else None)
    return results


def _taken(host: _Host, sets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The model must take the first set. The others are made up, and it may refuse those."""
    host.timed(sets[0])
    taken = sets[:1]
    for inputs in sets[1:]:
        with suppress(ModelError):
            host.timed(inputs)
            taken.append(inputs)
    return taken


def _loaded(site: Site, kernels: Sequence[Kernel], folder: Path) -> ctypes.CDLL | None:
    symbols = [write_kernel(load_backend(), trial_kernel(k), site.info, folder) for k in kernels]
    return ctypes.CDLL(str(link_kernels(symbols, site.info, folder))) if symbols else None


def _some(calls: list[int]) -> list[int]:
    return calls[:: math.ceil(len(calls) / _MOST_CALLS)]


def _rounds(
    host: _Host, rivals: Sequence[Sequence[_Rival]], inputs: Sequence[Any], deadline: float
) -> np.ndarray:
    """The calls' own seconds in each round.

    A round is one run with no rival, and then one for each turn. In a turn every kernel that has
    one left gets a rival.
    """
    enough = time.monotonic() + _WANTED_SECONDS * (1 if any(rivals) else 0.25)
    rounds: list[np.ndarray] = []
    while len(rounds) < _MOST_ROUNDS:
        own, _ = host.run_with([], inputs)
        rounds.append(own)
        hopeful = [[rival for rival in row if not rival.is_hopeless] for row in rivals]
        for turn in range(max(map(len, hopeful), default=0)):
            entrants = [row[turn] for row in hopeful if turn < len(row)]
            _, table = host.run_with(entrants, inputs)
            for rival in entrants:
                seconds = sum(table[call].seconds for call in rival.entries)
                rival.ratios.append(seconds / own[list(rival.entries)].sum())
        now = time.monotonic()
        if now >= deadline or (now >= enough and len(rounds) >= _FEWEST_ROUNDS):
            break
    return np.array(rounds)
