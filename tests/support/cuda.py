"""CUDA without a GPU: generated kernels compiled for the CPU, and a stub of the driver."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tvm_graph_tuner_ext.backends.toolchain import load_toolchain

HERE = Path(__file__).parent
# TVM's library does not load without these, but a transform calls none.
_UNUSED = [
    "cuFuncSetAttribute",
    "cuTensorMapEncodeTiled",
    "cudaFreeHost",
    "cudaGraphInstantiate",
    "cudaMallocHost",
    "cudaMemcpyPeerAsync",
    "cudaStreamCreateWithFlags",
    "cudaStreamDestroy",
    "cudaStreamWaitEvent",
]


def _nvcc(*arguments):
    done = subprocess.run(["nvcc", *arguments], capture_output=True, text=True)
    return done.stdout + done.stderr


needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") or "release 13." not in _nvcc("--version"),
    reason="no nvcc 13 on PATH, so the CUDA commands were not rehearsed",
)


def kernels_on_cpu(trials, folder, *flags):
    """A library. Trial N is `kN(source, result)`, and `run_kN_kernel` for the stub to call."""
    tools = load_toolchain()
    parts = []
    for index, trial in enumerate(trials):
        name = f"k{index}"
        path, _ = tools.write_kernel(trial, tools.target("cuda -arch=sm_90"), folder / name)
        host = r"void (\w+\(.*?), cudaStream_t.*<<<(\d+, \d+), 0, stream>>>\((.*)\); }"
        parts += [
            re.sub(
                host, rf'extern "C" void \1) {{ launch({name}_kernel, \2, \3); }}', path.read_text()
            ),
            f'extern "C" void run_{name}_kernel(int n, int m, void* a, void* b)',
            f"{{ launch({name}_kernel, n, m, a, b); }}",
            f"long bytes_{name}_kernel = {trial.transform.nbytes};",
        ]
    (folder / "kernels.cc").write_text("\n".join(parts))
    (folder / "cuda.h").touch()
    _library(folder, "kernels.cc", "kernels.so", "-I.", "-include", HERE / "cuda_on_cpu.h", *flags)
    return folder / "kernels.so"


def stub_driver(trials, folder):
    """The environment in which nvcc links to the stub, and programs and TVM load it."""
    include = re.search(r'INCLUDES="(-I.*?)"', _nvcc("--dryrun", "-c", "any.cu"))[1]
    flags = [f"-Wl,--defsym,{name}=unused" for name in _UNUSED]
    flags += ["-Wl,--default-symver,-soname,libcudart.so.13", "-ldl"]
    _library(folder, HERE / "cuda_stub.cc", "libcudart.so.13", include, *flags)
    (folder / "libcuda.so.1").symlink_to("libcudart.so.13")
    return os.environ | {
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}",
        "NVCC_APPEND_FLAGS": "--cudart=shared",
        "STUB_KERNELS": str(kernels_on_cpu(trials, folder, "-O1")),
    }


def _library(folder, source, name, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", source, "-o", name, *flags]
    subprocess.run(command, cwd=folder, check=True)
