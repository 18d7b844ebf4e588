"""The drop-in tuners' idea of the compiler, held against its real passes."""

import itertools
import random

import pytest
import tvm
from tvm import autotvm, relay

from tests.support.checks import assert_untuned_numbers, untuned_numbers
from tests.support.records import CONV2D, SECONDS_PER_ELEMENT, TARGET, conv_records, conv_tasks
from tests.support.relay_graphs import GRAPHS, Net, data
from tests.support.stock_tuning import (
    assert_builds_right,
    records_for,
    transforms_with,
    tuned,
)
from tvm_graph_tuner_ext import Plan, TunerWarning
from tvm_graph_tuner_ext.backends.relay.backend import transforms_in

DENSE = relay.op.get("nn.dense")
NO_PAD = (0, 0)

# Each takes two tensors of 1x16x8x8 and gives a third.
STEPS = [
    lambda n, a, b: n.conv(a, 16, 16),
    lambda n, a, b: n.conv(a, 16, 16, k=1) + b,
    lambda n, a, b: a * n.conv(b, 16, 16, groups=16),
    lambda n, a, b: relay.sigmoid(a),
    lambda n, a, b: relay.nn.max_pool2d(a, (3, 3), padding=(1, 1)),
    lambda n, a, b: relay.nn.upsampling(relay.nn.avg_pool2d(a, (2, 2), (2, 2)), 2, 2),
    lambda n, a, b: relay.image.resize2d(a, (8, 8), method="nearest_neighbor"),
    lambda n, a, b: n.conv(relay.concatenate([a, b], 1), 32, 16, k=1),
    lambda n, a, b: relay.nn.max_pool2d(relay.concatenate([a, b], 2), (2, 1), (2, 1)),
    lambda n, a, b: n.conv(relay.split(a, [4], 1)[1], 12, 16, k=1),
    lambda n, a, b: n.conv(relay.strided_slice(a, [0, 8], [1, 16], [1, 1]), 8, 16, k=1),
    lambda n, a, b: n.conv(relay.strided_slice(a, [8], [99], [1], axes=[1]), 8, 16, k=1),
    lambda n, a, b: relay.nn.max_pool2d(relay.nn.pad(a, [NO_PAD, NO_PAD, (1, 1), (1, 1)]), (3, 3)),
    lambda n, a, b: n.conv(relay.nn.pad(a, [NO_PAD, (0, 8), NO_PAD, NO_PAD]), 24, 16, k=1),
    lambda n, a, b: a + n.conv(relay.nn.global_avg_pool2d(b), 16, 16, k=1),
    lambda n, a, b: relay.mean(a, (2, 3), keepdims=True) - b,
    lambda n, a, b: a * n.conv(b, 16, 1, k=1),
    lambda n, a, b: relay.nn.softmax(a, 1),
    lambda n, a, b: relay.nn.lrn(a),
    lambda n, a, b: relay.where(relay.greater(a, b), a, b),
    lambda n, a, b: relay.transpose(relay.transpose(a, (0, 2, 3, 1)), (0, 3, 1, 2)),
]


@pytest.mark.parametrize("seed", range(len(STEPS) // 3))
def test_plan_has_the_transforms_that_tvm_places(seed):
    rng = random.Random(seed)
    n = Net()
    values = [data()]
    values.append(n.conv(values[0], 16, 16))
    for step in [*STEPS[3 * seed : 3 * seed + 3], *rng.sample(STEPS, 3)]:
        values.append(step(n, values[-1], rng.choice(values)))
    mod, params = n.finish(values[-1])
    tuner = tuned(mod, params, records_for(mod, seed=seed))
    assert transforms_with(tuner.get_optimal_records(), mod) == sorted(tuner.plan.transforms)


def test_no_other_records_build_a_cheaper_module():
    n = Net()
    parts = [n.conv(data(8, name=name), 8, 16, k) for name, k in (("a", 1), ("b", 3))]
    mod, params = n.finish(n.conv(relay.concatenate(parts, 1), 32, 8))
    records = records_for(mod, count=3, seed=2)

    def cost(picks):
        elements = sum(transform.elements for transform in transforms_with(picks, mod))
        return elements * SECONDS_PER_ELEMENT + sum(result.costs[0] for _, result in picks)

    best = min(map(cost, itertools.product(records[:3], records[3:6], records[6:8])))
    assert tuned(mod, params, records[:8]).plan.cost == pytest.approx(best)


def test_queries_that_come_early_late_or_never():
    n = Net()
    x = data()
    folded = relay.nn.dense(n.param((1, 4)), n.param((16, 4)))
    dropped = relay.TupleGetItem(relay.Tuple([n.conv(x, 16, 4), n.conv(x, 16, 8)]), 1)
    x = n.conv(dropped, 8, 16) + relay.zeros_like(n.conv(x, 16, 16, k=1))
    x = relay.nn.conv2d(x, n.weight(16, 1, 3, 3), dilation=(2, 2), groups=16)  # it has no template
    mod, params = n.finish(n.conv(x + relay.reshape(folded, (16, 1, 1)), 16, 8))
    records = tuned(mod, params).get_optimal_records()
    assert [given.task.name.split("_")[0] for given, _ in records] == (
        ["dense"] * 5 + ["conv2d", "conv2d", "depthwise", "conv2d"]
    )
    assert_builds_right(records, mod, params)


def test_a_scale_that_is_data_reorders_the_convs():
    n = Net()
    x = data(8)
    gate = relay.sigmoid(n.conv(relay.nn.global_avg_pool2d(x), 8, 16, k=1))
    mod, params = n.finish(n.conv(x, 8, 16) * gate)
    tuner = tuned(mod, params)
    records = tuner.get_optimal_records()
    assert [given.task.args[0][1] for given, _ in records] == [(1, 8, 1, 1), (1, 8, 8, 8)]
    untuned = untuned_numbers(mod, params)
    transforms = assert_builds_right(records, mod, params, untuned=untuned)
    # TVM squeezes the gate before it converts it, so that one is not among the 4-D transforms.
    assert transforms == sorted(t for t in tuner.plan.transforms if t.shape != (1, 16, 1, 1))
    assert_untuned_numbers(tuner.plan, mod, params, untuned=untuned)


def test_a_function_called_twice_has_one_record():
    n = Net()
    mod = tvm.IRModule()
    helper = relay.GlobalVar("helper")
    x = data(name="x")
    weight = relay.var("kernel", shape=(16, 16, 3, 3))
    mod[helper] = relay.Function([x, weight], n.conv(x, 16, 16, weight=weight))
    twice = helper(helper(n.conv(data(8), 8, 16), n.weight(16, 16, 3, 3)), n.weight(16, 16, 3, 3))
    tuner = tuned(*n.finish(twice, relay.transform.InferType()(mod)))
    _, first, second = (layer.kernel for layer in tuner.plan.layers if layer.kernel)
    assert first == second and len(tuner.get_optimal_records()) == 2


@pytest.mark.parametrize("faster", ["dense_nopack.x86", "dense_pack.x86"])
def test_dense_as_a_target_op_runs_its_fastest_record(faster):
    mod, params = GRAPHS["dense_head"]()
    tensors = (("TENSOR", (1, 32), "float32"), ("TENSOR", (10, 32), "float32"), None, "float32")
    records = records_for(mod) + conv_records([autotvm.task.create(faster, tensors, TARGET)])
    assert len(tuned(mod, params, records).get_optimal_records()) == 2
    chosen = tuned(mod, params, records, ops=[CONV2D, DENSE]).get_optimal_records()
    assert len(chosen) == 7 and chosen[-1][0].task.name == faster
    assert chosen[-1][1].costs == records[-1][1].costs
    assert transforms_with(chosen, mod)


def test_conv2d_transpose_is_accepted_and_takes_no_record():
    mod, params = GRAPHS["transposed"]()
    ops = [CONV2D, relay.op.get("nn.conv2d_transpose")]
    records = conv_records(conv_tasks(mod, params, ops))
    assert len(tuned(mod, params, records, ops=ops).get_optimal_records()) == 2


def test_convs_without_records_run_the_default_schedule():
    mod, params = GRAPHS["grouped"]()
    with pytest.warns(TunerWarning) as caught:
        tuner = tuned(mod, params, records_for(mod)[:4])
    first, second = (str(warning.message) for warning in caught)
    assert "group_conv2d_nchw.x86" in first and "(16, 32, 1, 1)" in second
    assert tuner.plan.layers[-1].kernel.source == "default"
    assert_builds_right(tuner.get_optimal_records(), mod, params)


def test_a_split_that_tvm_cannot_block_is_avoided():
    n = Net()
    mod, params = n.finish(relay.split(n.conv(data(8), 8, 24), 2, 1)[0])
    records = records_for(mod, count=32)
    slow = [(i, r._replace(costs=(1.0,))) for i, r in records if i.config["tile_oc"].size[-1] == 4]
    fast = [record for record in records if record[0].config["tile_oc"].size[-1] == 8]
    assert tuned(mod, params, fast + slow).get_optimal_records()[0] in slow


@pytest.mark.parametrize("name", ["batch_norm", "let_bindings"])
def test_the_plan_builds_too_after_it_is_saved(name, tmp_path):
    mod, params = GRAPHS[name]()
    tuned(mod, params).plan.save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    assert sorted(transforms_in(plan.apply(mod, params))) == sorted(plan.transforms)
    assert_untuned_numbers(plan, mod, params)
