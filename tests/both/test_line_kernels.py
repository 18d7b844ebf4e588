"""Scans, sorts, scatters, reductions and copies against numpy, in every number type."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.kernel_runs import run_alone, run_in_model
from tests.support.special_values import with_special_values
from tests.support.workloads import (
    join_of,
    lines_of,
    scatter_of,
    top_of,
    transpose_of,
)
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import BYTES, MATRIX, NUMBERS, SCANS, SCATTERS
from tvm_graph_tuner_ext.kernels.families import config_fault
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel

SEEDS = int(os.environ.get("KERNEL_SEEDS", 6))
UPDATES = dict(add=np.add, mul=np.multiply, min=np.minimum, max=np.maximum)


def numbers(rng, shape, dtype):
    values = rng.integers(-3, 4, shape) if "int" in dtype else rng.uniform(-1.4, 1.4, shape)
    return values.astype(dtype)


def scan(pick, rng, stack, dtype):
    op = pick(SCANS)
    x = numbers(rng, stack, dtype)
    return lines_of(op, stack, dtype), [x], getattr(np, op)(x, 1, dtype)


def reduction(pick, rng, stack, dtype):
    """Of powers of two, whose results are the same in any order."""
    op = pick(["sum", "max", "min", "prod", *["mean"] * ("float" in dtype and stack[1] == 16)])
    x = rng.choice([-1, 1, 2], stack, p=[0.49, 0.49, 0.02]).astype(dtype)
    x = with_special_values(x, seed=x.size) if op in ("max", "min") else x
    return lines_of(op, stack, dtype), [x], getattr(x, op)(1).astype(dtype)


def top(pick, rng, stack, dtype):
    """With ties, the ends of the range, and zeros of both signs."""
    ends = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    rare = [ends.min, ends.max, *[np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] * ("float" in dtype)]
    usual = (numbers(rng, stack, "float32") * pick([2, 1000])).astype(dtype)
    is_rare = rng.random(stack) < pick([0.001, 0.1, 0.95])
    x = np.where(is_rare, rng.choice(np.array(rare, dtype), stack), usual)
    count = min(pick([1, 2, 5, 40, 1000]), stack[1])
    largest = pick([False, True])
    ranks = np.unique(x, return_inverse=True)[1].reshape(stack)
    order = np.argsort(-ranks if largest else ranks, 1, kind="stable")
    w = top_of(stack, dtype, count, largest, pick(["int32", "int64"]))
    return w, [x], order[:, :count].astype(w.dtypes[2])


def scatter(pick, rng, stack, dtype):
    """Indices repeat, count from the end, and lie outside."""
    batch, length, columns = stack
    count = pick([1, 6, 50])
    way = pick(SCATTERS)
    indices = rng.integers(-length - 2, length + 2, (batch, count, pick([1, columns])))
    indices[rng.random(indices.shape) < 0.1] += pick([-1, 1]) << 32
    x = numbers(rng, stack, dtype)
    updates = numbers(rng, (batch, count, columns), dtype)
    if way in ("max", "min"):
        x = with_special_values(x, seed=0)
        updates = with_special_values(updates, seed=1)
    result = x.copy()
    combine = UPDATES.get(way, lambda old, new: new)
    with np.errstate(over="ignore"):
        for (i, j, k), row in np.ndenumerate(np.broadcast_to(indices, updates.shape)):
            if -length <= row < length:
                result[i, row, k] = combine(result[i, row, k], updates[i, j, k])
    return scatter_of(stack, dtype, indices.shape, way), [x, indices, updates], result


def transpose(pick, rng, stack, dtype):
    shape = tuple(pick([1, 2, 3, 5, 8, 9, 16]) for _ in range(pick([2, 3, 4, 5])))
    order = tuple(rng.permutation(len(shape)).tolist())
    dtype = pick([dtype, dtype, *BYTES])
    x = rng.integers(0, 100, shape).astype(dtype)
    return transpose_of(shape, order, dtype), [x.reshape(1, 1, -1)], x.transpose(order)


def join(pick, rng, stack, dtype):
    widths = tuple(pick([1, 5, 16, 41]) for _ in range(6))
    dtype = pick([dtype, dtype, *BYTES])
    parts = [rng.integers(0, 100, (stack[0], width)).astype(dtype) for width in widths]
    return join_of(stack[0], widths, dtype), parts, np.hstack(parts)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", [scan, reduction, top, scatter, transpose, join])
def test_a_random_kernel_gives_exactly_what_numpy_does(kind, seed):
    pick = random.Random(f"{kind.__name__} {seed}").choice
    rng = np.random.default_rng(seed)
    stack = pick([1, 3, 19]), pick([1, 7, 16, 301]), pick([1, 1, 1, 3, 8, 141])
    w, arguments, expected = kind(pick, rng, stack, NUMBERS[max(seed % 5 - 1, 0)])
    cpu = Cpu(pick([4, 8, 16]), 16, pick([1, 2, 5]))
    assert (configs := proposals(w, MATRIX, MATRIX, cpu))
    for kernel in (Kernel(Task(w), config) for config in configs):
        for actual in run_alone(kernel, arguments), *run_in_model([([kernel], arguments)]):
            np.testing.assert_array_equal(actual, expected.ravel(), str(kernel), strict=True)


@pytest.mark.parametrize("count", [1, 50, 5000])
@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_a_long_line_is_sorted_in_either_way_of_reading_it(order, count):
    x = np.arange(9 * 5003, dtype="float32").reshape(9, -1, 1) // 3
    x = {"rising": x, "falling": -x, "shuffled": np.random.default_rng(0).permuted(x, axis=1)}[
        order
    ]
    w = top_of(x.shape, "float32", count, True, "int64")
    configs = proposals(w, MATRIX, MATRIX, Cpu(8, 16, 2))
    assert {config["along"] for config in configs} == {0, 1}
    for config in configs:
        expected = np.argsort(-x, 1, kind="stable")[:, :count].ravel()
        np.testing.assert_array_equal(run_alone(Kernel(Task(w), config), [x]), expected)


TOP = top_of((2, 9, 1), "float32", 3, True, "int64")
SCATTER = scatter_of((2, 9, 4), "float32", (2, 3, 1), "add")
TRANSPOSE = transpose_of((4, 6), (1, 0), "float32")


@pytest.mark.parametrize(
    "w, change, fault",
    [
        (TOP, dict(count=10), "more than a line holds"),
        (TOP, dict(count=0), "count"),
        (SCATTER, dict(way="xor"), "no such way"),
        (SCATTER, dict(count=1 << 30), "too large"),
        (TRANSPOSE, dict(sizes=(4, 7)), "a shape of its size"),
        (TRANSPOSE, dict(sizes=(-4, -6)), "sizes"),
        (TRANSPOSE, dict(order=(1, 1)), "an order of those axes"),
        (TRANSPOSE, dict(sizes=(), order=()), "sizes"),
        (join_of(2, (3, 4), "float32"), dict(widths=(3, 5)), "must fill its rows"),
        (join_of(2, (3, 4), "float32"), dict(widths=(9, -2)), "widths"),
    ],
)
def test_an_edited_workload_that_would_leave_its_tensors_is_refused(w, change, fault):
    config = proposals(w, MATRIX, MATRIX, Cpu(8, 16, 1))[0]
    assert fault in config_fault(replace(w, **change), config)
