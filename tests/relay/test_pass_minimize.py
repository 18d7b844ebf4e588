import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.support.pass_checks import (
    apply,
    assert_same_results,
    at,
    calls,
    module,
    padded,
    tensor,
    tuple_of,
    unchanged,
)
from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.backends.relay import passes
from tvm_graph_tuner_ext.backends.relay.passes import MinimizeLayoutTransforms, minimize
from tvm_graph_tuner_ext.graph.layouts import physical_shape

SHAPE = (1, 4, 2, 6)
a, b, c = (relay.var(name, tensor(*SHAPE)) for name in "abc")
flag = relay.var("flag", tensor())
BOTH = [{"flag": np.float32(value)} for value in (0, 2)]


def lt(x, src="NCHW", dst="NHWC"):
    return x if src == dst else relay.layout_transform(x, src, dst)


def back(x):
    return lt(x, "NHWC", "NCHW")


def fixed(x):
    return relay.cumsum(x, 1)


def transforms(mod, function="main"):
    return calls(mod, "layout_transform", function) + calls(mod, "transpose", function)


def minimized(mod, weights="bytes"):
    return apply(MinimizeLayoutTransforms(weights), mod)


def test_three_transforms_become_one(monkeypatch):
    methods = []
    solve = minimize.solve
    monkeypatch.setattr(minimize, "solve", lambda p, m: (methods.append(m), solve(p, m))[1])
    mod = module(lt(a) * lt(b) + lt(c))
    result = minimized(mod)
    assert unchanged(module(lt(a * b + c)), result)
    assert set(methods) == {"mincut"}


def test_a_shared_transform_is_paid_once():
    result = minimized(module(relay.Tuple([fixed(lt(a)), relay.reverse(lt(a), 1)])))
    assert len(transforms(result)) == 1


def test_only_a_cheaper_region_changes():
    def body(first):
        level = relay.nn.relu(relay.transpose(fixed(first), (0, 2, 3, 1)))
        return relay.Tuple([fixed(level), lt(relay.tanh(b)), relay.exp(lt(c))])

    assert unchanged(module(body(a)), minimized(module(body(a))))
    detour = back(relay.exp(lt(a)))
    assert unchanged(module(body(relay.exp(a))), minimized(module(body(detour))))


def test_weights_decide():
    def pooled(x, layout):
        return relay.nn.max_pool2d(x, (2, 2), (2, 2), layout=layout)

    large = lt(a)
    mod = module(relay.Tuple([pooled(large, "NHWC"), relay.exp(pooled(relay.tanh(large), "NHWC"))]))
    assert len(transforms(minimized(mod, "bytes"))) == 2
    assert unchanged(mod, minimized(mod, "counts"))
    overhead = SimpleNamespace(predict=lambda ts: [1e-6 + 1e-12 * t.nbytes for t in ts])
    assert unchanged(mod, minimized(mod, overhead))
    with pytest.raises(TunerError, match="unknown weights 'seconds'"):
        MinimizeLayoutTransforms("seconds")


def test_operands_and_attributes_follow_the_layout():
    rng = np.random.default_rng(0)

    def const(*shape):
        return relay.const(rng.uniform(0.5, 1.5, shape).astype("float32"))

    x = lt(a) * const(4) + const(2, 1, 1) * const() - relay.var("v", tensor(4)) + flag
    x = relay.nn.bias_add(x + lt(const(*SHAPE)), const(4), axis=3)
    x = relay.nn.batch_norm(x, *[const(4) for _ in range(4)], axis=-1)[0]
    x = relay.nn.pad(relay.nn.softmax(x), [(0, 0), (1, 0), (0, 2), (0, 0)])
    left, right = relay.split(x, [1], axis=3)
    x = relay.concatenate([right, left, relay.mean(x, 3, keepdims=True)], 3)
    mod = module(back(relay.strided_slice(x, [1], [5], axes=[2])))
    result = minimized(mod)
    assert not transforms(result)
    assert_same_results(mod, result, executor="graph")


def test_a_broadcast_input_is_transformed_in_place_of_the_larger_operand():
    mod = module(back(lt(a) * relay.var("rows", tensor(6, 4))))
    result = minimized(mod)
    assert [t.checked_type.concrete_shape for t in transforms(result)] == [(1, 4, 1, 6)]
    assert_same_results(mod, result, executor="graph")


def test_a_channel_shuffle_follows_into_a_block():
    blocked = relay.var("x", tensor(1, 3, 2, 2, 2))
    mod = module(lt(passes.channel_shuffle(lt(blocked, "NCHW2c", "NCHW"), 2), "NCHW", "NCHW2c"))
    result = minimized(mod)
    assert result["main"].body.attrs["layout"] == "NCHW2c"
    assert_same_results(mod, result, executor="graph")


def random_graph(rng, layouts):
    """A module, and the cheapest cost by brute force under each kind of weight."""
    exprs = []
    homes = []
    widths = []
    reads = []
    free = []

    def add(expr, layout, width, operands=(), flexible=False):
        free.extend([len(exprs)] * flexible)
        reads.extend((operand, len(exprs)) for operand in operands)
        exprs.append(expr), homes.append(layout), widths.append(width)

    for i in range(2):
        layout = layouts[rng.integers(len(layouts))]
        add(relay.var(f"x{i}", tensor(*physical_shape((1, 4, 2, 64), layout))), layout, 64)
    for step in range(6):
        layout = rng.choice(layouts).item()
        i = rng.integers(len(exprs))
        kind = rng.integers(4)
        j = rng.choice([k for k, width in enumerate(widths) if width == widths[i]])
        x, y = (lt(exprs[k], homes[k], layout) for k in (i, j))
        salt = relay.const(float(step + 2))  # so that no two ops are one
        if kind == 0:
            add(relay.reverse(x, 1), layout, widths[i], [i])
            add(exprs[-1] * salt, layout, widths[i], [len(exprs) - 1], True)
        elif kind == 1:
            add(x * salt, layout, widths[i], [i], True)
            pool = relay.nn.max_pool2d(exprs[-1], (1, 2), (1, 2), layout=layout)
            add(pool, layout, widths[i] // 2, [len(exprs) - 1], True)
        else:
            add(relay.where(relay.const([step % 2 == 0]), x, y), layout, widths[i], [i, j], True)
    read = {value for value, _ in reads}
    ends = [(i, rng.choice(layouts).item()) for i in range(len(exprs)) if i not in read]
    best = {"counts": np.inf, "bytes": np.inf}
    for picks in itertools.product(layouts, repeat=len(free)):
        held = dict(enumerate(homes)) | dict(zip(free, picks))
        wanted = {(value, held[reader]) for value, reader in reads} | set(ends)
        moved = [32 * widths[value] for value, layout in wanted if held[value] != layout]
        best = {"counts": min(best["counts"], len(moved)), "bytes": min(best["bytes"], sum(moved))}
    return relay.Tuple([lt(exprs[i], homes[i], layout) for i, layout in ends]), best


@pytest.mark.parametrize("layouts", [("NCHW", "NHWC"), ("NCHW", "NHWC", "NCHW2c")])
def test_random_graphs_match_brute_force(layouts):
    rng = np.random.default_rng(len(layouts))
    for trial in range(6):
        body, best = random_graph(rng, layouts)
        for weights, cost in best.items():
            result = minimized(module(body), weights)
            sizes = [4 * np.prod(t.checked_type.concrete_shape) for t in transforms(result)]
            assert (len(sizes) if weights == "counts" else sum(sizes)) == cost
        if trial == 0:  # LLVM rejects the vectors that TVM's own CSE makes of some blocked indices
            config = {"tir.disable_cse_tir": True}
            assert_same_results(module(body), result, executor="graph", config=config)


def test_calls_and_signatures_stay_where_nothing_is_gained_across_them():
    helper = relay.GlobalVar("helper")
    spare = relay.GlobalVar("spare")
    dynamic = relay.var("dynamic", tensor(relay.Any(), 4, 2, 6))

    def build(detour):
        p = relay.var("p", tensor(*SHAPE))
        q = relay.var("q", tensor(*SHAPE))
        functions = {helper: relay.Function([p], detour(p)), spare: relay.Function([q], q)}
        return module(relay.Tuple([helper(detour(a)), detour(b), lt(dynamic)]), functions)

    assert unchanged(build(relay.exp), minimized(build(lambda x: back(relay.exp(lt(x))))))


def test_regions_in_a_loop_with_references():
    def build(detour):
        loop = relay.var("loop")
        cell = relay.var("cell")
        n = relay.var("n", tensor())
        x = relay.var("x", tensor(*SHAPE))
        again = loop(n - relay.const(1.0), detour(x + relay.RefRead(cell)))
        step = relay.Function([n, x], relay.If(relay.greater(n, flag), again, x), tensor(*SHAPE))
        return module(relay.Let(cell, relay.RefCreate(b), relay.Let(loop, step, loop(flag, a))))

    assert unchanged(build(relay.exp), minimized(build(lambda x: back(relay.exp(lt(x))))))


def test_a_layout_carries_through_bindings_branches_and_calls():
    def branch(op):
        pair = relay.var("pair", tuple_of(*[tensor(*physical_shape(SHAPE, "NHWC"))] * 2))
        return relay.Function([pair], op(at(pair, 0), at(pair, 1)))

    f = relay.GlobalVar("f")
    g = relay.GlobalVar("g")
    named = relay.var("named")
    chosen = relay.If(relay.greater(flag, relay.const(1.0)), f, g)
    body = relay.Let(named, lt(a), back(chosen(relay.Tuple([named, lt(b)]))))
    mod = module(body, {f: branch(relay.add), g: branch(relay.multiply)})
    pipeline = tvm.transform.Sequential(
        [
            passes.InsertTypeTransforms(),
            passes.FlattenTupleArgs(),
            passes.FuseScopes(),
            MinimizeLayoutTransforms(),
        ]
    )
    result = apply(pipeline, mod)
    assert not transforms(result) and len(result.functions) == 3
    assert_same_results(mod, result, *BOTH)


def test_a_primitive_function_is_not_entered():
    p = relay.var("p", tensor(*SHAPE))
    mod = module(relay.Function([p], back(relay.exp(lt(p)))).with_attr("Primitive", 1)(a))
    assert unchanged(mod, minimized(mod))


def test_ten_thousand_nodes():
    x = lt(a)
    for _ in range(1500):  # one region that is deeper than the Python stack
        x = relay.negative(x)
    result = MinimizeLayoutTransforms()(module(padded(back(x), 8500)))
    assert not transforms(result)
