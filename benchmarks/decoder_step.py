"""How near a decoder's step comes to the memory bandwidth of one core.

python -m benchmarks.decoder_step MODEL.onnx... [--rounds N]

Each MODEL has a MODEL.calls.npz, as benchmarks.published_models writes it, whose last call is a
step. A step must read the library's packed layers and its caches once. The bandwidth is that of
the fastest of several ways to read as many bytes. The two take turns.
"""

import argparse
import ctypes
import itertools
import math
import mmap
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tvm_graph_tuner_ext as gt
from benchmarks.model_runtimes import calls_of
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.kernels.arguments import packing_of

LINE = 64  # bytes


def seconds(run):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def readers(size, folder):
    """Ways to read so many bytes: in 1 to 8 streams, with and without prefetches."""
    source = Path(__file__).with_name("bandwidth.c")
    library = Path(folder, "bandwidth.so")
    subprocess.run(
        ["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True
    )
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, "uint8")
    array[:] = 1
    read = partial(ctypes.CDLL(str(library)).read_all, array.ctypes, ctypes.c_long(size // LINE))
    ways = itertools.product((1, 2, 4, 8), (0, 32))
    return [partial(read, *map(ctypes.c_long, way)) for way in ways]


def weight_bytes(plan):
    layers = (x for x in plan.layers if x.workload and x.workload.has_weight)
    packings = (packing_of(x.workload, x.kernel.config) for x in layers)
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in packings)


def measure(file, rounds, folder):
    plan = gt.tune(file, budget=0, threads=1, output=folder)
    model = gt.load(folder)
    call = calls_of(file)[-1]
    outputs = model(call)
    roomy = call | {name: outputs[present].copy() for name, present in model.caches.items()}
    size = weight_bytes(plan) + sum(roomy[name].nbytes for name in model.caches)
    ways = readers(size, folder)
    rows = [
        (
            min(map(seconds, ways)),
            seconds(partial(model, call)),
            seconds(partial(model.in_place, roomy)),
        )
        for _ in range(rounds)
    ]
    least, copying, in_place = map(statistics.median, zip(*rows))
    print(
        f"| {Path(file).stem} | {size / 1e6:.0f} MB | {size / least / 1e9:.1f} GB/s",
        *(
            f"| {x * 1e3:.1f} ms, {size / x / 1e9:.1f} GB/s, {least / x:.0%}"
            for x in (copying, in_place)
        ),
        "|",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{this_machine()}, one thread\n")
    print("| model | a step reads | the core reads | a step that copies its cache | in place |")
    print("|---|---|---|---|---|")
    for file in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(file, options.rounds, folder)


if __name__ == "__main__":
    main()
