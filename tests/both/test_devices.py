"""Every kind of job on every kind of device. The boards are TVM's own servers, on loopback."""

import math
import shutil

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets, qemu, trials
from tests.support.boards import kill, two_boards
from tests.support.checks import assert_close
from tests.support.profiles import wait_until
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel
from tvm_graph_tuner_ext.measure.boards import Boards
from tvm_graph_tuner_ext.measure.choice import open_device
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.measure.jobs import BoardLost, BuildFailed, Job, Stage
from tvm_graph_tuner_ext.measure.models import example_inputs, run_models
from tvm_graph_tuner_ext.measure.store import Store
from tvm_graph_tuner_ext.measure.tracker import Tracker
from tvm_graph_tuner_ext.measure.worker import TrialFailed

INFO = load_toolchain().target()
T = gt.Transform((1, 16, 5, 7), "NCHW", "NCHW8c")
CONV = Workload("conv2d", (1, 16, 10, 10), 16)
IMAGE = {"image": ((1, 8, 12, 12), "float32")}


@pytest.fixture(scope="module", params=["here", "boards"])
def shared_device(request, tmp_path_factory):
    if request.param == "here":
        with open_device(None, None, 1) as device:
            yield device
    else:
        folder = tmp_path_factory.mktemp("boards")
        with two_boards(folder) as (name, _), open_device(name, None, 1) as device:
            yield device


@pytest.fixture
def device(shared_device):
    vars(shared_device).pop("store", None)  # each test has a cache of its own
    return shared_device


def stored():
    return Store(this_machine(), INFO, 1)


def test_it_says_what_it_is(device):
    assert (device.machine, device.threads) == (this_machine(), 1)
    assert device.runs_at_once == (2 if isinstance(device, Boards) else 1)


def test_it_times_kernels_and_stores_a_failure_too(device):
    configs = space.proposals(CONV, "NCHW8c", "NCHW8c", Cpu(INFO.lanes, INFO.registers, 1))
    good, bad = (Kernel(Task(CONV), c) for c in (configs[0], Config("direct", "NCHW", "NCHW")))
    timings = [
        t for cold in (False, True) for t in device.time_kernels([good, bad], cold, math.inf)
    ]
    assert {(t.kernel, t.cold, 0 < t.seconds < math.inf) for t in timings} == {
        (kernel, cold, kernel == good) for kernel in (good, bad) for cold in (False, True)
    }
    assert stored().kernels == timings


def test_it_checks_and_times_transforms(device):
    bad = gt.Transform(T.shape, T.src, T.dst, "custom[none]16")
    assert list(device.time_transforms([T, bad])) == [bad]
    assert list(stored().transforms) == [T] and stored().transforms == device.transform_seconds


def test_it_runs_models_and_hands_back_their_outputs(device, tmp_path):
    backend = load_backend()
    libraries = []
    expected = []
    for width in 8, 4:
        file = onnx_nets.conv_net(tmp_path / f"{width}.onnx", (width,))
        libraries.append(tmp_path / f"{width}.so")
        backend.export(backend.build_untuned(*gt.load_model(file), INFO), libraries[-1], INFO)
        expected.append(onnx_nets.reference(file, example_inputs(IMAGE)))
    for run, outputs in zip(
        run_models(device, libraries, example_inputs(IMAGE), 0), expected, strict=True
    ):
        assert run.seconds > 0
        assert_close(run.outputs, outputs)


@pytest.mark.skipif(IR != "relay", reason="every Relax model runs in the VM")
def test_it_runs_a_model_that_needs_relays_vm(device, tmp_path):
    import tvm
    from tvm import relay

    x = relay.var("x", shape=(3,))
    mod = tvm.IRModule.from_expr(relay.Function([x], relay.Tuple([x + x, -x])))
    load_backend().export(relay.vm.compile(mod, "llvm"), tmp_path / "vm.so", INFO)
    given = np.arange(3, dtype="float32")
    (run,) = run_models(device, [tmp_path / "vm.so"], {"x": given}, 0)
    assert_close(run.outputs, [given + given, -given])


@pytest.mark.filterwarnings("ignore:a board")
def test_a_crash_or_a_hang_costs_one_job(device):
    fine = Stage(trials.at_site, ("add", 1, 2), 60)
    crash = Stage(trials.at_site, ("crash",), 60)
    hang = Stage(trials.in_library, ("pause()",), 1)
    batch = [Job("crash", fine, crash, code=1), Job("hang", hang), Job("fine", fine)]
    results = {job.subject: result for job, result, _ in device.run(batch)}
    assert isinstance(results["crash"], BuildFailed) and "Segmentation" in str(results["crash"])
    assert isinstance(results["hang"], TrialFailed) and results["hang"].timed_out
    assert results["fine"] == 3
    if isinstance(device, Boards):  # their servers outlive both
        (crashed,) = device.run([Job("crash", Stage(trials.in_library, ("_exit(1)",), 60))])
        assert isinstance(crashed.result, BoardLost)
        wait_until(lambda: list(device.run([Job("fine", fine)])) and device.runs_at_once == 2)


def test_tuning_on_boards_outlives_one_of_them(tmp_path, monkeypatch):
    file = onnx_nets.conv_net(tmp_path / "net.onnx", (16,))
    monkeypatch.delattr(ThisMachine, "run")
    with two_boards(tmp_path) as (name, servers):
        if INFO.arch == "x86_64" and shutil.which("aarch64-linux-gnu-g++"):
            with pytest.raises(gt.TunerError, match="cannot run code for.*leave the target out"):
                gt.measure_transforms([T], qemu.TARGET, device=name)
            wait_until(lambda: Tracker.parse(name.split("/")[0]).boards()["board"] == 2)

        def add_kernel(store, *arguments, real=Store.add_kernel):
            kill(servers[0])
            real(store, *arguments)

        monkeypatch.setattr(Store, "add_kernel", add_kernel)
        options = dict(budget=6, threads=1, output=tmp_path / "out", device=name)
        with pytest.warns(gt.TunerWarning, match="a board 'board'"):
            plan = gt.tune(*gt.load_model(file), **options)
    seconds = [timing.seconds for timing in stored().kernels]
    assert seconds.count(math.inf) <= 1 <= len(seconds) - seconds.count(math.inf)
    assert plan.timing.machine == str(this_machine()) and "wrong" not in plan.fallback
    assert plan.check.reference.startswith("ONNX Runtime") and plan.check.error < 1e-4
    inputs = example_inputs(IMAGE)
    outputs = load_backend().start_library(tmp_path / "out/model.so", inputs)[1]
    assert_close(outputs, onnx_nets.reference(file, inputs))


def test_boards_behind_a_proxy_are_found_and_measure(tmp_path):
    transform = gt.Transform((1, 8, 4, 4), "NCHW", "NHWC")
    with two_boards(tmp_path, proxied=True) as (name, _):
        assert gt.measure_transforms([transform], device=name, threads=1)[0] > 0
        with pytest.raises(gt.TunerError, match=r"its keys are board\)"):
            gt.measure_transforms([transform], device=f"{name}s")
