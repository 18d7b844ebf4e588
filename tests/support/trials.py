"""Functions for a Worker to call."""

import ctypes
import os
import sys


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


def at_site(site, name, *arguments):
    """Any of the above, as a job's stage."""
    return globals()[name](*arguments)
