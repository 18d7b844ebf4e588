"""What a device is asked to do, and the place where a worker does it."""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.errors import TunerError
from ..core.files import PathLike
from .worker import TrialFailed

Progress = Callable[[str, float | None], None]  # takes a message, and the seconds left if known


class Stage(NamedTuple):
    """A worker calls `function(site, *arguments)`. The arguments and the result are JSON."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout: float


class Job(NamedTuple):
    subject: Any  # what is measured, for the caller and for messages
    run: Stage  # has the device to itself
    build: Stage | None = None  # compiles, beside other builds, and keeps the code in its worker
    code: Hashable = None  # jobs with the same code go to the worker that has built it
    retries: int = 0  # on other boards, if it takes its board down


class Outcome(NamedTuple):
    job: Job
    result: Any  # of the run, or a TrialFailed
    seconds: float  # the job's share of the time that passed


class BuildFailed(TrialFailed):
    """The job's code did not compile or load."""


class BoardLost(TrialFailed):
    """The board died or hung during the run, which may not be the job's fault."""


@dataclass(frozen=True)
class Site:
    """Where a worker's code runs: in its own process, or at the end of its RPC `session`."""

    info: TargetInfo
    session: Any = None

    @property
    def device(self) -> Any:
        return load_toolchain().device(self.info, self.session)

    def tensor(self, array: np.ndarray) -> Any:
        return load_toolchain().tensor(array, self.device)

    def place(self, module: Any) -> Any:
        """A module that was just compiled, ready to run."""
        if self.session is None:
            return module
        with tempfile.TemporaryDirectory() as folder:
            load_toolchain().export(module, Path(folder, "code.so"), self.info)
            return self.upload(Path(folder, "code.so"))

    def upload(self, library: PathLike) -> Any:
        name = f"{uuid.uuid4().hex}.so"  # a board would find a name that it knows already loaded
        self.session.upload(os.fspath(library), name)
        module = self.session.load_module(name)
        self.session.remove(name)
        return module


# The rest runs in a worker.
_board: Site | None = None


def attach(site: Site) -> None:
    global _board
    _board = site


def perform(function: str, target: list[Any] | None, *arguments: Any) -> Any:
    """Call a stage's function for this machine or, with no `target`, for the attached board."""
    site = Site(TargetInfo(*target)) if target else _board
    if site is None:
        raise TunerError("the board's session has ended")
    module, _, name = function.partition(":")
    return getattr(import_module(module), name)(site, *arguments)


def settle(_: Site | None = None) -> None:
    """Wait until this process's threads stop spinning, or they would slow the next worker's run."""
    for _turn in range(500):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return
