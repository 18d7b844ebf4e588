"""The search and the final check, on a made-up clock with made-up kernel times."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, inputs_of, run_built
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import installed_ir
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.kernels.spec import Config
from tvm_graph_tuner_ext.measure import device, models
from tvm_graph_tuner_ext.measure.models import ModelRun
from tvm_graph_tuner_ext.measure.worker import TrialFailed, Worker
from tvm_graph_tuner_ext.pipeline import folders, job, notes
from tvm_graph_tuner_ext.verify import runtimes, verdict

TRIAL = 0.5
pytestmark = pytest.mark.filterwarnings("error:.*jsonl, line")  # the search stores only sense


def ones(model, folder, runs):
    outputs = {x.name: np.ones(1, "float32") for x in model.graph.output}
    return runtimes.Results("ones", [outputs] * len(runs), [[]] * len(runs))


class Bench:
    """Stands in for the worker. Each trial takes TRIAL seconds of a clock of its own."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.trials = []
        self.patch = monkeypatch
        self.crashes = lambda config: False
        self.seconds = (1.0, 2.0)
        self.outputs = {"tuned": 1, "untuned": 1}
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(device, "usable_cores", lambda: 2)
        monkeypatch.setattr(models, "run_models", self.run_models)
        monkeypatch.setattr(runtimes, "onnx_runtime", ones)
        monkeypatch.setattr(verdict, "_location", lambda *_: "")
        monkeypatch.setattr(job, "outputs_of", self.outputs_of)
        monkeypatch.setattr(Worker, "start", lambda worker: None)
        monkeypatch.setattr(Worker, "launch", lambda worker: None)
        monkeypatch.setattr(Worker, "call", self.call)
        monkeypatch.setattr(job.BuildJob, "compile", self.compile)
        described = SimpleNamespace(description={"needs_tvm": ""}, digest="")
        monkeypatch.setattr(folders, "Library", lambda path: described)
        monkeypatch.setattr(job, "build_untuned_library", lambda *a: a[-1].write_text("untuned"))

    def compile(self, plan, path):
        path.write_text("untuned" if plan.untuned else "tuned")

    def run_models(self, *args):
        self.now += args[-1]
        return [ModelRun(seconds, []) for seconds in self.seconds[-len(args[1]) :]]

    def outputs_of(self, library, *_):
        return [np.full(1, self.outputs[library.read_text()], "float32")]

    def call(self, _, function, target, *args, timeout):
        if function.endswith("_compile"):
            return None
        workload = Task.from_json(args[0]).workload
        config = Config.from_json(args[1])
        self.now += TRIAL
        self.trials.append((workload, config))
        if self.crashes(config):
            raise TrialFailed("the process died")
        return workload.flops * (5e-12 if config.kernel == "winograd" else 2e-11)


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


@pytest.fixture
def tune(tmp_path):
    def call(widths=(16, 128), budget=20, **options):
        model = gt.load_model(onnx_nets.conv_net(tmp_path / "net.onnx", widths))
        return gt.tune(*model, budget=budget, transform_cost=lambda t: 1e-6, threads=1, **options)

    return call


def kernels(plan):
    return [layer.kernel for layer in plan.layers if layer.kernel]


def test_the_budget_is_kept_and_goes_where_the_time_is(bench, tune):
    plan = tune()
    assert 0.85 * 20 <= bench.now <= 1.05 * 20
    assert plan.spent["measuring"] == pytest.approx(bench.now)
    channels = [workload.channels for workload, _ in bench.trials]
    assert channels.count(128) > 3 * channels.count(16) > 0
    assert kernels(plan)[1].source == "measured"


def test_stored_trials_count_against_the_budget(bench, tune):
    first = tune()
    count = len(set(bench.trials))
    timings = len(bench.trials)
    assert tune().cost == pytest.approx(first.cost) and len(bench.trials) == timings
    assert [k.source for k in kernels(tune(budget=0))][1] == "measured"
    tune(budget=30)
    assert len(set(bench.trials)) > count + 5


def test_a_second_model_spends_its_budget_on_what_is_new(bench, tune):
    tune(budget=40)
    known = set(bench.trials)
    bench.trials.clear()
    tune(widths=(16, 128, 64), budget=15)
    channels = [workload.channels for workload, _ in bench.trials]
    others = [workload for workload, _ in set(bench.trials) - known if workload.channels != 64]
    assert channels.count(64) >= 15 and len(others) <= 3


def test_the_plan_is_priced_by_timings_that_took_no_part_in_the_choice(bench, tune):
    def lucky_at_first(worker, *args, **options):
        seconds = bench.call(*args, **options)
        return seconds and seconds * (1 if bench.trials.count(bench.trials[-1]) == 1 else 1.25)

    bench.patch.setattr(Worker, "call", lucky_at_first)
    layer = max(tune(winograd=False).layers, key=lambda x: x.kernel.seconds if x.kernel else 0)
    assert layer.kernel.seconds == pytest.approx(1.25 * layer.workload.flops * 2e-11)


def test_a_kernel_that_crashes_is_tried_once_and_never_chosen(bench, tune):
    bench.crashes = lambda config: config.kernel == "winograd"
    tune()
    plan = tune(budget=30)
    crashed = [trial for trial in bench.trials if bench.crashes(trial[1])]
    assert crashed and len(crashed) == len(set(crashed))
    assert not any(bench.crashes(kernel.config) for kernel in kernels(plan))


def test_winograd_can_be_turned_off(bench, tune):
    assert kernels(tune())[1].config.kernel == "winograd"
    assert "winograd" not in [kernel.config.kernel for kernel in kernels(tune(winograd=False))]


def test_progress_counts_down_the_whole_job(bench, tune):
    seen = []
    tune(progress=lambda message, left: seen.append((bench.now, left)))
    known = [(now, left) for now, left in seen if left is not None]
    assert [left for _, left in seen[-len(known) :]] == [left for _, left in known]
    assert all(now + left > bench.now for now, left in known) and known[0][1] > 20


def test_a_budget_of_zero_measures_nothing(bench, tune):
    plan = tune(budget=0)
    assert not bench.trials and plan.timing is None and len(kernels(plan)) == 2


@pytest.mark.skipif(installed_ir() != "relay", reason="only Relay has autotvm")
def test_the_kernel_log_feeds_autotvm_and_a_later_run(bench, tune, tmp_path):
    from tvm import autotvm

    tune(budget=40, output=tmp_path)
    records = list(autotvm.record.load_from_file(str(tmp_path / "kernels.log")))
    assert 128 in {inp.task.args[1][1][0] for inp, _ in records}
    assert kernels(tune(budget=0, records=records))[1].source == "record"


@pytest.mark.parametrize(
    ("seconds", "wrong", "delivered", "warning"),
    [
        ((1.0, 2.0), "", "tuned", ""),
        ((2.0, 1.0), "", "untuned", "the untuned model is delivered (1000.000 ms), as it was"),
        ((1.0, 2.0), "tuned", "untuned", "the untuned model is delivered (2000.000 ms), as the"),
        ((2.0, 1.0), "untuned", "tuned", "the untuned model was the faster, but is wrong"),
    ],
)
def test_the_slower_or_wrong_model_is_never_delivered(
    bench, tune, tmp_path, recwarn, seconds, wrong, delivered, warning
):
    bench.seconds = seconds
    bench.outputs[wrong] = 1.1
    plan = tune(widths=(16,), budget=3, output=tmp_path)
    assert (tmp_path / "model.so").read_text() == delivered
    assert gt.Plan.load(tmp_path / "plan.json").untuned == plan.untuned == (delivered == "untuned")
    assert (plan.check.reference, plan.check.error) == ("ones", 0)
    said = [str(w.message)[: len(warning)] for w in recwarn if w.category is gt.TunerWarning]
    assert said == [warning] * bool(warning)
    assert ("UNTUNED" in str(plan).splitlines()[0]) == plan.untuned


def test_a_plan_that_lost_builds_the_untuned_model(tune, tmp_path):
    plan = replace(tune(widths=(16,), budget=0), untuned=True)
    mod, params = gt.load_model(tmp_path / "net.onnx")
    applied = load_backend().read(plan.apply(mod, params), None)
    assert [node.op for node in applied.nodes] == ["nn.conv2d", "maximum"]
    inputs = inputs_of(mod, params)
    expected = onnx_nets.reference(str(tmp_path / "net.onnx"), inputs)
    assert_close(run_built(plan.build(mod, params), inputs), expected)


def test_a_refusal_is_noted_once_for_each_reason(tune, monkeypatch):
    monkeypatch.setattr(notes, "refusals", lambda w: ["too odd", f"{w.channels} is unlucky"])
    first = "conv2d 1x8x12x12 -> 16 k3x3 s1"
    second = "conv2d 1x16x12x12 -> 128 k3x3 s1"
    assert [note for note in tune(budget=0).notes if "of ours" in note] == [
        f"no kernel of ours runs {first} or 1 more: too odd",
        f"no kernel of ours runs {first}: 16 is unlucky",
        f"no kernel of ours runs {second}: 128 is unlucky",
    ]


def test_a_failure_to_write_leaves_the_earlier_results(bench, tune, tmp_path, monkeypatch):
    out = tmp_path / "out"
    tune(widths=(16,), budget=0, output=out)
    (out / "model.so").write_text("earlier")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert before.keys() - {"kernels.log"} == set(folders.FILES) - {"kernels.log"}
    monkeypatch.setattr(load_backend(), "write_records", lambda *_: os.stat(out / "missing"))
    with pytest.raises(gt.TunerError, match="cannot write to .*out: No such file"):
        tune(budget=0, output=out)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
