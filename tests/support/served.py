"""Small tuned folders, and fresh processes that serve them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.guards import guarded
from tvm_graph_tuner_ext.core.hardware import usable_cores

ROOT = Path(__file__).parents[2]
THREADS = min(2, usable_cores())
MIXED = """
mixed (float[1, 8, 12, 12] image, int64[2, 3] ids) => (float[1, 8, 12, 12] map, float[2, 3] rows)
<float[5] table = {1, 2, 3, 4, 5}> {
    c = Conv<pads = [1, 1, 1, 1]>(image, w)
    map = Relu(c)
    rows = Gather(table, ids)
}"""
BRANCH = """
branch (bool flag, float[4] x) => (float[4] y) {
    r = Relu(x)
    y = If(flag) <
        then_branch = yes () => (float[4] a) { a = Add(r, r) },
        else_branch = no () => (float[4] b) { b = Neg(r) }
    >
}"""

# Tokens with positions from a table, and a picture that is cut into pairs of columns.
OPEN = """
open (int64[batch, tokens] ids, float[batch, 8, height, width] image, float[rows, 1] column)
    => (float[batch, tokens, 16] words, float[batch, 8, ?, ?, 2] pairs, float[?, 16] sums)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
 int64[5] in_pairs = {0, 0, 0, -1, 2}> {
    sizes = Shape(ids)
    count = Slice(sizes, one, two)
    places = Slice(positions, zero, count)
    found = Gather(table, ids)
    placed = Add(found, places)
    words = MatMul(placed, dense)
    c = Conv(image, w)
    pairs = Reshape(c, in_pairs)
    means = ReduceSum<keepdims = 0>(words, one)
    sums = Add(means, column)
}"""
OPEN_WEIGHTS = dict(table=(5, 16), positions=(200, 16), dense=(16, 16), w=(8, 8, 3, 3))


def tuned(folder, text, target=None, **weights):
    """The folder also holds the model, as net.onnx."""
    if text is MIXED:
        weights["w"] = np.random.default_rng(0).normal(0, 0.1, (8, 8, 3, 3))
    if text is OPEN:
        weights = open_weights()
    file = onnx_nets.saved(folder, text, **weights)
    with pytest.MonkeyPatch.context() as patch:  # a module's fixture comes before private_store
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        gt.tune(file, target=target, budget=0, threads=THREADS, output=folder)
    return folder


def inputs(seed=0):
    """For MIXED."""
    rng = np.random.default_rng(seed)
    return {"image": rng.random((1, 8, 12, 12), "float32"), "ids": rng.integers(0, 5, (2, 3))}


def open_weights():
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape) for name, shape in OPEN_WEIGHTS.items()}


def open_inputs(batch=2, tokens=7, height=5, width=6, rows=1):
    rng = np.random.default_rng(0)
    return {
        "ids": rng.integers(0, 5, (batch, tokens)),
        "image": rng.random((batch, 8, height, width), "float32"),
        "column": rng.random((rows, 1), "float32"),
    }


def expected(folder, arrays):
    return onnx_nets.reference(str(folder / "net.onnx"), arrays)


def edit_plan(folder, **fields):
    """None removes a field."""
    plan = json.loads((folder / "plan.json").read_text()) | fields
    kept = {name: value for name, value in plan.items() if fields.get(name, ...) is not None}
    (folder / "plan.json").write_text(json.dumps(kept, sort_keys=True))


def python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_right(folder, *calls):
    model = gt.load(folder)
    assert not model.plan.untuned and model.plan.check.reference.startswith("ONNX Runtime")
    for arrays in calls:
        outputs = model({name: guarded(np.asarray(x)) for name, x in arrays.items()})
        right = expected(folder, {name: np.asarray(x) for name, x in arrays.items()})
        assert [(x.shape, x.dtype) for x in outputs.values()] == [(x.shape, x.dtype) for x in right]
        for ours, theirs in zip(outputs.values(), right):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
    return model
