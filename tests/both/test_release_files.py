"""What release 0.1 stored still opens, and is still of use."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.checks import assert_close, inputs_of, kernels_built, run_built
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.core.kept import cache_folder
from tvm_graph_tuner_ext.kernels import families
from tvm_graph_tuner_ext.measure.results import read_results
from tvm_graph_tuner_ext.measure.store import Store

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.1"
TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2"


@pytest.mark.filterwarnings("ignore:the plan was made by")
@pytest.mark.parametrize("path", sorted(FOLDER.glob(f"*-{IR}*.json")), ids=lambda path: path.name)
def test_a_plan_builds_the_right_numbers_with_its_own_kernels(path, monkeypatch):
    plan = gt.Plan.load(path)
    file = FOLDER / f"{path.name.split('-')[0]}.onnx"
    plan = replace(plan, target="llvm")  # whatever this machine is
    model = gt.load_model(file)
    seen = kernels_built(monkeypatch)
    inputs = inputs_of(*model)
    assert_close(run_built(plan.build(*model), inputs), onnx_nets.reference(str(file), inputs))
    stored = Counter((x.workload, x.kernel.config) for x in plan.layers if x.kernel)
    assert plan.untuned or stored <= Counter(seen)
    plan = plan.fitted(*model)
    kept = [] if plan.untuned else [layer for layer in plan.layers if layer.kernel]
    assert Counter(seen) == Counter((layer.workload, layer.kernel.config) for layer in kept)


@pytest.fixture
def store():
    """The release's store under the names that it would have had on this machine."""
    machine = this_machine()
    toolchain = load_toolchain()
    entries = {}
    for path in (FOLDER / f"store-{IR}").iterdir():
        first, *lines = path.read_text().splitlines(keepends=True)
        key = json.loads(first) | {"machine": [machine.name, machine.arch, machine.caches]}
        key.update(target=toolchain.target(TARGET).text, tvm=toolchain.version)
        first = json.dumps(key, separators=(",", ":")) + "\n"
        name = f"{key['kind']}-{hashlib.sha256(first.encode()).hexdigest()[:16]}.jsonl"
        (cache_folder() / name).write_text("".join([first, *lines]))
        entries[key["kind"]] = [json.loads(line)["entry"] for line in lines]
    return entries


@pytest.mark.filterwarnings("error:.*jsonl")
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_stored_kernel_timings_are_used(store, name):
    plan = gt.tune(*gt.load_model(FOLDER / f"{name}.onnx"), TARGET, budget=0, threads=1)
    had_kernels = ("conv2d", "dense", "max_pool2d", "avg_pool2d")
    fastest = [x.fastest for x in plan.layers if x.workload and x.workload.op in had_kernels]
    # The transformer's biases are now epilogues, so its timings are predictions of other kernels.
    source = "predicted" if name == "transformer" else "measured"
    measured = [kernel.seconds for kernel in fastest if kernel.source == source]
    assert len(measured) >= 6 and "default" not in [kernel.source for kernel in fastest]
    assert set(measured) <= {entry["seconds"] for entry in store["kernels"]}


def test_a_familys_new_version_drops_only_its_own_timings(store, monkeypatch):
    def kept():
        timings = Store(this_machine(), load_toolchain().target(TARGET), 1).kernels
        return Counter(timing.kernel.config.kernel for timing in timings)

    def versions(config, info, real=families.code_versions):
        return (99,) if config.kernel == "winograd" else real(config, info)

    written = Counter(entry["config"]["kernel"] for entry in store["kernels"])
    assert kept() == written
    monkeypatch.setattr(families, "code_versions", versions)
    dropped = written.pop("winograd")
    assert kept() == written and dropped and written["direct"]
    plan = gt.tune(*gt.load_model(FOLDER / "cnn.onnx"), TARGET, budget=0, threads=1)
    assert f"stored timings of kernels whose code has changed, so unused: {dropped}" in plan.notes


@pytest.mark.skipif(this_machine().arch != "x86_64", reason="the timings are of x86 code")
def test_stored_transform_timings_are_used(store):
    transforms = [gt.Transform(*entry["transform"]) for entry in store["transforms"]]
    seconds = gt.measure_transforms(transforms, TARGET, threads=1)
    assert seconds == [entry["seconds"] for entry in store["transforms"]]


def test_a_profile_is_fitted_again_and_predicts_much_as_it_did():
    model = gt.CostModel.load(FOLDER / "profile")
    assert len(model.samples.timings()) == 16
    assert model.error.median < model.error.stock_median
    asked = gt.Transform((1, 64, 28, 28), "NCHW8c", "NCHW16c")
    assert model.predict([asked], quiet=True) == pytest.approx([2.91192e-05], rel=0.35)


def test_a_bundle_imports():
    samples = read_results(FOLDER / "bundle")
    assert (len(samples.timings()), samples.setup.threads, samples.setup.ir) == (5, 1, "relay")
