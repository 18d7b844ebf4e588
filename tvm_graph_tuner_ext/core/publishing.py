"""Replacing several files of a folder together.

No system call swaps several ordinary files at once. So all are written in a hidden folder first,
and then replace the old ones one by one. Whenever a process is killed, each file is whole, and the
loader finds one run's files, since it looks in the hidden folder too.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.model import MOVING, WRITTEN
from .errors import TunerError

# The hidden folder's name tells how far it got: this one, then WRITTEN, then MOVING.
_WRITING = ".tvm-graph-tuner-writing"


def prepare(folder: Path, names: Sequence[str]) -> None:
    """Make the folder, check that it can take these files, and tidy up after a killed run."""
    with _holding(folder, names):
        (folder / _WRITING).mkdir()
        (folder / _WRITING).rmdir()


@contextmanager
def publishing(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a folder to write the files in. If the block succeeds, they replace the old ones."""
    with _holding(folder, names):
        try:
            (stage := folder / _WRITING).mkdir()
            yield stage
            for path in stage.iterdir():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            os.rename(stage, folder / WRITTEN)
            _finish(folder, names)
        except BaseException:
            with suppress(OSError):
                _finish(folder, names)
            raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The loader shares this lock, and so sees the files of one run."""
    claim = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems lock no folders
            fcntl.flock(claim, fcntl.LOCK_EX)
        yield
    finally:
        os.close(claim)


@contextmanager
def _holding(folder: Path, names: Sequence[str]) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            for path in (folder / name for name in names):
                if path.is_dir() and not path.is_symlink():
                    raise TunerError(f"cannot write {path}, which is a folder; move it away")
            _finish(folder, names)
            yield
    except OSError as error:
        raise TunerError(
            f"cannot write to {folder}: {error.strerror}; choose another output folder"
        ) from error


def _finish(folder: Path, names: Sequence[str]) -> None:
    """Drop a set that was being written, and complete the arrival of one that was whole."""
    writing = folder / _WRITING
    written = folder / WRITTEN
    moving = folder / MOVING
    if writing.exists():
        shutil.rmtree(writing)
    if written.exists():
        for name in names:
            if not (written / name).exists():
                (folder / name).unlink(missing_ok=True)
        os.rename(written, moving)
    if moving.exists():
        for name in reversed(names):
            if (moving / name).exists():
                os.rename(moving / name, folder / name)
        shutil.rmtree(moving)
