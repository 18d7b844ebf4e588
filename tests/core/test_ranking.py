"""The learned ranking of kernel configs, on made-up timings."""

import math
from dataclasses import replace

import pytest

from tvm_graph_tuner_ext.core.configs import Cpu
from tvm_graph_tuner_ext.core.workloads import Workload
from tvm_graph_tuner_ext.cost import ranking
from tvm_graph_tuner_ext.kernels import space

CPU = Cpu(8, 16, 1)
CONV = Workload("conv2d", (1, 128, 28, 28), 128, (3, 3), padding=(1, 1, 1, 1))


def configs_of(w):
    return space.proposals(w, "NCHW8c", "NCHW8c", CPU)[:20]


def favourite(ranker, w=CONV):
    configs = configs_of(w)
    return min(zip(ranker.seconds(w, configs, CPU), configs), key=lambda pair: pair[0])[1]


def on_a_cpu_that_likes_direct_convs(count):
    workloads = (replace(CONV, channels=96 + 8 * i) for i in range(5, 60))
    keys = [(w, config, CPU) for w in workloads for config in configs_of(w)][:count]
    return {key: space.estimate(*key) * (0.5 if key[1].kernel == "direct" else 3) for key in keys}


def test_the_shipped_ranking_still_fits_its_features_and_estimates():
    """If this fails, learn it again with benchmarks.ranking, and raise its VERSION."""
    seconds = ranking.shipped("avx2").seconds(CONV, configs_of(CONV)[:3], CPU)
    assert [1e3 * s for s in seconds] == pytest.approx([2.3647, 0.6623, 0.6526], rel=1e-3)
    assert favourite(ranking.shipped("avx2")).kernel == "winograd"


def test_an_instruction_set_with_no_ranking_gets_the_estimates():
    configs = configs_of(CONV)
    estimates = [space.estimate(CONV, config, CPU) for config in configs]
    assert ranking.shipped("sse").seconds(CONV, configs, CPU) == estimates


def test_a_store_refines_it_for_workloads_that_it_lacks_once_it_has_enough():
    base = ranking.shipped("avx2")
    assert favourite(base).kernel == "winograd"
    assert favourite(ranking.Refined(base, on_a_cpu_that_likes_direct_convs(199))) == favourite(
        base
    )
    assert (
        favourite(ranking.Refined(base, on_a_cpu_that_likes_direct_convs(700))).kernel == "direct"
    )


def test_a_ranking_is_saved_whole(tmp_path, monkeypatch):
    fitted = ranking.Ranking().fitted(on_a_cpu_that_likes_direct_convs(100), rounds=5)
    fitted.save(tmp_path / "made-up.json", "no CPU")
    monkeypatch.setattr(ranking, "SHIPPED", tmp_path)
    seconds = ranking.shipped("made-up").seconds(CONV, configs_of(CONV), CPU)
    assert seconds == fitted.seconds(CONV, configs_of(CONV), CPU) and all(
        map(math.isfinite, seconds)
    )
