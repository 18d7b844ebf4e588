"""What counts as a mismatch, and the inputs that it is looked for on."""

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tvm_graph_tuner_ext.measure.models import example_inputs
from tvm_graph_tuner_ext.planning.parts import TOLERANCES
from tvm_graph_tuner_ext.verify.comparison import Ranking, coarsest, compare
from tvm_graph_tuner_ext.verify.inputs import checked, read_inputs
from tvm_graph_tuner_ext.verify.made_up import input_sets


def fault(ours, theirs, number_type="float32", ranking=None):
    return compare(np.asarray(ours), np.asarray(theirs), TOLERANCES, number_type, ranking).fault


def test_floats_are_held_to_a_share_of_their_scale():
    x = np.array([50.0, -100.0, np.nan, np.inf])
    assert compare(x + 0.05, x, TOLERANCES, "float32")[:3] == (pytest.approx(5e-4), 0, "")
    assert "off by 0.002 of its scale" in fault(x + 0.2, x)
    assert not fault(x + 0.2, x, "float16")
    assert "NaN" in fault(np.nan_to_num(x), x) and "NaN" in fault(x * [1, 1, 1, -1], x)
    assert fault(x[:2], x) == "is float64 (2,), not float64 (4,)"
    assert coarsest({"int64", "float32", "float16"}) == "float16"


@pytest.mark.parametrize("number_type", ["float32", "float16", "quantized"])
@pytest.mark.parametrize("fills", [1, 500, 990])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -3.4e38])
def test_fills_do_not_set_the_scale(fill, fills, number_type):
    x, other = np.random.default_rng(0).normal(size=(2, 1000))
    x[:fills] = other[:fills] = fill
    assert fault(other, x, number_type) and not fault(x * (1 + 1e-4), x, number_type)


def test_the_bound_widens_only_as_far_as_the_reference_is_noisy():
    x = np.random.default_rng(0).normal(size=1000)
    shaken = [x + 0.1 * (np.arange(1000) < 4)]
    few, many = (x + 0.1 * (np.arange(1000) >= 1000 - count) for count in (5, 100))
    found = compare(few, x, TOLERANCES, "float32", None, shaken)
    assert fault(few, x) and not found.fault and found.widened >= found.error
    assert compare(many, x, TOLERANCES, "float32", None, shaken).fault


def test_what_noise_decides_proves_nothing_and_the_rest_still_counts():
    x = np.random.default_rng(0).normal(size=1000)

    def off(count, by):
        return x + by * (np.arange(1000) < count)

    def found(ours, *shaken):
        return compare(ours, x, TOLERANCES, "float32", None, shaken)

    assert found(off(4, 500), off(4, 4)).is_noise
    assert found(off(4, 1), off(4, 500)).is_noise
    assert found(off(900, 1), x[1:]).is_noise
    assert not found(off(4, 4), off(4, 4)).is_noise
    assert found(off(100, 500), off(4, 4)).fault
    assert found(np.r_[np.nan, x[1:]], off(4, 500)).fault


def test_a_single_float_is_made_up_as_a_setting():
    plain, *_ = input_sets(dict.fromkeys("abcdefgh", ((1,), "float32")), {}).values()
    assert all(0.5 <= x <= 1 for x in plain.values())


def test_made_up_sets_have_holes_in_masks_and_runs_of_zeros():
    types = {"attention_mask": ((2, 30), "int64"), "image": ((1, 3, 8, 8), "float32")}
    plain, holes, *_ = input_sets(types, {}).values()
    assert plain["attention_mask"].all() and plain["image"].all()
    mask = holes["attention_mask"]
    assert mask[:, 0].all() and not mask[:, :20].all() and not mask[:, 20:].any()
    assert not holes["image"][..., 4:, :].any() and holes["image"].any()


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
