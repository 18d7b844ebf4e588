"""SYNTHETIC transform timings, and the profile command."""

import itertools
import json
import subprocess
import sys
import time

from tvm_graph_tuner_ext.backends.toolchain import TargetInfo, installed_ir
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.samples import Samples, Setup
from tvm_graph_tuner_ext.measure.sampling import sample_transforms

# Three lanes, so that no shipped profile matches.
INFO = TargetInfo('{"kind": "llvm"}', "llvm", this_machine().arch, 3, 16, True)
COMMAND = [sys.executable, "-m", "tvm_graph_tuner_ext", "profile"]


def some_transforms(count, seed=0):
    return list(itertools.islice(sample_transforms(seed), count))


def made_up_seconds(t):
    """Dearer into NCHW, and past a cache."""
    return 1e-7 + t.nbytes * 1e-10 * (3 if t.dst == "NCHW" else 1) * (2 if t.nbytes > 2**19 else 1)


def made_up_samples(count, device=None, threads=1):
    ir = installed_ir() or "relay"
    samples = Samples(Setup(device or this_machine(), "llvm", 3, threads, ir, "0", 1, "synthetic"))
    for transform in some_transforms(count):
        samples.add(ScheduledTransform(transform), [made_up_seconds(transform)])
    return samples


def profile(*args):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=300)


def rows(folder):
    path = folder / "samples.json"
    return json.loads(path.read_text())["samples"] if path.exists() else []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
