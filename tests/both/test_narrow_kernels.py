"""Kernels on bytes and in bfloat16 against numpy, and the instructions that they compile to."""

import random
import re
from dataclasses import replace
from itertools import count, takewhile

import numpy as np
import pytest
import tvm

from tests.both.test_kernels import (
    RELU,
    RESIDUAL,
    SEEDS,
    assert_close,
    random_layout,
    random_workload,
    step,
)
from tests.both.test_neon import ATTENTION, MATMUL, conv
from tests.conftest import IR
from tests.support.dots import stand_in
from tests.support.kernel_assembly import (
    arm_target,
    assembly,
    inner_loops,
    multiply_adds,
    stack_accesses,
)
from tests.support.kernel_reference import example, laid_out, operator
from tests.support.kernel_runs import compile_kernel, run_alone, run_in_model
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.epilogues import TENSORS, Task
from tvm_graph_tuner_ext.graph.workloads import BYTES, MATRIX, Workload
from tvm_graph_tuner_ext.kernels.arguments import pack_weight
from tvm_graph_tuner_ext.kernels.families import config_fault
from tvm_graph_tuner_ext.kernels.space import neighbours, proposals
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel

CPUS = {
    "vpdpbusd": [Cpu(16, 32, 2), Cpu(8, 16, 1)],
    "sdot": [Cpu(4, 32, 2)],
    "pmaddwd": [Cpu(8, 16, 2), Cpu(16, 32, 1), Cpu(4, 16, 1)],
    "int16": [Cpu(4, 32, 3)],
    "vdpbf16ps": [Cpu(16, 32, 2)],
    "bfdot": [Cpu(4, 32, 1)],
}
FLOAT_DOTS = "vdpbf16ps", "bfdot"


def requantized(rng, scale):
    """Scaled, perhaps with a residual, and rounded to a byte."""
    steps = [step("multiply_add", ("step", 0), ("scalar", scale), ("channel", 0))]
    if rng.random() < 0.5:
        residual = f"tensor_{rng.choice(BYTES)}", 1
        steps.append(step("multiply_add", residual, ("scalar", 0.25), ("step", 1)))
    return (*steps, step(rng.choice(BYTES), ("step", len(steps))))


def on_bytes(rng, w, dot):
    """The workload in a narrow type, with an epilogue for it."""
    byte = rng.choice(BYTES)
    if w.op in ("matmul", "attention"):
        return replace(w, dtypes=("int16", "int16", "int32")), ()
    if w.has_weight:
        weight = "int8" if dot in ("vpdpbusd", "sdot") else rng.choice([*BYTES, "int16"])
        w = replace(w, dtypes=(byte, weight, "int32"), has_zero_point=True)
        return w, rng.choice([(), RELU, requantized(rng, 1e-3), requantized(rng, 1e-3)])
    if w.op == "map":
        dtypes = rng.choice(list(TENSORS.values())), "float32", "float32"
        return replace(w, dtypes=dtypes), requantized(rng, 0.7)
    if w.op == "avg_pool2d":
        return replace(w, dtypes=(byte, byte, "float32")), rng.choice([(), requantized(rng, 0.7)])
    return replace(w, dtypes=(byte,) * 3), ()


def random_kernel(kind, dot, seed):
    rng = random.Random(f"{kind} {dot} {seed}")
    family = kind if kind == "winograd" else ""
    while True:
        w = random_workload(rng, kind)
        cpu = replace(rng.choice(CPUS[dot or "pmaddwd"]), dots=(dot,))
        steps = () if w.op in ("matmul", "attention") else rng.choice([(), RESIDUAL])
        w, steps = (w, steps) if dot in FLOAT_DOTS else on_bytes(rng, w, dot)
        layouts = [random_layout(rng, w.shape[1]), random_layout(rng, w.channels)]
        if w.op != "conv2d":
            layouts = [MATRIX if len(w.shape) < 4 else layouts[0]] * 2
        if configs := [
            c
            for c in proposals(w, *layouts, cpu)
            if c.kernel.startswith(family) and c.kernel.endswith(dot)
        ]:
            break
    config = rng.choice(configs)
    for _ in range(rng.randrange(4)):
        config = rng.choice(neighbours(w, config, cpu) or [config])
    return Kernel(Task(w, steps), config)


def assert_right(kernel, actual, expected):
    layout = kernel.config.out_layout
    dtype = kernel.task.result_type
    assert actual.dtype == dtype
    if dtype == "float32":
        # An attention rounds its shares too.
        loose = kernel.task.workload.op == "attention"
        assert_close(actual, expected, layout, 2e-2 if loose else 1e-4)
    else:
        off = np.abs(actual - laid_out(expected, layout, "float64"))
        assert (
            off.max() <= bool(kernel.task.epilogue) and np.count_nonzero(off) <= 1 + off.size / 100
        )


PRODUCTS = ["conv2d", "pointwise", "grouped", "dense", "conv1d"]
CASES = [(kind, dot) for kind in PRODUCTS for dot in CPUS]
CASES += [("winograd", dot) for dot in ("pmaddwd", "int16")]
CASES += [("matmul", dot) for dot in ("pmaddwd", "int16", *FLOAT_DOTS)]
CASES += [("attention", dot) for dot in FLOAT_DOTS]
STREAMS = ["depthwise", "max_pool2d", "avg_pool2d", "channel_shuffle", "copy", "map"]
CASES += [(kind, "") for kind in STREAMS]


@pytest.mark.parametrize("seed", range(SEEDS // 2))
@pytest.mark.parametrize("kind, dot", CASES)
def test_random_kernel_matches_numpy(kind, dot, seed, monkeypatch):
    kernel = random_kernel(kind, dot, seed)
    stand_in(monkeypatch, kernel.config["lanes"])
    arguments, expected = example(kernel, np.random.default_rng(seed))
    actual = run_in_model([([kernel], arguments)])[0] if seed % 2 else run_alone(kernel, arguments)
    assert_right(kernel, actual, expected)


@pytest.mark.parametrize("dot", ["vpdpbusd", "sdot", "pmaddwd", "int16"])
@pytest.mark.parametrize("dtype, x, zero", [("uint8", 255, 0), ("int8", -128, 127)])
def test_no_sum_of_extreme_values_saturates(dot, dtype, x, zero, monkeypatch):
    w = Workload("dense", (3, 8192), 32, dtypes=(dtype, "int8", "int32"), has_zero_point=True)
    cpu = replace(CPUS[dot][0], dots=(dot,))
    config = next(c for c in proposals(w, MATRIX, MATRIX, cpu) if c.kernel.endswith(dot))
    stand_in(monkeypatch, cpu.lanes)
    ends = np.tile([-128, 127], 16)
    weight = pack_weight(w, config, np.repeat(ends[:, None], 8192, 1).astype("int8"))
    arguments = np.full(w.shape, x, dtype), weight, np.array([zero], "int32")
    assert (run_alone(Kernel(Task(w), config), arguments) == 8192 * (x - zero) * ends).all()


@pytest.mark.parametrize("tile, weight", [((4, 4), "int8"), ((4, 3), "int16"), ((2, 2), "uint8")])
def test_winograd_is_exact_on_extreme_values_up_to_the_depth_that_it_takes(tile, weight):
    knobs = dict(lanes=4, rows=tile[0], columns=tile[1], vectors=1, pixels=4)
    knobs |= dict(group=1, chunks=1, splits=1)
    config = Config("winograd_int16", "NHWC", "NHWC", tuple(knobs.items()))
    dtypes = "uint8", weight, "int32"
    sizes = (
        Workload("conv2d", (1, c, 6, 12), 4, (3, 3), dtypes=dtypes, has_zero_point=True)
        for c in count(1)
    )
    *_, w = takewhile(lambda w: not config_fault(w, config), sizes)
    low, high = (-255, 255) if weight == "int16" else (np.iinfo(weight).min, np.iinfo(weight).max)
    stripes = np.indices((6, 12)) // 2 % 2
    # The largest sums on the left, and the largest transformed inputs on the right.
    plane = np.where(np.arange(12) < 4, 0, 255 * (stripes[0] ^ stripes[1]))
    data = np.broadcast_to(plane, w.shape)
    checks = np.where(np.indices((3, 3)).sum(0) % 2, high, low)
    filters = np.stack(np.broadcast_arrays(low, high, checks, low + high - checks))
    filters = np.broadcast_to(filters[:, None], w.weight_shape)
    packed = pack_weight(w, config, filters.astype(weight))
    arguments = laid_out(data, "NHWC", "uint8"), packed, np.array([255], "int32")
    expected = laid_out(operator(w, data - 255.0, filters), "NHWC", "int64")
    assert w.shape[1] >= 64 and (run_alone(Kernel(Task(w), config), arguments) == expected).all()


def x86(core):
    return {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": core}


FLOATS = conv(256, 12, 64)
INTEGERS = replace(FLOATS, dtypes=("uint8", "int8", "int32"), has_zero_point=True)


@pytest.mark.parametrize(
    "target, w, instruction",
    [
        (x86("cascadelake"), INTEGERS, "vpdpbusd.*zmm"),
        (x86("alderlake"), INTEGERS, "vpdpbusd.*ymm"),
        (x86("skylake-avx512"), INTEGERS, "vpmaddwd.*zmm"),
        (x86("znver3"), INTEGERS, "vpmaddwd.*ymm"),
        (arm_target("cortex-a76"), INTEGERS, "sdot"),
        (arm_target("cortex-a72"), INTEGERS, "smlal"),
        (x86("znver4"), FLOATS, "vdpbf16ps.*zmm"),
        (x86("znver4"), MATMUL, "vdpbf16ps.*zmm"),
        (x86("znver4"), ATTENTION, "vdpbf16ps.*zmm"),
        (arm_target("neoverse-v1"), FLOATS, "bfdot"),
    ],
    ids=lambda value: value["mcpu"] if isinstance(value, dict) else str(value),
)
def test_a_target_gets_its_own_instruction(target, w, instruction):
    info = load_toolchain().target(target)
    layout = MATRIX if w.op in ("matmul", "attention") else "NHWC"
    config = proposals(w, layout, layout, Cpu(info.lanes, info.registers, 1, dots=info.dots))[0]
    module = compile_kernel(Kernel(Task(w), config), tvm.target.Target(target))
    text = module.get_source("asm") if IR == "relay" else module.inspect_source("asm")
    assert len(re.findall(instruction, text)) >= 8
    assert "pmaddubsw" not in text and not re.search(r"(call|bl)\w*\s+(graph_tuner|__trunc)", text)


@pytest.mark.parametrize(
    "core, dot, w",
    [
        ("cortex-a72", "int16", INTEGERS),
        ("cortex-a72", "int16", replace(INTEGERS, window=(3, 3))),
        ("cortex-a76", "sdot", INTEGERS),
        ("neoverse-v1", "bfdot", FLOATS),
    ],
    ids=str,
)
def test_arm_loops_are_mostly_products_and_do_not_spill(core, dot, w):
    config = proposals(w, "NHWC", "NHWC", Cpu(4, 32, 1, dots=(dot,)))[0]
    loops = inner_loops(assembly(Kernel(Task(w), config), core))
    assert config.kernel.endswith(dot) and loops and not any(map(stack_accesses, loops))
    least = 0.5 if dot == "bfdot" else 2 / 3
    assert all(len(multiply_adds(loop)) >= least * len(loop) for loop in loops)
