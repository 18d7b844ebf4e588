"""The CUDA commands against a stub driver. Every time here is the stub's, and MADE UP."""

import json
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import tvm_graph_tuner_ext as gt
from tests.support.cuda import needs_nvcc, stub_driver
from tvm_graph_tuner_ext.backends.relax import toolchain
from tvm_graph_tuner_ext.core.targets import describe
from tvm_graph_tuner_ext.cost.gpu_figures import gpu_figures
from tvm_graph_tuner_ext.measure.results import read_results
from tvm_graph_tuner_ext.measure.sampling import profile_kernels

SCRIPTS = Path(__file__).parents[2] / "benchmarks"
INFO = toolchain.target("cuda -arch=sm_90")
KERNELS = list(islice(profile_kernels(INFO, bundled=True), 9))
MIDDLING = KERNELS[4].transform
# as in cuda_stub.cc
LAUNCH = 4e-5
START = 1e-5
WARM = 4e10
COLD = 1e10


def call(environment, *command, **settings):
    environment = environment | {"PYTHON": sys.executable} | settings
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stub_driver(KERNELS, tmp_path_factory.mktemp("driver"))


@needs_nvcc
def test_the_two_commands(driver, tmp_path):
    bundle, profile, raw = (tmp_path / name for name in ("bundle", "profile", "raw"))
    built = call(driver, SCRIPTS / "cuda_bundle_build", "sm_90", bundle, str(len(KERNELS)))
    assert built.returncode == 0, built.stderr
    run = SCRIPTS / "cuda_bundle_run"
    (bundle / "run").chmod(0o644)
    refused = call(driver, run, bundle, raw, STUB_ARCH="80")
    assert refused.returncode == 1 and "export with its -arch" in refused.stderr

    # The stub claims to be a real GPU, in vain.
    done = call(driver, run, bundle, profile, STUB_NAME="NVIDIA H100")
    assert done.returncode == 0, done.stderr
    heads = [line.split()[0] for line in done.stdout.splitlines()[1:]]
    assert heads == [
        "NOT",
        "Samples",
        "Error",
        "On",
        "Launch",
        "Start",
        "Copy",
        "Transposes",
        "Plain",
        "L2",
        "Saved",
    ]
    assert "NOT MEASURED" in (profile / "report.html").read_text()
    assert not any("H100" in path.read_text() for path in profile.glob("*.json*"))
    model = gt.CostModel.load(profile)
    with pytest.warns(gt.TunerWarning, match="Emulator"):
        assert not model.check(INFO, 1)
    assert model.setup.schedule_version > toolchain.transform_version  # CUDA's own revision
    assert list(model.samples.repeats) == KERNELS and model.error
    figures = gpu_figures(model.samples)
    assert figures.pop("bandwidth_cache") == "cold" and figures.pop("share_by_dtype")
    warm, cold = (START + 2 * MIDDLING.nbytes / rate for rate in (WARM, COLD))
    assert model.samples.timings()[MIDDLING] == pytest.approx(warm, rel=1e-3)
    expected = dict(launch_seconds=LAUNCH, start_seconds=START, copy_bandwidth=COLD)
    expected |= dict(share_of_copy=1, plain_over_default=1, cold_over_warm=cold / warm)
    assert figures == pytest.approx(expected, rel=1e-3)

    # An error in every kernel stops the run after a few, and is told in CUDA's words.
    (bundle / "results.jsonl").unlink()
    broken = call(driver, run, bundle, raw, STUB_FAULT="all")
    assert broken.returncode == 1 and "5 kernels in a row failed (CUDA: a stub's" in broken.stderr
    assert (raw / "results.jsonl").read_text().count('"failure": "CUDA: a stub') == 5

    # With no Python there, it retries, outlives a kernel's fault, and leaves what an import needs.
    resumed = call(driver, run, bundle, raw, STUB_FAULT="k5_kernel", PYTHON="none")
    assert resumed.returncode == 3 and "--import" in resumed.stdout
    shutil.rmtree(bundle)
    with pytest.warns(gt.TunerWarning, match="emulator"):
        samples = read_results(raw)
    assert (samples.failures, len(samples.repeats)) == ({KERNELS[5]: "CUDA: a stub's error"}, 8)


IN_TVM = """
import json, sys
from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relax import toolchain
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure import timing
from tvm_graph_tuner_ext.measure.jobs import Site

site, trial = Site(toolchain.target("cuda")), ScheduledTransform.from_json(json.loads(sys.argv[1]))
module = toolchain.compile_trials({"k4": trial}, site.info)
(seconds,) = timing.time_transform(site, module, "k4", trial.transform, 1, check=True)
print(site.info, site.info.native, timing.describe_gpu(site.device).name, f"{seconds:.2g}")
"""


@needs_nvcc
def test_tvm_compiles_checks_and_times_where_it_finds_a_driver(driver):
    done = call(driver, sys.executable, "-c", IN_TVM, json.dumps(KERNELS[4].to_json()))
    assert done.stdout == f"cuda -arch=sm_90 True Emulator {LAUNCH}\n", done.stderr


@pytest.mark.parametrize(
    ("spec", "gpu", "arch", "native"),
    [
        ("cuda", None, "sm_75", False),
        ("cuda", "sm_90", "sm_90", True),
        ("cuda -arch=sm_80", "sm_86", "sm_80", True),
        ("cuda -arch=sm_86", "sm_80", "sm_86", False),
        ("cuda -arch=sm_80", "sm_90", "sm_80", False),
        ("cuda -arch=sm_90a", "sm_90", "sm_90a", True),
        ("cuda -arch=sm_100a", "sm_103", "sm_100a", False),
    ],
)
def test_only_code_that_the_gpu_runs_is_native(spec, gpu, arch, native):
    info = describe(spec, toolchain.tvm.target, lambda: gpu)
    assert (info.arch, info.native) == (arch, native)
