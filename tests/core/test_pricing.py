import math

import pytest
from scipy.stats import gmean

from tests.support.profiles import INFO, some_transforms
from tvm_graph_tuner_ext import CostModel, Transform, TunerError, TunerWarning
from tvm_graph_tuner_ext.backends.toolchain import installed_ir
from tvm_graph_tuner_ext.cost.shipped import relatives
from tvm_graph_tuner_ext.search import pricing
from tvm_graph_tuner_ext.search.pricing import Price, Pricer

A, B, BROKEN = (Transform((1, 64, 56, 56), "NCHW", f"NCHW{block}c") for block in (4, 8, 16))


class Timer:
    runs_at_once = 1

    def __init__(self):
        self.transform_seconds = {}
        self.calls = 0

    def time_transforms(self, transforms):
        self.calls += 1
        if transforms == [BROKEN]:
            return {BROKEN: "it crashed"}
        self.transform_seconds.update(dict.fromkeys(transforms, 2.0))
        return {}


def test_a_callable_is_the_last_word():
    timer = Timer()
    timer.time_transforms([A])
    pricer = Pricer(lambda t: 5 if t == A else math.inf, INFO, 1, timer)
    assert not pricer.measure([A, B], math.inf)
    assert pricer.prices([A, B]) == {A: Price(5, "given"), B: Price(math.inf, "given")}


@pytest.mark.parametrize("answer", [None, -1, math.nan, "1", [1, 2]])
def test_a_callable_must_give_seconds(answer):
    with pytest.raises(TunerError, match="transform_cost gave"):
        Pricer(lambda _: answer, INFO, 1).prices([A])


def test_a_path_is_not_a_cost():
    with pytest.raises(TunerError, match=r"CostModel\.load"):
        Pricer("profile/", INFO, 1)


def test_measurements_replace_predictions_until_the_deadline():
    pricer = Pricer(CostModel.fit([B], [1.0]), INFO, 1, Timer())
    assert not pricer.measure([A], deadline=0)
    assert pricer.measure([A], math.inf)
    assert not pricer.measure([A], math.inf)
    assert pricer.prices([A, B]) == {A: (2, "measured"), B: (pytest.approx(1), "predicted")}


def test_without_a_profile_the_nearest_are_scaled_by_what_is_measured():
    pricer = Pricer(None, INFO, 1, Timer())
    a, b = gmean(relatives(INFO, 1, installed_ir()).predict([A, B]))
    assert pricer.prices([B])[B] == (pytest.approx(b), "predicted")
    pricer.measure([A], math.inf)
    assert pricer.prices([B])[B] == (pytest.approx(2 * b / a, rel=0.05), "predicted")


def test_many_measurements_are_fitted_alone(monkeypatch):
    monkeypatch.setattr(pricing, "_ENOUGH", 1)
    pricer = Pricer(None, INFO, 1, Timer())
    pricer.prices([B])
    pricer.measure([A], math.inf)
    assert pricer.prices([B])[B] == (pytest.approx(2), "predicted")


def test_only_another_cpus_profile_is_calibrated_and_only_once():
    wanted = some_transforms(40)
    timer = Timer()
    Pricer(CostModel.fit([B], [1.0]), INFO, 1, timer).calibrate(wanted, math.inf)
    Pricer(None, INFO, 1, timer).calibrate(wanted, deadline=0)
    assert timer.calls == 0
    for transforms in wanted, some_transforms(40, seed=1):
        Pricer(None, INFO, 1, timer).calibrate(transforms, math.inf)
    sizes = [t.nbytes for t in timer.transform_seconds]
    assert timer.calls == 6 and max(sizes) > 100 * min(sizes)


def test_a_failed_measurement_warns_and_is_not_repeated():
    pricer = Pricer(None, INFO, 1, timer := Timer())
    with pytest.warns(TunerWarning, match="it crashed"):
        assert not pricer.measure([BROKEN, BROKEN], math.inf)
    assert (timer.calls, pricer.prices([BROKEN])[BROKEN].source) == (1, "predicted")
