"""The boards that an RPC tracker lists under one key, as one device.

Each board has a worker here, which compiles and holds the board's session. A board that dies or
hangs takes only its worker and its running job with it.
"""

import math
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ..backends.toolchain import TargetInfo, find_compiler, load_toolchain
from ..core import arguments
from ..core.errors import TunerError, one_line, warn
from ..core.hardware import DESCRIBING_FILES, Machine, machine_of
from . import jobs
from .device import Device, call_stage, side_by_side
from .jobs import BoardLost, BuildFailed, Job, Outcome, Site, Stage
from .timing import describe_gpu
from .tracker import Tracker
from .worker import TrialFailed, Worker

PATIENCE = 30.0  # seconds without a usable board that end the job
_ANSWER_SECONDS = 20
_LOOK_SECONDS = 2  # between looks for boards that have come free
_MOST_MOVES = 3  # of a job whose boards are lost before it runs
_BIG_CORES = 1  # TVM's affinity mode
_PROBE = Path(__file__).parent / "runner/describe.cc"


class Boards(Device):
    """With `threads` None, the boards use their own default."""

    reached = ", over RPC"

    def __init__(self, info: TargetInfo, threads: int | None, tracker: Tracker, key: str) -> None:
        super().__init__(info)
        self._asked = None if threads is None else arguments.count("threads", threads)
        self._tracker, self._key = tracker, key
        self._looked, self._trouble = -math.inf, "every board is busy or gone"
        find_compiler(info)
        try:
            self._recruit()
        except BaseException:
            self.__exit__()
            raise

    def run(self, batch: Sequence[Job], deadline: float = math.inf) -> Iterator[Outcome]:
        waiting, losses, moves = list(batch), Counter[int](), Counter[int]()
        while waiting:
            self._recruit()
            shared, waiting = self._share(waiting), []
            width = len({worker for worker, _ in shared})
            calls = [(w, job, partial(self._attempt, w, job, deadline)) for w, job in shared]
            for job, (result, seconds, began) in side_by_side(calls):
                if isinstance(result, BoardLost) and time.monotonic() < deadline:
                    tally, most = (losses, job.retries) if began else (moves, _MOST_MOVES)
                    tally[id(job)] += 1
                    again = tally[id(job)] <= most
                    if began:
                        sequel = "trying another" if again else "going on without that trial"
                        warn(f"a board {self._key!r} failed ({result}); {sequel}")
                    if again:
                        waiting.append(job)
                        continue
                yield Outcome(job, result, seconds / width)

    def _attempt(self, worker: Worker, job: Job, deadline: float) -> tuple[Any, float, bool]:
        """The result, the seconds taken, and whether the board had begun the job."""
        started = time.monotonic()
        if started >= deadline:
            return TrialFailed("the time is up", timed_out=True), 0.0, False
        if not self._answers(worker):
            if self._drop(worker) and not worker.interrupted:
                warn(f"a board {self._key!r} has dropped out")
            return BoardLost("its board had dropped out"), 0.0, False
        error = job.build and call_stage(worker, job.build, None, deadline)
        result = error or call_stage(worker, job.run, None, deadline)
        if isinstance(result, TrialFailed):
            # A compiler that crashes ends its worker. A board that does leaves the worker running.
            compiler_died = error and not worker.running
            lost = not self._answers(worker) and self._drop(worker) and not compiler_died
            kind = BoardLost if lost else BuildFailed if error else TrialFailed
            result = kind(str(result), result.timed_out)
        return result, time.monotonic() - started, True

    def _answers(self, worker: Worker) -> bool:
        if worker.interrupted or not worker.running:
            return False
        return not call_stage(worker, Stage(_ping, (), _ANSWER_SECONDS), None)

    def _drop(self, worker: Worker) -> bool:
        """Whether it was still in use. Closing it frees the board, if that lives."""
        worker.close()
        if in_use := worker in self._workers:
            self._workers.remove(worker)
        return in_use

    def _recruit(self) -> None:
        """Take every free board. With none in hand, wait for one."""
        give_up = time.monotonic() + PATIENCE
        while not self._workers or time.monotonic() > self._looked + _LOOK_SECONDS:
            self._connect(self._free())
            self._looked = time.monotonic()
            if self._workers:
                return
            if time.monotonic() > give_up:
                raise TunerError(
                    f"no board {self._key!r} has worked for {PATIENCE:.0f} s ({self._trouble}); "
                    "measurements are kept, and the same command resumes"
                )
            time.sleep(0.2)

    def _free(self) -> int:
        try:
            count = self._tracker.boards().get(self._key)
        except TunerError as error:  # sessions outlive their tracker
            self._trouble = str(error)
            return 0
        return count.free if count else 0

    def _connect(self, count: int) -> None:
        workers = [Worker(1) for _ in range(count)]
        self._workers += workers
        for worker, answer in side_by_side((w, w, partial(self._ask, w)) for w in workers):
            if isinstance(answer, TrialFailed):
                self._trouble = f"connecting failed: {answer}"
                self._drop(worker)
            elif isinstance(answer, str):
                raise TunerError(
                    f"a board {self._key!r} cannot load code for {self.info} ({answer}); give the "
                    "boards' target, with its -mtriple"
                )
            else:
                self._admit(*msgspec.convert(answer, tuple[Machine, int]))

    def _ask(self, worker: Worker) -> Any:
        request = self._tracker, self._key, astuple(self.info), self._asked
        try:
            return worker.call(f"{__name__}:_open_session", *request, timeout=_ANSWER_SECONDS)
        except TrialFailed as error:
            return error

    def _admit(self, machine: Machine, threads: int) -> None:
        if self.board is None:
            self.machine = self.board = machine
            self.threads = self._asked or threads
        if (machine, threads) != (self.machine, self.threads):
            raise TunerError(
                f"a board {self._key!r} is [{machine}] with {threads} threads, not "
                f"[{self.machine}] with {self.threads}; give like boards a key of their own, and "
                "no more threads than they have"
            )


# The rest runs in a worker.


def _open_session(address: list[Any], key: str, target: list[Any], threads: int | None) -> Any:
    """The board's description and thread count, or else why it cannot load the target's code."""
    session = load_toolchain().connect_tracker(*address).request(key, max_retry=1)
    jobs.attach(site := Site(TargetInfo(*target), session))
    try:
        machine = describe_gpu(site.device) if site.info.kind == "cuda" else _describe_cpu(site)
    except Exception as error:  # TVM raises many types
        _ping(site)
        return one_line(error)
    if threads:
        session.get_function("runtime.config_threadpool")(_BIG_CORES, threads)
    return vars(machine), int(session.get_function("runtime.NumThreads")())


def _describe_cpu(site: Site) -> Machine:
    """RPC cannot download files of /proc and /sys, which have no size: a library copies them."""
    paths = ",".join(f'"{path}"' for path in DESCRIBING_FILES)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "describe.so")
        command = [find_compiler(site.info), "-shared", "-fPIC", f"-DPATHS={paths}", "-o", library]
        subprocess.run([*map(str, command), str(_PROBE), "-ldl"], check=True)
        site.upload(library)
    report = bytes(site.session.download("description")).decode(errors="replace")
    arch, cores, *texts = report.split("\0")
    return machine_of(dict(zip(DESCRIBING_FILES, texts)), arch, int(cores))


def _ping(site: Site) -> None:
    site.session.get_function("runtime.NumThreads")
