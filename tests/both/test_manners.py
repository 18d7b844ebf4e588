"""The library prints nothing, and leaves the caller's process as it found it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import onnx_nets

SCRIPT = """
import logging, os, sys, warnings
os.environ.pop("TOPHUB_LOCATION", None)
import onnx, tvm
from importlib import import_module
from tvm_graph_tuner_ext.backends.toolchain import installed_ir

import_module(f"tvm.{installed_ir()}.frontend.onnx")
ffi = sys.modules.get("tvm_ffi.registry") or tvm._ffi.registry


def state():
    names = [*tvm.ir.Op.list_op_names(), *ffi.list_global_func_names()]
    theirs = {str(name) for name in names if "graph_tuner" not in name}
    return dict(os.environ), theirs, list(logging.root.handlers), os.listdir(".")


before = state()
import tvm_graph_tuner_ext as gt

model = gt.load_model(sys.argv[1])
gt.tune(*model, budget=4).build(*model)
for old, new in zip(before, state()):
    assert old == new, set(old) ^ set(new)
"""


def test_tuning_leaves_no_trace(tmp_path):
    command = [sys.executable, "-c", SCRIPT, onnx_nets.conv_net(tmp_path / "net.onnx", (16,))]
    options = dict(cwd=tmp_path, capture_output=True, text=True)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, env=env, **options)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
