"""The check of a config against its workload, versions, and reasons for refusing."""

import json
import random
from dataclasses import fields, replace
from pathlib import Path

import pytest

from tests.support.workloads import (
    keeping_channels,
)
from tvm_graph_tuner_ext.core.targets import TargetInfo
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import Lrn, Workload
from tvm_graph_tuner_ext.kernels import templates
from tvm_graph_tuner_ext.kernels.families import FAMILIES, code_versions, config_fault, refusals
from tvm_graph_tuner_ext.kernels.space import proposals, template_proposals
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1"
CPU = Cpu(8, 16, 2)
BLOCKED = ("NCHW8c", "NCHW8c")
INT8 = ("uint8", "int8", "int32")
CONV = Workload("conv2d", (1, 16, 12, 12), 32, (3, 3), padding=(1, 1, 1, 1))
DENSE = Workload("dense", (6, 24), 20)
POOL = keeping_channels(
    "avg_pool2d", CONV.shape, (3, 3), padding=(1, 1, 1, 1), counted_padding=(1, 1, 0, 0)
)
LRN = keeping_channels("lrn", CONV.shape, 5, 2.0, 1e-4, 0.75)
DIRECT, WINOGRAD = proposals(CONV, *BLOCKED, CPU)[:2]
WINDOW, ACROSS = (proposals(w, *BLOCKED, CPU)[0] for w in (POOL, LRN))
TEMPLATE = template_proposals(CONV, *BLOCKED, CPU)[0]
PACKED = template_proposals(DENSE, "NC", "NC", CPU)[0]
GOOD = [(CONV, DIRECT), (CONV, WINOGRAD), (POOL, WINDOW), (LRN, ACROSS)]
GOOD += [(CONV, TEMPLATE), (DENSE, PACKED)]


def turned(config, **knobs):
    return replace(config, knobs=tuple({**dict(config.knobs), **knobs}.items()))


def released_kernels():
    for path in RELEASE.glob("*.plan.json"):
        for layer in json.loads(path.read_text())["layers"]:
            for candidate in filter(None, (layer["kernel"], layer["fastest"])):
                yield {**layer["workload"], "epilogue": []}, candidate["config"]
    for path in RELEASE.glob("store-*/kernels-*.jsonl"):
        for line in path.read_text().splitlines()[1:]:
            entry = json.loads(line)["entry"]
            yield entry["task"], entry["config"]


def test_what_the_release_wrote_passes_and_is_written_back_the_same():
    names = set()
    for task_row, config_row in released_kernels():
        task = Task.from_json(task_row)
        config = Config.from_json(config_row)
        assert config_fault(task.workload, config) is None
        assert json.dumps([task.to_json(), config.to_json()]) == json.dumps([task_row, config_row])
        names.add(config.kernel)
    assert names >= {"direct", "winograd", "window", templates.CONV, templates.DENSE_PACK}


@pytest.mark.parametrize(
    "workload, config, reason",
    [
        (CONV, replace(DIRECT, kernel="drect"), "did you mean 'direct'"),
        (CONV, replace(DIRECT, knobs=DIRECT.knobs + DIRECT.knobs[:1]), "given twice"),
        (CONV, replace(DIRECT, knobs=DIRECT.knobs[1:]), "direct needs the knobs lanes, vectors"),
        (CONV, turned(DIRECT, splits=True), "splits to be a whole number"),
        (CONV, replace(DIRECT, out_layout="NCHW5c"), "in layout NCHW5c"),
        (CONV, turned(WINOGRAD, rows=1, columns=1), "extends along the window"),
        (replace(CONV, window=(5, 5)), turned(WINOGRAD, rows=5), "span 8 inputs"),
        (replace(CONV, groups=2), WINOGRAD, "winograd takes no groups"),
        (CONV, WINDOW, "only depthwise"),
        (POOL, replace(WINDOW, out_layout="NCHW"), "keeps a pool's layout"),
        (LRN, replace(ACROSS, in_layout="NHWC"), "keeps its input's layout"),
        (POOL, ACROSS, "not avg_pool2d"),
        (CONV, replace(TEMPLATE, in_layout="NCHW4c"), "reads NCHW8c and writes NCHW8c"),
        (CONV, turned(TEMPLATE, tile_oc=(-1, 16)), "reads NCHW8c and writes NCHW16c"),
        (CONV, replace(turned(TEMPLATE, tile_ic=(-1, 5)), in_layout="NCHW5c"), "must divide 16"),
        (CONV, turned(TEMPLATE, tile_ow=(-1, 10**6)), "pixels at most"),
        (CONV, turned(TEMPLATE, tile_ow=(-1, 4.0)), "tile_ow must be"),
        (CONV, turned(TEMPLATE, unroll_kw="no"), "true or false"),
        (CONV, turned(TEMPLATE, tile_oh=1), "its knobs must be"),
        (CONV, replace(TEMPLATE, kernel=templates.DEPTHWISE), "not made for"),
        (CONV, replace(TEMPLATE, kernel=templates.CONV_INT8), "not for float32"),
        (replace(CONV, dtypes=INT8), replace(TEMPLATE, kernel=templates.CONV_INT8), "multiple of"),
        (replace(CONV, groups=2), TEMPLATE, "not made for"),
        (DENSE, turned(PACKED, tile_x=(-1, 1, 8)), "tile_x must divide 20"),
        (DENSE, replace(PACKED, out_layout="NCHW"), "reads NC and writes NC"),
        (replace(CONV, strides=(0, 1)), DIRECT, "strides"),
        (replace(CONV, groups=0), TEMPLATE, "groups"),
        (replace(CONV, groups=3), DIRECT, "do not divide"),
        (replace(CONV, dilation=(9, 9)), DIRECT, "larger than the padded input"),
        (replace(CONV, strides=(1 << 30, 1)), DIRECT, "too large"),
        (replace(DENSE, shape=CONV.shape), PACKED, "has 2 sizes"),
        (replace(POOL, channels=8), WINDOW, "number of channels"),
        (replace(POOL, padding=(3, 3, 3, 3)), WINDOW, "nothing but padding"),
        (replace(POOL, counted_padding=(2, 0, 0, 0)), WINDOW, "only padding that it has"),
        (replace(LRN, size=0), ACROSS, ">= 1 - at `$.size`"),
    ],
)
def test_a_misfit_is_refused_with_its_reason(workload, config, reason):
    assert reason in config_fault(workload, config)


@pytest.mark.parametrize("workload, config", GOOD, ids=[config.kernel for _, config in GOOD])
def test_junk_anywhere_gets_a_reason_and_never_raises(workload, config):
    assert config_fault(workload, config) is None
    rng = random.Random(0)
    junk = [None, -2, 1.5, 10**5000, float("nan"), "", "x" * 99, b"", [1, 1], {}, ((),)]
    for value in junk + [(item,) * rng.randint(1, 4) for item in junk if item not in (-2, 1.5, "")]:
        names = (f.name for f in fields(workload) if (f.name, value) != ("storage", None))
        edits = [(replace(workload, **{name: value}), config) for name in names]
        if value in (-2, 1.5) and workload is LRN:
            del edits[-3:]  # they are fine as its bias, alpha and beta
        edits += [(workload, replace(config, **{f.name: value})) for f in fields(config)]
        edits += [(workload, turned(config, **{name: value})) for name, _ in config.knobs]
        assert all(isinstance(config_fault(*edit), str) for edit in edits)


@pytest.mark.parametrize(
    "workload, change, reason",
    [
        (CONV, {"stride": [2, 2]}, "unknown field `stride`"),
        (CONV, {"channels": "32"}, "channels"),
        (CONV, {"shape": 4}, "shape"),
        (CONV, {"epilogue": [["add"]]}, "length 2"),
        (CONV, {"op": "argsort"}, "no kernel runs argsort"),
        (CONV, {"extra": [2]}, "cannot have the extra"),
        (DENSE, {"strides": [2, 2]}, "cannot have the strides"),
        (LRN, {"groups": 2}, "cannot have the groups"),
        (LRN, {"extra": [5]}, "cannot have the parameters"),
        (LRN, {"extra": [2.5, 1, 1, 1]}, "cannot have the extra"),
        (LRN, {"extra": [float("inf"), 1, 1, 1]}, "cannot have the parameters"),
    ],
)
def test_a_stored_task_is_read_strictly(workload, change, reason):
    with pytest.raises(ValueError, match=reason):
        Task.from_json(Task(workload).to_json() | change)


def test_a_workload_is_of_its_ops_kind_and_has_no_other_kinds_parameters():
    assert Workload("lrn", CONV.shape, 16, 5, 2.0, 1e-4, 0.75) == LRN
    assert (type(LRN), LRN.size, LRN.beta) == (Lrn, 5, 0.75)
    assert not hasattr(DENSE, "epsilon") and not hasattr(DENSE, "window")
    assert Task(POOL).to_json()["extra"] == POOL.counted_padding == (1, 1, 0, 0)


def test_a_new_version_touches_one_family_on_one_instruction_set(monkeypatch):
    shapes = [("x86_64", 4), ("x86_64", 8), ("x86_64", 16), ("aarch64", 4)]
    targets = [TargetInfo("{}", "llvm", arch, lanes, 16, False) for arch, lanes in shapes]

    def versions():
        return [[code_versions(config, info)[-1] for info in targets] for _, config in GOOD]

    expected = versions()
    monkeypatch.setitem(FAMILIES["direct"].versions, "neon", 99)
    expected[0][3] = 99
    assert versions() == expected and min(map(min, expected)) >= 5


@pytest.mark.parametrize(
    "workload, reasons",
    [
        (CONV, []),
        (LRN, []),
        (replace(CONV, dtypes=INT8), []),
        (replace(DENSE, dtypes=("float16",) * 3), ["direct takes float32, not float16"]),
        (replace(POOL, dtypes=("int8",) * 3), ["window takes no avg_pool2d of int8"]),
        (replace(CONV, groups=3), ["3 groups do not divide the channels"]),
    ],
)
def test_only_the_telling_refusals_are_given(workload, reasons):
    assert refusals(workload) == reasons
