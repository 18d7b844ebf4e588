"""A folder's results are of one run, wherever the next run is killed or fails."""

import errno
import itertools
import os
import signal
from contextlib import suppress

import pytest

from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.core.publishing import prepare, publishing
from tvm_graph_tuner_ext.runtime.model import reading

NAMES = "model.so", "plan.json", "kernels.log", "report.html"


def publish(folder, text, names=NAMES):
    with publishing(folder, NAMES) as stage:
        for name in names:
            with open(os.open(stage / name, os.O_WRONLY | os.O_CREAT), "w") as file:
                file.write(text)


def results(folder):
    assert not any(path.is_symlink() for path in folder.iterdir())
    return {name: (folder / name).read_text() for name in NAMES if (folder / name).exists()}


def upset(patch, step, trouble):
    """Call `trouble` before the `step`th system call that touches a file."""
    count = itertools.count()
    for name in ("open", "mkdir", "rename", "unlink", "rmdir", "fsync"):

        def call(*args, real=getattr(os, name), **options):
            if next(count) == step:
                trouble()
            return real(*args, **options)

        patch.setattr(os, name, call)
    return count


def used_folder(path):
    publish(path, "old")
    (path / "notes.txt").write_text("mine")
    return path


def assert_whole_and_tidy(folder):
    assert results(folder) in [dict.fromkeys(NAMES, text) for text in ("old", "new")]
    assert {path.name for path in folder.iterdir()} == {*NAMES, "notes.txt"}
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_leaves_files_of_one_run(tmp_path, monkeypatch):
    seen = set()
    for step in itertools.count():
        folder = used_folder(tmp_path / str(step))
        if (child := os.fork()) == 0:
            try:
                upset(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
                publish(folder, "new")
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        assert results(folder).keys() == set(NAMES)  # a C program always finds a whole library
        with reading(folder) as files:
            seen.add(tuple(files[name].read_text() for name in NAMES))
        prepare(folder, NAMES)
        assert_whole_and_tidy(folder)
        if not killed:
            break
    assert seen == {("old",) * 4, ("new",) * 4}
    assert results(folder)["model.so"] == "new"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_a_whole_set(tmp_path, monkeypatch, error):
    def fail():
        raise error

    for step in itertools.count():
        folder = used_folder(tmp_path / str(step))
        with monkeypatch.context() as patch, suppress(TunerError, KeyboardInterrupt):
            count = upset(patch, step, fail)
            publish(folder, "new")
        assert_whole_and_tidy(folder)
        if next(count) <= step:
            break
    assert step > 15


def test_an_old_file_with_no_successor_goes(tmp_path):
    publish(used_folder(tmp_path), "new", NAMES[:3])
    assert results(tmp_path) == dict.fromkeys(NAMES[:3], "new")


def test_a_folder_in_a_results_place_is_refused_at_once(tmp_path):
    (tmp_path / "plan.json").mkdir()
    with pytest.raises(TunerError, match="plan.json, which is a folder"):
        prepare(tmp_path, NAMES)
