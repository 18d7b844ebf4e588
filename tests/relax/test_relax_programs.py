"""Relax beyond plain dataflow: calls, branches, effects, and relax.frontend.nn."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import nn

import tvm_graph_tuner_ext as gt
from tests.support.checks import assert_close, check_plan, inputs_of, run_built
from tests.support.relax_built import built_transforms, callees
from tests.support.relax_dialect import var
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.relax.schedules import DefaultSchedules
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.errors import TunerError, TunerWarning

SHAPE = (1, 8, 6, 6)
IMAGE = relax.TensorType(SHAPE, "float32")


def conv(x, seed=0):
    weight = np.random.default_rng(seed).uniform(-0.3, 0.3, (8, 8, 1, 1))
    return op.nn.conv2d(x, relax.const(weight, "float32"))


def program(body, *variables, builder=None, pure=True):
    """The module whose main returns `body(builder, *variables)`."""
    builder = builder or relax.BlockBuilder()
    variables = variables or (var("x", SHAPE),)
    with builder.function("main", list(variables), pure=pure):
        builder.emit_func_output(builder.emit(body(builder, *variables)))
    return builder.get()


def tuned_convs(plan):
    return sum(layer.op == "nn.conv2d" and bool(layer.kernel) for layer in plan.layers)


def test_calls_are_inlined_and_other_functions_stay():
    builder = relax.BlockBuilder()
    pair = relax.Var("pair", relax.TupleType([IMAGE, IMAGE]))
    with builder.function("helper", [pair]):
        helper = builder.emit_func_output(conv(pair[0]) + pair[1])

    def body(b, x, both):
        y = b.emit(helper(relax.Tuple([conv(x, 1), both[0]])))
        return relax.Tuple([helper(relax.Tuple([y, both[1][1]])), relax.ShapeExpr([3]), x])

    nested = relax.Var("both", relax.TupleType([IMAGE, pair.ty]))
    mod = program(body, var("x", SHAPE), nested, builder=builder)
    plan = check_plan(mod, {}, built_transforms)
    assert tuned_convs(plan) == 3
    assert "helper" in plan.apply(mod) and "helper" not in callees(plan.apply(mod)["main"])


def test_a_local_function_is_inlined_and_recursion_stays_a_call():
    builder = relax.BlockBuilder()
    n = var("n", (), "int32")
    y = var("y", SHAPE)
    signature = relax.FuncType([n.ty, IMAGE], IMAGE)
    repeat = builder.add_func(relax.Function([n, y], y, IMAGE), "repeat")
    assert repeat.ty == signature
    with builder.function("scratch", [n, y], private=True):
        again = repeat(n - relax.const(1), y + y)
        scratch = builder.emit_func_output(relax.If(op.greater(n, relax.const(0)), again, y))
    builder.update_func(repeat, builder.get()[scratch])

    def body(b, x):
        z = var("z", SHAPE)
        local = b.emit(relax.Function([z], conv(z) + z, IMAGE))
        return conv(repeat(relax.const(2), local(x)), 1)

    plan = check_plan(program(body, builder=builder), {}, built_transforms)
    assert tuned_convs(plan) == 2
    assert [layer.name for layer in plan.layers if layer.op == "opaque"] == ["repeat"]


def test_each_op_runs_in_the_innermost_branch_that_needs_it():
    def body(b, x, p, q):
        shared = b.emit(op.sign(conv(x)))
        inner = relax.If(q, op.nn.selu(conv(shared, 1)), shared)
        return conv(relax.If(p, inner, op.nn.softplus(x)), 2)

    mod = program(body, var("x", SHAPE), var("p", (), "bool"), var("q", (), "bool"))
    plan = check_plan(mod, {}, built_transforms)

    tuned = plan.apply(mod)

    def own_ops_and_branch(call):
        sequence = tuned[callees(call)[0] if call is not None else "main"].body
        values = [b.value for block in sequence.blocks for b in block.bindings]
        names = {name for v in values if isinstance(v, relax.Call) for name in callees(v)}
        branch = next((value for value in values if isinstance(value, relax.If)), None)
        return names & {"relax.sign", "relax.nn.selu", "relax.nn.softplus"}, branch

    top, outer = own_ops_and_branch(None)
    middle, inner = own_ops_and_branch(outer.true_branch)
    assert (top, middle) == (set(), {"relax.sign"})
    assert own_ops_and_branch(inner.true_branch)[0] == {"relax.nn.selu"}
    assert own_ops_and_branch(outer.false_branch)[0] == {"relax.nn.softplus"}
    builds = plan.build(mod), load_backend().build_untuned(mod, {}, load_toolchain().target())
    for p, q in [(True, True), (True, False), (False, True)]:
        inputs = inputs_of(mod, {}) | {"p": np.array(p), "q": np.array(q)}
        assert_close(*(run_built(built, inputs) for built in builds))


def test_depth_needs_no_deep_stack():
    def body(b, x, p):
        for _ in range(1100):
            x = b.emit(op.sin(x))
        inner = x
        for _ in range(150):
            inner = relax.If(p, op.cos(inner), x)
        return inner

    mod = program(body, var("x", (4,)), var("p", (), "bool"))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200)
    try:
        tuned = gt.tune(mod, budget=0).apply(mod)
    finally:
        sys.setrecursionlimit(limit)
    names = [name for function in tuned.functions.values() for name in callees(function)]
    assert (names.count("relax.sin"), names.count("relax.cos")) == (1100, 150)


@pytest.fixture
def double_in_place():
    calls = []

    def double(tensor):
        calls.append(tensor.shape)
        tensor.copyfrom(2 * tensor.numpy())

    tvm.register_global_func("tests.double", double)
    yield calls
    tvm_ffi.remove_global_func("tests.double")


def test_impure_calls_keep_their_place(double_in_place):
    def body(b, x, p):
        def double(tensor):
            return relax.Call(
                relax.ExternFunc("tests.double"), [tensor], ty_args=[relax.TupleType([])]
            )

        y = b.emit(conv(x))
        before = b.emit(conv(y, 1))
        b.emit(double(y))
        b.emit(op.assert_op(p))
        b.emit(relax.If(p, double(y), relax.Tuple([])))
        return relax.Tuple([conv(y, 2), before])

    always = relax.const(True)
    mod = program(lambda b, x: body(b, x, always), pure=False)
    assert tuned_convs(check_plan(mod, {}, built_transforms)) == 3
    assert double_in_place == [SHAPE] * 4  # twice in each build


def test_data_dependent_shapes_and_hand_written_code_stay_as_written():
    def body(b, x):
        n = tvm.tirx.Var("n", "int64")
        y = b.match_cast(conv(b.emit_te(tvm.topi.flip, b.emit(conv(x)), 1), 1), IMAGE)
        signs = b.match_cast(op.unique(op.sign(y)), relax.TensorType([n], "float32"))
        return relax.Tuple([signs + op.ones((n,), "float32"), conv(y, 2)])

    assert tuned_convs(check_plan(program(body), {}, built_transforms)) == 3


def test_an_entry_that_cannot_be_followed_is_compiled_with_a_warning():
    def body(b, x):
        z = var("z", (tvm.tirx.Var("n", "int64"), 8, 6, 6))
        return b.emit(relax.Function([z], op.sin(z), z.ty))(conv(x))

    with pytest.warns(TunerWarning, match="stays as written"):
        assert tuned_convs(check_plan(program(body), {}, built_transforms)) == 0


def test_a_function_that_runs_within_itself_is_not_inlined():
    builder = relax.BlockBuilder()
    y = var("y", SHAPE)
    f = relax.Var("f", relax.FuncType([IMAGE], IMAGE))
    with builder.function("twice", [f, y]):
        twice = builder.emit_func_output(f(builder.emit(f(y))))
    with builder.function("once", [y := var("y", SHAPE)]):
        once = builder.emit_func_output(op.sin(y))
    with builder.function("both", [y := var("y", SHAPE)]):
        both = builder.emit_func_output(twice(once, y))
    mod = program(lambda b, x: twice(both, x), builder=builder)
    x = np.linspace(0, 2, 288, dtype="float32").reshape(SHAPE)
    with pytest.warns(TunerWarning, match="stays as written"):
        outputs = run_built(gt.tune(mod, budget=0).build(mod), {"x": x})
    assert_close(outputs, [np.sin(np.sin(np.sin(np.sin(x))))])


def test_written_layout_transforms_are_dissolved_unless_unlisted():
    def body(b, x):
        x = op.layout_transform(x, lambda n, c, h, w: (n, c // 4, h, w, c % 4))
        return op.layout_transform(
            b.emit(op.nn.relu(x)), lambda n, c, h, w, i: (n, c * 4 + i, h, w)
        )

    mod = program(body)
    assert not check_plan(mod, {}, built_transforms).transforms
    assert len(check_plan(mod, {}, built_transforms, opt_out_ops=()).transforms) == 2


class Classifier(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2D(8, 16, 3, padding=1)
        self.linear = nn.Linear(36, 10)

    def forward(self, x):
        x = nn.reshape(nn.silu(self.conv(x)), (1, 16, 36))
        return nn.softmax(nn.gelu(self.linear(x)))


def classifier(shape=SHAPE, debug=False, **modes):
    spec = {"forward": {"x": nn.spec.Tensor(shape, "float32"), "$": modes}}
    mod, named = Classifier().export_tvm(spec, debug=debug)
    rng = np.random.default_rng(0)
    return mod, {name: rng.uniform(-0.2, 0.2, p.shape).astype(p.dtype) for name, p in named}


@pytest.mark.parametrize("options", [{}, {"debug": True}, {"param_mode": "packed"}], ids=str)
def test_the_nn_frontend(options):
    mod, params = classifier(**options)
    if "param_mode" in options:
        params = {"packed_params": list(params.values())}
    plan = check_plan(mod, params, built_transforms)
    assert [layer.op for layer in plan.layers if layer.kernel] == ["nn.conv2d", "nn.dense"]
    forward = plan.apply(mod, params)["forward"]
    assert len(forward.params) == forward.attrs["num_input"] == 1 + ("debug" in options)


def test_the_plan_as_a_pass_in_tvms_default_pipeline():
    mod, params = classifier()
    before = mod.script()
    plan = gt.tune(mod, params, budget=0)
    inputs = inputs_of(mod, params)
    references = run_built(plan.build(mod, params), inputs)
    for last in (relax.transform.FoldConstant(), DefaultSchedules()):
        tuned = tvm.transform.Sequential([plan.as_pass(params), last])(mod)
        names = callees(tuned["forward"])
        assert sum("layout_transform" in name for name in names) == len(plan.transforms)
        machine = relax.VirtualMachine(relax.build(tuned, "llvm"), tvm.cpu())
        assert_close([machine["forward"](tvm.runtime.tensor(inputs["x"])).numpy()], references)
    assert mod.script() == before


def test_the_library_needs_only_tvm(tmp_path):
    mod, params = classifier()
    gt.tune(mod, params, budget=0, output=tmp_path)
    script = """if True:
        import sys, numpy, tvm
        from tvm.runtime.vm import VirtualMachine
        machine = VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())
        x = tvm.runtime.tensor(numpy.ones((1, 8, 6, 6), "float32"))
        numpy.save("y", machine["forward"](x).numpy())
        assert "tvm_graph_tuner_ext" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    untuned = load_backend().build_untuned(mod, params, load_toolchain().target())
    references = run_built(untuned, {"x": np.ones(SHAPE, "float32")})
    assert_close([np.load(tmp_path / "y.npy")], references)


def test_bad_arguments():
    mod, params = classifier()
    two = tvm.IRModule({name: mod["forward"].with_attr("global_symbol", name) for name in "ab"})
    for options, message in [
        (dict(mod=7), "expected a Relax IRModule"),
        (dict(mod=two), "several public functions"),
        (dict(params={"conv.weight": np.zeros(3)}), "the parameter 'conv.weight' is"),
        (dict(target="cuda"), "only TVM 0.19 has"),
        (dict(opt_out_ops=["relax.nn.rellu"]), "did you mean 'nn.relu'"),
    ]:
        with pytest.raises(TunerError, match=message):
            gt.tune(**dict(mod=mod, params=params, budget=0) | options)
    with pytest.warns(TunerWarning) as caught:
        gt.tune(mod, params, records="kernels.log", budget=0)
    assert "autotvm logs need Relay" in str(caught[0].message)
