import io
import json
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tvm_graph_tuner_ext import Transform, TunerWarning
from tvm_graph_tuner_ext.core.hardware import Machine
from tvm_graph_tuner_ext.core.targets import TargetInfo
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels import families, space
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel
from tvm_graph_tuner_ext.measure import store as stores
from tvm_graph_tuner_ext.measure.store import KernelTiming, Store

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:typer")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ZEN = Machine("AMD EPYC (family 25 model 1)", "x86_64", 2, (32768, 524288, 33554432))
INFO = TargetInfo('{"kind": "llvm", "mcpu": "znver3"}', "llvm", "x86_64", 8, 16, True)
T = Transform((1, 64, 56, 56), "NCHW", "NCHW8c")
CONV = Workload("conv2d", (1, 16, 10, 10), 16)
KERNEL = Kernel(Task(CONV), space.proposals(CONV, "NCHW8c", "NCHW8c", Cpu(8, 16, 1))[0])
TIMING = KernelTiming(KERNEL, False, 0.25, 1.5)


@pytest.fixture(autouse=True)
def one_tvm(monkeypatch):
    """The TVM that wrote the fixtures, whichever is installed."""
    toolchain = type("Toolchain", (), {"version": "0.19.0", "transform_version": 1})
    monkeypatch.setattr(stores, "installed_ir", lambda: "relay")
    monkeypatch.setattr(stores, "load_toolchain", lambda: toolchain)
    return toolchain


def opened():
    return Store(ZEN, INFO, 1)


def filled():
    store = opened()
    store.add_kernel(TIMING)
    store.add_transform(T, 0.5)
    return store


def test_timings_are_seen_only_under_their_own_key():
    filled()
    same = Store(replace(ZEN, cores=64), INFO, 1)
    assert (same.kernels, same.transforms) == ([TIMING], {T: 0.5})
    keys = (replace(ZEN, name="Other"), INFO, 1), (ZEN, replace(INFO, text="{}"), 1), (ZEN, INFO, 2)
    for other in (Store(*key) for key in keys):
        assert (other.kernels, other.transforms) == ([], {})


def test_a_timing_holds_for_its_own_version_of_the_code(one_tvm, monkeypatch):
    filled()
    monkeypatch.setattr(families, "code_versions", lambda config, info: (99,))
    store = opened()
    assert (store.kernels, store.outdated, store.transforms) == ([], {KERNEL.task: 1}, {T: 0.5})
    store.add_kernel(newer := TIMING._replace(seconds=0.75))
    one_tvm.transform_version = 2
    assert (opened().kernels, opened().transforms) == ([newer], {})


def test_a_transforms_best_time_stands():
    first = opened()
    second = opened()
    first.add_transform(T, 0.25)
    second.add_transform(T, 0.5)
    assert opened().transforms == {T: 0.25}


@pytest.mark.parametrize(("cut", "kept"), [(1, True), (4, False)])
def test_a_cut_line_costs_only_itself_and_is_no_cause_to_warn(cut, kept):
    path = filled().path
    path.write_bytes(path.read_bytes()[:-cut])
    opened().add_kernel(TIMING)
    assert (opened().kernels, opened().transforms) == ([TIMING] * 2, {T: 0.5} if kept else {})


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        *((2, "0.25", time) for time in ("0", "-1", "NaN", "1e999", "null", '"0.25"', "true")),
        (2, "1.5", "-1.5"),
        (2, '"in_layout":"NCHW8c"', '"in_layout":"NCHW5c"'),
        (2, '"kernel":"', '"kernel":"x'),
        (2, '"lanes":8', '"lanes":7'),
        (2, '"lanes":8', '"lanes":{}'),
        (2, '"channels":16', '"channels":"16"'),
        (2, '"channels"', '"width"'),
        (2, '"cold"', '"chilly"'),
        (2, "}", ""),
        (3, "0.5", "Infinity"),
        (3, "NCHW8c", "NCHW7c"),
        (3, "NCHW8c", "NCHW"),
        (3, "float32", "flaot32"),
        (3, "[1,64", "[-1,64"),
    ],
)
def test_a_senseless_line_is_skipped_with_one_warning(line, old, new):
    path = filled().path
    lines = path.read_text().splitlines(keepends=True)
    assert old in lines[line - 1]
    lines[line - 1] = lines[line - 1].replace(old, new)
    path.write_text("".join([*lines, lines[line - 1]]))
    with pytest.warns(
        TunerWarning, match=f"{path.name}, line {line}: skipped, like 1 more"
    ) as said:
        store = opened()
    assert len(said) == 1
    assert (store.kernels, store.transforms) == (([], {T: 0.5}) if line == 2 else ([TIMING], {}))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_that_an_editor_saved_is_read_and_extended(newline):
    path = filled().path
    path.write_text(path.read_text(), encoding="utf-8-sig", newline=newline)
    opened().add_kernel(TIMING)
    assert (opened().kernels, opened().transforms) == ([TIMING] * 2, {T: 0.5})


def test_a_failed_trial_is_remembered():
    unfit = Kernel(KERNEL.task, Config("direct", "NCHW", "NCHW"))
    failures = [KernelTiming(kernel, False, math.inf, 2.0) for kernel in (KERNEL, unfit)]
    for failure in failures:
        opened().add_kernel(failure, "the process died")
    assert opened().kernels == failures and not opened().has_run(KERNEL)


def test_a_file_under_another_keys_name_goes_unused():
    filled().path.rename(Store(ZEN, INFO, 2).path)
    with pytest.warns(TunerWarning, match="line 1: not the key"):
        assert Store(ZEN, INFO, 2).kernels == []


def test_concurrent_writers_lose_nothing():
    def write(number):
        opened().add_kernel(KernelTiming(KERNEL, False, math.inf, number), "x" * 20_000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(40)))
    assert sorted(timing.spent for timing in opened().kernels) == list(range(40))


def test_an_unwritable_cache_warns_once_and_remembers(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.warns(TunerWarning, match="XDG_CACHE_HOME") as caught:
        store = filled()
    assert len(caught) == 1
    assert (store.kernels, store.transforms) == ([TIMING], {T: 0.5})


@pytest.mark.parametrize(
    ("version", "name", "seconds"),
    [
        (1, "transforms-6fe39c8a560d0093", 4.410988679245283e-05),
        (2, "timings-d12b316e15caedc1", 0.5),
    ],
)
def test_each_version_opens(version, name, seconds):
    text = (FIXTURES / f"store-v{version}.jsonl").read_text()
    assert json.loads(text.splitlines()[0])["version"] == version
    stores.cache_folder().mkdir(parents=True)
    (stores.cache_folder() / f"{name}.jsonl").write_text(text)
    store = opened()
    assert store.transforms[T] == seconds
    assert [timing.seconds for timing in store.kernels] == ([0.25, math.inf] if version > 1 else [])


def test_an_export_serves_another_machine_once(tmp_path, monkeypatch, run):
    filled().add_kernel(TIMING)  # a repeat is a timing too
    Store(replace(ZEN, name="Other"), INFO, 2).add_transform(T, 0.125)
    old = stores.cache_folder() / "transforms-6fe39c8a560d0093.jsonl"
    old.write_text((FIXTURES / "store-v1.jsonl").read_text())
    before = opened()
    file = tmp_path / "fleet.json"
    status, printed = run("store")
    assert "-mcpu=znver3; 1 thread; TVM 0.19.0: kernels 2, transforms 3" in printed
    assert status == 0 and "Other, x86_64" in printed
    assert run("store", "export", file, "--match", "epyc")[0] == 0
    assert "kernels 0, transforms 0" in run("store", "import", file)[1]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "holds no timings" in run("store", "export", file)[0]
    for new in "kernels 2, transforms 3", "kernels 0, transforms 0":
        assert new in run("store", "import", file)[1]
        assert (opened().kernels, opened().transforms) == (before.kernels, before.transforms)
    assert "Other" not in run("store", "show")[1]


def test_an_export_of_each_version_opens(run):
    assert run("store", "import", FIXTURES / "store-export-v1.json")[0] == 0
    assert [timing.seconds for timing in opened().kernels] == [0.25, math.inf]
    assert opened().transforms == {T: 0.5}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "upgrade"),
        ("store-export", "plan", "not a store-export"),
        ('"seconds":0.5', '"seconds":-1', "timings[1].seconds"),
        ('"NCHW","NCHW8c"', '"NCHW","NCHW7c"', "devices[0].timings[1]"),
        ('"threads":1', '"threads":0', "key.threads"),
        ('"target":"{', '"target":"', "devices[0].key"),
        ("]}]}", "", "corrupt"),
    ],
)
def test_a_bad_export_adds_nothing(tmp_path, run, old, new, message):
    good = FIXTURES / "store-export-v1.json"
    (tmp_path / "bad.json").write_text(good.read_text().replace(old, new))
    assert message in run("store", "import", good, tmp_path / "bad.json")[0]
    assert not stores.cache_folder().exists()


def test_clearing_asks_first_and_deletes_only_its_own(monkeypatch, run):
    folder = filled().path.parent
    Store(replace(ZEN, name="Other"), INFO, 1).add_transform(T, 0.125)
    (folder / "untuned").mkdir()
    for name in "untuned/0.so", "notes.jsonl":
        (folder / name).touch()
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert run("store", "clear")[0] == 1
    assert "nothing in the store matches" in run("store", "clear", "--yes", "--match", "pi")[0]
    assert run("store", "clear", "--yes", "--match", "Other")[0] == 0
    assert list(folder.glob("timings-*")) == [opened().path]
    (folder / f"timings-{16 * '0'}.jsonl").write_text("[]")
    warnings.simplefilter("always")
    assert run("store", "clear", "--yes")[0] == 0 and "does not start with a key" in run.stderr
    assert [path.name for path in folder.iterdir()] == ["notes.jsonl"]


def test_a_name_is_shown_on_an_ascii_terminal(monkeypatch, run):
    Store(replace(ZEN, name="Zo\xeb"), INFO, 1).add_transform(T, 0.125)
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("store")[0] == 0
    terminal.seek(0)
    assert r"Zo\xeb, x86_64" in terminal.read()
