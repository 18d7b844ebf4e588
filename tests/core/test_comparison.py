"""What counts as a mismatch, and the inputs that it is looked for on."""

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.devices.models import example_inputs
from tvm_graph_tuner_ext.plan.parts import TOLERANCES
from tvm_graph_tuner_ext.verification.comparison import Ranking, coarsest, compare
from tvm_graph_tuner_ext.verification.inputs import checked, read_inputs


def fault(ours, theirs, number_type="float32", ranking=None):
    return compare(np.asarray(ours), np.asarray(theirs), TOLERANCES, number_type, ranking).fault


def test_floats_are_held_to_a_share_of_their_range():
    x = np.array([1.0, -100.0, np.nan, np.inf])
    assert compare(x + 0.05, x, TOLERANCES, "float32") == (pytest.approx(5e-4), 0, "")
    assert "off by 0.002 of its range" in fault(x + 0.2, x)
    assert not fault(x + 0.2, x, "float16")
    assert "NaN" in fault(np.nan_to_num(x), x) and "NaN" in fault(x * [1, 1, 1, -1], x)
    assert fault(x[:2], x) == "is float64 (2,), not float64 (4,)"
    assert coarsest({"int64", "float32", "float16"}) == "float16"


def test_integers_tip_only_where_floats_make_them():
    x = np.arange(200)
    assert not fault(x + (x == 7), x) and "1 of its 200" in fault(x + (x == 7), x, "integer")
    assert "3 of its 200" in fault(x + (x < 3), x)


def test_an_index_may_differ_only_at_a_near_tie():
    ranking = Ranking(np.array([[0.1, 5.0, 4.999, 4.0]]), -1)
    assert not fault([2], [1], ranking=ranking) and not fault([[2, 1]], [[1, 2]], ranking=ranking)
    assert "not at a tie" in fault([3], [1], ranking=ranking)
    assert "repeated" in fault([[1, 1]], [[1, 2]], ranking=ranking)
    assert "out of range" in fault([4], [1], ranking=ranking)


def test_made_up_inputs_mean_something():
    types = dict.fromkeys(["ids", "attention_mask", "other"], ((1, 64), "int64"))
    types |= {"seq_lens": ((1,), "int32"), "x": ((64,), "float16")}
    first, tamer = (example_inputs(types, {"ids": (-1000, 999)}, style) for style in (0, 1))
    assert {name: (x.shape, x.dtype) for name, x in first.items()} == types
    assert 0 <= first["ids"].min() < 200 and 800 < first["ids"].max() <= 999
    assert first["attention_mask"].all() and first["seq_lens"] == 64
    assert set(first["other"].flat) == {0, 1} and first["x"].min() < 0 < tamer["x"].min()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(idz=np.zeros(2, "int64")), "did you mean 'ids'"),
        ({}, "lacks 'ids'"),
        (dict(ids=np.zeros(2, "int32")), r"is int32 \(2,\); give int64 \(2,\)"),
        (dict(ids=np.array([0, 10])), "from -10 to 9"),
        (dict(ids=np.array([{}, {}])), "not an .npz file of plain arrays"),
    ],
)
def test_wrong_inputs_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(gt.TunerError, match=message):
        checked(read_inputs(tmp_path / "in.npz"), {"ids": ((2,), "int64")}, {"ids": (-10, 9)})
