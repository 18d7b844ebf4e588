"""tune() on Relay with given costs: what is priced, what is dissolved, and what is refused."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_graph_tuner_ext as gt
from tests.support import relay_graphs as graphs
from tests.support.checks import assert_untuned_numbers, check_plan
from tests.support.records import TARGET, conv_records, conv_tasks
from tests.support.relay_built import built_transforms
from tests.support.relay_graphs import Net, data
from tvm_graph_tuner_ext.backends.reading import read_network
from tvm_graph_tuner_ext.backends.relay.backend import template_proposals, transforms_in
from tvm_graph_tuner_ext.graph import graph as graph_module
from tvm_graph_tuner_ext.graph.roles import RULES
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import is_template
from tvm_graph_tuner_ext.kernels.spec import Candidate, Cpu
from tvm_graph_tuner_ext.planning import problem

FIXTURES = Path(__file__).parents[1] / "fixtures"


def by_size(transform):
    return transform.elements * 1e-9


def tune(mod, params, **options):
    if "records" not in options:
        options["records"] = conv_records(conv_tasks(mod, params))
    return gt.tune(mod, params, TARGET, budget=0, **{"transform_cost": by_size, **options})


def untimed(mod, params, **options):
    return tune(mod, params, records=None, **options)


def test_cost_of_one_conv_by_hand():
    mod, params = graphs.single()
    records = conv_records(conv_tasks(mod, params), count=8)

    def price(t):
        return 1e-6 * int((t.dst if t.src == "NCHW" else t.src)[4:-1])

    blocks = [[inp.config[knob].size[-1] for knob in ("tile_ic", "tile_oc")] for inp, _ in records]
    least = min(result.costs[0] + 1e-6 * sum(b) for (_, result), b in zip(records, blocks))
    plan = tune(mod, params, records=records, transform_cost=price)
    assert plan.cost == pytest.approx(least)
    assert plan.optimal and len(plan.transforms) == 2


def to_bytes(x):
    return relay.qnn.quantize(x, relay.const(0.1), relay.const(3))


@pytest.mark.parametrize(
    ("activation", "wins"), [(relay.nn.relu, True), (relay.sigmoid, False), (to_bytes, False)]
)
def test_a_template_pays_for_the_slow_ops_that_it_was_timed_without(activation, wins):
    net = Net()
    network, _ = read_network(*net.finish(activation(net.conv(data(), 16, 16))), ())
    w = network.ops[0].workload
    cpu = Cpu(8, 16, 1)
    layouts = ("NCHW8c", "NCHW8c")
    ours = space.defaults(w, [layouts], cpu)[0]
    bare = Candidate(template_proposals(w, *layouts, cpu)[0], ours.seconds * 0.99, "measured")
    choice = problem.LayoutProblem.of(network, {0: [ours, bare]}, cpu)
    assert [option.candidate for option in choice.options[0]] == [bare if wins else ours]
    assert choice.fastest[0] == [bare if wins else ours]
    (alone,) = problem.LayoutProblem.of(network, {0: [bare]}, cpu).options[0]
    assert (alone.cost == bare.seconds) == wins


@pytest.mark.usefixtures("templates_only")
def test_a_fan_out_pays_for_one_copy():
    net = Net()
    x = data()
    mod, params = net.finish(relay.Tuple([net.conv(x, 16, c) for c in (8, 16, 24, 32)]))
    assert [t.src for t in untimed(mod, params).transforms].count("NCHW") == 1


@pytest.mark.usefixtures("templates_only")
def test_a_transform_goes_after_the_pool():
    net = Net()
    mod, params = net.finish(relay.nn.max_pool2d(net.block(data(), 16, 16), (4, 4), (4, 4)))
    assert untimed(mod, params).transforms[-1] == gt.Transform((1, 16, 2, 2), "NCHW8c", "NCHW")


def test_no_transform_splits_a_conv_from_its_epilogue():
    mod, params = graphs.residual()
    plan = tune(mod, params)
    for layer in plan.layers:
        if layer.op in ("add", "nn.relu"):
            assert layer.layout in [plan.layers[i].layout for i in layer.inputs]


def test_the_callers_module_and_params_stay_as_they_were():
    mod, params = graphs.batch_norm()
    text = mod.astext()
    type_ = mod.get_global_var("main").checked_type
    copies = {name: value.copy() for name, value in params.items()}
    plan = untimed(mod, params)
    plan.apply(mod, params), plan.build(mod, params)
    assert mod.astext() == text and mod.get_global_var("main").checked_type == type_
    assert params.keys() == copies.keys()
    assert all(np.array_equal(params[name], copies[name]) for name in params)


def test_batch_norm_is_folded():
    mod, params = graphs.batch_norm()
    assert {x.op for x in untimed(mod, params).layers} == {"nn.conv2d", "add", "nn.relu"}


def test_a_stored_plan_still_builds():
    plan = gt.Plan.load(FIXTURES / "plan-v1-relay.json")
    mod, params = graphs.inception()
    assert {is_template(x.kernel.config) for x in plan.layers if x.kernel} == {True, False}
    assert Counter(built_transforms(plan.apply(mod, params))) == Counter(plan.transforms)
    plan = replace(plan, target="llvm")  # whatever this machine is
    assert_untuned_numbers(plan, mod, params)


def test_a_plan_fits_other_weights_but_no_other_graph():
    mod, params = graphs.chain()
    plan = untimed(mod, params)
    others = {name: tvm.nd.array(-value) for name, value in params.items()}
    bound = tvm.IRModule.from_expr(relay.build_module.bind_params_by_name(mod["main"], others))
    assert tvm.ir.structural_equal(plan.apply(mod, others), plan.apply(bound))
    with pytest.raises(gt.TunerError, match="another graph"):
        plan.build(*graphs.residual())


def test_a_deep_network_needs_no_deep_stack():
    net = Net()
    x = data(8, 4)
    weight = net.weight(8, 8, 1, 1)
    for _ in range(400):
        x = net.block(x, 8, 8, k=1, weight=weight)
    model = net.finish(x)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(300)
    try:
        plan = untimed(*model)
        applied = plan.apply(*model)
    finally:
        sys.setrecursionlimit(limit)
    assert plan.optimal and len(plan.layers) == 800
    assert Counter(transforms_in(applied)) == Counter(plan.transforms)


def test_a_workload_with_no_record_is_named():
    mod, params = graphs.chain()
    records = conv_records([t for t in conv_tasks(mod, params) if t.args[1][1][0] != 24])
    with pytest.warns(gt.TunerWarning, match="no record for conv2d 1x32x8x8 -> 24"):
        plan = tune(mod, params, records=records)
    convs = [x.kernel for x in plan.layers if x.op == "nn.conv2d"]
    assert Counter((k.source, is_template(k.config)) for k in convs) == {
        ("record", True): 3,
        ("default", False): 1,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"solver": "greedy"}, "dp, pbqp"),
        ({"opt_out_ops": ["layout_transfrom"]}, "did you mean 'layout_transform'"),
        ({"params": {"w0": np.zeros(3, "float32")}}, "'w0' is"),
        ({"mod": 7}, "expected a Relay IRModule"),
        ({"target": "cuda"}, "extract_tasks"),
        ({"transform_cost": lambda t: float("inf")}, "infeasible"),
        ({"mod": relay.Function([x := relay.var("x", shape=(relay.Any(), 3))], x)}, "axis 0"),
    ],
)
@pytest.mark.usefixtures("templates_only")
def test_bad_arguments(options, message):
    mod, params = graphs.single()
    with pytest.raises(ValueError, match=message):
        gt.tune(**{"mod": mod, "params": params, "budget": 0, **options})


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(graph_module, "MAX_NODES", 5)
    with pytest.raises(gt.TunerError, match="over 5 operators"):
        untimed(*graphs.chain())


def test_too_many_candidates_are_refused(monkeypatch):
    monkeypatch.setattr(problem, "MAX_CANDIDATES", 3)
    with pytest.raises(gt.TunerError, match="4 pairs of layouts"):
        tune(*graphs.single())


# Opt-out operators


def test_listed_transforms_are_dissolved_and_unlisted_ones_stay():
    mod, params = graphs.data_transform()
    assert not [t for t in untimed(mod, params).transforms if "NHWC" in (t.src, t.dst)]
    plan = untimed(mod, params, opt_out_ops=[])
    kept = [(t.src, t.dst) for t in plan.transforms if "NHWC" in (t.src, t.dst)]
    assert ("NCHW", "NHWC") in kept and ("NHWC", "NCHW") in kept
    assert plan.transform_seconds == pytest.approx(sum(map(by_size, plan.transforms)))
    assert_untuned_numbers(plan, mod, params)


@pytest.fixture(scope="module")
def cube():
    name = "test_tune.cube"
    relay.op.op.register(name, "x ** 3")
    op = relay.op.get(name)
    op.set_num_inputs(1)
    op.add_argument("data", "Tensor", "")
    op.add_type_rel("Identity")
    relay.op.register_pattern(name, relay.op.OpPattern.ELEMWISE)
    relay.op.op.register_stateful(name, False)
    relay.op.op.register_compute(name, lambda attrs, x, out: [x[0] * x[0] * x[0]])
    relay.op.op.register_injective_schedule(name)
    net = Net()
    return op, *net.finish(net.conv(relay.Call(op, [net.conv(data(), 16, 16)]), 16, 16))


@pytest.mark.usefixtures("templates_only")
def test_a_listed_op_carries_its_layout_and_an_unlisted_one_does_not(cube):
    op, mod, params = cube
    assert len(untimed(mod, params).transforms) == 4
    plan = untimed(mod, params, opt_out_ops=[op])
    assert len(plan.transforms) == 2
    assert_untuned_numbers(plan, mod, params)


@pytest.mark.usefixtures("templates_only")
def test_a_registered_role_carries_the_layout_too(cube):
    op, mod, params = cube
    gt.register_role(op.name, "elementwise")
    plan = untimed(mod, params)
    gt.register_role(op.name, "fixed")
    assert len(plan.transforms) == 2 and op.name not in RULES
    with pytest.raises(gt.TunerError, match="registered roles"):
        plan.apply(mod, params)


@pytest.mark.parametrize("make", [lambda x: relay.reverse(x, 1), relay.nn.batch_flatten])
def test_a_listed_op_that_cannot_carry_a_layout_is_named(make):
    net = Net()
    out = make(net.conv(data(), 16, 16))
    with pytest.raises(gt.TunerError, match=f"{out.op.name} cannot carry"):
        untimed(*net.finish(out), opt_out_ops=[out.op.name])


# Graphs that are hard to read or to build


def conv_after_if(net):
    x = data()
    flag = relay.var("flag", shape=(), dtype="bool")
    branches = (relay.Tuple([net.conv(x, 16, 16, k=k), relay.sum(x)]) for k in (1, 3))
    pair = relay.If(flag, *branches)
    return net.finish(net.conv(relay.TupleGetItem(pair, 0), 16, 8) + relay.TupleGetItem(pair, 1))


def linear_resize(net):
    return net.finish(net.conv(relay.image.resize2d(net.conv(data(), 16, 16), (11, 13)), 16, 8))


def squeezed_channel(net):
    return net.finish(relay.squeeze(net.conv(data(), 16, 1), [1]))


def recursion(net):
    mod = tvm.IRModule()
    loop = relay.GlobalVar("loop")
    x = data(name="x")
    n = relay.var("n", shape=(), dtype="int32")
    body = relay.If(relay.equal(n, relay.const(0)), x, loop(relay.tanh(x), n - relay.const(1)))
    mod[loop] = relay.Function([x, n], body, x.type_annotation)
    out = net.conv(loop(net.conv(data(), 16, 16), relay.const(3)), 16, 8)
    return net.finish(out, relay.transform.InferType()(mod))


def match(net):
    a = data(name="a")
    b = data(name="b")
    pattern = relay.PatternTuple([relay.PatternVar(a), relay.PatternVar(b)])
    first, second = (net.conv(x, 16, 16) for x in [data()] * 2)
    pair = relay.var("pair")
    chosen = relay.Match(pair, [relay.Clause(pattern, a * b)])
    return net.finish(relay.Let(pair, relay.Tuple([first, second]), net.conv(chosen, 16, 8)))


def native_nhwc(net):
    x = relay.var("data", shape=(1, 8, 8, 16))
    x = relay.nn.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
    for shape, layout, groups in (((3, 3, 16, 8), "HWIO", 1), ((3, 3, 8, 2), "HWOI", 8)):
        options = dict(data_layout="NHWC", kernel_layout=layout, kernel_size=(3, 3), groups=groups)
        x = relay.nn.conv2d(x, net.param(shape), channels=8 + 8 * (groups > 1), **options)
        x = relay.nn.relu(x * net.param((8 + 8 * (groups > 1),)))
    return net.finish(relay.mean(x, [1, 2]))


def computed_weight(net):
    weight = relay.concatenate([net.weight(8, 16, 3, 3), relay.tanh(net.weight(8, 16, 3, 3))], 0)
    return net.finish(net.conv(data(), 16, 16, weight=weight))


def weight_as_input(net):
    weight = relay.var("weight", shape=(8, 16, 3, 3))
    return net.finish(net.conv(net.block(data(), 16, 16), 16, 8, weight=weight))


@pytest.mark.parametrize(
    "make",
    [
        conv_after_if,
        linear_resize,
        squeezed_channel,
        recursion,
        match,
        native_nhwc,
        computed_weight,
        weight_as_input,
    ],
)
def test_awkward_graphs(make):
    plan = check_plan(*make(Net()), transforms_in, seed=3)
    assert any(layer.kernel for layer in plan.layers)


def test_a_maximum_over_no_axis_keeps_the_order_of_its_elements():
    x = relay.var("x", shape=(1, 32, 20, 20))
    weight = np.random.default_rng(0).normal(size=(32, 32, 3, 3)).astype("float32")
    flat = relay.reshape(relay.nn.conv2d(x, relay.const(weight), padding=1), (-1,))
    mod = tvm.IRModule.from_expr(relay.max(flat, axis=0, exclude=True))
    net = gt.tune(mod, budget=0).with_network(mod)[1]
    (flattening,) = (op for op in net.ops if op.node.op == "reshape")
    assert not flattening.uses[0].is_view


def test_a_flattening_that_merges_axes_is_applied_in_any_layout():
    x = relay.var("x", shape=(1, 32, 3, 3))
    weight = np.random.default_rng(0).normal(size=(64, 32, 3, 3)).astype("float32")
    flat = relay.reshape(relay.nn.conv2d(x, relay.const(weight)), (-3,))
    mod = tvm.IRModule.from_expr(relay.max(flat))
    plan = gt.tune(
        mod, budget=0, reference=lambda given: (weight * given["x"]).sum((1, 2, 3)).max()
    )
    plan.build(mod)
    assert plan.check.error < 1e-5 and not plan.untuned
