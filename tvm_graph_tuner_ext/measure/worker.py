"""A long-lived child process, so that a kernel that crashes or hangs costs one trial."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..core.errors import TunerError
from ..core.isolation import cause_of_death

_START_SECONDS = 300
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__package__}.child import serve; serve(int(sys.argv[2]), int(sys.argv[3]))"
)


class TrialFailed(TunerError):
    """A call raised an exception, crashed its process or ran out of time."""

    def __init__(self, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class Worker:
    """Runs functions in a child whose TVM uses `threads` threads. One call at a time."""

    def __init__(self, threads: int, needs_tvm: bool = True) -> None:
        self.threads = threads
        self.interrupted = False
        self._needs_tvm = needs_tvm
        self._child: _Child | None = None
        self._is_preparing = False

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def launch(self) -> None:
        """Start a child, and do not wait for it."""
        if not self.running:
            self.close()
            self._child = _Child(self.threads)
            self._is_preparing = self._needs_tvm
            if self._needs_tvm:
                self._child.send(f"{__package__}.child:prepare", (self.threads,))

    def start(self) -> None:
        """Return once a child is running with TVM imported."""
        self.launch()
        if self._is_preparing:
            self._is_preparing = False
            try:
                self._result(_START_SECONDS)
            except TrialFailed as error:
                self.close()
                raise TunerError(f"cannot start a measuring process: {error}") from error

    def call(self, function: str, *args: Any, timeout: float | None = None) -> Any:
        """The result of "package.module:function". Starting a child is not part of `timeout`."""
        self.start()
        assert self._child is not None
        self._child.send(function, args)
        return self._result(timeout)

    def interrupt(self) -> None:
        """From another thread, make the call in progress fail."""
        self.interrupted = True
        if child := self._child:
            child.process.kill()

    def close(self) -> None:
        child = self._child
        self._child = None
        if child is not None:
            child.close()

    def _result(self, timeout: float | None) -> Any:
        assert self._child is not None
        try:
            reply = self._child.receive(timeout)
        except BaseException:  # after Ctrl-C too, or the late reply would answer the next call
            self.close()
            raise
        if "error" in reply:
            raise TrialFailed(reply["error"])
        return reply["result"]


class _Child:
    def __init__(self, threads: int) -> None:
        self._owned = ExitStack()
        self._log = self._owned.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        # What a killed child leaves in its temporary folder goes with it.
        scratch = self._owned.enter_context(
            tempfile.TemporaryDirectory(prefix="tvm-graph-tuner-", ignore_cleanup_errors=True)
        )
        self._replies, reply_end = os.pipe()
        lifeline_end, lifeline = os.pipe()
        self._owned.callback(os.close, self._replies)
        self._owned.callback(os.close, lifeline)
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        settings = {
            "TVM_NUM_THREADS": str(threads),
            "TOPHUB_LOCATION": "NONE",
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads spin, which spoils timings
            "TVM_THREAD_POOL_SPIN_COUNT": "20000",  # some 10 ms, not the default 150
            "TMPDIR": scratch,
        }
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps(path), str(reply_end), str(lifeline_end)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **settings},
            pass_fds=(reply_end, lifeline_end),
            start_new_session=True,
        )
        os.close(reply_end)
        os.close(lifeline_end)

    def send(self, function: str, args: tuple[Any, ...]) -> None:
        assert self.process.stdin is not None
        self._log.truncate(0)
        with suppress(BrokenPipeError):  # `receive` reports the death
            self.process.stdin.write(json.dumps([function, args]).encode() + b"\n")
            self.process.stdin.flush()

    def receive(self, timeout: float | None) -> dict[str, Any]:
        started = time.monotonic()
        reply = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                left = 3600 if timeout is None else started + timeout - time.monotonic()
                if selector.select(min(max(left, 0), 3600)):
                    chunk = os.read(self._replies, 1 << 16)
                    if not chunk:
                        raise TrialFailed(self._cause_of_death())
                    reply += chunk
                elif left <= 0:
                    raise TrialFailed(f"no result after {timeout:.3g} s", timed_out=True)
        return json.loads(reply)

    def close(self) -> None:
        assert self.process.stdin is not None
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it started
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self._owned.close()

    def _cause_of_death(self) -> str:
        status = self.process.wait()
        self._log.seek(0)
        return cause_of_death(status, self._log.read())
