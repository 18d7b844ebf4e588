"""The vector functions of our kernels against numpy, over all of float32."""

import itertools

import numpy as np
import pytest

from tests.support.kernel_reference import STEPS
from tests.support.kernel_runs import run_alone, run_in_model
from tests.support.workloads import (
    lines_of,
)
from tvm_graph_tuner_ext.graph.epilogues import LIBRARY_OPS, STEP_OPS, Operand, Step, Task
from tvm_graph_tuner_ext.graph.workloads import FLOAT64_FUNCTIONS, MATRIX, Workload
from tvm_graph_tuner_ext.kernels.space import proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel

SPECIAL = [0.0, 1.0, 2.0, 3.0, 0.5, 1e-45, 3.4e38, np.inf, np.nan]
NEAR_ONE = np.geomspace(1e-7, 1, 100)
SIZES = np.r_[
    SPECIAL,
    np.geomspace(1e-44, 3e38, 1000),
    np.linspace(0, 110, 1000),
    np.arange(0, 21000, 7) * (np.pi / 2),
    1 + NEAR_ONE,
    1 - NEAR_ONE,
]


def results(op, *operands, lanes=8):
    """Ours, and numpy's in float64."""
    arrays = [np.float32(x)[None] for x in operands]
    w = Workload("map", arrays[0].shape, arrays[0].size)
    step = Step(op, (Operand("step", 0), *(Operand("tensor", i) for i in range(len(arrays) - 1))))
    kernel = Kernel(Task(w, (step,)), proposals(w, MATRIX, MATRIX, Cpu(lanes, 16, 2))[0])
    actual = run_alone(kernel, arrays)
    if lanes != 8:  # TVM's whole lowering shares registers
        np.testing.assert_array_equal(run_in_model([([kernel], arrays)])[0], actual)
    with np.errstate(all="ignore"):
        return actual[0], np.float32(STEPS[op](*map(np.float64, arrays)))[0]


def test_every_step_has_a_reference():
    assert STEPS.keys() == STEP_OPS


@pytest.mark.parametrize("op", sorted({*LIBRARY_OPS, "rsqrt", "floor", "ceil"} - {"power"}))
def test_a_function_is_accurate_over_the_whole_range(op):
    x = np.r_[SIZES, -SIZES]
    # Near a zero of theirs, an angle is only known so well.
    atol = 1e-10 if op in ("sin", "cos", "tan") else 1e-37
    np.testing.assert_allclose(*results(op, x), rtol=5e-6, atol=atol)


def test_every_function_survives_the_passes_of_a_model_build():
    x = np.linspace(0.1, 0.9, 24, dtype="float32")[None]
    calls = []
    w = Workload("map", x.shape, x.size)
    ops = [op for op in LIBRARY_OPS if op != "power"]
    for op in ops:
        task = Task(w, (Step(op, (Operand("step", 0),)),))
        calls.append(([Kernel(task, proposals(w, MATRIX, MATRIX, Cpu(8, 16, 1))[0])], [x]))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run_in_model(calls), [STEPS[op](x) for op in ops], rtol=5e-6)


@pytest.mark.parametrize("lanes", [4, 16])
def test_one_huge_angle_among_others_is_reduced_in_full(lanes):
    x = np.where(np.eye(16), 1e9, np.nan).ravel()
    np.testing.assert_allclose(*results("sin", x, lanes=lanes), rtol=1e-6)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_power_is_rounded_once(lanes):
    rng = np.random.default_rng(0)
    special = np.r_[SPECIAL, np.negative(SPECIAL)]
    corners = np.array(list(itertools.product(special, special))).T
    x = np.r_[corners[0], np.geomspace(1e-44, 3e38, 999), rng.uniform(0.5, 2, 999)]
    y = np.r_[corners[1], rng.normal(0, 1, 999), rng.normal(0, 90, 999)]
    np.testing.assert_allclose(*results("power", x, y, lanes=lanes), rtol=1.2e-7, atol=2e-45)


def test_whole_powers_are_exact():
    x, y = np.array(list(itertools.product(range(-15, 16), range(7)))).T
    np.testing.assert_array_equal(results("power", x, y)[0], x**y)


@pytest.mark.parametrize("op", ["if_less", "if_less_equal"])
def test_a_choice_takes_the_second_side_for_a_nan(op):
    x, y = np.array(list(itertools.product(SPECIAL, SPECIAL))).T
    np.testing.assert_array_equal(*results(op, x, y, np.ones_like(x), -x))


@pytest.mark.parametrize(("op", "operands"), [("gelu", 1), ("gate", 2)])
def test_an_activation_is_accurate_over_the_whole_range(op, operands):
    size = np.geomspace(1e-6, 1e30, 510)
    actual, expected = results(op, *[np.r_[size, -size, 0, np.inf, np.nan]] * operands)
    np.testing.assert_allclose(actual, expected, rtol=3e-6, atol=1e-6)
    np.testing.assert_allclose(actual[:50], expected[:50], rtol=1e-5)


def in_float64(op, x, lanes=8):
    w = lines_of(op, (1, 1, len(x)), "float64")
    return Kernel(Task(w), proposals(w, MATRIX, MATRIX, Cpu(lanes, 16, 2))[0]), [x[None, None]]


@pytest.mark.parametrize("op", FLOAT64_FUNCTIONS)
def test_a_function_is_accurate_over_all_of_float64(op):
    near_one = np.geomspace(1e-16, 1, 200)
    wide = np.geomspace(5e-324, 1.7e308, 3000)
    sizes = np.r_[SIZES, wide, np.linspace(0, 760, 3000), np.linspace(0, 7, 3000)]
    sizes = np.r_[sizes, np.linspace(1e5, 2e6, 500), 1 + near_one, 1 - near_one]
    x = np.r_[sizes, -sizes]
    with np.errstate(all="ignore"):
        expected = STEPS[op](x)
    kernel, arguments = in_float64(op, x)
    np.testing.assert_allclose(run_alone(kernel, arguments), expected, rtol=2e-15, atol=1e-307)


def test_every_function_of_float64_survives_the_passes_of_a_model_build():
    x = np.linspace(0.1, 0.9, 23)
    pairs = (in_float64(op, x, lanes=4) for op in FLOAT64_FUNCTIONS)
    with np.errstate(invalid="ignore"):
        expected = [STEPS[op](x) for op in FLOAT64_FUNCTIONS]
    np.testing.assert_allclose(run_in_model([([k], args) for k, args in pairs]), expected, 2e-15)
