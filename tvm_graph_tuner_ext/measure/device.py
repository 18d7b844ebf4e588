"""The hardware that measures. `Device` says what any can do, and `ThisMachine` is the usual one."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import Any

from ..backends.toolchain import TargetInfo, installed_ir, load_toolchain
from ..core.errors import TunerError
from ..core.hardware import Machine, resolve_threads, this_machine, usable_cores
from ..core.scratch import blame_scratch
from ..graph.epilogues import Task
from ..graph.layouts import Transform
from ..kernels.spec import Cpu, Kernel
from ..kernels.transforms.trials import ScheduledTransform
from . import jobs
from .jobs import BoardLost, BuildFailed, Job, Outcome, Stage
from .kernels import kernel_job, last_cache_bytes
from .store import KernelTiming, Store
from .timing import describe_gpu, transform_jobs
from .worker import TrialFailed, Worker

_MOST_WORKERS = 4  # each takes some 400 MB
_HOPELESS = 2.0  # times the best kernel; a shared host slows none by as much


class Device(ABC):
    """Runs jobs in worker processes, so that one that crashes or hangs costs only itself.

    A kind of device sets `machine` and `threads`, keeps `_workers`, and implements `run`.
    """

    machine: Machine  # what it says it is, which keys its store
    threads: int  # those that its kernels run on
    board: Machine | None = None  # the same, if it is not this machine
    reached = ""  # how, for a profile's record of its method

    def __init__(self, info: TargetInfo) -> None:
        self.info = info
        self._workers: list[Worker] = []
        self._homes: dict[Hashable, Worker] = {}  # the worker that holds a job's code

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    @abstractmethod
    def run(self, batch: Sequence[Job], deadline: float = math.inf) -> Iterator[Outcome]:
        """Each job's outcome, as it ends. One still running at `deadline` times out."""

    def result_of(self, job: Job) -> Any:
        """Run one job. Raises TrialFailed."""
        (outcome,) = self.run([job])
        if isinstance(outcome.result, TrialFailed):
            raise outcome.result
        return outcome.result

    @property
    def runs_target(self) -> bool:
        return True

    @property
    def cpu(self) -> Cpu:
        """What kernels are made for."""
        cpu = Cpu(
            self.info.lanes,
            self.info.registers,
            self.threads,
            dots=self.info.dots,
            widens_halves=self.info.widens_halves,
        )
        cache = self.machine.own_cache
        return replace(cpu, cache=cache) if cache and self.runs_target else cpu

    @property
    def width(self) -> int:
        """The jobs that it can build side by side."""
        return max(len(self._workers), 1)

    @property
    def runs_at_once(self) -> int:
        return self.width

    def launch(self) -> None:  # noqa: B027
        """Begin to get ready for wide batches, while the caller does other work."""

    def start(self) -> None:  # noqa: B027
        """Get ready, so that the first job's time is its own."""

    def rest(self) -> None:  # noqa: B027
        """Free what only wide batches need."""

    @cached_property
    def store(self) -> Store:
        return Store(self.machine, self.info, self.threads)

    @property
    def transform_seconds(self) -> dict[Transform, float]:
        """The times of all transforms that were measured, in earlier runs too."""
        return self.store.transforms

    def time_transforms(self, transforms: Sequence[Transform]) -> dict[Transform, str]:
        """Check and time each, for `transform_seconds`. Gives the reason for each that failed."""
        failures = {}
        batch = [job for t in transforms for job in transform_jobs([ScheduledTransform(t)])]
        for job, result, _ in self.run(batch):
            transform = job.subject.transform
            if isinstance(result, TrialFailed):
                failures[transform] = f"cannot measure {transform}: {result}"
            else:
                self.store.add_transform(transform, min(result))
        return failures

    def time_kernels(
        self,
        kernels: Sequence[Kernel],
        cold: bool,
        deadline: float,
        best: Mapping[Task, float] = {},
    ) -> Iterator[KernelTiming]:
        """Time and store each. One that was cut off at `deadline` is not blamed.

        One that is far behind the `best` seconds of its task is stopped early.
        """
        cache = last_cache_bytes(self.machine)
        batch = [
            kernel_job(k, cold, cache, _HOPELESS * best.get(k.task, math.inf)) for k in kernels
        ]
        for job, result, spent in self.run(batch, deadline):
            error = None
            if isinstance(result, TrialFailed):
                if result.timed_out and time.monotonic() >= deadline:
                    continue
                if isinstance(result, BoardLost) and self.store.has_run(job.subject):
                    continue
                error = str(result)
                result = math.inf
            timing = KernelTiming(job.subject, cold, result, spent)
            self.store.add_kernel(timing, error)
            yield timing

    def _share(self, batch: Iterable[Job]) -> list[tuple[Worker, Job]]:
        """A worker for each job: the one that has its code, else the least busy."""
        busy = Counter[Worker]()
        shared = []
        for job in batch:
            worker = self._homes.get(job.code)
            if worker is None or worker not in self._workers:
                worker = min(self._workers, key=busy.__getitem__)
                if job.build:
                    self._homes[job.code] = worker
            busy[worker] += 1
            shared.append((worker, job))
        return shared


class ThisMachine(Device):
    """Builds jobs side by side, and then runs each alone. Workers start when first needed."""

    def __init__(self, info: TargetInfo, threads: int | None = None) -> None:
        super().__init__(info)
        self.threads = resolve_threads(threads)
        on_gpu = info.kind == "cuda" and info.native
        self.machine = describe_gpu(load_toolchain().device(info)) if on_gpu else this_machine()
        self._workers = [Worker(self.threads) for _ in range(min(usable_cores(), _MOST_WORKERS))]
        self._last: Worker | None = None  # to run a job

    @property
    def runs_target(self) -> bool:
        return self.info.native

    @property
    def runs_at_once(self) -> int:
        return 1

    def launch(self) -> None:
        for worker in self._workers:
            worker.launch()

    def start(self) -> None:
        require_native(self.info)
        self._workers[0].start()

    def rest(self) -> None:
        for worker in self._workers[1:]:
            worker.close()

    def run(self, batch: Sequence[Job], deadline: float = math.inf) -> Iterator[Outcome]:
        started = time.monotonic()
        built = self.build({job.code: job.build for job in batch if job.build}, deadline)
        shared = self._share(batch)
        building = (time.monotonic() - started) / max(len(batch), 1)
        # Each change of worker waits for the last one's threads to stop.
        for worker, job in sorted(shared, key=lambda pair: pair[0] is not self._last):
            started = time.monotonic()
            if error := built.get(job.code):
                result = BuildFailed(str(error), error.timed_out)
            else:
                self._hand_over(worker)
                result = call_stage(worker, job.run, self.info, deadline)
                if isinstance(result, TrialFailed) and self.info.kind == "cuda":
                    worker.close()  # after a kernel's fault, every CUDA call of its process fails
            yield Outcome(job, result, building + time.monotonic() - started)

    def build(
        self, stages: Mapping[Hashable, Stage], deadline: float
    ) -> dict[Hashable, TrialFailed]:
        """Gives the failures. Builds differ in length, so the first free worker takes the next."""
        lock = threading.Lock()

        def claim(worker: Worker, code: Hashable) -> Any:
            with lock:
                home = self._homes.setdefault(code, worker)
            return call_stage(worker, stages[code], self.info, deadline) if home is worker else None

        takers = self._workers[: len(stages)]
        calls = [
            (worker, code, partial(claim, worker, code))
            for code in stages
            for worker in ([self._homes[code]] if code in self._homes else takers)
        ]
        return {code: error for code, error in side_by_side(calls) if error}

    def _hand_over(self, worker: Worker) -> None:
        last = self._last
        self._last = worker
        if last and last is not worker and last.running:
            call_stage(last, Stage(jobs.settle, (), 20), self.info)


def require_native(info: TargetInfo) -> None:
    if not info.native:
        needs = "a build with USE_CUDA=ON" if installed_ir() == "relay" else "libcudart.so.13"
        gpu = f"TVM sees no such GPU, for which it needs a driver and {needs}"
        reason = gpu if info.kind == "cuda" else this_machine()
        raise TunerError(
            f"this machine ({reason}) cannot run code for {info}; measure on the device "
            "with `tvm-graph-tuner profile`, through --tracker or --export"
        )


def call_stage(
    worker: Worker, stage: Stage, target: TargetInfo | None, deadline: float = math.inf
) -> Any:
    """The stage's result, or else its TrialFailed. No `target` means the worker's board."""
    if target:
        require_native(target)
    if time.monotonic() >= deadline:  # or each job of a batch would start a worker, and kill it
        return TrialFailed("the time is up", timed_out=True)
    worker.start()
    name = f"{stage.function.__module__}:{stage.function.__name__}"
    request = name, target and astuple(target), *stage.arguments
    try:
        timeout = min(stage.timeout, deadline - time.monotonic())
        return worker.call(f"{jobs.__name__}:perform", *request, timeout=timeout)
    except TrialFailed as error:
        if target:
            blame_scratch(error)  # or the store would hold it against the config for ever
        return error


def side_by_side(
    calls: Iterable[tuple[Worker, Any, Callable[[], Any]]],
) -> Iterator[tuple[Any, Any]]:
    """Make each worker's calls in order, on its own thread. Gives (label, result) as they end."""
    threads: dict[Worker, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
    try:
        labels = {threads[worker].submit(call): label for worker, label, call in calls}
        for future in as_completed(labels):
            yield labels[future], future.result()
    except BaseException:
        for worker, thread in threads.items():
            thread.shutdown(wait=False, cancel_futures=True)
            with suppress(OSError):
                worker.interrupt()
        raise
    finally:
        for thread in threads.values():
            thread.shutdown()
