"""A profile in the making: which kernel is next, and the samples so far, always on disk."""

import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import fields
from itertools import islice
from pathlib import Path

from ..core.errors import TunerError
from ..core.files import PathLike
from ..kernels.transforms.trials import ScheduledTransform
from ..measure.jobs import Progress
from ..measure.samples import FILE_NAME, Samples, Setup

_SAVE_SECONDS = 0.5  # the most that a kill -9 loses
_HOPELESS = 5  # failures, with no success, that end the job


class ProfileDraft:
    """Hands out kernels until the budget or the `limit` is reached.

    Both count what earlier runs put in the folder, so the same command resumes.
    """

    def __init__(
        self, folder: PathLike, budget: float, limit: int | None, report: Progress
    ) -> None:
        self.folder = Path(folder)
        self._budget = budget
        self._limit = limit
        self._report = report
        self._unsaved = False
        self._saved_at = 0.0

    def __enter__(self) -> "ProfileDraft":
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._claim = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise TunerError(f"cannot use {self.folder} as a folder: {error.strerror}") from error
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for scratch in self.folder.glob(f".{'[0-9a-f]' * 8}.*.json"):  # of a killed run
                scratch.unlink()
            started = (self.folder / FILE_NAME).exists()
            self.samples = Samples.load(self.folder) if started else Samples()
        except BaseException as error:
            os.close(self._claim)
            if isinstance(error, BlockingIOError):
                raise TunerError(f"another job is writing {self.folder}; wait for it") from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._unsaved:
                self.samples.save(self.folder)
        finally:
            os.close(self._claim)

    def begin(self, setup: Setup, kernels: Iterator[ScheduledTransform], rounds: int = 1) -> None:
        """Start the clock. A kernel that an earlier run left short of its `rounds` is due again."""
        self._continue_with(setup)
        repeats = self.samples.repeats
        failures = self.samples.failures
        self._kernels = (
            kernel
            for kernel in islice(kernels, self._limit)
            if len(repeats.get(kernel, ())) < rounds and kernel not in failures
        )
        self._started = time.monotonic() - self.samples.seconds_spent

    def adopt(self, samples: Samples) -> None:
        """Take in what was measured elsewhere."""
        self._continue_with(samples.setup)
        self.samples.repeats.update(samples.repeats)
        failures = {**self.samples.failures, **samples.failures}
        self.samples.failures = {t: why for t, why in failures.items() if t not in samples.repeats}

    def _continue_with(self, setup: Setup | None) -> None:
        old = self.samples.setup
        if not self.samples.repeats:
            self.samples = Samples(setup)
        elif old != setup:
            changed = [
                f.name for f in fields(Setup) if getattr(old, f.name, 0) != getattr(setup, f.name)
            ]
            raise TunerError(
                f"{self.folder} holds a profile of [{old or 'unknown hardware'}], which differs "
                f"from [{setup}] in {', '.join(changed)}; choose another folder"
            )

    def take(self, reserve: float = 0.0) -> ScheduledTransform | None:
        """The next kernel, unless only `reserve` seconds are left. Then `record` or `fail` it."""
        return next(self._kernels, None) if self.seconds_left > reserve else None

    def record(self, kernel: ScheduledTransform, repeats: list[float]) -> None:
        """A kernel may be recorded again, with more repeats."""
        self.samples.add(kernel, repeats)
        self._save()

    def fail(self, kernel: ScheduledTransform, reason: str) -> None:
        self.samples.failures[kernel] = reason
        self._save()
        if len(self.samples.failures) >= _HOPELESS and not self.samples.repeats:
            raise TunerError(f"no kernel runs, so check --target; the last said: {reason}")

    @property
    def seconds_left(self) -> float:
        return self._started + self._budget - time.monotonic()

    def _save(self) -> None:
        now = time.monotonic()
        self.samples.seconds_spent = now - self._started
        self._unsaved = now < self._saved_at + _SAVE_SECONDS
        if not self._unsaved:
            self.samples.save(self.folder)
            self._saved_at = now
        self._report(f"Measured {len(self.samples.repeats)} transforms", self.seconds_left)
