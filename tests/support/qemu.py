"""Running aarch64 code under qemu, for correctness only. `.ci/emulation` installs the tools.

outputs = qemu.run_model(folder / "model.so", [image])   # built for qemu.TARGET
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

from tests.conftest import IR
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


def run_model(library, inputs):
    """The model's outputs, as a flat list. Skips the test if a tool is missing.

    On Relay it must have been built for the graph executor.
    """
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
    """The driver for the installed TVM, compiled once for each environment."""
    if IR == "relay":
        import tvm

        name = "graph_driver.cc"
        wheels = ["xtc-tvm-python-bindings"]
        linked = ["tvm_runtime"]
        includes = [Path(*tvm.__path__, part) for part in ("include", "3rdparty/dlpack/include")]
    else:
        from tvm_ffi import libinfo

        name = "vm_driver.cc"
        wheels = ["apache-tvm", "apache-tvm-ffi"]
        linked = ["tvm_runtime", "tvm_ffi"]
        includes = [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    runtime = Path(sys.prefix, "aarch64-runtime", "-".join(map(version, wheels)))
    if _MISSING or not (runtime / f"lib{linked[-1]}.so").exists():
        pytest.skip("no qemu, cross compiler or ARM runtime; .ci/emulation installs them")
    source = Path(__file__).with_name(name)
    driver = runtime / f"driver-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}"
    if not driver.exists():
        libraries = ["-Wl,--no-as-needed,-rpath,$ORIGIN", *(f"-l{x}" for x in linked)]
        options = ["-std=c++17", *(f"-I{path}" for path in includes), f"-L{runtime}", *libraries]
        with replacing(driver) as scratch:
            subprocess.run([COMPILER, source, "-o", scratch, *options], check=True)
    return driver
