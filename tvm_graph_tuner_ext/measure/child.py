"""The far end of a `Worker`: one JSON line in, one JSON line out."""

import fcntl
import json
import os
import resource
import signal
import sys
from importlib import import_module

from ..core.errors import TunerError, one_line


def serve(reply_pipe: int, lifeline: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(reply_pipe, False)
    _die_when_closed(lifeline)
    with open(reply_pipe, "w", encoding="utf-8") as replies:
        for line in sys.stdin:
            print(_answer(*json.loads(line)), file=replies, flush=True)


def prepare(threads: int) -> None:
    """Left alone, TVM's pool would ignore the affinity mask, and might have fewer threads."""
    from ..backends.thread_pool import configure
    from ..backends.toolchain import installed_ir, load_toolchain

    if installed_ir():
        load_toolchain()
        configure(threads, move_caller=True)


def _answer(function: str, args: list[object]) -> str:
    try:
        module, _, name = function.partition(":")
        return json.dumps({"result": getattr(import_module(module), name)(*args)})
    except TunerError as error:
        return json.dumps({"error": one_line(error)})
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {one_line(error)}"})


def _die_when_closed(pipe: int) -> None:
    """Have the kernel end this process group when the parent's end closes.

    SIGIO is fatal by default, so this works while a kernel hangs with the interpreter locked.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(pipe, 1)
    except BlockingIOError:
        return
    sys.exit()  # the parent went before the signal was armed
