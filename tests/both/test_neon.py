"""AArch64 code: its inner loops on the disassembly, and whole models under qemu."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import tvm_graph_tuner_ext as gt
from tests.both.test_kernels import RELU, RESIDUAL, SWISH
from tests.conftest import IR
from tests.support import onnx_nets, qemu
from tests.support.checks import assert_close, inputs_of, kernels_built
from tests.support.kernel_assembly import (
    arm_target,
    assembly,
    inner_loops,
    multiply_adds,
    stack_accesses,
)
from tests.support.workloads import attention_of, matmul_of
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import rounds_more
from tvm_graph_tuner_ext.kernels.family import in_neon_form
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel

RELEASE = Path(__file__).parents[1] / "fixtures/release-0.1"
CPU = Cpu(4, 32, 1)
A72 = "cortex-a72"
A76 = "cortex-a76"
N1 = "neoverse-n1"


def conv(inputs, size, outputs, window=1, stride=1, groups=1):
    shape = (1, inputs, size, size)
    padding = (window // 2,) * 4
    return Workload("conv2d", shape, outputs, (window,) * 2, (stride,) * 2, padding, groups=groups)


MATMUL = matmul_of(2, 126, 64, 96)
ATTENTION = attention_of(2, 126, 64, 96, 48)


def loops_of(family, w, layouts, steps, core):
    config = next(c for c in space.proposals(w, *layouts, CPU) if c.kernel == family)
    return inner_loops(assembly(Kernel(Task(w, steps), config), core))


# Most planes divide into tiles of one size, which halves the code to compile.
@pytest.mark.parametrize(
    "family, w, layouts, steps, core",
    [
        ("direct", conv(3, 72, 64, 7, 2), ("NCHW", "NCHW4c"), RELU, A76),
        ("direct", conv(64, 54, 64, 3), ("NCHW4c", "NCHW4c"), RESIDUAL, A76),
        ("direct", conv(58, 7, 256, stride=2), ("NCHW", "NCHW16c"), SWISH, N1),  # loads of two
        ("direct", conv(96, 7, 10), ("NCHW16c", "NCHW"), SWISH, A76),  # stores lane by lane
        ("direct", Workload("dense", (126, 768), 768), (MATRIX, MATRIX), RELU, A72),
        ("winograd", conv(128, 28, 128, 3), ("NCHW4c", "NCHW4c"), RESIDUAL, A76),
        ("matmul", MATMUL, (MATRIX, MATRIX), (), N1),
        ("attention", ATTENTION, (MATRIX, MATRIX), (), A76),
    ],
    ids=lambda value: str(value) if isinstance(value, str | Workload) else "",
)
def test_products_multiply_by_lane_and_do_not_spill(family, w, layouts, steps, core):
    loops = loops_of(family, w, layouts, steps, core)
    products = [loop for loop in loops if any(re.search(r"^fmla.*s\[[123]\]", x) for x in loop)]
    assert products and not any(map(stack_accesses, products))
    # Winograd's transforms may reload a pointer, and a long epilogue its constants.
    others = [line for loop in loops for line in stack_accesses(loop)]
    assert steps == SWISH or all(
        line.startswith(("ldr x", "ldr w", "ldp x", "ldp w")) for line in others
    )
    # With three issued a cycle, two in three must be multiply-adds to keep both pipes full.
    assert all(len(multiply_adds(loop)) >= 2 / 3 * len(loop) for loop in products)


def test_depthwise_loops_do_not_spill_or_compute_addresses():
    w = conv(32, 28, 32, 3, groups=32)
    loops = loops_of("window", w, ("NCHW4c", "NCHW4c"), RELU, A76)
    assert loops and not any(map(stack_accesses, loops))
    assert all(sum(x.startswith(("add", "sub")) for x in loop) <= 4 for loop in loops)


def test_a_spill_is_seen():
    knobs = dict(lanes=4, vectors=4, pixels=8, unroll=4, chunks=1, splits=1, gather=0, neon=1)
    config = Config("direct", MATRIX, MATRIX, tuple(knobs.items()))
    (loop,) = inner_loops(assembly(Kernel(Task(Workload("dense", (8, 64), 16)), config), A76))
    assert stack_accesses(loop)


def assert_right_under_qemu(plan, folder):
    file = str(RELEASE / "cnn.onnx")
    model = gt.load_model(file)
    load_backend().export(plan.build(*model, check=False), folder / "model.so", plan.target_here())
    inputs = inputs_of(*model)
    outputs = qemu.run_model(folder / "model.so", list(inputs.values()))
    assert_close(outputs, onnx_nets.reference(file, inputs))


@qemu.needs_qemu
def test_a_whole_model_is_right_under_qemu(tmp_path, monkeypatch):
    plan = gt.tune(
        str(RELEASE / "cnn.onnx"), target=arm_target(A76), budget=0, threads=2, winograd=False
    )
    convs = [x for x in plan.layers if x.kernel and x.kernel.config.kernel == "direct"]
    layer = [x for x in convs if x.op == "nn.conv2d" and x.workload.window == (3, 3)][-1]
    layouts = layer.kernel.config.in_layout, layer.kernel.config.out_layout
    winograd = next(filter(rounds_more, space.proposals(layer.workload, *layouts, plan.cpu)))
    edited = replace(layer, kernel=replace(layer.kernel, config=winograd))
    plan = replace(plan, layers=tuple(edited if x is layer else x for x in plan.layers))
    seen = kernels_built(monkeypatch)
    assert_right_under_qemu(plan, tmp_path)
    assert all(in_neon_form(config) for w, config in seen if w.has_weight)
    assert {config.kernel for _, config in seen} >= {"direct", "window", "winograd"}


@qemu.needs_qemu
@pytest.mark.filterwarnings("ignore:the plan was made by")
def test_a_released_plan_keeps_its_kernels_and_is_right_under_qemu(tmp_path, monkeypatch):
    plan = gt.Plan.load(RELEASE / f"aarch64/cnn-{IR}.plan.json")
    seen = kernels_built(monkeypatch)
    kept = {(layer.workload, layer.kernel.config) for layer in plan.layers if layer.kernel}
    assert_right_under_qemu(plan, tmp_path)
    assert kept and set(seen) == kept
