import shutil
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from tests.support.profiles import INFO, made_up_samples, some_transforms
from tvm_graph_tuner_ext import Transform, TunerError, TunerWarning
from tvm_graph_tuner_ext.cli.profile import profile
from tvm_graph_tuner_ext.cli.progress import progress_display
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure import tracker
from tvm_graph_tuner_ext.measure.results import read_results
from tvm_graph_tuner_ext.measure.samples import Samples
from tvm_graph_tuner_ext.search import profile as profile_job
from tvm_graph_tuner_ext.search.draft import ProfileDraft

SETUP = made_up_samples(0).setup
TRIALS = [ScheduledTransform(transform) for transform in some_transforms(9)]


def draft_in(folder, budget=60, limit=None):
    return ProfileDraft(folder, budget, limit, lambda *_: None)


def invoke(*args):
    app = typer.Typer()
    app.command()(profile)
    return CliRunner().invoke(app, list(map(str, args)))


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/bundle-v1", tmp_path / "bundle")


def test_kernels_in_hand_count_against_the_limit(tmp_path):
    with draft_in(tmp_path, limit=2) as draft:
        draft.begin(SETUP, iter(TRIALS))
        assert [draft.take() for _ in range(3)] == [*TRIALS[:2], None]


def test_the_budget_counts_earlier_runs(tmp_path):
    replace(made_up_samples(2), seconds_spent=100).save(tmp_path)
    for budget, expected in (100, None), (1000, TRIALS[2]):
        with draft_in(tmp_path, budget) as draft:
            draft.begin(SETUP, iter(TRIALS))
            assert draft.take() == expected


class Host:
    """A device whose SYNTHETIC times are a function of the kernel and of its turns so far."""

    width = 2
    threads = 1
    reached = ""
    machine = SETUP.device
    info = INFO
    store = SimpleNamespace(add_transform=lambda *_: None)

    def __init__(self, seconds):
        self.seconds = seconds
        self.order = []

    def start(self):
        pass

    def run(self, jobs):
        for job in jobs:
            yield job, [self.seconds(job.subject, self.order.count(job.subject))], 0
            self.order.append(job.subject)


def fill(folder, host, monkeypatch):
    monkeypatch.setattr(profile_job, "_BATCH", 2)
    monkeypatch.setattr(profile_job, "setup_of", lambda *given: replace(SETUP, method=given[-1]))
    with draft_in(folder, budget=1e6) as draft:
        profile_job.fill_profile(draft, host, iter(TRIALS))
    return draft.samples


def test_kernels_are_timed_in_sweeps_until_their_best_turns_agree(tmp_path, monkeypatch):
    def seconds(kernel, turn):
        disturbed = {TRIALS[0]: turn < 5, TRIALS[1]: True}.get(kernel, False)
        return 2 + turn if disturbed else 1

    samples = fill(tmp_path, host := Host(seconds), monkeypatch)
    assert [len(samples.repeats[kernel]) for kernel in TRIALS] == [9, 20, *[6] * 7]
    assert set(host.order[2 * len(TRIALS) : 3 * len(TRIALS)]) == set(TRIALS)


def test_a_released_profile_is_extended(tmp_path, monkeypatch):
    released = Samples.load(Path(__file__).parents[1] / "fixtures/release-0.1/profile").setup
    Samples(replace(SETUP, method=released.method), {TRIALS[0]: [2.0] * 4}).save(tmp_path)
    samples = fill(tmp_path, Host(lambda *_: 1), monkeypatch)
    assert (len(samples.repeats), samples.repeats[TRIALS[0]]) == (9, [2] * 4 + [1] * 4)


def test_a_folder_has_one_job_and_one_setup(tmp_path):
    made_up_samples(2).save(tmp_path)
    with draft_in(tmp_path) as draft:
        with pytest.raises(TunerError, match="another job"), draft_in(tmp_path):
            pass
        with pytest.raises(TunerError, match="differs .* in threads"):
            draft.begin(replace(SETUP, threads=2), iter(TRIALS))
    assert len(Samples.load(tmp_path).repeats) == 2


def test_a_target_on_which_nothing_runs_ends_the_job(tmp_path):
    with draft_in(tmp_path) as draft, pytest.raises(TunerError, match="Illegal instruction"):
        draft.begin(SETUP, iter(TRIALS))
        while trial := draft.take():
            draft.fail(trial, "Illegal instruction")


def test_version_1_of_a_bundle_opens(bundle):
    samples = read_results(bundle)
    assert str(samples.setup.device) == "AMD EPYC (family 25 model 1), x86_64, 2 cores"
    assert len(samples.repeats) == 4
    assert (
        samples.timings()[Transform((1, 144, 15, 26), "NCHW", "NCHW16c", "float16")] == 3.1902e-05
    )


def test_results_cut_short_are_used_with_a_warning(bundle):
    (bundle / "results.jsonl").write_bytes((bundle / "results.jsonl").read_bytes()[:-9])
    with pytest.warns(TunerWarning, match="3 of 4"):
        assert len(read_results(bundle).repeats) == 3


def edit_results(bundle, old, new):
    (bundle / "results.jsonl").write_text((bundle / "results.jsonl").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bundle": "', '"bundle": "x', "corrupt, or does not go with"),
        ('"cores": 2', '"cores": "2"', "corrupt.*cores"),
        ('"version": 1', '"version": 2', "upgrade"),
    ],
)
def test_results_with_a_bad_first_line_are_refused(bundle, old, new, message):
    edit_results(bundle, old, new)
    with pytest.raises(TunerError, match=message):
        read_results(bundle)


@pytest.mark.parametrize("new", ['-1, "seconds": [', '1, "seconds": [-', '1, "seconds": [NaN, '])
def test_a_senseless_result_is_skipped_with_a_warning(bundle, new):
    edit_results(bundle, '"kernel": 1, "seconds": [', f'"kernel": {new}')
    with pytest.warns(TunerWarning, match="results.jsonl, line 3: skipped"):
        assert len(read_results(bundle).repeats) == 3


def test_a_failed_kernel_is_reported_with_status_3(bundle, tmp_path):
    lines = (bundle / "results.jsonl").read_text().splitlines()
    (bundle / "results.jsonl").write_text(
        "\n".join([*lines[:-1], '{"kernel": 3, "failure": "bad"}'])
    )
    result = invoke("--import", bundle, "-o", tmp_path / "out")
    assert result.exit_code == 3
    assert "1x276x64x64 int8 NCHW46c -> NCHW23c: bad" in result.stdout
    assert (tmp_path / "out/model.json").exists()


@pytest.mark.parametrize(
    "args",
    ["", "-o x --key k", "-o x --export y", "-o x --budget nan", "-o x --import y --threads 2"],
)
def test_bad_usage_has_status_2(args):
    assert invoke(*args.split()).exit_code == 2


@pytest.mark.parametrize("listening", [False, True])
def test_a_closed_or_silent_tracker_is_an_error(listening, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "_SECONDS", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        result = invoke("--tracker", address, "--key", "pi", "-o", tmp_path / "out")
    assert f"cannot reach an RPC tracker at {address}" in str(result.exception)
    assert not (tmp_path / "out").exists()


def test_without_a_terminal_progress_is_a_few_plain_lines(capsys):
    with progress_display() as report:
        for message, left in [
            ("Read", None),
            ("Read", None),
            ("[b]1", 61),
            ("[b]2", 60),
            ("End", 59),
        ]:
            report(message, left)
    lines = [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["Read", "[b]1 (1:01 left)", "End (0:59 left)"]
