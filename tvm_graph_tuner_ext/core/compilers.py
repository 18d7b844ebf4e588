"""Finding the system's compilers."""

import os
import shutil

from .errors import TunerError
from .hardware import this_machine
from .targets import TargetInfo


def find_compiler(info: TargetInfo) -> str:
    """The C++ compiler that links the target's code."""
    host = info.options.get("host", {}) if info.kind == "cuda" else info.options
    arch = info.arch if info.kind == "llvm" else host.get("mtriple", "").split("-")[0]
    if arch in ("", this_machine().arch):
        variable = "CXX"
        names = ["g++", "clang++", "c++"]
        package = "g++"
    else:
        prefix = "arm-linux-gnueabihf" if arch.startswith("arm") else f"{arch}-linux-gnu"
        variable = "CROSS_CXX"
        package = f"g++-{prefix.replace('_', '-')}"
        names = [f"{host['mtriple']}-g++", f"{prefix}-g++"]
    if chosen := os.environ.get(variable):
        if not (found := shutil.which(chosen)):
            raise TunerError(f"{variable} is {chosen!r}, which is not a program; fix or unset it")
        return found
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise TunerError(
        f"no C++ compiler to link {info.arch} code; install one (apt install {package}) "
        f"or set {variable}"
    )


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if nvcc := shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc"):
        return nvcc
    raise TunerError("compiling for CUDA needs nvcc; install the CUDA toolkit, or set CUDA_HOME")
