"""What the passes clear the way for: layouts that carry through `tune`."""

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_graph_tuner_ext as gt
from tests.support.exported_nets import written_as
from tests.support.pass_checks import (
    arrays,
    assert_close,
    at,
    calls,
    inputs_for,
    module,
    named,
    runner,
    tensor,
    tuple_of,
)
from tests.support.relay_graphs import Net, data
from tvm_graph_tuner_ext.backends.relay import passes
from tvm_graph_tuner_ext.backends.relay.passes import MinimizeLayoutTransforms, Rule

IMAGE = tensor(1, 16, 8, 8)
flag = relay.var("flag", tensor())


def tuned(mod, params):
    return gt.tune(mod, params, "llvm", budget=0, transform_cost=lambda t: 1e-9 * t.nbytes)


def inner_transforms(plan):
    """Those that neither read a graph input nor give an output."""
    ends = (len(plan.layers),)
    return [c.transform for c in plan.conversions if c.producer is not None and c.readers != ends]


def assert_builds_right(plan, mod, params, *cases):
    built = plan.build(mod, params)
    reference = runner(mod)
    for case in cases or [{}]:
        inputs = {k: v for k, v in inputs_for(mod).items() if k not in params} | case
        if isinstance(built, tvm.runtime.vm.Executable):
            actual = arrays(tvm.runtime.vm.VirtualMachine(built, tvm.cpu()).run(**inputs))
        else:
            executor = graph_executor.GraphModule(built["default"](tvm.cpu()))
            executor.run(**inputs)
            actual = [executor.get_output(0).numpy()]
        assert_close(actual, reference(**inputs, **params))
    return built


def test_the_pass_alone_leaves_transposes_at_the_ends():
    result = MinimizeLayoutTransforms()(written_as("transposed")[0])
    first, last = calls(result, "transpose")
    assert first.args[0].same_as(result["main"].params[0])
    assert last.same_as(result["main"].body)


@pytest.mark.parametrize("style", ["transposed", "native"])
@pytest.mark.usefixtures("templates_only")
def test_nhwc_networks_tune_like_their_twin(style):
    mod, params = written_as(style, blocks=1)
    plan = tuned(mod, params)
    twin = tuned(*written_as("nchw", blocks=1))
    assert len(plan.transforms) == 2 and not inner_transforms(plan)
    kernels = [[(x.workload, x.kernel) for x in p.layers if x.kernel] for p in (plan, twin)]
    assert kernels[0] == kernels[1] and len(kernels[0]) >= 3
    assert any("MinimizeLayoutTransforms" in note for note in plan.notes) == (style != "native")
    assert_builds_right(plan, mod, params)


def combining(op):
    pair = relay.var("pair", tuple_of(IMAGE, tuple_of(IMAGE)))
    return relay.Function([pair], op(at(pair, 0), at(pair, 1, 0)))


f = relay.GlobalVar("f")
g = relay.GlobalVar("g")
POSITIVE = relay.greater(flag, relay.const(0.0))
INDEX = relay.GlobalTypeVar("Index")
TAGS = [relay.Constructor(name, [], INDEX) for name in ("First", "Second")]


def matched(pair):
    clauses = [relay.Clause(relay.PatternConstructor(t), to) for t, to in zip(TAGS, (f, g))]
    return relay.Match(relay.If(POSITIVE, TAGS[0](), TAGS[1]()), clauses)(pair)


def closure(pair):
    partial = relay.var("partial")
    rest = relay.var("rest", tuple_of(IMAGE))
    return relay.Let(
        partial, relay.Function([rest], f(relay.Tuple([pair[0], rest]))), partial(pair[1])
    )


CALLS = {
    "direct": f,
    "if": lambda pair: relay.If(POSITIVE, f, g)(pair),
    "match": matched,
    "closure": closure,
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.usefixtures("templates_only")
def test_a_layout_carries_across_a_call(kind):
    net = Net()
    x = net.block(data(), 16, 16, k=1)
    y = CALLS[kind](relay.Tuple([x, relay.Tuple([net.block(x, 16, 16, k=1)])]))
    functions = {f: combining(relay.add), g: combining(relay.multiply)}
    mod = module(net.conv(y, 16, 16, k=1), functions, relay.TypeData(INDEX, [], TAGS))
    plan = tuned(mod, net.params)
    assert [x.layout[-1] for x in plan.layers if x.op in ("add", "nn.conv2d")] == ["c"] * 4
    assert not inner_transforms(plan)
    assert any(note.startswith("FlattenTupleArgs: flattened") for note in plan.notes)
    if kind == "match":  # which is read as an If
        assert_builds_right(plan, mod, net.params, *({"flag": np.float32(v)} for v in (-1, 1)))


@pytest.mark.parametrize("role, transforms", [("flexible", 0), ("fixed", 2)])
@pytest.mark.usefixtures("templates_only")
def test_a_composite_has_its_declared_role(role, transforms, monkeypatch):
    monkeypatch.setitem(passes._RULES, "swish", Rule("swish", [2], role=role))
    net = Net()
    x = net.conv(data(), 16, 16, k=1)
    y = named(x * named(relay.sigmoid(x), "swish/Sigmoid"), "swish/mul")
    mod, params = net.finish(net.conv(y, 16, 16, k=1))
    plan = tuned(mod, params)
    assert len(inner_transforms(plan)) == transforms
    assert "FuseScopes: fused 1 swish scope" in plan.notes
    assert not isinstance(assert_builds_right(plan, mod, params), tvm.runtime.vm.Executable)


def test_a_fused_shuffle_runs_blocked():
    net = Net()
    x = named(relay.reshape(net.block(data(), 16, 16, k=1), (1, 2, 8, 8, 8)), "shuffle/a")
    x = named(relay.transpose(x, (0, 2, 1, 3, 4)), "shuffle/b")
    x = named(relay.reshape(x, (1, 16, 8, 8)), "shuffle/c")
    mod, params = net.finish(net.conv(x, 16, 16, k=1))
    plan = tuned(mod, params)
    assert "FuseScopes: fused 1 channel shuffle" in plan.notes and not inner_transforms(plan)
    assert_builds_right(plan, mod, params)
