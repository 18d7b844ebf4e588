"""The temporary folder, in which libraries are linked and run. Its faults are not the model's."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import TunerError

_LEAST_FREE = 4 << 20  # bytes; with fewer, not even a small model can be linked
_OUT_OF_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


class ScratchError(TunerError):
    """TMPDIR cannot serve."""


@contextmanager
def scratch_folder(runs_code: bool) -> Iterator[str]:
    """A new temporary folder. Where a failure in the block is its doing, the error says so."""
    if runs_code and os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
        raise _error("does not allow running code (it is mounted noexec)", "that allows it")
    blame_scratch(None)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except (OSError, TunerError) as error:
        blame_scratch(error)
        raise


def blame_scratch(error: BaseException | None) -> None:
    """Raise if the temporary folder is full, or was when the error came about."""
    if isinstance(error, ScratchError):
        raise error
    was_full = any(cause in str(error) for cause in _OUT_OF_ROOM)
    if was_full or shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_FREE:
        raise _error("is full", "with room for six times the model's weights") from error


def _error(fault: str, wanted: str) -> ScratchError:
    folder = tempfile.gettempdir()
    return ScratchError(f"the temporary folder {folder} {fault}; set TMPDIR to a folder {wanted}")
