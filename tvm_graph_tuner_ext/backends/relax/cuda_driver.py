"""What changes in TVM on a machine that has a CUDA driver."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.compilers import find_nvcc
from ..cuda import gpu_arch


@contextmanager
def compiling_cuda(to_source: bool) -> Iterator[None]:
    """Without a driver, a build stops at the source. With one, it goes on to compile that.

    It would use NVRTC, whose bindings TVM does not install, so the default is made nvcc.
    """
    settings = {}
    if to_source or not gpu_arch():
        settings["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    elif "TVM_CUDA_COMPILE_MODE" not in os.environ:
        path = os.pathsep.join([str(Path(find_nvcc()).parent), *os.get_exec_path()])
        settings = {"TVM_CUDA_COMPILE_MODE": "nvcc", "PATH": path}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
