"""Functions for a Worker to call."""

import ctypes
import os
import subprocess
import sys
import tempfile

from tvm_graph_tuner_ext.core.compilers import find_compiler


def add(a, b):
    print("noise")
    os.write(2, b"noise\n")
    return a + b


def identity():
    return {
        "pid": os.getpid(),
        **os.environ,
        "main": getattr(sys.modules["__main__"], "__file__", None),
    }


def fail():
    raise RuntimeError("a long trace\nthe reason")


def crash():
    ctypes.string_at(0)


def hang(flag=None):
    if flag:
        open(flag, "w").close()
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock, as a stuck kernel may


def in_library(site, statement):
    """Run C where the site's kernels run, which for a board is not in the worker."""
    source = f"#include <unistd.h>\n__attribute__((constructor)) void f() {{ {statement}; }}"
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = [find_compiler(site.info), "-shared", "-fPIC", "-xc", "-", "-o", library.name]
        subprocess.run(command, input=source.encode(), check=True)
        (site.upload if site.session else ctypes.PyDLL)(library.name)


def at_site(site, name, *arguments):
    """Any of the above, as a job's stage."""
    return globals()[name](*arguments)
