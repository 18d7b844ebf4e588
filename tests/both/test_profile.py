"""The benchmarking job in its three ways."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

import tvm_graph_tuner_ext as gt
from tests.support import qemu
from tests.support.profiles import COMMAND, profile, rows, some_transforms, wait_until
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.devices import bundle, remote
from tvm_graph_tuner_ext.devices.results import read_results
from tvm_graph_tuner_ext.devices.tracker import Tracker
from tvm_graph_tuner_ext.search.journal import Journal

TOOLS = load_toolchain()
TRACKER = """
from tvm.rpc.tracker import PopenTrackerServerState as Tracker
tracker = Tracker("127.0.0.1", 19190, 19990, silent=True)
print(tracker.port, flush=True)
input()
"""
SERVER = """
import os
from tvm.rpc.server import PopenRPCServerState as Server
server = Server("127.0.0.1", 20000, 20900, tracker_addr=("127.0.0.1", int(input())), key="board")
os.read(0, 1)  # input() would hold a lock that the forked sessions need
"""


def test_a_killed_job_resumes(tmp_path):
    args = ["-o", str(tmp_path), "--threads", "1", "--json"]
    with subprocess.Popen([*COMMAND, *args, "--samples", "4"], stderr=subprocess.DEVNULL) as job:
        wait_until(lambda: rows(tmp_path))
        job.kill()
    before = rows(tmp_path)
    done = profile(*args, "--samples", len(before) + 2)
    assert done.returncode == 0, done.stderr
    assert rows(tmp_path)[:-2] == before
    result = json.loads(done.stdout)
    assert (result["samples"], result["setup"]["tvm"]) == (len(before) + 2, TOOLS.version)
    assert "\x1b" not in done.stderr
    assert {p.name: json.loads(p.read_text())["version"] for p in tmp_path.glob("*.json")} == {
        "samples.json": 1,
        "model.json": 1,
    }
    assert {p.name for p in tmp_path.iterdir()} == {"samples.json", "model.json", "report.html"}
    assert gt.CostModel.load(tmp_path).check(TOOLS.target(), 1)


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def farm(tmp_path):
    """A real tracker and two servers, on loopback."""
    with ExitStack() as stack:

        def start(script):
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            env = {**os.environ, "TMPDIR": str(tmp_path)}
            command = [sys.executable, "-c", script]
            process = subprocess.Popen(command, **pipes, env=env, start_new_session=True)
            stack.enter_context(process)
            stack.callback(kill, process)
            return process

        first, *servers = map(start, (TRACKER, SERVER, SERVER))
        tracker = Tracker("127.0.0.1", int(first.stdout.readline()))
        for server in servers:
            server.stdin.write(b"%d\n" % tracker.port)
            server.stdin.flush()
        wait_until(lambda: tracker.boards().get("board") == (2, 2))
        yield tracker, servers


def test_boards_share_the_job_and_one_may_drop_out(farm, tmp_path, monkeypatch):
    tracker, servers = farm
    with pytest.raises(gt.TunerError, match="no board 'bored'.*did you mean 'board'"):
        tracker.require("bored")
    lanes, deaths = set(), []

    def report(*_):
        lanes.add(threading.get_ident())
        count = len(journal.samples.repeats)
        if len(lanes) == 2 and not deaths:
            deaths.append(count)
            kill(servers[0])
        elif deaths and count >= deaths[0] + 6:
            monkeypatch.setattr(remote, "PATIENCE", 0)
            kill(servers[1])

    with (
        pytest.warns(gt.TunerWarning, match="trying another"),
        pytest.raises(gt.TunerError, match="no board 'board' has worked.*samples are kept"),
        Journal(tmp_path / "out", 200, None, report) as journal,
    ):
        remote.profile_remotely(journal, TOOLS.target(), 1, tracker, "board")
    samples = gt.CostModel.load(tmp_path / "out").samples
    assert (samples.setup.threads, samples.failures) == (1, {})
    assert set(samples.timings()) >= set(some_transforms(deaths[0] + 5))  # none went with its board


def export(folder, target, count, threads=None):
    bundle.export_bundle(folder, TOOLS.target(target), threads, 200, count, lambda *_: None)
    return folder / "run"


def test_a_bundle_runs_alone_resumes_and_catches_a_wrong_result(tmp_path, monkeypatch):
    numbered, wrong = bundle.numbered, some_transforms(2)[1]
    monkeypatch.setattr(bundle, "numbered", lambda t: numbered(t)[:: -1 if t == wrong else 1])
    export(tmp_path / "here", None, 3, threads=2)
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert subprocess.run([there / "run"], env={}).returncode == 3
    whole = (there / "results.jsonl").read_text()
    (there / "results.jsonl").write_text(whole[:-9])
    subprocess.run([there / "run"], env={})
    assert (there / "results.jsonl").read_text().splitlines()[:-1] == whole.splitlines()[:-1]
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
