"""What release 0.2 stored still opens, and is still of use."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.checks import assert_close, inputs_of, kernels_built, run_built
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import Machine, this_machine
from tvm_graph_tuner_ext.core.kept import cache_folder
from tvm_graph_tuner_ext.measure import store_admin
from tvm_graph_tuner_ext.measure.store import KernelLine, Store
from tvm_graph_tuner_ext.pipeline import migration

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.2"
FILES = {
    "images": FOLDER / "images.onnx",
    "quantized": FOLDER / "quantized.onnx",
    "transformer": FOLDER.with_name("release-0.1") / "transformer.onnx",
}
TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2"


def kernels_of(plan):
    return Counter((layer.workload, layer.kernel.config) for layer in plan.layers if layer.kernel)


# Under a root, a Winograd conv becomes a direct one, and a transposed conv is split by phase.
@pytest.mark.parametrize(
    ("name", "replaced"), [("images", {"16 -> 32 k3x3", "8 -> 32 k2x2"}), ("transformer", set())]
)
def test_a_plan_builds_the_right_numbers_with_its_own_kernels(name, replaced, monkeypatch):
    plan = gt.Plan.load(FOLDER / f"{name}-{IR}.plan.json")
    plan = replace(plan, target="llvm", cpu=replace(plan.cpu, dots=()))  # whatever this machine is
    stored = kernels_of(plan)
    model = gt.load_model(FILES[name])
    seen = kernels_built(monkeypatch)
    inputs = inputs_of(*model)
    outputs = run_built(plan.build(*model, check=False), inputs)
    assert_close(outputs, onnx_nets.reference(str(FILES[name]), inputs))
    plan = plan.fitted(*model)
    assert Counter(seen) == kernels_of(plan)
    changed = (w for w, _ in stored - Counter(seen) if w.op != "map")  # which follows their layouts
    gone = (str(workload).split("x", 3)[-1] for workload in changed)
    assert {text.removesuffix(" s1") for text in gone} == replaced
    assert (migration.EXACT_NOTE in plan.notes) == bool(replaced)


def test_a_quantized_plan_keeps_its_kernels(monkeypatch):
    plan = gt.Plan.load(FOLDER / f"quantized-{IR}.plan.json")
    stored = kernels_of(plan)
    seen = kernels_built(monkeypatch)
    plan.build(*gt.load_model(FILES["quantized"]))  # which checks it, where AVX2 code runs
    assert Counter(seen[: stored.total()]) == stored


def test_the_store_is_read_whole_and_every_timing_stays_in_use():
    shutil.copytree(FOLDER / f"store-{IR}", cache_folder(), dirs_exist_ok=True)
    ((key, lines),) = store_admin.contents().items()
    (file,) = cache_folder().glob("*.jsonl")
    assert len(lines) == len(file.read_text().splitlines()) - 1
    name, arch, caches = key.machine
    store = Store(Machine(name, arch, 2, caches), load_toolchain().target(TARGET), key.threads)
    kernels = [line for line in lines if isinstance(line, KernelLine)]
    assert len(store.kernels) == len(kernels) > 50 and store.transforms and not store.outdated


def test_an_export_is_imported_whole_and_plans_from_its_timings():
    ((key, lines),) = store_admin.read_export(FOLDER / f"export-{IR}.json")
    (device,) = json.loads((FOLDER / f"export-{IR}.json").read_text())["devices"]
    here = this_machine()
    key = msgspec.structs.replace(key, machine=(here.name, here.arch, here.caches))
    assert len(store_admin.add(key, lines)) == len(device["timings"])
    plan = gt.tune(FILES["transformer"], None, TARGET, budget=0, threads=1)
    fastest = [layer.fastest for layer in plan.layers if layer.fastest]
    measured = {kernel.seconds for kernel in fastest if kernel.source == "measured"}
    assert len(measured) >= 4 and measured <= {line.seconds for line in lines}


def test_a_profile_predicts_as_it_did():
    model = gt.CostModel.load(FOLDER / "profile")
    assert len(model.samples.timings()) == 24
    asked = gt.Transform((1, 64, 28, 28), "NCHW8c", "NCHW16c")
    assert model.predict([asked], quiet=True) == pytest.approx([5.5392e-05], rel=1e-3)


def test_a_tuned_folder_loads_and_is_verified(run):
    folder = FOLDER / f"tuned-{IR}-{this_machine().arch}"
    file = FILES["images"]
    inputs = inputs_of(*gt.load_model(file))
    outputs = gt.load(folder)(inputs)
    assert_close(list(outputs.values()), onnx_nets.reference(str(file), inputs))
    status, printed = run("verify", folder, file)
    assert status == 0 and "ONNX Runtime" in printed
