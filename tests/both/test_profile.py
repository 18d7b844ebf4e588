"""The benchmarking job in its three ways."""

import json
import subprocess

import pytest

import tvm_graph_tuner_ext as gt
from tests.support import qemu
from tests.support.boards import kill, two_boards
from tests.support.profiles import COMMAND, profile, rows, some_transforms, wait_until
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure import boards, bundle
from tvm_graph_tuner_ext.measure.choice import open_device
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.measure.results import read_results
from tvm_graph_tuner_ext.search import profile as profile_job
from tvm_graph_tuner_ext.search.draft import ProfileDraft

TOOLS = load_toolchain()


def test_a_killed_job_resumes(tmp_path):
    args = ["-o", str(tmp_path), "--threads", "1", "--json"]
    with subprocess.Popen([*COMMAND, *args, "--samples", "4"], stderr=subprocess.DEVNULL) as job:
        wait_until(lambda: rows(tmp_path))
        job.kill()
    before = rows(tmp_path)
    done = profile(*args, "--samples", len(before) + 2)
    assert done.returncode == 0, done.stderr
    for (*kernel, repeats), (*same, more) in zip(before, rows(tmp_path)):
        assert (same, more[: len(repeats)]) == (kernel, repeats) and len(more) >= 6
    result = json.loads(done.stdout)
    assert (result["samples"], result["setup"]["tvm"]) == (len(before) + 2, TOOLS.version)
    assert "\x1b" not in done.stderr
    assert {p.name: json.loads(p.read_text())["version"] for p in tmp_path.glob("*.json")} == {
        "samples.json": 1,
        "model.json": 2,
    }
    assert {p.name for p in tmp_path.iterdir()} == {"samples.json", "model.json", "report.html"}
    assert gt.CostModel.load(tmp_path).check(TOOLS.target(), 1)
    timings = gt.CostModel.load(tmp_path).samples.timings()
    stored = ThisMachine(TOOLS.target(), 1).transform_seconds  # which is what `tune` reads
    last = some_transforms(len(before) + 2)[-1]
    assert stored.keys() >= timings.keys() and stored[last] == pytest.approx(timings[last], 1e-4)


def test_boards_share_the_job_and_one_may_drop_out(tmp_path, monkeypatch):
    monkeypatch.setattr(profile_job, "_BATCH", 3)
    counts = []

    def report(*_):
        counts.append(len(draft.samples.repeats))
        if counts[-1] == 1:
            kill(servers[0])
        elif counts[-1] == 7:
            monkeypatch.setattr(boards, "PATIENCE", 0)
            kill(servers[1])

    with two_boards(tmp_path) as (name, servers):
        with pytest.raises(gt.TunerError, match="no board 'bored'.*did you mean 'board'"):
            open_device(name.replace("board", "bored"), None, 1)
        with (
            pytest.warns(gt.TunerWarning, match="trying another|dropped out"),
            pytest.raises(gt.TunerError, match="no board 'board' has worked.*are kept"),
            open_device(name, None, 1) as device,
            ProfileDraft(tmp_path / "out", 200, None, report) as draft,
        ):
            profile_job.fill_profile(draft, device)
    samples = gt.CostModel.load(tmp_path / "out").samples
    assert (samples.setup.device, samples.setup.threads) == (this_machine(), 1)
    assert not samples.failures
    assert set(samples.timings()) >= set(some_transforms(7))  # none went with its board


def test_a_kernel_that_does_not_compile_spares_its_library(tmp_path):
    good = some_transforms(2)
    bad = gt.Transform((1, 8, 2, 2), "NCHW", "NHWC", "custom[none]16")
    with (
        ThisMachine(TOOLS.target(), 1) as device,
        ProfileDraft(tmp_path, 200, None, print) as draft,
    ):
        profile_job.fill_profile(draft, device, map(ScheduledTransform, [good[0], bad, good[1]]))
    assert [kernel.transform for kernel in draft.samples.failures] == [bad]
    assert list(draft.samples.timings()) == good


def export(folder, target, count, threads=None):
    bundle.export_bundle(folder, TOOLS.target(target), threads, 200, count, lambda *_: None)
    return folder / "run"


def test_a_bundle_runs_alone_resumes_and_catches_a_wrong_result(tmp_path, monkeypatch):
    numbered = bundle.numbered
    wrong = some_transforms(2)[1]
    monkeypatch.setattr(bundle, "numbered", lambda t: numbered(t)[:: -1 if t == wrong else 1])
    export(tmp_path / "here", None, 3, threads=2)
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert subprocess.run([there / "run"], env={}).returncode == 3
    whole = (there / "results.jsonl").read_text()
    (there / "results.jsonl").write_text(whole[:-9])
    subprocess.run([there / "run"], env={})
    lines = (there / "results.jsonl").read_text().splitlines()
    assert lines[:3] == whole.splitlines()[:3]
    assert [json.loads(line)["kernel"] for line in lines[1:]] == [0, 1, 2, 1]  # it is retried last
    samples = read_results(there)
    assert (len(samples.repeats), [t.transform for t in samples.failures]) == (2, [wrong])
    assert gt.CostModel(samples).check(TOOLS.target(), 2)
    with pytest.raises(gt.TunerError, match="holds results"):
        export(there, None, 1)


@qemu.needs_qemu
def test_neon_transforms_match_numpy_under_emulation(tmp_path):
    qemu.run(export(tmp_path, qemu.TARGET, 12))
    with pytest.warns(gt.TunerWarning, match="emulator"):
        samples = read_results(tmp_path)
    assert (len(samples.repeats), samples.failures) == (12, {})
    assert (samples.setup.device.name, samples.setup.device.arch) == ("Emulator", "aarch64")
