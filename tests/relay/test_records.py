import io
import json
import math
import pickle
from pathlib import Path

import pytest
import tvm
from tvm import autotvm

from tests.support.records import TARGET
from tvm_graph_tuner_ext import TunerError, TunerWarning
from tvm_graph_tuner_ext.backends.relay import logs, tasks, template_configs
from tvm_graph_tuner_ext.backends.relay.records import PER_LAYOUT_PAIR, read_candidates, write_log
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels.spec import Config

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")

AVX2 = tvm.target.Target(TARGET)
CONV = Workload("conv2d", (1, 16, 8, 8), 32, (3, 3), padding=(1, 1, 1, 1))
FIXTURES = Path(__file__).parent.parent / "fixtures"


def line(costs, ic=8, oc=8, ow=4, target=TARGET, error=0, task=None):
    task = task or tasks.task_of(CONV, "conv2d_NCHWc.x86")
    splits = {"tile_ic": ic, "tile_oc": oc, "tile_ow": ow}
    entity = [[name, "sp", [-1, size]] for name, size in splits.items()]
    config = {"index": 0, "code_hash": None, "entity": [*entity, ["unroll_kw", "ot", True]]}
    row = {"input": [target, task[0], task[1:], {}], "config": config}
    return json.dumps({**row, "result": [costs, error, 0, 0], "version": 0.2}) + "\n"


def read(source):
    found = read_candidates(source, AVX2, [CONV]).get(CONV, [])
    return [(c.config["tile_oc"][-1], c.seconds) for c in found]


def read_lines(*lines):
    return read(io.StringIO("".join(lines)))


def test_every_kind_of_source(tmp_path):
    a = tmp_path / "a.log"
    b = tmp_path / "b.log"
    a.write_text(line([2.0], oc=8))
    b.write_text(line([1.0], oc=16))
    both = a.read_text() + b.read_text()
    pairs = [autotvm.record.decode(row) for row in both.splitlines()]
    named = [(given._replace(target=TARGET), result) for given, result in pairs]
    with a.open() as text, b.open("rb") as binary:
        for source in ([str(a), b], (text, binary), pairs, iter(named), [a, pairs[1:]]):
            assert read(source) == [(16, 1.0), (8, 2.0)]
    assert read(None) == read([]) == []


def test_windows_text_blank_lines_and_comments(tmp_path):
    text = "\ufeff" + line([2.0]) + "\n  \n# a note\n" + line([1.0], oc=16)
    (tmp_path / "log").write_bytes(text.replace("\n", "\r\n").encode())
    assert read(tmp_path / "log") == [(16, 1.0), (8, 2.0)]


@pytest.mark.parametrize(
    "damage", [line([1.0])[:200], "x" * (3 * logs.MAX_LINE), "[]", "7", line(["n/a"])], ids=range(5)
)
def test_damaged_line_is_skipped_and_located(tmp_path, damage):
    (tmp_path / "cut.log").write_text(line([2.0]) + "\n" + damage)
    with pytest.warns(TunerWarning, match=r"cut\.log, line 3: .* record$"):
        assert read(tmp_path / "cut.log") == [(8, 2.0)]


def test_unreadable_logs_are_one_line_errors(tmp_path):
    (tmp_path / "pickled").write_bytes(pickle.dumps([1, 2]))
    for source in (tmp_path / "missing", tmp_path, tmp_path / "pickled", 7):
        with pytest.raises(TunerError) as caught:
            read(source)
        assert "\n" not in str(caught.value)


def test_bad_trials_are_never_chosen():
    bad = [line(costs) for costs in ([math.nan], [0.0], [-1.0], [], [1e9], [1.0, math.nan])]
    bad += [line([0.1], error=4), line([0.1], ic=5), line([0.1], oc=64), line([0.1], ow=0)]
    other = line([0.1], task=("softmax.x86", ("TENSOR", (1, 8), "float32")))
    assert read_lines(*bad, other, line([3.0], oc=4)) == [(4, 3.0)]


def test_repeats_are_averaged_within_and_across_lines():
    lines = line([1.0, 5.0]), line([3.5], oc=16), line([6.0])
    assert read_lines(*lines) == [(16, 3.5), (8, 4.0)]


def test_only_the_best_few_of_a_layout_pair_are_kept():
    found = read_lines(*(line([1.0 + ow * 37 % 200], ow=ow) for ow in range(1, 201)))
    assert [seconds for _, seconds in found] == [1.0 + i for i in range(PER_LAYOUT_PAIR)]


def test_the_nearest_target_wins():
    cuda = line([1.0], oc=2, target="cuda")
    other = line([2.0], oc=4, target="llvm -mcpu=znver3")
    old = line([3.0], target="llvm -keys=cpu -link-params=0 -mcpu=core-avx2")
    assert read_lines(cuda, other, old, other) == [(8, 3.0)]
    with pytest.warns(TunerWarning, match="znver3"):
        assert read_lines(cuda, other) == [(4, 2.0)]
    assert read_lines(cuda) == []


def test_logs_of_older_tvm_versions():
    assert read(FIXTURES / "autotvm-old-versions.log") == [(16, 0.001), (8, 0.002)]


def test_written_log_serves_autotvm(tmp_path):
    depthwise = Workload("conv2d", (1, 16, 8, 8), 16, (3, 3), groups=16)
    workloads = [CONV, depthwise, Workload("dense", (1, 32), 10)]
    entries = [(w, template_configs.default(w, AVX2), 0.5) for w in workloads]
    for _ in range(2):
        write_log(tmp_path / "log", [*entries, (CONV, Config("ours", "NCHW", "NCHW"), 0.1)], AVX2)
    assert len(list(autotvm.record.load_from_file(str(tmp_path / "log")))) == 3
    found = read_candidates(tmp_path / "log", AVX2, workloads)
    assert [(w, c.config, c.seconds) for w in workloads for c in found[w]] == entries

    data = tvm.te.placeholder(CONV.shape)
    weight = tvm.te.placeholder(CONV.weight_shape)
    with AVX2, autotvm.apply_history_best(str(tmp_path / "log")) as history:
        out = tvm.topi.x86.conv2d_nchw(data, weight, (1, 1), (1, 1, 1, 1), (1, 1), "float32")
        assert history.query(AVX2, autotvm.task.get_workload(out)).cost == 0.5
