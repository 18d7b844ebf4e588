"""Our kernels with open sizes against numpy. Each is compiled once, and run at many sizes."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.both import test_kernels, test_narrow_kernels
from tests.both.test_kernels import CPUS, PRODUCTS, SEEDS, assert_close, random_view
from tests.support.dots import stand_in
from tests.support.kernel_reference import example
from tests.support.kernel_runs import run_guarded
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.sizes import Symbol, is_open
from tvm_graph_tuner_ext.graph.workloads import from_stored, to_stored
from tvm_graph_tuner_ext.kernels.families import FAMILIES, config_fault
from tvm_graph_tuner_ext.kernels.space import neighbours, proposals
from tvm_graph_tuner_ext.kernels.spec import Kernel

LENGTHS = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15, 16, 17, 19, 29, 33, 47]


def opener(rng):
    """A function that gives a new open size in place of most of the sizes that it is given."""
    names = iter("abcdefgh")

    def opened(size, least=1, usual=(3, 20, 200)):
        symbol = Symbol(next(names), (rng.choice(usual),))
        return symbol.size + least - 1 if rng.random() < 0.75 else size

    return opened


def open_products(rng, w):
    opened = opener(rng)
    fields = dict(shape=tuple(map(opened, w.shape)), channels=opened(w.channels))
    kinds = ["operand", "operand", "result"]
    if w.op == "attention":
        fields["keys"] = opened(w.keys)
        kinds = ["operand"] * 3 + ["result"] + ["mask"] * len(w.score_steps) + ["result"]
    w = replace(w, **fields)
    return replace(w, views=tuple(random_view(rng, *pair) for pair in zip(w.tensor_shapes, kinds)))


def open_image(rng, w):
    opened = opener(rng)
    least = getattr(w, "extents", (1, 1))
    plane = tuple(map(opened, w.shape[2:], least))
    is_line = w.shape[2] == least[0] == 1 and rng.random() < 0.7
    plane = (1, plane[1]) if is_line else plane
    w = replace(w, shape=(opened(w.shape[0], usual=[1]), w.shape[1], *plane))
    if w.op == "depth_to_space":
        return replace(w, plane=(plane[0] * w.block[0], plane[1] * w.block[1] - 1))
    if w.op.startswith("resize"):
        is_exact = w.op == "resize_nearest"  # elsewhere float32 decides its ties
        sides = (
            n * rng.choice([1, 2, 3]) if is_exact or rng.random() < 0.4 else opened(5)
            for n in plane
        )
        return replace(
            w, plane=tuple(sides), coordinates="asymmetric" if is_exact else w.coordinates
        )
    if w.op.endswith("pool2d") and rng.random() < 0.25:
        return type(w)(w.op, w.shape, w.channels, plane, dtypes=w.dtypes)
    if w.op in ("conv2d", "max_pool2d") and min(least) > 1 and rng.random() < 0.25:
        return replace(w, padding=(*(n % 2 for n in plane), 1, (plane[1] + 1) % 2))
    return w


def opened_workload(rng, w):
    if w.op in PRODUCTS:
        return open_products(rng, w)
    if w.is_image:
        return open_image(rng, w)
    shape = tuple(map(opener(rng), w.shape))
    if w.has_weight:
        return replace(w, shape=(shape[0], w.shape[1]))
    return replace(w, shape=shape, channels=shape[-1])


def open_kernel(make, seed):
    """A kernel of the family that `make` gives for some seed, with other sizes."""
    rng = random.Random(seed)
    while True:
        task, like = make(rng.random())
        w = opened_workload(rng, task.workload)
        cpu = next(c for c in rng.sample(CPUS, len(CPUS)) if c.lanes == like["lanes"])
        dot = FAMILIES[like.kernel].dot
        cpu = replace(cpu, threads=rng.choice([1, 2, 3]), dots=(dot.name,) if dot else ())
        found = proposals(w, like.in_layout, like.out_layout, cpu)
        if w.symbols and (configs := [c for c in found if c.kernel == like.kernel]):
            break
    config = rng.choice(configs)
    for _ in range(rng.randrange(3)):
        config = rng.choice(neighbours(w, config, cpu) or [config])
    if "chunk_tiles" in dict(config.knobs) and rng.random() < 0.5:
        knobs = dict(config.knobs) | {"chunk_tiles": rng.choice([1, 2, 3])}
        config = replace(config, knobs=tuple(knobs.items()))
    assert not config_fault(w, config)
    return Kernel(Task(w, () if is_open(w.channels) else task.epilogue), config)


def points_for(w, seed, count=8):
    rng = random.Random(seed)
    yield {symbol.name: 1 for symbol in w.symbols}
    for _ in range(count):
        rows = ([1, 2, 3] if symbol.usual == (1,) else LENGTHS for symbol in w.symbols)
        yield {symbol.name: rng.choice(row) for symbol, row in zip(w.symbols, rows)}


@pytest.mark.parametrize("seed", range(max(SEEDS // 2, 1)))
@pytest.mark.parametrize("kind", test_kernels.KINDS)
def test_a_random_kernel_matches_numpy_at_every_size(kind, seed):
    kernel = open_kernel(lambda x: test_kernels.random_kernel(kind, x), f"{kind} {seed}")
    w = kernel.task.workload
    assert from_stored(to_stored(w)) == w
    for point in points_for(w, seed):
        arguments, expected = example(kernel, np.random.default_rng(seed), point=point)
        assert_close(run_guarded(kernel, arguments, point), expected, kernel.config.out_layout)


@pytest.mark.parametrize("seed", range(max(SEEDS // 4, 1)))
@pytest.mark.parametrize(
    "kind, dot",
    [
        *((kind, "pmaddwd") for kind in ("conv2d", "winograd", "matmul", "depthwise", "map")),
        *((kind, "vpdpbusd") for kind in ("pointwise", "grouped", "dense", "conv1d")),
        *((kind, "vdpbf16ps") for kind in ("conv2d", *PRODUCTS)),
    ],
)
def test_a_kernel_on_narrow_numbers_matches_numpy_at_every_size(kind, dot, seed, monkeypatch):
    family = "" if kind in ("depthwise", "map") else dot
    make = lambda x: test_narrow_kernels.random_kernel(kind, family, x)  # noqa: E731
    kernel = open_kernel(make, f"{kind} {dot} {seed}")
    stand_in(monkeypatch, kernel.config["lanes"])
    for point in points_for(kernel.task.workload, seed):
        arguments, expected = example(kernel, np.random.default_rng(seed), point=point)
        test_narrow_kernels.assert_right(kernel, run_guarded(kernel, arguments, point), expected)
