"""The benchmarking job on the boards that an RPC tracker lists under one key.

Each board has a thread here, and a worker that compiles and holds the board's session. A board
that dies or hangs takes only its worker with it, and its trial goes to another.
"""

import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ..backends.toolchain import TargetInfo, find_compiler, load_toolchain
from ..core.errors import TunerError, warn
from ..core.hardware import Machine
from ..core.samples import Setup, Trial
from ..search.journal import Journal
from ..search.profile import setup_of, trials
from .timing import METHOD, check_and_time, describe_gpu
from .tracker import Boards, Tracker
from .transforms import trial_seconds
from .worker import TrialFailed, Worker

_CONNECT_SECONDS = 10
PATIENCE = 30.0  # seconds without a usable board that end the job
_ATTEMPTS = 3  # a trial that fails this often is at fault itself, not its board
_BIG_CORES = 1  # TVM's affinity mode


def profile_remotely(
    journal: Journal, info: TargetInfo, threads: int | None, tracker: Tracker, key: str
) -> None:
    """With `threads` None, each board uses its own default."""
    find_compiler(info)
    _Farm(journal, info, threads, tracker, key).run()


class _Farm:
    def __init__(
        self, journal: Journal, info: TargetInfo, threads: int | None, tracker: Tracker, key: str
    ) -> None:
        self.journal, self.info, self.threads = journal, info, threads
        self.tracker, self.key = tracker, key
        self.setup: Setup | None = None
        self.attempts: Counter[Trial] = Counter()
        self.lock, self.stop = threading.Lock(), threading.Event()
        self.last_used, self.trouble = time.monotonic(), "every board is busy or gone"

    def run(self) -> None:
        lanes: dict[Future[None], Worker] = {}
        with ThreadPoolExecutor(max_workers=256) as pool:
            try:
                while lanes or not self._finished():
                    boards = self._boards()
                    if boards.free and len(lanes) < boards.registered and not self._finished():
                        worker = Worker(1)
                        lanes[pool.submit(self._drive, worker)] = worker
                    elif not lanes:
                        self._check_patience()
                    time.sleep(0.2)
                    for lane in [lane for lane in lanes if lane.done()]:
                        del lanes[lane]
                        lane.result()
            finally:
                self.stop.set()
                for worker in lanes.values():
                    worker.interrupt()

    def _finished(self) -> bool:
        return self.stop.is_set() or (self.setup is not None and self.journal.finished)

    def _boards(self) -> Boards:
        try:
            return self.tracker.boards().get(self.key, Boards(0, 0))
        except TunerError as error:  # sessions outlive their tracker
            self.trouble = str(error)
            return Boards(0, 0)

    def _check_patience(self) -> None:
        if time.monotonic() > self.last_used + PATIENCE:
            raise TunerError(
                f"no board {self.key!r} has worked for {PATIENCE:.0f} s ({self.trouble}); "
                f"{len(self.journal.samples.repeats)} samples are kept, and the command resumes"
            )

    def _drive(self, worker: Worker) -> None:
        """Keep one board busy until the job ends or the board is lost."""
        with worker:
            while not self._finished():
                try:
                    self._connect(worker)
                except TrialFailed as error:
                    self.trouble = f"connecting failed: {error}"
                    return self._check_patience()
                while self._measure_next(worker):
                    pass
                if not self._boards().free:
                    return

    def _connect(self, worker: Worker) -> None:
        arguments = self.tracker, self.key, astuple(self.info), self.threads
        gpu, threads = worker.call(f"{__name__}:_connect", *arguments, timeout=_CONNECT_SECONDS)
        # A board says little about itself over RPC, so the key is its name.
        device = Machine(f"RPC boards {self.key}", self.info.arch, 0)
        device = Machine(**gpu) if gpu else device
        setup = setup_of(device, self.info, threads, f"{METHOD}, over RPC")
        with self.lock:
            if self.setup is None:
                self.journal.begin(setup, trials(self.info))
                self.setup = setup
        if setup != self.setup or self.threads not in (None, threads):
            raise TunerError(
                f"a board {self.key!r} is [{setup}], not [{self.setup}] with "
                f"{self.threads or self.setup.threads} threads; give like boards a key of their "
                "own, and no more --threads than they have"
            )

    def _measure_next(self, worker: Worker) -> bool:
        """Whether the session is worth keeping."""
        trial = None if self.stop.is_set() else self.journal.take()
        if trial is None:
            time.sleep(0.1)  # another board may yet give its trial back
            return not self._finished()
        try:
            timeout = trial_seconds(trial.transform)
            self.journal.record(
                trial, worker.call(f"{__name__}:_trial", trial.to_json(), timeout=timeout)
            )
            return True
        except TrialFailed as error:
            worker.close()  # which frees the board, if it lives
            self.attempts[trial] += 1
            if self.stop.is_set():
                return False
            if self.attempts[trial] < _ATTEMPTS:
                warn(f"a board {self.key!r} failed on {trial.transform} ({error}); trying another")
                self.journal.give_back(trial)
            else:
                self.journal.fail(trial, str(error))
            return False
        finally:
            self.last_used = time.monotonic()


# The rest runs in a worker.
_board: dict[str, Any] = {}


def _connect(
    address: list[Any], key: str, target: list[Any], threads: int | None
) -> tuple[dict[str, Any] | None, int]:
    toolchain, info = load_toolchain(), TargetInfo(*target)
    session = toolchain.connect_tracker(*address).request(key, max_retry=1)
    device = toolchain.device(info, session)
    _board.update(session=session, info=info, device=device)
    if threads:
        session.get_function("runtime.config_threadpool")(_BIG_CORES, threads)
    gpu = vars(describe_gpu(device)) if info.kind == "cuda" else None
    return gpu, int(session.get_function("runtime.NumThreads")())


def _trial(row: list[Any]) -> list[float]:
    toolchain, trial = load_toolchain(), Trial.from_json(row)
    session, info = _board["session"], _board["info"]
    name = f"{uuid.uuid4().hex}.so"  # a board would find a name that it knows already loaded
    with tempfile.TemporaryDirectory() as folder:
        built = toolchain.compile_trials({"transform": trial}, info)
        toolchain.export(built, Path(folder) / name, info)
        session.upload(str(Path(folder) / name))
    module = session.load_module(name)
    session.remove(name)
    return check_and_time(module, "transform", trial.transform, _board["device"], toolchain.tensor)
