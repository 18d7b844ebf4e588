import numpy as np
import pytest
import tvm
from tvm import relay

from tests.support.pass_checks import (
    apply,
    assert_close,
    at,
    calls,
    inputs_for,
    module,
    runner,
    tensor,
    tuple_of,
    unchanged,
)
from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.backends.relay.passes import InsertTypeTransforms, prepare

V = tensor(3)
S = tensor()
M = tensor(2, 3)
a, b, c = (relay.var(name, V) for name in "abc")
s = relay.var("s", S)
m = relay.var("m", M)
one = relay.var("one", tensor(1, 1))


def T(*fields):
    return relay.Tuple(fields)


def echo(needs):
    params = [relay.var(f"p{i}", of) for i, of in enumerate(needs)]
    return relay.Function(params, relay.Tuple(params))


def call_with(args, needs):
    f = relay.GlobalVar("f")
    return module(relay.Call(f, args), {f: echo(needs)})


# The arguments, the parameters' types, and the leaves that the function should see.
PAIRS = {
    "unpacked to unpacked": ([a, T(b, T(c))], [V, V, V], "a, b, c"),
    "other nesting": ([T(a, b), c], [V, tuple_of(V, V)], "a, b, c"),
    "unpacked to tuple": ([a, b], [tuple_of(V, V)], "a, b"),
    "one value to a tuple of one, among others": ([a, b], [V, tuple_of(V)], "a, b"),
    "unpacked to tensor": ([a, b], [M], "stack([a, b]),"),
    "tuple to unpacked": ([T(a, T(b, c))], [V, V, V], "a, b, c"),
    "tuple to tensor": ([T(a, b)], [M], "stack([a, b]),"),
    "nested tuple to tensor": ([T(T(a, b), m)], [tensor(2, 2, 3)], "stack([[a, b], m]),"),
    "scalars to tensor": ([T(s, s)], [tensor(2)], "stack([s, s]),"),
    "scalar to tensor": ([s, s], [tensor(1), M], "full(1, s), full((2, 3), s)"),
    "tensor to tuple": ([m], [tuple_of(V, V)], "m[0], m[1]"),
    "tensor to nested tuple": ([m], [tuple_of(V, tuple_of(S, S, S))], "m[0], *m[1]"),
    "tensor to scalar": ([one], [S], "one[0, 0],"),
    "runs": ([s, a, b, T(c, one)], [S, M, V, S], "s, stack([a, b]), c, one[0, 0]"),
    "dynamic rows": ([a, b, s], [tensor(relay.Any(), 3), S], "stack([a, b]), s"),
}


def test_every_pair_gives_the_right_values():
    functions = {relay.GlobalVar(f"f{i}"): echo(case[1]) for i, case in enumerate(PAIRS.values())}
    mod = module(T(*(f(*case[0]) for f, case in zip(functions, PAIRS.values()))), functions)
    inputs = inputs_for(mod)
    names = inputs | {"stack": np.stack, "full": np.full}
    expected = [leaf for case in PAIRS.values() for leaf in eval(f"[{case[2]}]", names)]
    assert_close(runner(apply(InsertTypeTransforms(), mod))(**inputs), expected)


def test_operators_get_the_kinds_they_take():
    def call(like, *args):
        return relay.Call(like.op, args, like.attrs)

    joined = relay.concatenate([a, b], 0)
    outputs = [
        call(joined, a, b),
        call(joined, T(a, T(b, c))),
        call(joined, m),
        call(a + b, T(a, b)),
        relay.negative(T(a, b)) + m,
        relay.full(one, (2,), "float32"),
    ]
    mod = module(T(*outputs))
    x = inputs_for(mod)
    expected = [
        np.concatenate([x["a"], x["b"]]),
        np.concatenate([x["a"], x["b"], x["c"]]),
        x["m"].ravel(),
        x["a"] + x["b"],
        x["m"] - [x["a"], x["b"]],
        np.full(2, x["one"].item()),
    ]
    assert_close(runner(apply(InsertTypeTransforms(), mod))(**x), expected)


def test_a_tuple_that_only_type_inference_would_accept():
    mod = apply(InsertTypeTransforms(), module(relay.nn.relu(T(a, b))))
    assert mod["main"].ret_type == M


def test_constants_convert_at_compile_time():
    row = relay.Constant(tvm.nd.array(np.arange(3)))
    named = relay.var("named")
    wide = {"dtype": "int64"}
    needs = [tensor(2, 3, **wide), tuple_of(*[tensor(**wide)] * 3), tensor(2), S]
    f = relay.GlobalVar("f")
    body = f(T(row, row), named, relay.const(2.0), relay.const([5.0]))
    mod = InsertTypeTransforms()(module(relay.Let(named, row, body), {f: echo(needs)}))
    stacked, rows, filled, single = mod["main"].body.body.args
    assert stacked.data.numpy().tolist() == [[0, 1, 2]] * 2
    assert [field.data.numpy().item() for field in rows] == [0, 1, 2]
    assert filled.data.numpy().tolist() == [2, 2]
    assert single.data.shape == ()


def test_types_are_followed_through_mended_calls_closures_and_recursion():
    loop = relay.GlobalVar("loop")
    n = relay.var("n", S)
    pair = relay.var("pair", tuple_of(V, V))
    again = loop(n - relay.const(1.0), at(pair, 1), at(pair, 0) + at(pair, 1))
    step = relay.If(relay.greater(n, relay.const(0.0)), at(echo([M])(again), 0), at(pair, 0) * m)
    step = relay.bind(step, {m: relay.ones((2, 3), "float32")})
    local = relay.var("local")
    flag = relay.greater(s, relay.const(0.0))
    chosen = relay.If(flag, local, echo([tuple_of(V, V)]))
    body = relay.Let(local, echo([tuple_of(V, V)]), chosen(loop(s, a, b)))
    mod = module(body, {loop: relay.Function([n, pair], step)})
    x = inputs_for(mod) | {"s": np.float32(2)}
    assert_close(runner(apply(InsertTypeTransforms(), mod))(**x), [x["a"] + x["b"]] * 2)


def test_random_regroupings_keep_the_leaves_in_order():
    rng = np.random.default_rng(0)

    def grouped(items, make):
        items = list(items)
        for _ in range(rng.integers(4)):
            start = rng.integers(len(items))
            end = rng.integers(start, len(items)) + 1
            items[start:end] = [make(*items[start:end])]
        return items

    outputs = []
    order = []
    for _ in range(40):
        chosen = [(a, b, c, s, m)[i] for i in rng.integers(5, size=rng.integers(2, 7))]
        needs = grouped([var.type_annotation for var in chosen], tuple_of)
        outputs.append(echo(needs)(*grouped(chosen, T)))
        order += chosen
    mod = module(T(*outputs))
    x = inputs_for(mod)
    assert_close(runner(apply(InsertTypeTransforms(), mod))(**x), [x[v.name_hint] for v in order])


@pytest.mark.parametrize(
    "args, needs, message",
    [
        ([a, T(a, m)], [V, M], "@f cannot convert argument 1 from tuple to tensor: it is ragged"),
        ([T(a, s)], [M], "argument 0 from tuple to tensor: it is ragged"),
        ([s, a], [S, S], "argument 1 from tensor to scalar: .* exactly one element"),
        ([a, s], [S, S], "argument 0 from tensor to scalar"),
        ([a, m], [M], "arguments 0 to 1 from unpacked tuple to tensor: it is ragged"),
        ([m], [tuple_of(V, V, V)], "argument 0 from tensor to tuple: .* 3 rows"),
        ([s], [tuple_of(S, S)], "argument 0 from scalar to tuple"),
        ([s], [tensor(1, dtype="int32")], "from scalar to tensor: float32 is not int32"),
        ([a], [V, V], "argument 0 from tensor to unpacked tuple"),
        ([a, b, c], [V, V], "unpacked tuple to"),
        ([], [V], "no arguments"),
    ],
)
def test_an_impossible_pair_is_named(args, needs, message, capfd):
    with pytest.raises(TunerError, match=message) as caught:
        tvm.transform.Sequential([InsertTypeTransforms()])(call_with(args, needs))
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_other_type_errors_take_one_line_and_leave_tvm_as_it_was():
    with pytest.raises(TunerError, match="^the module does not type-check: [^\n]+$"):
        prepare(module(a + relay.var("longer", tensor(4))))
    assert tvm.get_global_func("diagnostics.OverrideRenderer", allow_missing=True) is None
    with pytest.raises(TunerError, match="expected an IRModule"):
        prepare(a)


def test_a_well_typed_module_is_left_alone():
    mod = call_with([T(a, b), s], [tuple_of(V, V), S])
    assert unchanged(mod, InsertTypeTransforms()(mod))


def test_ten_thousand_nodes():
    f = relay.GlobalVar("f")
    x = a
    for i in range(5000):
        x = at(f(x, a), 0) if i % 10 == 0 else relay.negative(relay.nn.relu(x))
    mod = InsertTypeTransforms()(module(x, {f: relay.Function([m], T(relay.sum(m, 0)))}))
    assert len(calls(mod, "stack")) == 500
