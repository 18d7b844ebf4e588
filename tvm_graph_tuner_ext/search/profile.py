"""The benchmarking job on this machine, and what its three ways share."""

import tempfile
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import astuple
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.toolchain import TargetInfo, find_compiler, load_toolchain
from ..core.hardware import Machine, this_machine, usable_cores
from ..core.layouts import PLAIN, Transform
from ..core.samples import PLAIN_SCHEDULE, Setup, Trial
from ..devices.timing import REPEAT_MS, check_and_time, describe_gpu, time_function
from ..devices.transforms import trial_seconds
from ..devices.worker import TrialFailed, Worker
from .journal import Journal
from .sampling import sample_transforms

_BATCH = 12  # kernels in one library, which halves the time to compile each
_MOST_COMPILERS = 4
_COMPILE_SECONDS = 120
_TURNS = 4
_METHOD = f"best of {_TURNS} separate means over {REPEAT_MS} ms or more of runs, caches warm"

# On a GPU, a copy of one number times a launch, and one too large for any cache the memory.
LAUNCH = Trial(Transform((1, 1, 1, 1), PLAIN, PLAIN))
COPY = Trial(Transform((1, 64, 1024, 512), PLAIN, PLAIN))


def trials(info: TargetInfo) -> Iterator[Trial]:
    if info.kind == "cuda":
        yield from (LAUNCH, COPY)
    for index, transform in enumerate(sample_transforms()):
        yield Trial(transform)
        if info.kind == "cuda" and index % 4 == 0:
            yield Trial(transform, PLAIN_SCHEDULE)


def setup_of(device: Machine, info: TargetInfo, threads: int, method: str) -> Setup:
    toolchain = load_toolchain()
    versions = toolchain.name, toolchain.version, toolchain.transform_version
    return Setup(device, str(info), info.lanes, threads, *versions, method)


def profile_here(
    journal: Journal, info: TargetInfo, threads: int, wanted: Iterator[Trial] | None = None
) -> None:
    """Measure the `wanted` trials, by default the usual sample.

    In turns, several processes compile a batch each, and then one times with the rest idle.
    A neighbour on a shared core slows a kernel by half for a second or so. So a batch is timed in
    several turns, not several times in a row.
    """
    find_compiler(info)
    on_gpu = info.kind == "cuda"
    device = describe_gpu(load_toolchain().device(info)) if on_gpu else this_machine()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(ThreadPoolExecutor())
        workers = [Worker(threads) for _ in range(min(usable_cores(), _MOST_COMPILERS))]
        for worker in workers:
            stack.enter_context(worker)
        timer = workers[0]
        timer.start()
        journal.begin(setup_of(device, info, threads, _METHOD), wanted or trials(info))
        turns: deque[list[_Compiled]] = deque(maxlen=_TURNS - 1)
        while True:
            batches = [list(islice(iter(journal.take, None), _BATCH)) for _ in workers]
            if not any(batches) and not any(turns):
                break
            compile_batch = partial(_compile_batch, journal, info, scratch)
            jobs = [pool.submit(compile_batch, *pair) for pair in zip(workers, batches)]
            try:
                fresh = [kernel for job in jobs for kernel in job.result()]
            except BaseException:
                for worker in workers:
                    worker.interrupt()
                wait(jobs)
                raise
            fresh = [kernel for kernel in fresh if _time(journal, timer, info, kernel, check=True)]
            for kernel in chain(*turns):
                _time(journal, timer, info, kernel, check=False)
            turns.append(fresh)


class _Compiled(NamedTuple):
    trial: Trial
    library: str
    name: str


def _compile_batch(
    journal: Journal, info: TargetInfo, scratch: Path, worker: Worker, batch: list[Trial]
) -> list[_Compiled]:
    if not batch:
        return []
    library = str(scratch / f"{uuid.uuid4().hex}.so")
    rows = {f"k{index}": trial.to_json() for index, trial in enumerate(batch)}
    try:
        worker.call(f"{__name__}:_compile", rows, astuple(info), library, timeout=_COMPILE_SECONDS)
    except TrialFailed as error:
        if worker.interrupted:
            return []
        if len(batch) == 1:
            journal.fail(batch[0], str(error))
            return []
        return [
            k for trial in batch for k in _compile_batch(journal, info, scratch, worker, [trial])
        ]
    return [_Compiled(trial, library, name) for name, trial in zip(rows, batch)]


def _time(
    journal: Journal, worker: Worker, info: TargetInfo, kernel: _Compiled, check: bool
) -> bool:
    trial, library, name = kernel
    call = f"{__name__}:_run", library, name, trial.to_json(), astuple(info), check
    try:
        repeats = worker.call(*call, timeout=trial_seconds(trial.transform))
    except TrialFailed as error:
        journal.fail(trial, str(error))
        return False
    journal.record(trial, repeats)
    return True


# The rest runs in a worker.


def _compile(rows: dict[str, list[Any]], target: list[Any], library: str) -> None:
    toolchain, info = load_toolchain(), TargetInfo(*target)
    batch = {name: Trial.from_json(row) for name, row in rows.items()}
    toolchain.export(toolchain.compile_trials(batch, info), library, info)


@lru_cache(maxsize=_TURNS * _MOST_COMPILERS)
def _load(library: str) -> Any:
    return load_toolchain().load_module(library)


def _run(library: str, name: str, row: list[Any], target: list[Any], check: bool) -> list[float]:
    toolchain, t = load_toolchain(), Trial.from_json(row).transform
    module, device = _load(library), toolchain.device(TargetInfo(*target))
    if check:
        return check_and_time(module, name, t, device, toolchain.tensor, repeats=1)
    zeros = np.zeros(t.elements, t.dtype)
    arguments = [toolchain.tensor(zeros.reshape(s), device) for s in (t.src_shape, t.dst_shape)]
    return time_function(module, name, device, arguments, repeats=1)
