"""A kernel family's code changes only together with its version."""

import json

import pytest

from tests.conftest import IR
from tests.support.kernel_digests import PAIRS, SAMPLES, digest_of, read, version_of
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.kernels.emit import epilogue

PINNED = read()
CURE = "raise its version, and run `python -m tests.support.kernel_digests` under each TVM"


@pytest.mark.parametrize(("name", "instructions"), PAIRS)
def test_the_code_is_that_of_its_version(name, instructions):
    entry = PINNED[f"{name} {instructions}"]
    assert entry["knobs"], "none of the samples suits it"
    assert entry["version"] == version_of(name, instructions), CURE
    assert entry[IR] == digest_of(name, entry["knobs"]), CURE


def test_every_sample_is_pinned():
    assert {sample for entry in PINNED.values() for sample in entry["knobs"]} == SAMPLES.keys()


def test_other_code_has_another_digest(monkeypatch):
    entry = PINNED["lookup avx2"]
    monkeypatch.setitem(epilogue._STEPS, "add", epilogue._STEPS["subtract"])
    assert entry[IR] != digest_of("lookup", entry["knobs"])


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_kind_of_workload_is_stored_and_read_back(sample):
    task = Task(*SAMPLES[sample][:2])
    assert Task.from_json(json.loads(json.dumps(task.to_json()))) == task
