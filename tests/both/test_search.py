"""The search and the final check, on a made-up clock with made-up kernel times."""

import math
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
from tvm_graph_tuner_ext.backends.toolchain import installed_ir, load_toolchain
from tvm_graph_tuner_ext.codegen.objects import linker_name
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import in_float32, is_template
from tvm_graph_tuner_ext.kernels.spec import Config, Kernel
from tvm_graph_tuner_ext.measure import device, models, rivals
from tvm_graph_tuner_ext.measure.models import ModelRun
from tvm_graph_tuner_ext.measure.worker import TrialFailed, Worker
from tvm_graph_tuner_ext.pipeline import folders, job, notes
from tvm_graph_tuner_ext.pipeline.repricing import as_traced
from tvm_graph_tuner_ext.planning.parts import SearchResult
from tvm_graph_tuner_ext.planning.problem import chosen_groups
from tvm_graph_tuner_ext.verify import runtimes, verdict

TRIAL = 0.2
CPU = in_float32(device.ThisMachine(load_toolchain().target(), 1).cpu)
pytestmark = pytest.mark.filterwarnings("error:.*jsonl, line")  # the search stores only sense


def ones(model, folder, runs):
    outputs = {x.name: np.ones(1, "float32") for x in model.graph.output}
    return runtimes.Results("ones", [outputs] * len(runs), [[]] * len(runs))


class Bench:
    """Stands in for the workers. Each trial takes TRIAL seconds of a clock of its own.

    A kernel takes its estimate times `factor`, and a library the sum of its kernels times `whole`.
    """

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.trials = []
        self.alone = []
        self.patch = monkeypatch
        self.crashes = lambda config: False
        self.factor = lambda config: 1.0
        self.whole = lambda plan: 1.0
        self.drift = 1.0  # of the machine
        self.seconds = None  # of the tuned and the untuned library, unless `whole` tells
        self.outputs = {"tuned": 1, "untuned": 1}
        self.built = []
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
        monkeypatch.setattr(rivals.RunningProgram, "calls", lambda *_: True)
        described = SimpleNamespace(description={"needs_tvm": ""}, digest="")
        monkeypatch.setattr(folders, "Library", lambda path: described)
        monkeypatch.setattr(job, "build_untuned_library", lambda *a: a[-1].write_text("untuned"))

    def compile(self, plan, path):
        self.built.append(plan)
        path.write_text("untuned" if plan.untuned else f"tuned {len(self.built) - 1}")

    def run_models(self, _, libraries, inputs, seconds):
        self.now += seconds
        return [ModelRun([self.seconds_of(path.read_text())] * 5) for path in libraries]

    def seconds_of(self, library):
        if library == "untuned" or self.seconds:
            return (self.seconds or (1.0, 2.0))[library == "untuned"]
        plan = self.built[int(library.split()[1])]
        times = (self.time(x.workload, x.kernel.config) for x in plan.layers if x.kernel)
        return self.whole(plan) * sum(times)

    def time(self, workload, config):
        estimate = 1.0 if is_template(config) else space.estimate(workload, config, CPU)
        return self.drift * self.factor(config) * estimate

    def outputs_of(self, library, *_):
        return [np.full(1, self.outputs[library.read_text().split()[0]], "float32")]

    def call(self, _, function, target, *args, timeout):
        if function.endswith("_compile"):
            return None
        if function.endswith("_race"):
            return [self.race(task, *configs) for task, configs in args[3]]
        self.alone.append(args[1])
        return self.trial(args[0], args[1])

    def race(self, task, own, *others):
        seconds = self.time(Task.from_json(task).workload, Config.from_json(own))
        return seconds, seconds, [self.trial(task, other) / seconds for other in others]

    def trial(self, task, config):
        workload = Task.from_json(task).workload
        config = Config.from_json(config)
        self.now += TRIAL
        self.trials.append((workload, config))
        if self.crashes(config):
            raise TrialFailed("the process died")
        return self.time(workload, config)


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


@pytest.fixture
def tune(tmp_path):
    def call(widths=(16, 128), budget=60, **options):
        model = gt.load_model(onnx_nets.conv_net(tmp_path / "net.onnx", widths))
        return gt.tune(*model, budget=budget, transform_cost=lambda t: 1e-6, threads=1, **options)

    return call


def kernels(plan):
    return [layer.kernel for layer in plan.layers if layer.kernel]


def configs(plan):
    return [kernel.config for kernel in kernels(plan)]


def with_poor_defaults(bench, tune):
    """The predicted plan, whose kernels now take twice as long as any others."""
    predicted = tune(budget=0)
    bench.factor = lambda config: 1 + (config in configs(predicted))
    return predicted


def test_a_search_with_nothing_to_find_ends_early(bench, tune):
    predicted = tune(budget=0)
    bench.factor = lambda config: 1 + (config not in configs(predicted))
    plan = tune(budget=600)
    assert configs(plan) == configs(predicted) and len(bench.built) == 1 and not bench.alone
    assert plan.search == SearchResult(
        len(bench.trials), pytest.approx(TRIAL * len(bench.trials)), True
    )
    assert (
        len(bench.trials) >= 2
        and plan.search.seconds < 10
        and plan.spent["measuring"] == pytest.approx(bench.now)
    )
    assert {kernel.source for kernel in kernels(plan)} == {"measured"}
    assert "found nothing faster than the predicted plan" in str(plan)


def test_a_search_says_what_it_gained(bench, tune):
    with_poor_defaults(bench, tune)
    plan = tune()
    first, last = (bench.seconds_of(f"tuned {i}") for i in (0, 1))
    assert configs(plan) == configs(bench.built[1]) and last < 0.7 * first
    assert plan.search.gain == pytest.approx(1 - last / first)
    assert f"{plan.search.gain:.1%} less time than the predicted plan" in str(plan)


def test_the_budget_is_a_limit_and_goes_where_the_time_is(bench, tune):
    with_poor_defaults(bench, tune)
    plan = tune(budget=1.5)
    assert bench.now <= 1.6 and not plan.search.is_done and "the budget ended it" in str(plan)
    channels = [workload.channels for workload, _ in bench.trials]
    assert channels.count(128) > channels.count(16)


def test_a_search_resumes_and_a_finished_one_repeats_with_no_trial(bench, tune):
    with_poor_defaults(bench, tune)
    assert not tune(budget=1.5).search.is_done
    finished = tune()
    assert finished.search.is_done and max(map(bench.trials.count, bench.trials)) <= 2
    bench.trials.clear()
    assert configs(tune()) == configs(finished) and not bench.trials
    assert configs(tune(budget=0)) == configs(finished)


def test_a_machine_that_drifts_changes_no_choice(bench, tune):
    predicted = tune(budget=0)
    bench.factor = lambda config: 1 + (config not in configs(predicted))

    def speed_up(message, _):
        bench.drift /= 4 if message.startswith("Trying") else 1

    assert configs(tune(progress=speed_up)) == configs(predicted) and len(bench.built) == 1


def test_a_plan_that_is_slower_as_a_whole_is_never_delivered(bench, tune):
    predicted = with_poor_defaults(bench, tune)
    bench.whole = lambda plan: 1 if configs(plan) == configs(predicted) else 5
    for _ in range(2):  # the second run has the first one's timings
        plan = tune()
        assert configs(plan) == configs(predicted) and plan.search.gain == 0
    assert len(bench.built) > 2


def test_nor_is_one_that_cannot_be_timed_beside_the_predicted_plan(bench, tune):
    predicted = with_poor_defaults(bench, tune)

    def only_predicted(plan):
        if configs(plan) != configs(predicted):
            raise TrialFailed("the process died")
        return 1

    bench.whole = only_predicted
    assert configs(tune()) == configs(predicted) and len(bench.built) > 1


def test_a_lucky_trial_is_timed_again(bench, tune):
    predicted = tune(budget=0)

    def lucky_at_first(config):
        if config in configs(predicted):
            return 1
        return 0.1 if [c for _, c in bench.trials].count(config) == 1 else 3

    bench.factor = lucky_at_first
    assert configs(tune(widths=(16, 128), budget=600))[1] == configs(predicted)[1]


def test_a_second_model_spends_its_trials_on_what_is_new(bench, tune):
    tune()
    known = set(bench.trials)
    bench.trials.clear()
    tune(widths=(16, 128, 64))
    assert 64 in [workload.channels for workload, _ in bench.trials]
    assert known.isdisjoint(bench.trials)


def test_a_kernel_that_crashes_is_found_alone_and_never_chosen(bench, tune):
    predicted = tune(budget=0)
    bench.crashes = lambda config: config not in configs(predicted)
    with pytest.warns(gt.TunerWarning, match="the process died.*each is timed alone"):
        plan = tune()
    stored = device.ThisMachine(plan.target_here(), 1).store.kernels
    failed = [timing.kernel for timing in stored if timing.seconds == math.inf]
    assert failed and len(failed) == len(set(failed))
    assert not any(map(bench.crashes, configs(plan)))


@pytest.mark.filterwarnings("error")
def test_kernels_that_no_program_calls_are_timed_alone(bench, tune):
    predicted = with_poor_defaults(bench, tune)
    bench.patch.setattr(rivals.RunningProgram, "calls", lambda *_: False)
    bench.patch.delattr(rivals.RunningProgram, "race")
    plan = tune()
    assert len(bench.alone) == len(bench.trials) and configs(plan) != configs(predicted)
    assert plan.search.is_done and plan.search.gain > 0.3


def test_winograd_can_be_turned_off(bench, tune):
    bench.factor = lambda config: 0.01 if config.kernel == "winograd" else 1
    assert kernels(tune())[1].config.kernel == "winograd"
    assert "winograd" not in [kernel.config.kernel for kernel in kernels(tune(winograd=False))]


def test_progress_tells_the_most_that_is_left_of_the_whole_job(bench, tune):
    seen = []
    tune(progress=lambda message, left: seen.append((bench.now, left)))
    known = [(now, left) for now, left in seen if left is not None]
    assert [left for _, left in seen[-len(known) :]] == [left for _, left in known]
    assert all(now + left > bench.now for now, left in known) and known[0][1] > 60


def test_a_run_of_the_library_prices_the_plan(tune, tmp_path):
    plan = tune(widths=(16, 16, 16), budget=0)
    _, net = plan.with_network(*gt.load_model(tmp_path / "net.onnx"))
    groups = chosen_groups(net, plan.choice)
    info = plan.target_here()
    names = [
        linker_name(load_backend(), [Kernel(group.task, plan.layers[i].kernel.config)], info)
        for i, group in sorted(groups.items())
    ]
    calls = {name: 3.0 * names.count(name) for name in names[:-1] if name != names[-1]}
    priced = as_traced(plan, net, calls | {"": 10.0})
    assert plan.is_estimate and " ms" not in str(plan) and not priced.is_estimate
    assert priced.cost == priced.lower_bound == pytest.approx(10)
    assert (kernels(priced)[0].seconds, kernels(priced)[0].source) == (3.0, "measured")
    assert (
        kernels(priced)[-1].source == "predicted"
        and priced.choice[-1].layout == plan.choice[-1].layout
    )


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
    assert (tmp_path / "model.so").read_text().split()[0] == delivered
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
