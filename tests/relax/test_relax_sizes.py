"""Relax modules with symbolic sizes."""

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op
from tvm.relax.frontend import nn

import tvm_graph_tuner_ext as gt
from tests.relax.test_relax_programs import conv, program
from tests.support import onnx_nets
from tests.support.checks import assert_close, run_built
from tests.support.relax_dialect import var
from tests.support.served import OPEN, expected, open_inputs, open_weights
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.runtime.model import Library


def size(name):
    return tirx.Var(name, "int64")


def assert_right(mod, params, folder, *calls):
    """The library, the plan's module and its build agree with TVM's own. Gives the plan."""
    plan = gt.tune(mod, params, budget=0, output=folder)
    backend = load_backend()
    info = load_toolchain().target({"kind": "llvm", "opt-level": 0})
    theirs = backend.build_untuned(mod, params, info)
    builds = plan.build(mod, params), backend.build_untuned(plan.apply(mod, params), {}, info)
    model = gt.load(folder)
    rng = np.random.default_rng(0)
    for shapes in calls:
        inputs = {x: rng.normal(size=s).astype("float32") for x, s in zip(model.inputs, shapes)}
        expected = run_built(theirs, inputs)
        assert_close(list(model(inputs).values()), expected)
        for built in builds:
            assert_close(run_built(built, inputs), expected)
    return plan


def kernels_of(plan):
    return [layer.kernel.config and layer.workload.op for layer in plan.layers if layer.kernel]


class Encoder(nn.Module):
    def __init__(self):
        self.norm = nn.LayerNorm(32)
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        batch, tokens, _ = x.shape
        heads = nn.reshape(nn.gelu(self.linear(self.norm(x))), (batch, tokens, 4, 8))
        mixed = nn.op.scaled_dot_product_attention(heads, heads, heads)
        return nn.reshape(mixed, (batch, tokens, 32)) + x


def test_a_module_is_tuned_as_it_is_and_keeps_its_sizes(tmp_path):
    spec = {"forward": {"x": nn.spec.Tensor(("batch", "tokens", 32), "float32")}}
    mod, named = Encoder().export_tvm(spec)
    rng = np.random.default_rng(0)
    params = {name: rng.uniform(-0.3, 0.3, p.shape).astype(p.dtype) for name, p in named}
    plan = assert_right(mod, params, tmp_path, [(1, 1, 32)], [(3, 21, 32)])
    assert kernels_of(plan) == ["layer_norm", "dense", "attention", "map"]
    assert not Library(tmp_path / "model.so").needs_tvm
    tuned = plan.apply(mod, params)["forward"]
    assert str(tuned.ret_ty) == str(tuned.params[0].ty) == str(mod["forward"].params[0].ty)


def test_shape_arithmetic_slices_and_fills(tmp_path):
    n = size("n")
    width = size("width")

    def body(b, x):
        y = b.emit(op.nn.max_pool2d(op.nn.relu(conv(x)), 2, 2))
        cut = b.emit(op.strided_slice(x, [3], [1], [width], assume_inbound=True))
        places = b.emit(op.astype(op.arange(0, width), "float32"))
        mask = op.tril(op.ones((width, width), "float32"))
        return relax.Tuple([op.reshape(y, (n, -1)), cut, x * places, mask])

    mod = program(body, var("x", (n, 8, 6, width)))
    plan = assert_right(mod, {}, tmp_path, [(1, 8, 6, 2)], [(2, 8, 6, 19)])
    assert kernels_of(plan)[:2] == ["conv2d", "max_pool2d"]
    assert not Library(tmp_path / "model.so").needs_tvm
    with pytest.raises(gt.TunerError, match="cannot take width = 1: the window"):
        gt.load(tmp_path)(x=np.zeros((1, 8, 6, 1), "float32"))


def test_an_op_that_only_tvm_has_runs_on_its_executor(tmp_path):
    mod = program(lambda b, x: conv(op.flip(conv(x), 3), 1), var("x", (size("n"), 8, 6, 6)))
    plan = assert_right(mod, {}, tmp_path, [(1, 8, 6, 6)], [(0, 8, 6, 6)], [(3, 8, 6, 6)])
    assert kernels_of(plan) == ["conv2d"] * 2
    assert "flip with open sizes" in Library(tmp_path / "model.so").description["needs_tvm"]
    assert gt.load(tmp_path).inputs["x"][0] == ("n", 8, 6, 6)


def test_a_function_with_sizes_of_its_own_is_inlined(tmp_path):
    builder = relax.BlockBuilder()
    with builder.function("helper", [y := var("y", (1, 8, size("m"), 6))], private=True):
        helper = builder.emit_func_output(conv(y) + y)

    def body(b, x):
        return helper(b.emit(op.concat([helper(x), x], 2)))

    mod = program(body, var("x", (1, 8, size("n"), 6)), builder=builder)
    plan = assert_right(mod, {}, tmp_path, [(1, 8, 1, 6)], [(1, 8, 9, 6)])
    assert kernels_of(plan) == ["conv2d"] * 2


def test_two_sizes_of_one_name_stay_apart(tmp_path):
    x, y = (var(name, (size("n"), 4)) for name in "xy")
    mod = program(lambda b, x, y: op.concat([x, y]), x, y)
    assert set(assert_right(mod, {}, tmp_path, [(2, 4), (5, 4)]).usual) == {"n", "n'"}


def test_a_loaded_module_that_was_changed_keeps_what_its_file_needs(tmp_path):
    mod, _ = gt.load_model(onnx_nets.saved(tmp_path, OPEN, **open_weights()))
    mod["main"] = mod["main"].with_attr("changed", True)
    with pytest.warns(gt.TunerWarning, match="not as load_model gave them"):
        gt.tune(mod, budget=0, output=tmp_path)
    model = gt.load(tmp_path)
    assert_close(list(model(open_inputs()).values()), expected(tmp_path, open_inputs()))
    with pytest.raises(gt.TunerError, match="cannot take (this )?tokens"):
        model(open_inputs(tokens=201))


def test_a_size_that_no_axis_tells_is_named_with_its_cure():
    n = size("n")
    given = relax.Var("shape", relax.ShapeType([n]))
    mod = program(lambda b, shape, x: op.sin(x), given, var("x", (n * 2,)))
    with pytest.raises(gt.TunerError, match=r"axis 0 of 'shape' is n.*BindSymbolicVars\({'n': 1"):
        gt.tune(mod, budget=0)
    assert not gt.tune(relax.transform.BindSymbolicVars({"n": 1})(mod), budget=0).usual
