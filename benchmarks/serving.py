"""What serving a tuned folder costs, beside ONNX Runtime: starting, memory, and a call from Python.

python -m benchmarks.serving FOLDER MODEL.onnx

Each start is a new process, with the files in the page cache, and ends at the first answer. The
contenders take turns. A call's overhead is its time less that of the Program, by the library's
own clock in the same run.
"""

import argparse
import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.core.hardware import this_machine

START = """
import json, sys
import numpy as np
folder, file, threads, types = sys.argv[1:]
inputs = {{name: np.zeros(*type_) for name, type_ in json.loads(types).items()}}
{}
print(flush=True)
sys.stdin.read()
"""
CONTENDERS = {
    "NumPy alone": "",
    "model.py": "sys.path.insert(0, folder); import model; (kept := model.load())(inputs)",
    "gt.load": "import tvm_graph_tuner_ext as gt; (kept := gt.load(folder))(inputs)",
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
(kept := onnxruntime.InferenceSession(file, options)).run(None, inputs)""",
}


def megabytes(process, file, field):
    text = Path(f"/proc/{process.pid}/{file}").read_text()
    return int(re.search(rf"^{field}:\s*(\d+)", text, re.M)[1]) * 1024 / 1e6


def started(code, arguments):
    """A process that has given its first answer, and the seconds that this took."""
    command = [sys.executable, "-c", START.format(code), *map(str, arguments)]
    settings = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
    before = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings)
    if not process.stdout.readline():
        sys.exit("a contender failed")
    return process, time.perf_counter() - before


def start_costs(code, arguments):
    """Seconds to the first answer, the peak megabytes, and those that a second process adds."""
    first, seconds = started(code, arguments)
    peak = megabytes(first, "status", "VmHWM")
    second, _ = started(code, arguments)
    with first, second:
        own = (megabytes(second, "smaps_rollup", f"Private_{kind}") for kind in ("Clean", "Dirty"))
        return seconds, peak, sum(own)


def call_overheads(model, calls):
    """Seconds. A large model leaves nothing of Python in the caches, so its calls add more."""
    inputs = {name: np.zeros(*type_) for name, type_ in model.inputs.items()}
    inside = (ctypes.c_double * (1 + len(model._calls)))()
    overheads = []
    for _ in range(calls):
        before = time.perf_counter()
        dict(zip(model.outputs, model.in_order(inputs, {}, inside)))
        overheads.append(time.perf_counter() - before - inside[0])
    return overheads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    model = gt.load(options.folder)
    types = {name: (shape, dtype.name) for name, (shape, dtype) in model.inputs.items()}
    threads = model.threads
    overheads = call_overheads(model, options.calls)
    del model  # or its pages would count as shared
    arguments = options.folder, options.model, threads, json.dumps(types)
    rows = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name, code in CONTENDERS.items():
            rows[name].append(start_costs(code, arguments))
    print("| | to the first answer, s | peak, MB | a second process adds, MB |\n|---|---|---|---|")
    for name, costs in rows.items():
        print("| {} | {:.2f} | {:.0f} | {:.0f} |".format(name, *np.median(costs, axis=0)))
    size = (options.folder / "model.so").stat().st_size / 1e6
    print(f"\nmodel.so has {size:.0f} MB. A call adds {statistics.median(overheads) * 1e6:.1f} µs.")
    print(f"Measured on {this_machine()}; threads: {threads}.")


if __name__ == "__main__":
    main()
