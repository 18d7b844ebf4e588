import numpy as np
import pytest
from tvm import relay

from tests.support.pass_checks import (
    apply,
    assert_same_results,
    at,
    module,
    tensor,
    tuple_of,
    unchanged,
)
from tvm_graph_tuner_ext.backends.relay.inference import infer
from tvm_graph_tuner_ext.backends.relay.passes import FlattenTupleArgs, prepare
from tvm_graph_tuner_ext.backends.relay.walk import dag_of

V = tensor(3)
NESTED = tuple_of(V, tuple_of(V, V))
a = relay.var("a", V)
b = relay.var("b", V)
n = relay.var("n", tensor())
ARG = relay.Tuple([a, relay.Tuple([b, a - b])])
ONE = relay.const(1.0)
CASES = [{"n": np.float32(value)} for value in (0, 1, 2)]
f, g, h = map(relay.GlobalVar, "fgh")


def taker(op=relay.add):
    t = relay.var("t", NESTED)
    return relay.Function([t], op(at(t, 0), at(t, 1, 0)) - at(t, 1, 1))


def above(value, limit):
    return relay.greater(value, relay.const(limit))


def tuple_params(mod):
    nodes = [node for function in mod.functions.values() for node in dag_of(function)]
    params = [p for node in nodes if isinstance(node, relay.Function) for p in node.params]
    return [p for p in params if isinstance(p.checked_type, relay.TupleType)]


def three():
    return {f: taker(), g: taker(relay.multiply), h: taker(relay.subtract)}


def data_type(name, **constructors):
    var = relay.GlobalTypeVar(name)
    made = [relay.Constructor(key, inputs, var) for key, inputs in constructors.items()]
    return relay.TypeData(var, [], made), made


def many_callers():
    return module(f(ARG) + f(relay.Tuple([f(ARG), ARG[1]])) * n, {f: taker()})


def if_chain():
    return module(relay.If(above(n, 1.5), f, relay.If(above(n, 0.5), g, h))(ARG), three())


def match():
    types, tags = data_type("Index", First=[], Second=[], Third=[])
    index = relay.If(above(n, 1.5), tags[0](), relay.If(above(n, 0.5), tags[1](), tags[2]()))
    clauses = [relay.Clause(relay.PatternConstructor(t), to) for t, to in zip(tags, (f, g, h))]
    return module(relay.Match(index, clauses)(ARG), three(), data_type=types)


def partial_application():
    bound = relay.var("bound", NESTED)
    rest = relay.var("rest", NESTED)
    partial = relay.var("p")
    make = relay.Function([bound], relay.Function([rest], f(bound) * f(rest)))
    body = relay.Let(partial, g(ARG), partial(relay.Tuple([b * n, ARG[1]])) + partial(ARG))
    return module(body, {f: taker(), g: make})


def passed_along():
    both = relay.var("both", tuple_of(relay.FuncType([NESTED], V), NESTED))
    functions = {f: taker(), g: relay.Function([both], at(both, 0)(at(both, 1)))}
    return module(g(relay.Tuple([relay.If(above(n, 0.5), f, taker(relay.divide)), ARG])), functions)


def looping(callee):
    count = relay.var("count", tensor())
    t = relay.var("t", NESTED)
    again = callee(count - relay.const(1.0), relay.Tuple([at(t, 1, 0) + at(t, 0), at(t, 1)]))
    return relay.Function([count, t], relay.If(above(count, 0.5), again, t), NESTED)


def recursion():
    return module(f(n, ARG), {f: looping(f)})


def local_recursion():
    loop = relay.var("loop")
    return module(relay.Let(loop, looping(loop), loop(n, ARG)))


@pytest.mark.parametrize(
    "build",
    [many_callers, if_chain, match, partial_application, passed_along, recursion, local_recursion],
)
def test_call_sites_follow(build):
    mod = infer(build())
    flat = apply(FlattenTupleArgs(), mod)
    assert all(name.checked_type == was.checked_type for name, was in mod.functions.items())
    assert tuple_params(mod) and not tuple_params(flat)
    assert len(flat.functions) == len(mod.functions)
    assert_same_results(mod, flat, *CASES)


def test_main_keeps_its_signature():
    t = relay.var("t", NESTED)
    flat, lines = prepare(module(f(t), {f: taker()}))
    assert [p.name_hint for p in tuple_params(flat)] == ["t"]
    assert len(flat["f"].params) == 3
    assert lines == ["FlattenTupleArgs: flattened 1 function"]


def escapes():
    types, (box,) = data_type("Box", Box=[relay.FuncType([NESTED], V)])
    inside = relay.var("inside")
    of = relay.TypeVar("of")
    clause = relay.Clause(relay.PatternConstructor(box, [relay.PatternVar(inside)]), inside(ARG))
    x = relay.var("x", of)
    yield module(relay.Tuple([f, f(ARG)]), {f: taker()})
    yield module(relay.RefRead(relay.RefCreate(f))(ARG), {f: taker()})
    yield module(relay.Match(box(f), [clause]), {f: taker()}, data_type=types)
    yield module(g(f)(ARG), {f: taker(), g: relay.Function([x], x, of, [of])})
    yield module(taker().with_attr("Primitive", 1)(ARG))
    # g never escapes itself, but must keep the signature of f, which does.
    yield module(relay.Tuple([f, relay.If(above(n, 0.5), f, g)(ARG)]), {f: taker(), g: taker()})


def test_a_function_that_escapes_is_left_alone():
    assert [unchanged(mod, FlattenTupleArgs()(mod)) for mod in escapes()] == [True] * 6


def test_an_escape_holds_back_no_other_function():
    body = relay.RefRead(relay.RefCreate(f))(ARG) + g(ARG)
    flat = apply(FlattenTupleArgs(), module(body, {f: taker(), g: taker()}))
    assert (len(flat["f"].params), len(flat["g"].params)) == (1, 3)


def test_an_empty_argument_still_has_its_effect():
    cell = relay.var("cell")
    unit = relay.var("unit", tuple_of())
    read = relay.Function([unit], relay.RefRead(cell))
    mod = module(relay.Let(cell, relay.RefCreate(a), read(relay.RefWrite(cell, b))))
    flat = apply(FlattenTupleArgs(), mod)
    assert not tuple_params(flat)
    assert_same_results(mod, flat, executor="debug")


def test_random_nestings_keep_their_results():
    rng = np.random.default_rng(0)

    def nest(depth):
        """A type, a value of it, and the path to each leaf."""
        if depth == 0 or (depth < 3 and rng.random() < 0.4):
            return V, (a, b)[rng.integers(2)], [()]
        types, values, paths = zip(*(nest(depth - 1) for _ in range(rng.integers(1, 4))))
        below = [(i, *path) for i, some in enumerate(paths) for path in some]
        return tuple_of(*types), relay.Tuple(values), below

    def picker(of, paths):
        picked = t = relay.var("t", of)
        for index in paths[rng.integers(len(paths))]:
            picked = at(picked, index)
        return relay.Function([t], relay.Tuple([picked, t]))

    functions = {}
    outputs = []
    for i in range(4):
        of, value, paths = nest(3)
        name = relay.GlobalVar(f"f{i}")
        functions[name] = picker(of, paths)
        outputs.append(relay.If(above(n, 0.5), name, picker(of, paths))(at(name(value), 1)))
    mod = module(relay.Tuple(outputs), functions)
    flat = apply(FlattenTupleArgs(), mod)
    assert not tuple_params(flat)
    assert_same_results(mod, flat, *CASES)


def test_nesting_deeper_than_the_python_stack():
    of = V
    value = a
    for _ in range(1100):
        of = tuple_of(of)
        value = relay.Tuple([value])
    flat = FlattenTupleArgs()(module(f(value), {f: relay.Function([relay.var("t", of)], ONE)}))
    assert [p.checked_type for p in flat["f"].params] == [V]


def test_ten_thousand_nodes():
    x = a
    for i in range(9900):
        x = f(relay.Tuple([x, ARG[1]])) if i % 90 == 0 else relay.negative(x)
    flat = FlattenTupleArgs()(module(x, {f: taker()}))
    assert len(flat["f"].params) == 3
