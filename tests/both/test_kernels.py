"""Our kernels against numpy, on awkward shapes in every layout."""

import math
import os
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.conftest import IR
from tests.support.kernel_reference import example, laid_out
from tests.support.kernel_runs import run_alone, run_in_model
from tests.support.special_values import with_special_values
from tests.support.workloads import (
    attention_of,
    depth_to_space_of,
    keeping_channels,
    lookup_of,
    matmul_of,
)
from tvm_graph_tuner_ext.graph.epilogues import Operand, Step, Task
from tvm_graph_tuner_ext.graph.ops.movement import Places
from tvm_graph_tuner_ext.graph.strided import Strided
from tvm_graph_tuner_ext.graph.workloads import (
    COORDINATES,
    MATRIX,
    REDUCTIONS,
    SCORE_STEPS,
    Resize,
    Workload,
)
from tvm_graph_tuner_ext.kernels.conv.direct_geometry import DirectGeometry
from tvm_graph_tuner_ext.kernels.families import config_fault
from tvm_graph_tuner_ext.kernels.space import neighbours, proposals
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel

CPUS = [Cpu(8, 16, 1), Cpu(8, 16, 2), Cpu(16, 32, 2), Cpu(4, 32, 3), Cpu(4, 16, 1)]
PRODUCTS = "matmul", "attention"
AVX2 = CPUS[1]
SEEDS = int(os.environ.get("KERNEL_SEEDS", 4))


def step(op, *operands):
    return Step(op, tuple(Operand(*operand) for operand in operands))


BIAS = step("add", ("step", 0), ("channel", 0))
RELU = (BIAS, step("maximum", ("step", 1), ("scalar", 0.0)))
RESIDUAL = (BIAS, step("add", ("tensor", 1), ("step", 1)))
SWISH = (BIAS, step("sigmoid", ("step", 1)), step("multiply", ("step", 1), ("step", 2)))
GATED = (step("multiply", ("step", 0), ("plane", 0)), step("gelu", ("step", 1)))


def assert_close(actual, expected, layout, share=1e-4):
    bound = share * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, laid_out(expected, layout), rtol=0, atol=bound)


def assert_keeps_special_values(kernel, seed):
    with np.errstate(all="ignore"):
        change = partial(with_special_values, seed=seed)
        arguments, expected = example(kernel, np.random.default_rng(seed), change)
    assert_close(run_alone(kernel, arguments), expected, kernel.config.out_layout)


def random_layout(rng, channels):
    blocks = [b for b in range(1, channels + 1) if channels % b == 0]
    wide = [b for b in blocks if b % 8 == 0] or blocks
    return rng.choice(["NCHW", "NHWC", *(f"NCHW{rng.choice(bs)}c" for bs in (blocks, wide, wide))])


def random_view(rng, shape, kind):
    """A stack as a part of a transposed tensor. A mask may repeat, and a result leaves no gaps."""
    own = [1 if kind == "mask" and rng.random() < 0.4 else size for size in shape]
    order = rng.choice([(0, 1, 2), (1, 0, 2)] + [(0, 2, 1), (2, 0, 1)] * (kind == "operand"))
    held = [own[axis] for axis in order]
    spare = 0 if kind == "result" else rng.choice([0, 5])
    wide = (*held[:2], held[2] + spare)
    view = Strided.whole(math.prod(wide)).sliced(wide, 2, Places(spare, wide[2] - spare))
    return view.transposed(held, np.argsort(order)).broadcast(tuple(own), shape)


def random_stacks(rng, kind):
    sizes = rng.choice([1, 3]), *(rng.choice([2, 7, 16, 21, 50]) for _ in range(4))
    steps = tuple(rng.sample(SCORE_STEPS, rng.randrange(4)))
    w = attention_of(*sizes, steps, rng.random() < 0.5)
    kinds = ["operand"] * 3 + ["result"] + ["mask"] * len(steps) + ["result"]
    if kind == "matmul":
        w = matmul_of(*sizes[:4])
        kinds = ["operand", "operand", "result"]
    return replace(w, views=tuple(random_view(rng, *pair) for pair in zip(w.tensor_shapes, kinds)))


def random_stream(rng, kind, channels):
    image = rng.choice([1, 2]), channels, rng.choice([1, 5, 13]), rng.choice([2, 7, 90])
    rows = rng.choice([1, 7]), rng.choice([channels, 301])
    if kind == "rows":
        op = rng.choice(["softmax", "log_softmax", "layer_norm", "rms_norm"])
        return Workload(op, rows, rows[1]) if "softmax" in op else keeping_channels(op, rows, 0.1)
    if kind == "group_norm":
        groups = rng.choice([g for g in range(1, channels + 1) if channels % g == 0])
        return keeping_channels(kind, image, 0.1, groups)
    if kind == "reduction":
        columns = rng.choice([1, channels])
        return Workload(rng.choice(REDUCTIONS), (*rows, columns), columns)
    if kind == "lookup":
        return lookup_of(rows[0], (11, rows[1]), rng.choice(["int32", "int64"]))
    if kind == "resize":
        op = rng.choice(Resize.ops)
        plane = (rng.randint(1, 20), rng.randint(1, 20))
        return keeping_channels(op, image, plane, rng.choice(COORDINATES))
    if kind == "depth_to_space":
        block = rng.choice([(2, 2), (1, 3)])
        plane = image[2] * block[0], image[3] * block[1] - 2
        shape = image[0], channels * math.prod(block), *image[2:]
        return depth_to_space_of(shape, block, (0, 1), plane)
    shape = rng.choice([image, image, rows])
    return Workload("map", shape, shape[1])


def random_workload(rng, kind):
    channels = rng.choice([1, 3, 8, 12, 16, 17, 24, 32, 48])
    if kind in PRODUCTS:
        return random_stacks(rng, kind)
    if kind in STREAMS:
        return random_stream(rng, kind, channels)
    if kind == "dense":
        return Workload("dense", (rng.choice([1, 2, 7, 30]), channels), rng.choice([1, 10, 64, 75]))
    size = [rng.choice([1, 2, 5, 7, 13, 22]) for _ in range(2)]
    batch = rng.choice([1, 1, 2])
    if kind in ("lrn", "channel_shuffle", "copy"):
        groups = rng.choice([g for g in (1, 2, 3, 4, 4, 8) if channels % g == 0])
        lrn = (rng.choice([3, 5]), 2.0, 0.7, rng.choice([0.5, 0.75, 1.0, 0.6]))
        fields = {"lrn": lrn, "channel_shuffle": (groups,), "copy": ()}[kind]
        return Workload(kind, (batch, channels, *size), channels, *fields)
    window = tuple(rng.choice([1, 2, 3, 3, 5, 7, 11]) for _ in range(2))
    strides = tuple(rng.choice([1, 1, 2, 3]) for _ in range(2))
    dilation = tuple(rng.choice([1, 1, 1, 2]) for _ in range(2))
    if kind == "winograd":
        window = rng.choice([(3, 3), (3, 3), (5, 5), (1, 7), (3, 1), (7, 7)])
        strides = rng.choice([(1, 1), (1, 1), (2, 2)])
        dilation = (1, 1)
    if kind == "pointwise":
        window = (1, 1)
    if kind == "conv1d":
        size = [1, rng.choice([9, 70])]
        window = (1, window[1])
        dilation = (1, dilation[1])
    if kind == "wide":
        window = (window[0], rng.choice([5, 7, 13, 31]))
    padding = tuple(rng.randint(0, window[i % 2] // 2) for i in range(4))
    size = [max(s, (k - 1) * d + 1) for s, k, d in zip(size, window, dilation)]
    op = "conv2d"
    groups = 1
    outputs = rng.choice([1, 5, 16, 24, 34, 64])
    extra = ()
    if kind.endswith("pool2d"):
        op = kind
        outputs = channels
        extra = [tuple(rng.randint(0, p) for p in padding)] if kind == "avg_pool2d" else ()
    elif kind == "depthwise":
        groups = channels
        outputs = channels * rng.choice([1, 1, 1, 2])
    elif kind == "wide":
        groups = outputs = channels
    elif kind == "grouped":
        groups = rng.choice([2, 3, 4])
        channels = groups * rng.choice([2, 6, 8])
        outputs = groups * rng.choice([1, 6, 16, 34])
    shape = (batch, channels, *size)
    return Workload(
        op,
        shape,
        outputs,
        window,
        strides,
        padding,
        dilation,
        *(extra if op != "conv2d" else [groups]),
    )


def random_kernel(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    while True:
        w = random_workload(rng, kind)
        cpu = rng.choice(CPUS)
        layouts = [random_layout(rng, w.shape[1]), random_layout(rng, w.channels)]
        if w.op != "conv2d" or (kind == "depthwise" and rng.random() < 0.5):
            layouts = [MATRIX if len(w.shape) < 4 else layouts[kind == "depth_to_space"]] * 2
        configs = proposals(w, *layouts, cpu)
        assert configs and configs[0].kernel != "winograd"
        rare = ("winograd", "wide")
        if configs := [c for c in configs if c.kernel == kind or {kind, c.kernel}.isdisjoint(rare)]:
            break
    config = rng.choice([configs[0], rng.choice(configs)])
    for _ in range(rng.randrange(4)):
        config = rng.choice(neighbours(w, config, cpu) or [config])
    epilogue = rng.choice([(), RELU, RESIDUAL, SWISH, GATED])
    return Kernel(Task(w, () if len(w.shape) == 3 else epilogue), config)


KINDS = ["conv2d", "pointwise", "grouped", "depthwise", "dense", "winograd"]
KINDS += ["max_pool2d", "avg_pool2d", "lrn", "channel_shuffle", "copy"]
STREAMS = ["rows", "reduction", "group_norm", "lookup", "resize", "depth_to_space", "map"]
KINDS += ["conv1d", "wide", *PRODUCTS, *STREAMS]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", KINDS)
def test_random_kernel_matches_numpy(kind, seed):
    kernel = random_kernel(kind, seed)
    arguments, expected = example(kernel, np.random.default_rng(seed))
    assert_close(run_alone(kernel, arguments), expected, kernel.config.out_layout)
    if kind != "resize":  # which neighbours of no weight it reads is its own choice
        assert_keeps_special_values(kernel, seed)


def edited_kernel(kind, seed):
    """Knobs and layouts that nobody would propose, as long as they pass the check."""
    rng = random.Random(f"edited {kind} {seed}")
    task, config = random_kernel(kind, seed)
    w = task.workload
    for _ in range(60):
        knob = {rng.choice(config.knobs)[0]: rng.choice([0, 1, 2, 3, 4, 7, 16, 32, 1000])}
        layouts = random_layout(rng, w.shape[1]), random_layout(rng, w.channels)
        edits = [
            replace(config, knobs=tuple((dict(config.knobs) | knob).items())),
            replace(config, in_layout=layouts[0]),
            replace(config, out_layout=layouts[1]),
        ]
        if not config_fault(w, edit := rng.choice(edits)):
            config = edit
    return Kernel(task, config)


@pytest.mark.parametrize("kind", KINDS)
def test_an_edited_config_that_passes_the_check_matches_numpy(kind):
    kernel = edited_kernel(kind, 0)
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_alone(kernel, arguments), expected, kernel.config.out_layout)


@pytest.mark.parametrize("kind", KINDS)
def test_random_kernel_survives_the_passes_of_a_model_build(kind):
    kernel = random_kernel(kind, "model")
    arguments, expected = example(kernel, np.random.default_rng(0))
    (actual,) = run_in_model([([kernel], arguments)])
    assert_close(actual, expected, kernel.config.out_layout)


@pytest.mark.parametrize(
    "size, vectors, layout", [(34, 5, "NCHW8c"), (20, 3, "NHWC"), (26, 2, "NCHW8c")]
)
def test_groups_that_end_inside_a_vector(size, vectors, layout):
    w = Workload("conv2d", (1, 24, 5, 5), 4 * size, groups=4)
    knobs = dict(lanes=8, vectors=vectors, pixels=2, unroll=4, chunks=2, splits=1, gather=0)
    kernel = Kernel(Task(w, RESIDUAL), Config("direct", layout, layout, tuple(knobs.items())))
    assert DirectGeometry(w, kernel.config).per_group
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_in_model([([kernel], arguments)])[0], expected, layout)
    assert_keeps_special_values(kernel, 0)


@pytest.mark.parametrize("tile", [2, 4, 6])
def test_winograd_error_is_small_over_many_channels(tile):
    w = Workload("conv2d", (1, 512, 12, 12), 16, (3, 3), padding=(1, 1, 1, 1))
    knobs = dict(lanes=8, rows=tile, columns=tile, vectors=2, pixels=4, group=1, chunks=1, splits=1)
    kernel = Kernel(Task(w), Config("winograd", "NCHW16c", "NCHW16c", tuple(knobs.items())))
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_alone(kernel, arguments), expected, "NCHW16c")


@pytest.mark.parametrize("way", COORDINATES)
@pytest.mark.parametrize("op", Resize.ops)
def test_planes_are_resized_up_and_down(op, way):
    for size in [(23, 37), (3, 5), (7, 1)]:
        w = keeping_channels(op, (2, 3, 7, 9), size, way)
        kernel = Kernel(Task(w, RESIDUAL), proposals(w, "NCHW", "NCHW", AVX2)[0])
        arguments, expected = example(kernel, np.random.default_rng(0))
        assert_close(run_alone(kernel, arguments), expected, "NCHW")
    assert_close(run_in_model([([kernel], arguments)])[0], expected, "NCHW")


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("epilogue", [RESIDUAL, GATED])
def test_a_map_of_rows_shorter_than_a_vector(channels, epilogue):
    for shape, layout in ((45, channels), MATRIX), ((2, channels, 3, 7), "NHWC"):
        w = Workload("map", shape, channels)
        kernel = Kernel(Task(w, epilogue), proposals(w, layout, layout, AVX2)[0])
        arguments, expected = example(kernel, np.random.default_rng(0))
        assert_close(run_in_model([([kernel], arguments)])[0], expected, layout)


@pytest.mark.parametrize(
    "rows, first", [(1, "direct_streaming"), (2, "direct_streaming"), (3, "direct")]
)
def test_a_row_or_two_stream_their_weights(rows, first):
    w = Workload("dense", (rows, 100), 75)
    kernel = Kernel(Task(w, RESIDUAL), proposals(w, MATRIX, MATRIX, AVX2)[0])
    assert kernel.config.kernel == first
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_alone(kernel, arguments), expected, MATRIX)


@pytest.mark.parametrize("columns", [1, 3, 5, 40])
def test_a_transposed_left_operand_is_turned_whatever_the_width_of_the_product(columns):
    w = matmul_of(2, 45, 21, columns)
    left, *others = (Strided.whole(math.prod(shape)) for shape in w.tensor_shapes)
    w = replace(w, views=(left.transposed((2, 21, 45), (0, 2, 1)), *others))
    kernel = Kernel(Task(w), proposals(w, MATRIX, MATRIX, AVX2)[0])
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_in_model([([kernel], arguments)])[0], expected, MATRIX)


def test_attention_over_fewer_keys_than_a_vector_has_lanes():
    w = attention_of(1, 5, 8, 3, 16)
    kernel = Kernel(Task(w), proposals(w, MATRIX, MATRIX, AVX2)[0])
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_in_model([([kernel], arguments)])[0], expected, MATRIX)


def test_sharing_a_large_plane_does_not_overflow():
    w = Workload("copy", (1, 2, 601, 1001), 2)
    kernel = Kernel(Task(w), proposals(w, "NHWC", "NHWC", AVX2)[0])
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_alone(kernel, arguments), expected, "NHWC")


def test_arithmetic_steps():
    steps = (
        step("prelu", ("step", 0), ("channel", 0)),
        step("subtract", ("scalar", 0.5), ("step", 1)),
        step("abs", ("step", 2)),
        step("sqrt", ("step", 3)),
        step("negative", ("step", 4)),
        step("minimum", ("step", 5), ("tensor", 1)),
        step("divide", ("step", 6), ("scalar", 6)),
    )
    w = Workload("copy", (2, 16, 3, 3), 16)
    kernel = Kernel(Task(w, steps), proposals(w, "NCHW8c", "NCHW8c", AVX2)[0])
    arguments, expected = example(kernel, np.random.default_rng(0))
    assert_close(run_alone(kernel, arguments), expected, "NCHW8c")


def concat_parts(layout):
    same = {"window": (3, 3), "padding": (1, 1, 1, 1)}
    tasks = [
        Task(Workload("conv2d", (2, 16, 7, 9), 24, **same), RESIDUAL),
        Task(Workload("copy", (2, 8, 7, 9), 8)),
        Task(Workload("max_pool2d", (2, 16, 7, 9), 16, **same), RELU),
    ]
    # Parts with vectors of different widths, some too small to be shared among threads.
    cpus = [AVX2, Cpu(4, 16, 1), Cpu(8, 16, 1)]
    return [Kernel(t, proposals(t.workload, layout, layout, c)[0]) for t, c in zip(tasks, cpus)]


@pytest.mark.parametrize(
    "layout, executor",
    [("NCHW8c", "graph"), ("NHWC", "vm" if IR == "relay" else "graph"), ("NCHW", "graph")],
)
def test_concat_and_like_convs_in_one_model(layout, executor):
    parts = concat_parts(layout)
    task = parts[0].task
    twins = [Kernel(task, c) for c in proposals(task.workload, layout, layout, AVX2)[:2]]
    rng = np.random.default_rng(0)
    calls = []
    expected = []
    for kernels in [parts, twins[:1], twins[1:]]:
        examples = [example(kernel, rng) for kernel in kernels]
        calls.append((kernels, [array for arguments, _ in examples for array in arguments]))
        expected.append(np.concatenate([result for _, result in examples], 1))
    for actual, wanted in zip(run_in_model(calls, executor), expected, strict=True):
        assert_close(actual, wanted, layout)
