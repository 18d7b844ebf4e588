"""A library with open sizes against libraries that were fixed at one size each.

python -m benchmarks.open_sizes MODEL.onnx --at batch_size=1,sequence_length=64 [--at ...]

Both are tuned by the command at budget 0, the open one with no word on its sizes. They take turns
in one process. With --ops it also lists the kinds of kernel that make the difference.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import tvm_graph_tuner_ext as gt
from benchmarks.models import print_table, quartiles
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.measure.models import example_inputs


def tuned(model, folder, threads, *options):
    """The model, and the seconds from its file to its library."""
    command = [sys.executable, "-m", "tvm_graph_tuner_ext", "tune", model, "-o", folder, *options]
    command += "--budget", "0", "--threads", str(threads)
    with tempfile.TemporaryDirectory() as cache:  # so that every kernel is compiled
        started = time.monotonic()
        env = {**os.environ, "XDG_CACHE_HOME": cache}
        subprocess.run(command, check=True, capture_output=True, env=env)
        seconds = time.monotonic() - started
    return gt.load(folder), seconds


def burst(model, inputs):
    times = []
    while len(times) < 2 or sum(times) < 0.05:
        started = time.perf_counter()
        model(inputs)
        times.append(time.perf_counter() - started)
    time.sleep(0.01)  # until no thread spins
    return statistics.median(times[1:])


def by_kind(model, inputs):
    """The milliseconds in each kind of kernel."""
    totals = Counter()
    for calls in zip(*(model.trace(inputs) for _ in range(5))):
        totals[calls[0].name] += 1e3 * min(call.seconds for call in calls)
    return totals


def print_kinds(ours, fixed):
    kinds = sorted(ours | fixed, key=lambda kind: -abs(ours[kind] - fixed[kind]))[:12]
    rows = [[kind, f"{ours[kind]:.3f}", f"{fixed[kind]:.3f}"] for kind in kinds]
    print_table(["kernel", "open, ms", "fixed, ms"], rows)


def point(text):
    return {name: int(size) for name, size in (part.rsplit("=", 1) for part in text.split(","))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--at", type=point, action="append", required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--ops", action="store_true")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        opened, open_seconds = tuned(options.model, Path(scratch, "open"), options.threads)
        for sizes in options.at:
            inputs = example_inputs(at(opened.plan.inputs, sizes), opened.plan.index_ranges)
            shapes = (f"{name}={','.join(map(str, x.shape))}" for name, x in inputs.items())
            flags = [word for shape in shapes for word in ("--input-shape", shape)]
            fixed, seconds = tuned(options.model, Path(scratch, "fixed"), options.threads, *flags)
            rounds = range(options.rounds)
            times = np.array([[burst(model, inputs) for model in (opened, fixed)] for _ in rounds])
            label = " ".join(f"{name}={size}" for name, size in sizes.items())
            speed = f"{np.median(times[:, 1]) * 1e3:.2f}", quartiles(times[:, 0] / times[:, 1])
            rows.append([label, *speed, f"{open_seconds:.0f}", f"{seconds:.0f}"])
            if options.ops:
                print_kinds(by_kind(opened, inputs), by_kind(fixed, inputs))
    header = Path(options.model).stem, "fixed, ms", "open over fixed", "open, s", "fixed, s"
    print_table(header, rows)
    print(f"Measured on {this_machine()}, with {options.threads} threads.")


if __name__ == "__main__":
    main()
