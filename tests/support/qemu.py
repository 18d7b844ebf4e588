"""Running aarch64 code under qemu, for correctness only. `.ci/emulation` installs the tools.

outputs = qemu.run_relax_model(folder / "model.so", [image])   # built for qemu.TARGET
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tvm_graph_tuner_ext.core.files import replacing

TARGET = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"
COMPILER = "aarch64-linux-gnu-g++"

_MISSING = [tool for tool in ("qemu-aarch64", COMPILER) if not shutil.which(tool)]
needs_qemu = pytest.mark.skipif(
    bool(_MISSING), reason=f"no {' or '.join(_MISSING)}; .ci/emulation installs it"
)


def run(program, *args, stdin=""):
    """The program's stdout."""
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, *args]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_relax_model(library, inputs):
    """The outputs of the model's main, as a flat list. Skips the test if a tool is missing."""
    driver = _driver()
    with tempfile.TemporaryDirectory() as folder:
        for index, array in enumerate(inputs):
            array.tofile(f"{folder}/in{index}")
        lines = "".join(f"{x.dtype} {' '.join(map(str, x.shape))}\n" for x in inputs)
        outputs = map(str.split, run(driver, library, folder, stdin=lines).splitlines())
        return [
            np.fromfile(f"{folder}/out{index}", dtype).reshape([int(size) for size in shape])
            for index, (dtype, *shape) in enumerate(outputs)
        ]


def _driver():
    """vm_driver.cc, compiled once for each environment."""
    import tvm_ffi.libinfo

    versions = f"{version('apache-tvm')}-{version('apache-tvm-ffi')}"
    runtime = Path(sys.prefix, "aarch64-runtime", versions)
    if _MISSING or not (runtime / "libtvm_ffi.so").exists():
        pytest.skip("no qemu, cross compiler or ARM runtime; .ci/emulation installs them")
    source = Path(__file__).with_name("vm_driver.cc")
    driver = runtime / f"driver-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}"
    if not driver.exists():
        includes = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
        libraries = ["-Wl,--no-as-needed,-rpath,$ORIGIN", "-ltvm_runtime", "-ltvm_ffi"]
        options = ["-std=c++17", *(f"-I{path}" for path in includes), f"-L{runtime}", *libraries]
        with replacing(driver) as scratch:
            subprocess.run([COMPILER, source, "-o", scratch, *options], check=True)
    return driver
