import numpy as np
import onnx
import pytest
import tvm
from onnx import helper, numpy_helper
from tvm import relay

from tests.support.pass_checks import (
    STATISTICS,
    apply,
    assert_close,
    assert_same_results,
    at,
    batch_norm,
    calls,
    inputs_for,
    module,
    named,
    padded,
    runner,
    tensor,
    unchanged,
)
from tvm_graph_tuner_ext import TunerError, TunerWarning, tune
from tvm_graph_tuner_ext.backends.relay import passes
from tvm_graph_tuner_ext.backends.relay.passes import IGNORED, FuseScopes, Mismatch, Rule, prepare
from tvm_graph_tuner_ext.graph.layouts import to_layout

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")
SHUFFLE = "graph_tuner.channel_shuffle"
x = relay.var("x", tensor(1, 4, 4, 4))


def imported(nodes, weights, shape, freeze):
    def info(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "net", [info("x")], [info(nodes[-1].output[0])], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    return relay.frontend.from_onnx(model, freeze_params=freeze)


def onnx_batch_norms(vector, epsilon_is_weight, freeze=False, reciprocal="Rsqrt__7"):
    rng = np.random.default_rng(0)
    nodes = []
    weights = {}
    data = "x"
    epsilon = np.array(0.1, "float32")
    for scope in ("net/bn/", "net/bn_3/"):
        weights |= {scope + s: rng.uniform(0.5, 2, vector).astype("float32") for s in STATISTICS}
        if epsilon_is_weight:
            weights["net/bn/add/y"] = epsilon  # one for both, as converters merge equal constants
        else:
            value = numpy_helper.from_array(epsilon)
            y = scope + "add/y"
            nodes.append(helper.make_node("Constant", [], [y], y, value=value))
        for op, child, *inputs in [
            ("Add", "add", "variance", "net/bn/add/y" if epsilon_is_weight else "add/y"),
            ("Sqrt", "Rsqrt", "add"),
            ("Reciprocal", reciprocal, "Rsqrt"),
            ("Mul", "mul", reciprocal, "gamma"),
            ("Mul", "mul_1", data, "mul"),
            ("Mul", "mul_2", "mean", "mul"),
            ("Sub", "sub", "beta", "mul_2"),
            ("Add", "add_1", "mul_1", "sub"),
        ]:
            inputs = [i if i.startswith(("x", "net/")) else scope + i for i in inputs]
            nodes.append(helper.make_node(op, inputs, [scope + child], scope + child))
        data = scope + "add_1"
    return imported(nodes, weights, [1, 4, 4, 4], freeze)


@pytest.mark.parametrize(
    "vector, axis, epsilon_is_weight, reciprocal",
    [((4,), 3, False, "Rsqrt__7"), ((1, 4, 1, 1), 1, True, "Reciprocal")],
)
def test_batch_norm_through_onnx(vector, axis, epsilon_is_weight, reciprocal):
    mod, params = onnx_batch_norms(vector, epsilon_is_weight, reciprocal=reciprocal)
    fused = apply(FuseScopes(strict=True), mod)
    assert [call.attrs.axis for call in calls(fused, "nn.batch_norm")] == [axis] * 2
    assert not calls(fused, "multiply")
    assert [p.name_hint for p in fused["main"].params] == [p.name_hint for p in mod["main"].params]
    assert_same_results(mod, fused, params, executor="graph")
    assert prepare(mod)[1] == ["FuseScopes: fused 2 batch norms"]


@pytest.mark.parametrize("epsilon_is_weight", [False, True])
def test_a_scope_that_the_importer_folded_is_left_in_silence(epsilon_is_weight):
    mod, _ = onnx_batch_norms((4,), epsilon_is_weight, freeze=True)
    assert unchanged(mod, FuseScopes(strict=True)(mod))


@pytest.mark.parametrize(
    "scope, count",
    [
        *[(scope, 1) for scope in ("bn/", "bn_12/", "a/b/batchnorm_1/", "bn_2/batchnorm/")],
        *[(scope, 0) for scope in ("bn_0/", "bn_/", "bn_x/", "abn/", "bn3/", "bn", "bn_-1/")],
    ],
)
def test_which_names_match(scope, count):
    fused = FuseScopes()(module(batch_norm(x, scope)["add_1"]))
    assert len(calls(fused, "nn.batch_norm")) == count


def test_a_fused_batch_norm_folds_into_the_conv_before_it():
    weight = relay.const(np.ones((4, 4, 1, 1), "float32"))
    mod = module(batch_norm(relay.nn.conv2d(x, weight), "bn/", (4, 1, 1))["add_1"])
    params = {name: array for name, array in inputs_for(mod).items() if name != "x"}
    plan = tune(mod, params, "llvm", budget=0, transform_cost=lambda transform: 1e-6)
    assert [layer.op for layer in plan.layers] == ["nn.conv2d", "add"]
    assert "FuseScopes: fused 1 batch norm" in plan.notes


def test_the_outermost_match_wins():
    mod = module(batch_norm(x, "block_1/bn/")["add_1"])
    fused = FuseScopes([Rule("block", counts=[7])])(mod)
    assert fused["main"].body.op.name_hint == "block_0"
    with pytest.warns(TunerWarning, match="scope 'bn' stays"):
        FuseScopes()(module(batch_norm(x, "bn/x/bn_1/")["add_1"]))


def test_random_batch_norms_keep_their_results():
    rng = np.random.default_rng(0)
    y = x

    def coin():
        return rng.random() < 0.5

    for i in range(1, 7):
        vector = (4,) + (1,) * rng.integers(3)
        y = batch_norm(y, f"bn_{i}/", vector, coin, lambda: "ConstantFolding/" * coin())["add_1"]
    fused = apply(FuseScopes(), module(y))
    assert len(calls(fused, "nn.batch_norm")) == 6
    assert_same_results(module(y), fused, executor="graph")


@pytest.mark.parametrize(
    "changes, also, reason",
    [
        ({"sub": "elsewhere"}, [], "it has no child sub"),
        ({}, ["mul"], "its inner value mul is used outside"),
        ({"sub": relay.add}, [], "sub is add, not subtract"),
        ({"Rsqrt": relay.sqrt}, [], "Rsqrt is sqrt"),
        ({"mul_2": relay.divide}, [], "mul_2 is divide"),
        ({"sub": lambda p, q: q - p}, [], "sub has no input 0"),
        ({"add_1": lambda p, q: named(relay.exp(p), "bn/add_1") + q}, [], "add_1 is not wired"),
        ({"vector": (4, 4)}, [], "not vectors along one axis"),
        ({"vector": (1, 1, 1, 1, 4)}, [], "not vectors along one axis"),
    ],
)
def test_a_scope_that_fails_its_check_stays(changes, also, reason):
    made = batch_norm(x, "bn/", **changes)
    mod = module(relay.Tuple([made[child] for child in ["add_1", *also]]))
    fuse = FuseScopes()
    with pytest.warns(TunerWarning, match=f"scope 'bn' stays as it is: .*{reason}"):
        assert unchanged(mod, fuse(mod))
    assert prepare(mod)[1] == [f"FuseScopes: {fuse.diagnostics[0]}"]
    with pytest.raises(TunerError, match=reason):
        FuseScopes(strict=True)(mod)


def onnx_shuffle(shape, parts, axes):
    nodes = [
        helper.make_node("Reshape", ["x", "parts"], ["a"], "/unit/channel_shuffle/Reshape"),
        helper.make_node("Transpose", ["a"], ["b"], "/unit/channel_shuffle/Transpose", perm=axes),
        helper.make_node("Reshape", ["b", "shape"], ["c"], "/unit/channel_shuffle/Reshape_1"),
    ]
    return imported(nodes, {"parts": np.array(parts), "shape": np.array(shape)}, shape, True)[0]


@pytest.mark.parametrize(
    "shape, parts, axes, layout",
    [
        ([1, 6, 2, 2], [1, 2, 3, 2, 2], [0, 2, 1, 3, 4], "NCHW"),
        ([1, 2, 2, 6], [1, 2, 2, 2, 3], [0, 1, 2, 4, 3], "NHWC"),
    ],
)
def test_channel_shuffle_through_onnx(shape, parts, axes, layout):
    mod = onnx_shuffle(shape, parts, axes)
    fused = apply(FuseScopes(), mod)
    (call,) = calls(fused, SHUFFLE)
    assert (call.attrs["groups"], call.attrs["layout"]) == (2, layout)
    assert_same_results(mod, fused, executor="graph")


def test_a_shuffle_of_other_axes_is_no_channel_shuffle():
    with pytest.raises(TunerError, match="does not split the channels"):
        FuseScopes(strict=True)(onnx_shuffle([1, 6, 2, 2], [1, 2, 3, 2, 2], [0, 1, 2, 4, 3]))


def test_channel_shuffle_runs_blocked():
    data = np.arange(48, dtype="float32").reshape(1, 12, 2, 2)
    expected = data.reshape(1, 3, 4, 2, 2).swapaxes(1, 2).reshape(data.shape)
    blocked = relay.var("x", tensor(1, 2, 2, 2, 6))
    run = runner(module(passes.channel_shuffle(blocked, 3, "NCHW6c")), "graph")
    assert_close(run(x=to_layout(data, "NCHW6c")), [to_layout(expected, "NCHW6c")])
    for groups, layout in ((5, "NCHW6c"), (3, "NCHW4c"), (3, "NCHW")):
        with pytest.raises(TunerError, match="does not type-check"):
            prepare(module(passes.channel_shuffle(blocked, groups, layout)))


def test_a_registered_rule_with_an_op_and_an_ignored_port(monkeypatch):
    def leaky(scope, data):
        product = scope.children["mul"][-1]
        top = scope.outputs[0]
        alpha = product.args[1].data.numpy().item()
        if (product.op.name, top.op.name) != ("multiply", "maximum") or alpha > 1:
            raise Mismatch("it is not max(x * alpha, x)")
        return relay.nn.leaky_relu(data, alpha)

    def written(alpha):
        centred = x - relay.const(1.0)
        product = named(centred * relay.const(alpha), "leaky/mul")
        return module(named(relay.maximum(product, centred), "leaky/max"))

    monkeypatch.setattr(passes, "_RULES", dict(passes._RULES))
    ports = {("mul", 0): 0, ("mul", 1): IGNORED, ("max", 1): 0}
    passes.register_rule(Rule("leaky", [2], ["mul", "max"], ports, {("max", 0): 0}, leaky))
    fused, lines = prepare(written(0.25))
    assert lines == ["FuseScopes: fused 1 leaky scope"]
    assert len(calls(fused, "nn.leaky_relu")) == 1
    assert_same_results(written(0.25), fused, executor="graph")
    assert "it is not max" in prepare(written(2.0))[1][0]


def test_an_op_of_the_wrong_type_is_refused():
    rule = Rule("s", [1], op=lambda scope, data: relay.sum(data))
    with pytest.raises(TunerError, match="the rule's op gives"):
        FuseScopes([rule], strict=True)(module(named(relay.exp(x), "s/exp")))


def test_composites_build():
    y = x
    for scope in ("pools/", "pools_1/"):
        y = named(relay.nn.avg_pool2d(y, (3, 3), padding=(1, 1)), scope + "first")
        y = named(relay.nn.max_pool2d(y, (3, 3), padding=(1, 1)), scope + "second")
    fused = apply(FuseScopes([Rule("pools", [2], role="flexible")]), module(y))
    attrs = fused["pools_0"].attrs
    assert (attrs["Composite"], attrs["graph_tuner.role"]) == ("pools", "flexible")
    assert len(fused.functions) == 3 and not calls(fused, "nn.max_pool2d")
    assert_same_results(module(y), fused, executor="graph")


def test_a_composite_with_a_tuple_in_and_several_values_out():
    joined = named(relay.concatenate(relay.split(x, 2, 1), 2), "s/join")
    halves = named(relay.split(joined, 2, 3).astuple(), "s/split")
    mod = module(at(halves, 0) - relay.exp(at(halves, 1)))
    rule = Rule("s", [2], outputs={("split", 0): 1, ("split", 1): 0})
    fused = apply(FuseScopes([rule]), mod)
    assert len(fused["s_0"].params) == 2
    assert_same_results(mod, fused, executor="graph")


def test_a_scope_that_would_feed_itself_stays():
    first = named(relay.exp(x), "s/first")
    mod = module(named(relay.tanh(relay.negative(first)), "s/second"))
    rule = Rule("s", [2], outputs={("first", 0): 0, ("second", 0): 1})
    with pytest.raises(TunerError, match="inputs depends on one of its outputs"):
        FuseScopes([rule], strict=True)(mod)


@pytest.mark.parametrize(
    "fields",
    [{"name": "a/"}, {"counts": 3}, {"role": "tuned"}, {"inputs": {("a", 0): 1}}, {"outputs": {}}],
)
def test_a_bad_rule_is_refused(fields):
    with pytest.raises(TunerError, match="^rule "):
        Rule(**{"name": "a", "counts": [1]} | fields)


def test_a_summary_holds_a_few_diagnostics():
    y = x
    for i in range(1, 9):
        y = named(relay.exp(y), f"bn_{i}/exp")
    assert prepare(module(y))[1][5:] == [
        "FuseScopes: left 3 more scopes alone; the pass lists them"
    ]


def test_ten_thousand_nodes():
    y = x
    for i in range(1, 101):
        y = batch_norm(y, f"bn_{i}/")["add_1"]
    fused = tvm.transform.Sequential([FuseScopes()])(module(padded(y, 9200)))
    assert len(fused["main"].params) == 1 + 4 * 100
    assert len(calls(fused, "nn.batch_norm")) == 100
