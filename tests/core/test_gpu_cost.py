"""The GPU's features and figures. All times here are SYNTHETIC."""

import json
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from tvm_graph_tuner_ext import CostModel, Transform, TunerWarning
from tvm_graph_tuner_ext.core.hardware import Machine
from tvm_graph_tuner_ext.core.targets import TargetInfo
from tvm_graph_tuner_ext.cost.gpu_features import Gpu, traffic
from tvm_graph_tuner_ext.cost.gpu_figures import gpu_figures, gpu_lines
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.results import read_results
from tvm_graph_tuner_ext.measure.samples import EMULATOR, Samples, Setup
from tvm_graph_tuner_ext.measure.sampling import profile_kernels
from tvm_graph_tuner_ext.search.pricing import Pricer

INFO = TargetInfo('{"arch": "sm_90", "kind": "cuda"}', "cuda", "sm_90", 4, 64, False)
DEVICE = Machine("Made up", "sm_90", 4, (1 << 24,))
SETUP = Setup(DEVICE, str(INFO), 4, 1, "relax", "0", 1, "synthetic")
LAUNCH = Transform((1, 1, 1, 1), "NCHW", "NCHW")
LARGE = Transform((1, 64, 1024, 512), "NCHW", "NHWC")
COPY = replace(LARGE, dst="NCHW")


def samples_of(times):
    samples = Samples(SETUP)
    for trial, seconds in times.items():
        samples.add(ScheduledTransform(*trial), [seconds])
    return samples


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        # Two whole tiles of 64 by 32, padded to 65; a warp moves 4 whole sectors.
        (Transform((1, 64, 8, 8), "NCHW", "NHWC"), (2, 8, 32 * 65 * 4, 1, 512, 512, 512)),
        # In int8 it is one tile, with a gap after each 16 rows, and a thread moves 16 at once.
        (Transform((1, 64, 8, 8), "NCHW", "NHWC", "int8"), (1, 1, 4096 + 16, 1, 128, 128, 128)),
        # The second tile has 1 of 32 channels. The result's rows are 132 bytes apart, so 7 in 8
        # of the first tile's take 5 sectors, and each element of the second takes its own.
        (
            Transform((1, 33, 8, 8), "NCHW", "NHWC"),
            (2, 8, 32 * 65 * 4, 33 / 64, 264, 8 * 4 + 56 * 5 + 64, 264),
        ),
        # Runs of a sector need no tile.
        (Transform((1, 16, 4, 8), "NCHW8c", "NCHW16c"), (1, 2, 0, 1, 64, 64, 64)),
        # Nor does a copy, whose 300 numbers take 9 warps of 4 sectors and one of 2.
        (Transform((1, 3, 10, 10), "NCHW", "NCHW1c"), (1, 2, 0, 300 / 512, 38, 38, 38)),
        # Neither block divides the other, so threads go pixel by pixel. The 3 warps end within
        # pixels 2 and 5, and touch 5, 6 and 5 of each side's 12 sectors.
        (Transform((1, 12, 1, 8), "NCHW6c", "NCHW4c"), (1, 1, 0, 96 / 256, 16, 16, 12)),
        (LAUNCH, (1, 1, 0, 1 / 256, 1, 1, 1)),
        (LARGE, (1 << 14, 8, 32 * 65 * 4, 1, 1 << 22, 1 << 22, 1 << 22)),
    ],
    ids=str,
)
def test_traffic_by_hand(transform, expected):
    assert traffic(transform) == pytest.approx(expected)


def test_relay_reads_a_sector_for_each_element_of_a_transpose():
    transform = Transform((1, 64, 8, 8), "NCHW", "NHWC")
    # 4 blocks of 1,024 threads, each of which reads 16 pixels of every channel
    assert traffic(transform, plain=True) == pytest.approx((4, 1, 0, 1, 4096, 512, 512))
    assert traffic(LARGE, plain=True)[:2] == (256, 128)


@pytest.mark.parametrize("ir, factor", [("relax", 1), ("relay", 3)])
def test_one_run_gives_a_model_for_each_tvm(ir, factor, tmp_path, monkeypatch):
    kernels = islice(profile_kernels(INFO, bundled=True), 24)
    times = {k: (3 if k.is_plain else 1) * (2e-6 + k.transform.nbytes * 1e-12) for k in kernels}
    model = CostModel(samples_of(times))
    model.error = None  # spares ten fits
    model.save(tmp_path / "gpu")
    asked = list(model.under("relay").samples.timings())
    assert len(asked) >= 8 and set(asked) <= model.samples.timings().keys()
    monkeypatch.setattr("tvm_graph_tuner_ext.cost.shipped.FOLDER", tmp_path)
    for module in "search.pricing", "cost.model":
        monkeypatch.setattr(f"tvm_graph_tuner_ext.{module}.installed_ir", lambda: ir)
    expected = [factor * times[ScheduledTransform(t)] for t in asked]
    for given in None, CostModel.load(tmp_path / "gpu"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the cost model was measured")
            pricer = Pricer(given, INFO, 1)
        prices = [price.seconds for price in pricer.prices(asked).values()]
        assert prices == pytest.approx(expected, rel=0.2) and not pricer.notes(asked)


def test_the_columns_by_hand():
    """6 blocks on 4 multiprocessors; both tensors just fill L2; a launch hides a quarter."""
    size = 48 << 10
    sectors = 1536
    amounts, columns = Gpu(4, 2 * size, size / 4).explain([replace(LARGE, shape=(3, 64, 8, 8))])
    shown = [0.75 * work for work in (size, sectors, sectors, sectors, 2, 16)]
    assert amounts.tolist() == [[1, size, *shown, size / 2, size]]
    assert columns.tolist() == [[size, 4, 0.75, 1, 1, 1, 1, 1, 8, 8320, 1.5, 0.75]]


def test_each_figure_is_of_one_state_of_the_cache():
    small = replace(LARGE, shape=(1, 64, 8, 8))
    half = replace(LARGE, dtype="float16")
    untiled = replace(LARGE, src="NCHW8c", dst="NCHW16c")
    warm = {(LAUNCH,): 0.5, (COPY,): 1, (LARGE,): 2, (LARGE, "plain"): 6, (small,): 1}
    warm |= {(untiled,): 9, (untiled, "plain"): 9}
    cold = {(COPY, "memcpy"): 2, (COPY, "cold"): 3, (LARGE, "cold"): 2.5, (half, "cold"): 2.5}
    cold |= {(small, "cold"): 1.5, (untiled, "cold"): 9}
    common = dict(launch_seconds=0.5, plain_over_default=pytest.approx(3))
    assert gpu_figures(samples_of(warm)) == common | dict(
        copy_bandwidth=2 * LARGE.nbytes,
        bandwidth_cache="warm",
        share_of_copy=0.5,
        share_by_dtype={"float32": 0.5},
    )
    figures = gpu_figures(samples_of(warm | cold))
    assert figures == common | dict(
        copy_bandwidth=LARGE.nbytes,
        bandwidth_cache="cold",
        share_of_copy=pytest.approx(0.6),
        share_by_dtype=pytest.approx({"float16": 0.4, "float32": 0.8}),
        cold_over_warm=pytest.approx(1.5),
    )
    assert ["L2" in line for line in gpu_lines(figures)] == [True] * 5
    assert Gpu.of(samples_of(warm | cold)) == (4, 1 << 24, LARGE.nbytes / 4, False)
    apart = samples_of(warm | cold | {(LAUNCH, "launched"): 0.75})
    assert gpu_figures(apart) == figures | dict(launch_seconds=0.75, start_seconds=0.5)
    assert Gpu.of(apart).launch_bytes == 0
    assert not gpu_figures(
        replace(apart, setup=replace(SETUP, device=replace(DEVICE, arch="x86_64")))
    )


def test_a_gpu_is_fitted_on_its_own_features_and_an_older_fit_is_redone(tmp_path):
    def seconds(t):
        return max(3e-6, t.nbytes * 4e-13 * (2 if 2 * t.nbytes > 1 << 24 else 1))

    kernels = list(islice(profile_kernels(INFO, ir="relay"), 90))
    model = CostModel(samples_of({kernel: seconds(kernel.transform) for kernel in kernels[:70]}))
    unseen = [t for t, _ in kernels[71:]]
    predicted = model.predict(unseen, quiet=True)
    errors = np.abs(np.divide(predicted, list(map(seconds, unseen))) - 1)
    assert np.median(errors) < 0.05 and errors.max() < 0.5  # the cliff at L2 is a factor of 2
    model.error = None  # spares ten fits
    model.save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    assert document.pop("features") == "gpu-3"
    assert CostModel.load(tmp_path).predict(unseen, quiet=True) == predicted
    (tmp_path / "model.json").write_text(json.dumps(document | {"fit": {}}))
    assert CostModel.load(tmp_path).predict(unseen, quiet=True) == predicted


def test_a_released_cuda_bundle_and_profile_open_whole():
    """Release 0.1 made them against the stub driver."""
    folder = Path(__file__).parents[1] / "fixtures/release-0.1/cuda-stub"
    with pytest.warns(TunerWarning, match="emulator"):
        samples = read_results(folder)
    model = CostModel.load(folder)
    assert model.samples == samples and len(samples.repeats) == 13
    assert gpu_figures(samples)["launch_seconds"] == 4e-5
    timings = samples.timings()
    assert model.predict(timings) == pytest.approx(list(timings.values()), rel=0.3)


def test_a_profile_suits_neither_another_gpu_nor_any_if_emulated():
    assert SETUP.suits(INFO, 1, "relax") and SETUP.suits(INFO, 1, "relax", DEVICE)
    assert not SETUP.suits(INFO, 1, "relax", replace(DEVICE, name="Another"))
    assert not replace(SETUP, device=replace(DEVICE, name=EMULATOR)).suits(INFO, 1, "relax")
