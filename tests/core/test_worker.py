import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.profiles import wait_until
from tvm_graph_tuner_ext.measure.worker import TrialFailed, Worker

TRIALS = "tests.support.trials"


@pytest.fixture(autouse=True)
def no_tvm_in_children(tmp_path, monkeypatch):
    """These calls need no TVM, and children start far sooner without it."""
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tvm'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_one_quiet_child_serves_every_call(capfd):
    before = dict(os.environ)
    with Worker(3) as worker:
        child = worker.call(f"{TRIALS}:identity", timeout=60)
        assert worker.call(f"{TRIALS}:add", "é" * 200_000, "x", timeout=60) == "é" * 200_000 + "x"
        with pytest.raises(TrialFailed, match=r"^RuntimeError: the reason$"):
            worker.call(f"{TRIALS}:fail", timeout=60)
        os.kill(child["pid"], signal.SIGINT)
        assert worker.call(f"{TRIALS}:identity", timeout=60)["pid"] == child["pid"]
    assert (child["TVM_NUM_THREADS"], child["TOPHUB_LOCATION"], child["main"]) == (
        "3",
        "NONE",
        None,
    )
    assert dict(os.environ) == before
    assert capfd.readouterr() == ("", "")
    assert not alive(child["pid"])


def test_a_crash_or_a_hang_costs_one_call():
    with Worker(1) as worker:
        with pytest.raises(TrialFailed, match="Segmentation fault") as crash:
            worker.call(f"{TRIALS}:crash", timeout=60)
        with pytest.raises(TrialFailed, match="no result after 0.1 s") as hang:
            worker.call(f"{TRIALS}:hang", timeout=0.1)
        assert (crash.value.timed_out, hang.value.timed_out) == (False, True)
        assert worker.call(f"{TRIALS}:add", 1, 2, timeout=60) == 3


def test_a_hung_child_dies_with_its_killed_parent(tmp_path):
    script = (
        "import sys; from tvm_graph_tuner_ext.measure.worker import Worker; w = Worker(1)\n"
        f"print(w.call('{TRIALS}:identity')['pid'], flush=True)\n"
        f"w.call('{TRIALS}:hang', sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "hung"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as parent:
        child = int(parent.stdout.readline())
        wait_until((tmp_path / "hung").exists)
        parent.kill()
    wait_until(lambda: not alive(child), 20)
