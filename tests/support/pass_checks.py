"""What every test of a Relay pass needs: building, running and inspecting small modules."""

import numpy as np
import tvm
from tvm import relay

from tvm_graph_tuner_ext.backends.relay.inference import infer
from tvm_graph_tuner_ext.backends.relay.walk import dag_of, op_name

STATISTICS = ("gamma", "beta", "mean", "variance")


def tensor(*shape, dtype="float32"):
    return relay.TensorType(shape, dtype)


def tuple_of(*fields):
    return relay.TupleType(fields)


def at(expr, *path):
    for index in path:
        expr = relay.TupleGetItem(expr, index)
    return expr


def module(body, functions=(), data_type=None):
    mod = tvm.IRModule(dict(functions))
    if data_type:
        mod[data_type.header] = data_type
    mod["main"] = relay.Function(relay.analysis.free_vars(body), body)
    return mod


def named(expr, name):
    """`expr` with the span that an importer would give it."""
    span = relay.Span(relay.SourceName(name), 0, 0, 0, 0)
    if isinstance(expr, relay.Constant):
        return relay.Constant(expr.data, span)
    return relay.Call(expr.op, expr.args, expr.attrs, span=span)


def batch_norm(data, scope, vector=(4,), swap=lambda: False, prefix=lambda: "", **changes):
    """Every child by name. A change gives a child another op, or another name."""
    made = {name: relay.var(name + scope, tensor(*vector)) for name in STATISTICS}
    made |= {"x": data, "add/y": named(relay.const(0.1), scope + "add/y")}
    for child, op, *inputs in [
        ("add", relay.add, "variance", "add/y"),
        ("Rsqrt", relay.rsqrt, "add"),
        ("mul", relay.multiply, "Rsqrt", "gamma"),
        ("mul_1", relay.multiply, "x", "mul"),
        ("mul_2", relay.multiply, "mean", "mul"),
        ("sub", relay.subtract, "beta", "mul_2"),
        ("add_1", relay.add, "mul_1", "sub"),
    ]:
        change = changes.get(child, op)
        name, op = (change, op) if isinstance(change, str) else (prefix() + scope + child, change)
        args = [made[i] for i in (inputs[::-1] if child != "sub" and swap() else inputs)]
        made[child] = named(op(*args), name)
    return made


def padded(expr, nodes):
    """`expr` under a long chain of an op that no pass touches."""
    like = relay.reverse(expr, 0)
    op = like.op
    attrs = like.attrs
    for _ in range(nodes):
        expr = relay.Call(op, [expr], attrs)
    return expr


def calls(mod, op, function="main"):
    return [node for node in dag_of(mod[function]) if op_name(node) == op]


def inputs_for(mod, seed=0):
    rng = np.random.default_rng(seed)
    values = {}
    for var in mod["main"].params:
        of = var.type_annotation
        values[var.name_hint] = rng.uniform(0.5, 1.5, of.concrete_shape).astype(of.dtype)
    return values


def arrays(result):
    if isinstance(result, tvm.nd.NDArray):
        return [result.numpy()]
    return [array for field in result for array in arrays(field)]


def runner(mod, executor="vm", config=None):
    with tvm.transform.PassContext(opt_level=1, config=config):
        function = relay.create_executor(
            executor, infer(mod), tvm.cpu(), "llvm -opt-level=0"
        ).evaluate()
    return lambda **inputs: arrays(function(**inputs))


def assert_close(actual, expected):
    assert [a.shape for a in actual] == [np.shape(e) for e in expected]
    for a, e in zip(actual, expected):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5)


def assert_same_results(before, after, *cases, **options):
    """Each case overrides some of the random inputs."""
    old = runner(before, **options)
    new = runner(after, **options)
    for case in cases or [{}]:
        inputs = inputs_for(before) | case
        assert_close(new(**inputs), old(**inputs))


def apply(a_pass, mod):
    """Run a pass, and check that it is idempotent and leaves its input alone."""
    text = mod.astext()
    result = a_pass(mod)
    assert mod.astext() == text
    tvm.ir.assert_structural_equal(a_pass(result), result)
    return result


def unchanged(before, after):
    return tvm.ir.structural_equal(infer(before), after)
