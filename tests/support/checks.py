"""The three checks of a plan, for either TVM: numbers, optimum, and priced = built."""

import itertools
import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support import optimum
from tvm_graph_tuner_ext.backends import libraries
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_network
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.layouts import fits
from tvm_graph_tuner_ext.graph.workloads import MATRIX
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import in_float32
from tvm_graph_tuner_ext.kernels.spec import Candidate, Cpu
from tvm_graph_tuner_ext.measure.models import example_inputs
from tvm_graph_tuner_ext.pipeline.plan import Plan
from tvm_graph_tuner_ext.planning.problem import LayoutProblem

LAYOUTS = ["NCHW", "NHWC", "NCHW1c", "NCHW2c", "NCHW3c", "NCHW4c", "NCHW8c", "NCHW16c"]


def random_price(transform, seed=0):
    """Synthetic, asymmetric, and free to break the triangle inequality."""
    return transform.elements * 1e-9 * random.Random(f"{seed} {transform}").uniform(0.2, 2)


def random_candidates(net, cpu, seed, count):
    """Synthetic times for kernels, ours and TVM's, between random layouts."""
    rng = random.Random(seed)
    candidates = {}
    for i, op in enumerate(net.ops):
        w = op.workload
        if w is None or (not w.has_weight and rng.random() < 0.5):
            continue
        pairs = [(MATRIX, MATRIX)]
        if len(w.shape) == 4:
            sides = [[x for x in LAYOUTS if fits(shape, x)] for shape in (w.shape, w.out_shape)]
            pairs = list(itertools.product(*sides))
        rng.shuffle(pairs)
        rows = (
            rng.choice([space.proposals, load_backend().template_proposals])(w, *pair, cpu)[:4]
            or space.proposals(w, *pair, cpu)[:4]
            for pair in pairs
        )
        configs = [rng.choice(row) for row in itertools.islice(filter(None, rows), count)]
        candidates[i] = [
            Candidate(c, w.flops * 2e-11 * rng.uniform(1, 2), "record") for c in configs
        ]
    return candidates


def random_plan(mod, params, seed=0, count=2, opt_out_ops=("layout_transform",), brute_force=False):
    """A plan on random costs, and the least cost by a second exact solver.

    With `brute_force`, trying every choice must be feasible and give that cost too.
    """
    info = load_toolchain().target()
    cpu = in_float32(Cpu(info.lanes, info.registers, 2, dots=info.dots))
    net, _ = read_network(mod, params, opt_out_ops)
    candidates = random_candidates(net, cpu, seed, count)
    problem = LayoutProblem.of(net, candidates)
    prices = {t: random_price(t, seed) for t in problem.transforms}
    given = {t: (seconds, "given") for t, seconds in prices.items()}
    plan = Plan.of(net, problem.solve(prices), candidates, given, info.text, cpu)
    least = optimum.integer_program(net, candidates, prices.__getitem__)
    if brute_force:
        assert optimum.brute_force(net, candidates, prices.__getitem__) == pytest.approx(least)
    return plan, least


def run_built(built, inputs):
    """What a TVM build returned, or the path of a library."""
    if isinstance(built, Path):
        return libraries.start(built, inputs)[1]
    backend = load_backend()
    with tempfile.TemporaryDirectory() as folder:
        backend.export(built, Path(folder, "model.so"), load_toolchain().target())
        return backend.start_library(Path(folder, "model.so"), inputs)[1]


def library_of(plan, mod, params, folder):
    """As `tune` writes it, with no check."""
    graph = plan.lower(plan.with_network(mod, params)[1])
    path = Path(folder, "model.so")
    libraries.write_tuned(graph, plan.target_here(), plan.cpu.threads, path)
    return path


def kernels_built(monkeypatch):
    """A list that gets the workload and config of each kernel in the graphs built from now on."""
    backend = load_backend()
    seen = []

    def build(graph, info, real=backend.build):
        for node in graph.nodes:
            kernels = [node.attrs["kernel"]] if node.op == "template" else node.attrs.get("kernels")
            seen.extend((k.task.workload, k.config) for k in kernels or ())
        seen[:] = [pair for pair in seen if pair[0].op != "copy"]
        return real(graph, info)

    monkeypatch.setattr(backend, "build", build)
    return seen


def inputs_of(mod, params):
    return example_inputs(read_network(mod, params, ())[0].graph.input_types())


def assert_close(outputs, references):
    assert len(outputs) == len(references)
    for output, reference in zip(outputs, references):
        scale = np.abs(reference.astype("float64")).max(initial=0)
        np.testing.assert_allclose(output, reference, rtol=0, atol=2e-4 * scale)


def untuned_numbers(mod, params, inputs=None):
    """Some inputs, and the outputs of TVM's own build. LLVM's optimiser would only slow it."""
    inputs = inputs or inputs_of(mod, params)
    info = load_toolchain().target({"kind": "llvm", "opt-level": 0})
    return inputs, run_built(load_backend().build_untuned(mod, params, info), inputs)


def assert_untuned_numbers(plan, mod, params, inputs=None, untuned=None):
    """`untuned` is what `untuned_numbers` gave, if that is known."""
    inputs, expected = untuned or untuned_numbers(mod, params, inputs)
    assert_close(run_built(plan.build(mod, params), inputs), expected)


def assert_optimum(plan, least):
    assert plan.optimal and math.isclose(plan.lower_bound, plan.cost)
    parts = plan.kernel_seconds + plan.transform_seconds + plan.default_seconds
    assert plan.cost == pytest.approx(parts)
    assert plan.method != "milp", "HiGHS made this plan, so it cannot be the second opinion"
    assert plan.cost == pytest.approx(least)


def check_plan(mod, params, built_transforms, seed=0, untuned=None, **options):
    """`built_transforms(module)` lists the transforms that a rewritten module compiles to.

    The options are those of `random_plan`.
    """
    plan, least = random_plan(mod, params, seed, **options)
    assert_optimum(plan, least)
    assert Counter(built_transforms(plan.apply(mod, params))) == Counter(plan.transforms)
    inputs, expected = untuned or untuned_numbers(mod, params)
    with tempfile.TemporaryDirectory() as folder:
        # TVM's build of the same graph is the slower, so only some plans take that way.
        built = library_of(plan, mod, params, folder) if seed % 4 else plan.build(mod, params)
        assert_close(run_built(built, inputs), expected)
    return plan
