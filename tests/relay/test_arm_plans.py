"""Plans for ARM among TVM's templates, from MADE-UP logs. The code runs only under qemu."""

from collections import Counter

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.relay.test_gpu_plans import one_conv, pointwise_residual
from tests.support import qemu
from tests.support.checks import assert_close, untuned_numbers
from tests.support.relay_graphs import random_inputs
from tests.support.template_logs import convs_of, made_up_log
from tvm_graph_tuner_ext.backends.relay.backend import transforms_in

NEON = "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon"
NCHW = "conv2d_nchw_spatial_pack.arm_cpu"
NHWC = "conv2d_nhwc_spatial_pack.arm_cpu"
WINOGRAD = "conv2d_nchw_winograd.arm_cpu"


def log_with(model, name):
    return made_up_log([x for x in gt.extract_tasks(*model, NEON) if x.name == name])


def test_a_conv_has_tasks_in_every_layout():
    names = {task.name for task in gt.extract_tasks(*one_conv(k=3), NEON)}
    assert names >= {NCHW, NHWC, WINOGRAD, "conv2d_NCHWc.x86"}


def test_winograd_is_not_offered_in_float16_and_no_layout_is_complained_of(caplog):
    assert WINOGRAD not in {task.name for task in gt.extract_tasks(*one_conv("float16", k=3), NEON)}
    assert gt.extract_tasks(*one_conv(groups=2), NEON) and "not optimized" not in caplog.text


@qemu.needs_qemu
@pytest.mark.parametrize(
    "model, name, layout",
    [
        (pointwise_residual(), NHWC, "NHWC"),
        (one_conv(k=3, layout="NHWC"), NCHW, "NCHW"),
        (one_conv(k=3), "conv2d_NHWC_hybrid.arm_cpu", "NHWC"),
        (one_conv(k=3, channels=4), WINOGRAD, "NCHW"),
        (one_conv(k=3, groups=16), "depthwise_conv2d_nhwc.arm_cpu", "NHWC"),
        (one_conv("int8", k=3), "conv2d_NHWC_quantized_interleaved.arm_cpu", "NHWC"),
    ],
    ids=["nhwc", "nchw", "gemm", "winograd", "depthwise", "int8"],
)
def test_a_plan_takes_the_logged_template_and_is_right(model, name, layout, tmp_path):
    plan = gt.tune(*model, NEON, records=log_with(model, name), budget=0, output=tmp_path / "out")
    assert set(convs_of(plan)) == {(name, layout)} and plan.optimal
    assert Counter(transforms_in(plan.apply(*model))) == Counter(plan.transforms)
    inputs, expected = untuned_numbers(*model, random_inputs(*model))
    assert_close(qemu.run_model(tmp_path / "out/model.so", list(inputs.values())), expected)


def test_the_layout_follows_the_log_and_the_price_of_transforms():
    model = one_conv()
    tasks = [task for task in gt.extract_tasks(*model, NEON) if task.name in (NCHW, NHWC)]
    log = made_up_log(tasks, fastest=NHWC)
    for seconds, chosen in (0, NHWC), (np.inf, NCHW):
        plan = gt.tune(*model, NEON, records=log, budget=0, transform_cost=lambda _, s=seconds: s)
        assert convs_of(plan)[0][0] == chosen


def test_winograd_can_be_switched_off():
    model = one_conv(k=3, channels=4)
    log = made_up_log([x for x in gt.extract_tasks(*model, NEON) if "nchw" in x.name], WINOGRAD)
    assert convs_of(gt.tune(*model, NEON, records=log, budget=0, winograd=False)) == [
        (NCHW, "NCHW")
    ]
