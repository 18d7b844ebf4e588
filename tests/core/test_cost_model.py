import itertools
import json
import math
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xgboost

from tests.support.profiles import INFO, made_up_samples, made_up_seconds, some_transforms
from tvm_graph_tuner_ext import CostModel, Transform, TunerError, TunerWarning
from tvm_graph_tuner_ext.backends.toolchain import installed_ir
from tvm_graph_tuner_ext.core.hardware import Machine, this_machine
from tvm_graph_tuner_ext.cost import features, shipped
from tvm_graph_tuner_ext.cost.regression import Regression
from tvm_graph_tuner_ext.cost.scaling import ScaledModel
from tvm_graph_tuner_ext.cost.trees import Trees
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.samples import Samples

FIXTURES = Path(__file__).parents[1] / "fixtures"
T = Transform((1, 64, 56, 56), "NCHW8c", "NCHW16c")
BAD_TIMES = "0", "-1", "NaN", "Infinity", "1e999", '"1"', "true", ""


@pytest.fixture(scope="module")
def model():
    return CostModel(made_up_samples(150))


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path)
    return tmp_path


def test_the_sample_is_well_spread():
    sample = some_transforms(400)
    assert sample[:50] == some_transforms(50)
    assert {t.dtype for t in sample} == {"float32", "float16", "int8"}
    assert len({(t.src[:4] + t.src[-1], t.dst[:4] + t.dst[-1]) for t in sample}) == 7
    assert min(t.nbytes for t in sample) < 2**10 and max(t.nbytes for t in sample) > 2**25
    assert any(n > 1 and h != w and h % 2 for n, _, h, w in (t.shape for t in sample))


def test_it_learns_what_the_stock_formula_cannot(model):
    unseen = some_transforms(100, seed=1)
    ratios = np.divide(model.predict(unseen, quiet=True), list(map(made_up_seconds, unseen)))
    assert np.median(abs(ratios - 1)) < 0.1
    assert model.error.median < 0.1 < 0.3 < model.error.stock_median


def test_the_error_is_of_shapes_held_out():
    transforms = [
        replace(T, shape=(1, 64, n, n), dst=f"NCHW{b}c") for n in range(5, 45) for b in (2, 4)
    ]
    noise = np.repeat(np.random.default_rng(0).lognormal(0, 1, 40), 2)
    assert CostModel.fit(transforms, noise * 1e-5).error.median > 0.3


def test_every_small_shape_has_a_finite_price(model):
    shapes = itertools.product((1, 5), repeat=4)
    layouts = ("NCHW", "NHWC", "NCHW1c")
    asked = [Transform(s, a, b) for s in shapes for a, b in itertools.permutations(layouts, 2)]
    assert np.isfinite(model.predict(asked, quiet=True)).all()


def test_nothing_and_no_change_cost_nothing(model):
    assert model.predict([]) == []
    assert model.predict([replace(T, dst=T.src)]) == [0]


@pytest.mark.parametrize("count", [1, 2, 7, 8])
def test_a_handful_of_samples_scales_with_size(count):
    transforms = [replace(T, shape=(1, 64, 56, 50 + i)) for i in range(count)]
    few = CostModel.fit(transforms, [t.nbytes * 1e-10 for t in transforms])
    large = replace(T, shape=(4, 64, 56, 56), dst="NHWC")
    assert few.predict([large], quiet=True) == pytest.approx([large.nbytes * 1e-10], rel=0.02)
    assert (few.error is None) == (count == 1)


def test_requests_unlike_the_samples_are_flagged(model):
    odd = [replace(T, shape=(999, 64, 999, 56)), replace(T, dtype="int64"), replace(T, dst="HWCN")]
    assert model.out_of_range([T, *odd]) == [False, True, True, True]
    with pytest.warns(TunerWarning, match="3 of 4 transforms"):
        assert all(0 < seconds < math.inf for seconds in model.predict([T, *odd]))


@pytest.mark.parametrize("seconds", [[], [0], [-1], [math.nan], [math.inf], ["1"], [1, 2]])
def test_bad_timings_are_refused(seconds):
    with pytest.raises(TunerError):
        CostModel.fit([T], seconds)


def test_a_saved_model_predicts_the_same(model, folder):
    loaded = CostModel.load(folder)
    assert (loaded.predict([T]), loaded.error) == (model.predict([T]), model.error)
    assert loaded.setup == model.setup


def test_samples_newer_than_the_fit_are_refitted(folder):
    Samples(None, {ScheduledTransform(T): [1.0]}).save(folder)
    assert CostModel.load(folder).predict([T]) == pytest.approx([1.0])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("samples.json", '"version": 1', '"version": 2', "upgrade"),
        ("model.json", '"version": 2', '"version": 3', "upgrade"),
        ("samples.json", '"samples": [', '"samples": ', "corrupt"),
        ("samples.json", '"samples"', '"other"', "corrupt.*field `samples`"),
        ("samples.json", '"default",[', '"default",[-', "corrupt"),
        ("samples.json", '"threads": 1', '"threads": "1"', "corrupt"),
        ("samples.json", '"default"', '"Default"', "corrupt.*Default"),
        ("samples.json", '"caches": [', '"caches": [0, ', "corrupt.*not positive"),
        ("model.json", '"trees": "', '"trees": "1', "corrupt.*checksum"),
    ],
)
def test_a_damaged_profile_is_refused(folder, name, old, new, message):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(TunerError, match=f"{name}.*{message}"):
        CostModel.load(folder)


@pytest.mark.parametrize(
    "row",
    [
        *(f'[[1,8,2,2],"NCHW","NHWC","int8","default",[{s}]]' for s in BAD_TIMES),
        '[[1,8,2,2],"NCHW","NCHW3c","int8","default",[1]]',
        '[[1,8,2,2],"NCHW","NHWW","int8","default",[1]]',
        '[[1,8,2,2],"NCHW","NHWC","int9","default",[1]]',
        '[[1,8,0,2],"NCHW","NHWC","int8","default",[1]]',
        '[[1,8,9999999,9999999],"NCHW","NHWC","int8","default",[1]]',
        "[]",
    ],
)
def test_a_senseless_sample_is_skipped_with_one_warning(tmp_path, row):
    (samples := made_up_samples(3)).save(tmp_path)
    lines = (tmp_path / "samples.json").read_text().splitlines()
    lines[8:8] = [f"{row},"] * 2
    (tmp_path / "samples.json").write_text("\n".join(lines))
    with pytest.warns(TunerWarning, match="samples.json, line 9: skipped, like 1 more") as caught:
        assert Samples.load(tmp_path) == samples
    assert len(caught) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_opens(tmp_path, encoding):
    (samples := made_up_samples(3)).save(tmp_path)
    path = tmp_path / "samples.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert Samples.load(tmp_path) == samples


def test_a_fit_on_other_features_is_redone(tmp_path, monkeypatch):
    CostModel(Samples(None, {ScheduledTransform(T): [1.0]}), Regression((5.0, 0.0))).save(tmp_path)
    assert CostModel.load(tmp_path).predict([T]) == [5.0]
    monkeypatch.setattr(features, "VERSION", features.VERSION + 1)
    assert CostModel.load(tmp_path).predict([T]) == pytest.approx([1.0])


def test_version_1_opens_and_is_fitted_again():
    old = CostModel.load(FIXTURES / "profile-v1")
    timings = old.samples.timings()
    assert (old.setup.ir, old.setup.threads, len(timings)) == ("relay", 1, 10)
    assert old.predict(timings) == CostModel(old.samples).predict(timings)
    assert 0.5 < old.predict([T], quiet=True)[0] / 7.714e-05 < 2  # which its own fit gave


def test_a_few_samples_give_no_wild_prices():
    """They barely have some amounts of work, whose rates their noise must not decide."""
    seen = [t for t in some_transforms(60) if t.nbytes < 2**18]
    noise = np.random.default_rng(0).lognormal(0, 0.3, len(seen))
    few = CostModel.fit(seen, noise * list(map(made_up_seconds, seen)))
    asked = some_transforms(200)
    ratios = np.divide(few.predict(asked, quiet=True), list(map(made_up_seconds, asked)))
    assert ratios.min() > 0.05 and ratios.max() < 50


def test_trees_are_walked_as_the_installed_xgboost_walks_them():
    rng = np.random.default_rng(0)
    columns = rng.integers(0, 9, (600, 5)).astype(np.float32)  # so that many equal a split's value
    data = xgboost.DMatrix(columns, np.sin(columns @ rng.random(5)))
    booster = xgboost.train({"base_score": 0, "nthread": 1, "gamma": 0.3}, data, 30)
    trees = Trees.from_text(Trees.of_xgboost(booster.save_raw("json")).to_text())
    assert trees.predict(columns) == pytest.approx(booster.predict(data), abs=1e-5)
    trees.nodes["left"][0, 0] = 0
    for text in trees.to_text(), "1:AAAA", "":
        with pytest.raises(ValueError, match="its trees"):
            Trees.from_text(text)


def test_other_hardware_or_threads_warn_naming_both(model):
    assert model.check(INFO, 1)
    with pytest.warns(TunerWarning, match="1 thread.*4 threads"):
        assert not model.check(INFO, 4)
    with pytest.warns(TunerWarning, match="Abacus") as caught:
        CostModel(made_up_samples(2, Machine("Abacus", "x86_64", 1))).check(INFO, 1)
    assert str(this_machine()) in str(caught[0].message)


def test_a_shipped_profile_is_chosen_by_hardware(folder, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path_factory.mktemp("profiles"))
    made_up_samples(2, Machine("Abacus", "x86_64", 1)).save(shipped.FOLDER / "a")
    shutil.copytree(folder, shipped.FOLDER / "b")
    find = shipped.shipped_model
    ir = installed_ir() or "relay"
    assert find(INFO, 1, ir).setup.device == this_machine()
    assert (
        find(INFO, 2, ir) is find(replace(INFO, lanes=16), 1, ir) is find(INFO, 1, "other") is None
    )


def test_the_nearest_profile_has_the_schedule_then_the_threads_then_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    x86 = Machine("X", "x86_64", 8, (1, 2, 32))
    arm = Machine("A", "aarch64", 4, (1, 2, 2))
    base = replace(made_up_samples(0, x86).setup, ir="relay")
    setups = {
        "one": base,
        "two": replace(base, threads=2),
        "eight": replace(base, threads=8),
        "small": replace(base, device=replace(x86, name="S", caches=(1, 2, 4))),
        "arm": replace(base, device=arm),
        "relax": replace(base, ir="relax", threads=2),
        "gpu": replace(base, ir="relax", target="cuda -arch=sm_90"),
    }
    for name, setup in setups.items():
        replace(made_up_samples(1), setup=setup).save(tmp_path / name)
    for names, arch, threads, ir in [
        (["one", "small"], "x86_64", 1, "relay"),
        (["eight"], "x86_64", 6, "relay"),
        (["arm"], "aarch64", 1, "relay"),
        (["two"], "aarch64", 3, "relay"),
        (["relax"], "x86_64", 1, "relax"),
    ]:
        board = Machine("New", arch, 8, (1, 2, 24))
        found = shipped.nearest_models(replace(INFO, arch=arch), threads, ir, board)
        assert [model.setup for model in found] == [setups[name] for name in names]


def test_measurements_tell_which_other_machine_this_one_resembles():
    def machines(transforms):
        to_nhwc = np.array([t.dst == "NHWC" for t in transforms])
        return np.array([1e-10 * t.nbytes for t in transforms]) * [1 + 3 * to_nhwc, 1 + 0 * to_nhwc]

    seen, asked = (
        [Transform((1, 8, n, n), "NCHW", x) for x in ("NHWC", "NCHW4c")] for n in (9, 200)
    )
    for machine in range(2):
        scaled = ScaledModel(machines, dict(zip(seen, 5 * machines(seen)[machine])))
        assert scaled.predict(asked) == pytest.approx(5 * machines(asked)[machine], rel=0.15)


def test_a_few_measurements_scale_calls_and_bytes_apart(model):
    def elsewhere(t):
        return 3 * made_up_seconds(t) + 5e-6

    by_size = sorted(some_transforms(100, seed=1), key=lambda t: t.nbytes)
    scaled = ScaledModel(
        partial(model.predict, quiet=True), {t: elsewhere(t) for t in by_size[4::13]}
    )
    errors = abs(np.divide(scaled.predict(by_size), list(map(elsewhere, by_size))) - 1)
    assert np.median(errors) < 0.15
    assert ScaledModel(model.predict, {}).predict([T]) == pytest.approx(model.predict([T]))
    assert scaled.predict([replace(T, dst=T.src)]) == [0]


# Microseconds for T and for a transpose. They change only with a new fit or new features.
PINNED = {
    "icelake-relax-1": [43.625, 1.0018],
    "icelake-relax-2": [10.748, 0.95832],
    "icelake-relay-1": [116.26, 3.1692],
    "icelake-relay-2": [57.92, 2.4021],
    "sapphire-relax-1": [24.909, 1.1827],
    "sapphire-relax-2": [13.756, 1.1572],
    "sapphire-relay-1": [162.82, 4.7527],
    "sapphire-relay-2": [79.506, 3.929],
    "skylake-relax-1": [80.087, 3.4993],
    "skylake-relax-2": [23.004, 2.9384],
    "skylake-relay-1": [228.46, 10.364],
    "skylake-relay-2": [153.31, 8.9799],
    "zen3-relax-1": [25.107, 0.98446],
    "zen3-relax-2": [14.498, 0.98756],
    "zen3-relay-1": [95.19, 4.2813],
    "zen3-relay-2": [50.372, 3.7703],
    "zen4-avx2-relax-1": [21.839, 0.94439],
    "zen4-avx2-relax-2": [11.062, 0.98297],
    "zen4-avx2-relay-1": [105.39, 4.8773],
    "zen4-avx2-relay-2": [53.51, 3.213],
    "zen4-relax-1": [16.924, 0.5948],
    "zen4-relax-2": [8.2402, 0.59123],
    "zen4-relay-1": [81.446, 4.0638],
    "zen4-relay-2": [41.144, 2.7668],
    "zen5-relax-1": [15.576, 0.58251],
    "zen5-relax-2": [5.4259, 0.59074],
    "zen5-relay-1": [58.541, 4.5696],
    "zen5-relay-2": [29.589, 3.7126],
}


@pytest.mark.parametrize("name", sorted(path.name for path in shipped.FOLDER.iterdir()))
def test_a_shipped_profile_is_whole_and_predicts_the_same_with_no_xgboost(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)  # so it cannot be fitted again either
    model = CostModel.load(shipped.FOLDER / name)
    assert len(model.samples.repeats) > 200 and not model.samples.failures
    assert model.setup.device.name != "Emulator"
    predicted = model.predict([T, Transform((2, 24, 17, 17), "NHWC", "NCHW", "int8")], quiet=True)
    assert np.multiply(predicted, 1e6) == pytest.approx(PINNED[name], rel=1e-3)


def stock_record(args, seconds, error_no=0, name="layout_transform"):
    given = SimpleNamespace(task=SimpleNamespace(workload=(name, *args)))
    return given, SimpleNamespace(costs=(seconds,), error_no=error_no)


def test_it_fits_stock_records_as_pairs_or_as_a_log(tmp_path):
    args = (("TENSOR", T.src_shape, "float32"), T.src, T.dst)
    records = [
        stock_record(args, 1e-4),
        stock_record(args, 1e-9, error_no=4),
        stock_record(args, 1e-9, name="dense_pack.x86"),
        stock_record((args[0], T.src, "NCHW4c"), 1e10),
        stock_record((args[0], T.src, "NCHW7c"), 1e-9),
    ]
    rows = [
        {
            "input": ["llvm", i.task.workload[0], i.task.workload[1:]],
            "result": [r.costs, r.error_no],
        }
        for i, r in records
    ]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    for source in records, dict(enumerate(records)), tmp_path / "log":
        assert CostModel.fit(source).samples.timings() == {T: 1e-4}
    for bad in records[1:], tmp_path / "missing", [T], 3:
        with pytest.raises(TunerError):
            CostModel.fit(bad)
