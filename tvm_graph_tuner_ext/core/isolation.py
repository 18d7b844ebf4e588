"""Compiling in a forked process, since LLVM ends the process on code that it rejects.

A fork, unlike a new interpreter, has the caller's modules and the ops that it registered.
"""

import faulthandler
import json
import os
import resource
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NoReturn

from .errors import TunerError, TunerWarning, one_line, warn

_STACK_BYTES = 512 << 20  # TVM's passes recurse once for each layer of a model


def compile_apart(work: Callable[[], object]) -> None:
    """Run `work` for the files that it writes. However it fails, that is a TunerError."""
    with compiling_apart([work]):
        pass


@contextmanager
def compiling_apart(works: Iterable[Callable[[], object]]) -> Iterator[None]:
    """`compile_apart` for each, side by side with the others and with the block."""
    with ExitStack() as stack:
        for work in works:
            stack.enter_context(_forked(work))
        yield


@contextmanager
def _forked(work: Callable[[], object]) -> Iterator[None]:
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile("w+") as outcome:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            child = os.fork()
        if child == 0:
            _serve(work, log, outcome)
        try:
            yield
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        log.seek(0)
        outcome.seek(0)
        if status:
            raise TunerError(_cannot_compile(cause_of_death(status, log.read())))
        remarks, failure = json.load(outcome)
    for remark in remarks:
        warn(remark)
    if failure:
        raise TunerError(failure)


def cause_of_death(status: int, output: bytes) -> str:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last = output.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"the process died ({how})", *(line.strip()[-300:] for line in last)])


def _cannot_compile(cause: str) -> str:
    return f"TVM cannot compile the model ({cause}); replace the operator that it names"


def _serve(work: Callable[[], object], log: IO[bytes], outcome: IO[str]) -> NoReturn:
    remarks: list[str] = []

    def run() -> None:
        failure = None
        try:
            work()
        except TunerError as error:
            failure = str(error)
        except Exception as error:  # TVM raises many types
            failure = _cannot_compile(one_line(error))
        json.dump([remarks, failure], outcome)
        outcome.flush()
        os._exit(0)

    def note(message: Warning | str, *_: object, **__: object) -> None:
        if isinstance(message, TunerWarning):
            remarks.append(str(message))

    try:
        faulthandler.disable()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        warnings.showwarning = note
        # TVM keeps a pool for each thread that calls it, and this thread's did not survive.
        threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    finally:
        os._exit(1)
