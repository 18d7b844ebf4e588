import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.profiles import INFO
from tvm_graph_tuner_ext import TunerWarning
from tvm_graph_tuner_ext.devices.store import Store


def test_entries_are_seen_only_under_their_own_key():
    Store(INFO, 1, "kind", 1).append({"a": 1})
    assert Store(INFO, 1, "kind", 1).entries() == [{"a": 1}]
    other = replace(INFO, text="{}")
    for key in (other, 1, "kind", 1), (INFO, 2, "kind", 1), (INFO, 1, "x", 1), (INFO, 1, "kind", 2):
        assert Store(*key).entries() == []


def test_a_cut_line_costs_only_itself():
    store = Store(INFO, 1, "kind", 1)
    store.append({"a": 1})
    store.append({"a": 2})
    store.path.write_bytes(store.path.read_bytes()[:-4] + b"\xff")
    store.append({"a": 3})
    assert store.entries() == [{"a": 1}, {"a": 3}]


def test_concurrent_writers_lose_nothing():
    def write(number):
        Store(INFO, 1, "kind", 1).append({"n": number, "padding": "x" * 20_000})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(100)))
    assert sorted(entry["n"] for entry in Store(INFO, 1, "kind", 1).entries()) == list(range(100))


def test_an_unwritable_cache_warns_once_and_remembers(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    store = Store(INFO, 1, "kind", 1)
    with pytest.warns(TunerWarning, match="XDG_CACHE_HOME") as caught:
        store.append({"a": 1})
        store.append({"a": 2})
    assert len(caught) == 1
    assert store.entries() == [{"a": 1}, {"a": 2}]


def test_version_1_opens():
    store = Store(INFO, 1, "transforms", 1)
    store.path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "fixtures/store-v1.jsonl", store.path)
    assert store.entries()[0]["transform"] == [[1, 64, 56, 56], "NCHW", "NCHW8c", "float32"]
