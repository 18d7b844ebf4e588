"""Running on a given number of TVM's threads. TVM keeps a pool for each thread that calls it."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..core.hardware import allowed_cores, cores_for
from .runner import load_runtime

T = TypeVar("T")

# TVM's affinity modes that take a list of cores
_CORE_EACH = -2
_SHARE_CORES = -3


class _Caller(threading.local):
    def __init__(self) -> None:
        self.threads = 0  # that its pool is set to
        self.forked = False
        self.stand_ins: dict[int, ThreadPoolExecutor] = {}


_caller = _Caller()


def run_on(threads: int, work: Callable[[], T]) -> T:
    """Call `work` in this thread if its pool can have that many, and otherwise in another."""
    if _caller.threads == threads:
        return work()
    if threads not in _caller.stand_ins:
        if not _caller.forked and configure(threads):
            return work()
        # A pool cannot grow, but a new thread gets a new one.
        _caller.stand_ins[threads] = ThreadPoolExecutor(1, "tvm-model", configure, (threads,))
    return _caller.stand_ins[threads].submit(work).result()


def configure(threads: int, move_caller: bool = False) -> bool:
    """Put this thread's pool on the cores for that many. Whether it then has so many threads."""
    allowed = allowed_cores()
    cores = cores_for(threads)
    names = [str(core) for core in cores]
    set_pool = load_runtime().get_global_func("runtime.config_threadpool")
    set_pool(_SHARE_CORES, threads, (names * threads)[:threads])  # a new pool gets this size
    if threads > 1:  # told of one core, TVM runs without its pool
        # With cores to spare, pinning would crowd every caller's pool onto the first few.
        set_pool(_CORE_EACH if threads == len(cores) else _SHARE_CORES, threads, names)
    if hasattr(os, "sched_setaffinity"):  # TVM has moved the calling thread too
        os.sched_setaffinity(0, cores if move_caller else allowed)
    _caller.threads = int(load_runtime().get_global_func("runtime.NumThreads")())
    return _caller.threads == threads


def _after_fork() -> None:
    """The child has its parent's pool without the threads, and would wait for them for ever."""
    _caller.threads = 0
    _caller.forked = True
    _caller.stand_ins = {}


os.register_at_fork(after_in_child=_after_fork)
