import importlib.util
import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("TOPHUB_LOCATION", "NONE")  # for the untuned builds that tests compare with
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "1000")  # idle threads would starve other tests


def _installed_ir():
    spec = importlib.util.find_spec("tvm")
    if spec is None:
        return None
    return "relay" if (Path(spec.origin).parent / "relay").is_dir() else "relax"


IR = _installed_ir()
# tests/relay and tests/relax need their own TVM, and tests/both needs either.
collect_ignore = [name for name in ("relay", "relax") if name != IR] + ([] if IR else ["both"])


@pytest.fixture(autouse=True)
def private_store(tmp_path_factory, monkeypatch, request):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    if request.path.parent.name == "core":  # these build no model
        return
    # Only the compiled C runtime is shared, which no test changes.
    (runtimes := tmp_path_factory.getbasetemp() / "runtimes").mkdir(exist_ok=True)
    (cache / "tvm-graph-tuner").mkdir()
    (cache / "tvm-graph-tuner/runtimes").symlink_to(runtimes)


@pytest.fixture
def templates_only(monkeypatch):
    """Untimed convs get TVM's templates, whose blocked layouts make every transform show."""
    monkeypatch.setattr("tvm_graph_tuner_ext.search.study.Study.defaults", lambda study: [])


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process: its exit status or message, and what it printed."""
    from tvm_graph_tuner_ext import cli

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tvm-graph-tuner", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed, call.stderr = capsys.readouterr()
        return stop.value.code or 0, printed

    return call
