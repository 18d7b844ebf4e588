"""The boards that an RPC tracker lists under one key, as one device.

Each board has a worker here, which compiles and holds the board's session. A board that dies or
hangs takes only its worker and its running job with it.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from typing import Any

import msgspec

from ..backends.toolchain import load_toolchain
from ..core import arguments
from ..core.compilers import find_compiler
from ..core.errors import TunerError, warn
from ..core.hardware import Processor
from . import session
from .device import Device, call_stage, side_by_side
from .jobs import BoardLost, BuildFailed, Job, Outcome, Stage
from .tracker import Tracker
from .worker import TrialFailed, Worker

PATIENCE = 30.0  # seconds without a usable board that end the job
_ANSWER_SECONDS = 20
_SET_UP_SECONDS = 120
_LOOK_SECONDS = 2  # between looks for boards that have come free
_MOST_MOVES = 3  # of a job whose boards are lost before it runs


class Boards(Device):
    """A `target` or `threads` of None is the boards' own."""

    reached = ", over RPC"

    def __init__(self, target: Any, threads: int | None, tracker: Tracker, key: str) -> None:
        super().__init__(load_toolchain().target(target))
        self._asked = None if threads is None else arguments.count("threads", threads)
        self._target = target
        self._tracker = tracker
        self._key = key
        self._looked = -math.inf
        self._trouble = "every board is busy or gone"
        self._admitting = threading.Lock()
        self._working = False
        self._unfit: list[Worker] = []
        find_compiler(self.info)
        try:
            self._recruit()
        except BaseException:
            self.__exit__()
            raise
        self._working = True

    def __exit__(self, *_: object) -> None:
        self._workers += self._unfit
        super().__exit__()

    def run(self, batch: Sequence[Job], deadline: float = math.inf) -> Iterator[Outcome]:
        waiting = list(batch)
        losses = Counter[int]()
        moves = Counter[int]()
        while waiting:
            self._recruit()
            shared = self._share(waiting)
            waiting = []
            width = len({worker for worker, _ in shared})
            calls = [(w, job, partial(self._attempt, w, job, deadline)) for w, job in shared]
            for job, (result, seconds, began) in side_by_side(calls):
                if isinstance(result, BoardLost) and time.monotonic() < deadline:
                    tally, most = (losses, job.retries) if began else (moves, _MOST_MOVES)
                    tally[id(job)] += 1
                    again = tally[id(job)] <= most
                    if began:
                        sequel = "trying another" if again else "going on without that trial"
                        left = f"boards in hand: {len(self._workers)}"
                        warn(f"a board {self._key!r} failed ({result}); {sequel}; {left}")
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
            return self._dropped_out(worker), 0.0, False
        error = job.build and call_stage(worker, job.build, None, deadline)
        allowed = max(min(job.run.timeout, deadline - time.monotonic()), 0)
        if not error and not self._answers(worker, math.ceil(allowed) + 1):
            return self._dropped_out(worker), 0.0, False
        result = error or call_stage(worker, job.run, None, deadline)
        # A compiler that crashes ends its worker. A board that does leaves the worker running.
        compiler_died = error and not worker.running
        answers = self._answers(worker)
        if isinstance(result, TrialFailed):
            lost = not answers and self._drop(worker) and not compiler_died
            kind = BoardLost if lost else BuildFailed if error else TrialFailed
            reason = "it crashed or dropped out" if lost and not result.timed_out else str(result)
            result = kind(reason, result.timed_out)
        return result, time.monotonic() - started, True

    def _dropped_out(self, worker: Worker) -> BoardLost:
        if self._drop(worker) and not worker.interrupted:
            warn(f"a board {self._key!r} has dropped out")
        return BoardLost("its board had dropped out")

    def _answers(self, worker: Worker, end_in: int = 0) -> bool:
        """Whether the board answers. It is told to end its session in so many seconds, or never."""
        if worker.interrupted or not worker.running:
            return False
        return not call_stage(worker, Stage(session.end_in, (end_in,), _ANSWER_SECONDS), None)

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
                    f"boards need the runtime of TVM {load_toolchain().version}; measurements are "
                    "kept, and the same command resumes"
                )
            time.sleep(0.2)

    def _free(self) -> int:
        try:
            return self._tracker.boards().get(self._key, 0)
        except TunerError as error:  # sessions outlive their tracker
            self._trouble = str(error)
            return 0

    def _connect(self, count: int) -> None:
        workers = [Worker(1) for _ in range(count)]
        self._workers += workers
        # All finish before any is refused. A board that is cut off in mid-request may not rejoin.
        outcomes = list(side_by_side((w, w, partial(self._take, w)) for w in workers))
        for worker, error in outcomes:
            if isinstance(error, TrialFailed):
                self._trouble = f"connecting failed: {error}"
                self._drop(worker)
            elif error and not self._working:
                raise TunerError(f"a board {self._key!r} {error}")
            elif error:  # it is held, or it would be found again and again
                warn(f"going on without a board {self._key!r} that {error}")
                self._workers.remove(worker)
                self._unfit.append(worker)

    def _take(self, worker: Worker) -> TrialFailed | str | None:
        """A failure that may pass, or what is wrong with the board."""

        def call(function: str, *args: Any, timeout: float = _SET_UP_SECONDS) -> Any:
            return worker.call(f"{session.__name__}:{function}", *args, timeout=timeout)

        processor = None
        try:
            call("connect", *self._tracker, self._key, timeout=_ANSWER_SECONDS)
            answer = call("describe", astuple(self.info), self._asked)
            processor, threads = msgspec.convert(answer, tuple[Processor, int])
            with self._admitting:
                fault = self._admit(processor, threads)
            return fault or call("attach", astuple(self.info))
        except TrialFailed as error:
            with suppress(TrialFailed):
                call("ping", timeout=_ANSWER_SECONDS)
                # It lives, so it would fail again.
                unknown = (
                    f"loads nothing linked here ({error}); check its target and cross compiler"
                )
                fault = self._mismatch(processor, str(error)) if processor else unknown
                return f"{fault}, and have it run TVM {load_toolchain().version}"
            return error

    def _admit(self, processor: Processor, threads: int) -> str | None:
        """The first board says what they all are."""
        machine = processor.machine
        if self.board is None:
            self.machine = self.board = machine
            self.threads = self._asked or threads
            if self._target is None:
                self.info = load_toolchain().target(processor)
        if (machine, threads) != (self.machine, self.threads):
            return (
                f"is [{machine}] with caches {machine.caches} and {threads} threads, and another "
                f"is [{self.machine}] with {self.machine.caches} and {self.threads}; give each "
                "kind a key of its own"
            )
        if (machine.arch == "x86_64") != (self.info.arch == "x86_64"):
            return self._mismatch(processor, "another architecture")
        if processor.flags and (lacking := sorted(set(self.info.flags.split()) - processor.flags)):
            return self._mismatch(processor, f"it lacks {', '.join(lacking)}")
        return None

    def _mismatch(self, processor: Processor, reason: str) -> str:
        machine = processor.machine
        toolchain = load_toolchain()
        cure = "give its target"
        if machine.arch in toolchain.code_generators():
            cure = f'leave the target out, or give "{toolchain.target(processor)}"'
        return f"is [{machine}] and cannot run code for {self.info} ({reason}); {cure}"
