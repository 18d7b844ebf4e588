"""NMS, LSTM and GRU beside ONNX Runtime on one thread, and the time to compile many steps.

python -m benchmarks.data_dependent
"""

import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import tvm_graph_tuner_ext as gt
from benchmarks.models import print_table
from tests.support import onnx_nets
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.measure.onnx_runtime import open_session

SUPPRESSION = """g (float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (int64[?, 3] kept)
    <int64[1] most = {100}, float[1] overlap = {0.5}, float[1] least = {0.25}> {
    kept = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least) }"""
RNG = np.random.default_rng(0)


def raced(model, session, inputs):
    runs = partial(model, inputs), partial(session.run, None, inputs)
    rounds = [[timeit.timeit(run, number=3) / 3 for run in runs] for _ in range(15)]
    return [f"{statistics.median(times) * 1e3:.2f}" for times in zip(*rounds)]


def suppression(folder):
    file = onnx_nets.saved(folder, SUPPRESSION)
    gt.tune(file, budget=0, threads=1, output=folder)
    model = gt.load(folder)
    _, session = open_session(Path(file).read_bytes(), str(folder), 1, optimised=True)
    centres = RNG.uniform(0, 640, (1, 8400, 2))
    boxes = np.concatenate([centres, RNG.uniform(10, 200, (1, 8400, 2))], 2).astype("float32")
    rows = []
    for share in 0.0005, 0.01, 0.75:
        scores = RNG.random((1, 80, 8400), "float32") * 0.25 / (1 - share)
        inputs = dict(boxes=boxes, scores=scores)
        assert np.array_equal(model(inputs)["kept"], session.run(None, inputs)[0])
        rows.append([f"{share:.2%}", *raced(model, session, inputs)])
    print_table(["scores over the threshold", "ours, ms", "ONNX Runtime, ms"], rows)


def cells(folder):
    rows = []
    for op, gates in ("LSTM", 4), ("GRU", 3):
        weights = dict(w=RNG.normal(0, 0.1, (1, gates * 128, 64)))
        weights["r"] = RNG.normal(0, 0.1, (1, gates * 128, 128))
        text = f"g (float[steps, 1, 64] x) => (y) {{ y = {op} <hidden_size = 128> (x, w, r) }}"
        file = onnx_nets.saved(folder, text, **weights)
        gt.tune(file, budget=0, threads=1, output=folder)
        _, session = open_session(Path(file).read_bytes(), str(folder), 1, optimised=True)
        inputs = dict(x=RNG.normal(size=(200, 1, 64)).astype("float32"))
        rows.append([op, *raced(gt.load(folder), session, inputs)])
    print_table(["200 steps of 128 units", "ours, ms", "ONNX Runtime, ms"], rows)


def recurrence(folder):
    weights = {name: RNG.normal(0, 0.1, (1, 256, 64)) for name in "wr"}
    rows = []
    for steps in 5, 500:
        text = f"g (float[{steps}, 1, 64] x) => (y) {{ y = LSTM <hidden_size = 64> (x, w, r) }}"
        started = time.monotonic()
        gt.tune(onnx_nets.saved(folder, text, **weights), budget=0, threads=1, output=folder)
        rows.append([steps, f"{time.monotonic() - started:.1f}"])
    print_table(["steps of an LSTM", "from file to library, s"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        suppression(Path(scratch))
        cells(Path(scratch))
        recurrence(Path(scratch))
    print(f"Measured on {this_machine()}.")
