"""ARM's records, in the drop-in tuners and in tune(). The code runs only under qemu."""

import itertools

import numpy as np
import pytest
import tvm
from tvm import autotvm, relay

import tvm_graph_tuner_ext as gt
from tests.support import qemu
from tests.support.records import CONV2D, conv_records
from tests.support.relay_graphs import Net, data
from tests.support.stock_tuning import compiled_with, tuned
from tvm_graph_tuner_ext.backends.relay.context import offline
from tvm_graph_tuner_ext.backends.relay.stock.queries import templates_of
from tvm_graph_tuner_ext.backends.relay.walk import dag_of
from tvm_graph_tuner_ext.kernels.templates import CONV, CONV_INT8_ARM, DENSE_PACK

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")

NEON = "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon"
DOT = "llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+dotprod"
DENSE = relay.op.get("nn.dense")


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(autotvm.tophub, "load_reference_log", lambda *_: pytest.fail("TopHub"))


def int8_chain(*channels):
    n = Net()
    x = data(channels[0], 2, dtype="int8")
    for cin, cout in itertools.pairwise(channels):
        weight = n.param((cout, cin, 1, 1), "w", -4, 4, "int8")
        x = relay.nn.conv2d(x, weight, channels=cout, kernel_size=(1, 1), out_dtype="int32")
        x = relay.cast(relay.clip(x, 0, 31), "int8")
    return n.finish(x)


def records_of(mod, target, fastest=()):
    """Synthetic records of every template, with those named `fastest` far ahead."""
    calls = [x for x in dag_of(mod["main"]) if getattr(x, "op", None) in (CONV2D, DENSE)]
    workloads = [w for call in calls for w in templates_of(call, tvm.target.Target(target))]
    with offline():
        tasks = [autotvm.task.create(w[0], w[1:], target) for w in workloads]
    records = conv_records(tasks, target=target)
    return [
        (
            given,
            result._replace(costs=(result.costs[0] * (1 if given.task.name in fastest else 9),)),
        )
        for given, result in records
    ]


def build_as_priced(tuner, model, target, tmp_path):
    tuner.write_opt_sch2record_file(tmp_path / "best.log")
    built, transforms = compiled_with(tmp_path / "best.log", *model, target=target)
    assert transforms == sorted(tuner.plan.transforms)
    return built


def kernels(plan):
    return [(x.kernel.config.kernel, x.kernel.source) for x in plan.layers if x.kernel]


@pytest.mark.parametrize("target, instruction", [(NEON, "smull"), (DOT, "sdot")])
def test_an_int8_log_builds_as_priced(target, instruction, tmp_path):
    model = int8_chain(64, 72, 16)
    tuner = tuned(*model, records_of(model[0], target), target=target)
    assert kernels(tuner.plan) == [(CONV_INT8_ARM, "record")] * 2
    assert instruction in build_as_priced(tuner, model, target, tmp_path).lib.get_source("asm")


@pytest.mark.usefixtures("templates_only")
def test_tune_takes_int8_records():
    model = int8_chain(64, 16)
    plan = gt.tune(*model, DOT, records=records_of(model[0], DOT), budget=0)
    assert kernels(plan) == [(CONV_INT8_ARM, "record")]
    assert "sdot" in plan.build(*model).lib.get_source("asm")
    on_x86 = gt.tune(*model, "llvm -mtriple=x86_64-linux-gnu", budget=0)
    assert kernels(on_x86) == [(CONV, "default")]


@qemu.needs_qemu
@pytest.mark.parametrize("target", [NEON, DOT])
def test_int8_builds_are_exact_under_emulation(target, tmp_path):
    mod, params = int8_chain(64, 16)
    tuner = tuned(mod, params, records_of(mod, target), target=target)
    x = np.random.default_rng(0).integers(-2, 3, (1, 64, 2, 2), "int8")
    expected = np.einsum("nchw,ocij->nohw", x, params["w0"], dtype="int32").clip(0, 31)
    builds = [
        (tuner.plan.build(mod, params), [x]),
        (build_as_priced(tuner, (mod, params), target, tmp_path), [x, params["w0"]]),
    ]
    for built, inputs in builds:
        built.export_library(tmp_path / "model.so", cc=qemu.COMPILER)
        np.testing.assert_array_equal(*qemu.run_model(tmp_path / "model.so", inputs), expected)


def test_a_record_that_tvm_cannot_build_is_passed_over(tmp_path):
    model = int8_chain(8, 8)
    tuner = tuned(*model, records_of(model[0], NEON, [CONV]), target=NEON)
    assert not tuner.plan.transforms
    build_as_priced(tuner, model, NEON, tmp_path)


@pytest.mark.parametrize("fastest", [(CONV, DENSE_PACK), ("conv2d_nchw_spatial_pack.arm_cpu",)])
def test_a_float_op_runs_the_template_with_its_fastest_record(fastest, tmp_path):
    n = Net()
    x = relay.nn.batch_flatten(n.conv(data(4, 2), 4, 4, k=1))
    x = relay.reshape(relay.nn.dense(x, n.weight(16, 16)), (1, 4, 2, 2))
    model = n.finish(n.conv(x, 4, 8, k=1))
    tuner = tuned(*model, records_of(model[0], NEON, fastest), ops=[CONV2D, DENSE], target=NEON)
    assert len(tuner.plan.transforms) == (4 if CONV in fastest else 0)
    names = str(list(build_as_priced(tuner, model, NEON, tmp_path).function_metadata))
    assert ("NCHWc" in names) == (CONV in fastest)
    assert DENSE_PACK not in fastest or "dense_pack" in names
