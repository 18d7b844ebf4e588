"""What a worker does to take a board: connect, ask what it is, and try the target's code on it."""

import json
import os
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.compilers import find_compiler
from ..core.errors import TunerError, one_line
from ..core.hardware import DESCRIBING_GLOBS, Processor, processor_of
from ..graph.layouts import Transform
from ..kernels.transforms.trials import ScheduledTransform
from . import jobs
from .jobs import Site
from .timing import describe_gpu, time_transform

_SOURCE = Path(__file__).parent / "runner/board.cc"
_REPORT = "description"
_USUAL_TARGETS = "llvm -mtriple=aarch64-linux-gnu", "llvm -mtriple=x86_64-linux-gnu"
# A board that loses its power closes no connection. These notice in some 20 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}

_session: Any = None
_helper: Any = None  # board.cc, loaded


def connect(host: str, port: int, key: str) -> None:
    global _session
    _session = load_toolchain().connect_tracker(host, port).request(key, max_retry=1)
    for descriptor in map(int, os.listdir("/dev/fd")):  # TVM does not hand out its socket
        with suppress(OSError):
            link = socket.socket(fileno=descriptor)
            try:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _KEEPALIVE.keys() & dir(socket):
                    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
            finally:
                link.detach()


def describe(target: list[Any], threads: int | None) -> Any:
    """The board's Processor and the threads in use, whether or not the target is its own."""
    site = Site(TargetInfo(*target), _session)
    _load_helper(site)
    _helper["spare_the_server"](0)
    _helper["describe"](0)
    report = bytes(_session.download(_REPORT)).decode(errors="replace")
    arch, preset, mask, *texts = report.split("\0")
    files = {path: text.strip() for path, text in zip(texts[::2], texts[1::2])}
    allowed = list(map(int, mask.split()))
    processor = processor_of(lambda path: files.get(path, ""), arch, allowed)
    threads = threads or (preset.isdecimal() and int(preset)) or processor.threads
    for core in processor.cores if threads <= len(processor.cores) else allowed:
        _helper["choose_core"](core)
    _helper["use_threads"](threads)
    if site.info.kind == "cuda":
        processor = Processor(describe_gpu(site.device))
    return msgspec.to_builtins((processor, int(_session.get_function("runtime.NumThreads")())))


def _load_helper(site: Site) -> None:
    """A library for another architecture fails to load, and does no harm."""
    global _helper
    output = json.dumps(str(_session.get_function("tvm.rpc.server.workpath")(_REPORT)))
    globs = ",".join(map(json.dumps, DESCRIBING_GLOBS))
    options = "-shared", "-fPIC", "-Wl,--as-needed", f"-DGLOBS={globs}", f"-DOUTPUT={output}"
    reasons = []
    for target in site.info, *_USUAL_TARGETS:
        try:
            compiler = find_compiler(load_toolchain().target(target))
            with tempfile.NamedTemporaryFile(suffix=".so") as library:
                subprocess.run([compiler, *options, _SOURCE, "-o", library.name], check=True)
                _helper = site.upload(library.name)
            return
        except Exception as error:  # TVM raises many types
            reasons.append(one_line(error))
    raise TunerError("; ".join(dict.fromkeys(reasons[:2])))


def ping() -> None:
    _session.get_function("runtime.NumThreads")


def attach(target: list[Any]) -> None:
    """Run something first, or a board that can run nothing would fill the store with failures."""
    site = Site(TargetInfo(*target), _session)
    transform = Transform((1, 8, 4, 4), "NCHW", "NHWC")
    module = load_toolchain().compile_trials({"trial": ScheduledTransform(transform)}, site.info)
    time_transform(site, site.place(module), "trial", transform, repeats=1, check=True)
    jobs.attach(site)


def end_in(site: Site, seconds: int) -> None:
    """Have the board end the session after that time, so that a hang frees it. 0 calls that off."""
    _helper["end_in"](seconds)
    if site.info.kind == "cuda":
        site.device.sync()  # fails ever after a kernel's fault, so a new session is taken
