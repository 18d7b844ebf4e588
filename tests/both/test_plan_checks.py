"""An edited plan is refused, or builds the right numbers. An old one is fitted to its model."""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets
from tests.support.checks import assert_close, inputs_of, kernels_built, random_plan, run_built
from tvm_graph_tuner_ext.pipeline import migration
from tvm_graph_tuner_ext.pipeline import plan as plan_module
from tvm_graph_tuner_ext.rewrites import REVISION

FIXTURES = Path(__file__).parents[1] / "fixtures"
CNN = FIXTURES / "release-0.1/cnn.onnx"
LAYOUTS = ["NCHW", "NHWC", "NCHW1c", "NCHW4c", "NCHW8c", "NCHW16c", "NCHW5c", "HWNC", "NC", None]
KERNELS = ["direct", "winograd", "window", "across", "conv2d_NCHWc.x86", "dense_nopack.x86"]


def places(tree, path=()):
    """The path of each leaf that bears on what is built."""
    if isinstance(tree, dict | list) and tree:
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            if key not in ("fastest", "seconds", "source", "name", "inputs"):
                yield from places(tree[key], (*path, key))
    else:
        yield path


def mutate(body, rng):
    path = rng.choice(list(places({name: body[name] for name in ("layers", "cpu")})))
    holder = body
    for key in path[:-1]:
        holder = holder[key]
    old = holder[path[-1]]
    if "layout" in str(path[-1]):
        new = rng.choice(LAYOUTS)
    elif isinstance(old, bool):
        new = not old
    elif isinstance(old, int):
        new = rng.choice([old + 1, old - 1, old * 2, 0, -1, 3, 1 << 40])
    else:
        new = rng.choice([None, "", *KERNELS])
    holder[path[-1]] = new
    return f"{path}: {old!r} -> {new!r}"


@pytest.mark.parametrize("seed", range(2))
def test_a_mutated_plan_is_refused_or_right(seed, tmp_path, monkeypatch):
    model = gt.load_model(CNN)
    rng = random.Random(seed)
    plan, *_ = random_plan(*model, seed=seed)
    read = plan_module.read_as_planned(*model, plan)
    monkeypatch.setattr(plan_module, "read_as_planned", lambda *_: read)
    plan.save(path := tmp_path / "plan.json")
    body = json.loads(path.read_text())
    accepted = []
    refusals = 0
    # Edits that pass are kept, so that one build puts them all to the test.
    for _ in range(400):
        edited = json.loads(json.dumps(body))
        edits = [mutate(edited, rng) for _ in range(rng.choice([1, 1, 2]))]
        path.write_text(json.dumps(edited))
        try:
            plan = gt.Plan.load(path).fitted(*model)
        except gt.TunerError as error:
            assert "\n" not in str(error)
            refusals += 1
        else:
            body = edited
            accepted = accepted + edits
    assert refusals > 100 and len(accepted) > 10
    inputs = inputs_of(*model)
    assert_close(run_built(plan.build(*model), inputs), onnx_nets.reference(str(CNN), inputs))


def test_a_kernel_that_writes_another_layout_names_its_layer():
    model = gt.load_model(CNN)
    plan = gt.tune(*model, budget=0)
    plan = replace(plan, layers=(replace(plan.layers[0], layout="NHWC"), *plan.layers[1:]))
    with pytest.raises(gt.TunerError, match=r"layer 0 \(nn.conv2d.*its kernel writes NCHW"):
        plan.apply(*model)


def changed_cnn(path, change):
    model = onnx.load(CNN)
    change(model.graph)
    onnx.save(model, path)
    return gt.load_model(path)


def without_first_relu(graph):
    next(node for node in graph.node if node.op_type == "Relu").op_type = "Identity"


def test_a_plan_of_another_revision_keeps_its_kernels(tmp_path, monkeypatch):
    plan, *_ = random_plan(*gt.load_model(CNN), seed=1)
    kernels = Counter((x.workload, x.kernel.config) for x in plan.layers if x.kernel)
    model = changed_cnn(tmp_path / "other.onnx", without_first_relu)
    with pytest.raises(gt.TunerError, match="another graph"):
        plan.apply(*model)

    plan = replace(plan, revision=REVISION - 1)
    seen = kernels_built(monkeypatch)
    inputs = inputs_of(*model)
    expected = onnx_nets.reference(str(tmp_path / "other.onnx"), inputs)
    assert_close(run_built(plan.build(*model), inputs), expected)
    assert Counter(seen) == kernels
    assert plan.notes == ()
    plan = plan.fitted(*model).fitted(*model)
    assert plan.notes == (migration.NOTE,)
    parts = plan.kernel_seconds + plan.transform_seconds + plan.default_seconds
    assert plan.cost == pytest.approx(parts)


@pytest.mark.parametrize(
    ("widths", "batch", "message"),
    [
        ((16, 24), 1, "it has 1 of conv2d 1x16x12x12 -> 16 k3x3 s1, and the model 0"),
        ((16, 16, 16), 1, "and the model 2"),
        ((16, 16), 2, "other inputs"),
    ],
)
def test_another_model_is_still_refused(tmp_path, widths, batch, message):
    plan = gt.tune(*gt.load_model(onnx_nets.conv_net(tmp_path / "a.onnx")), budget=0)
    model = gt.load_model(onnx_nets.conv_net(tmp_path / "b.onnx", widths, batch))
    with pytest.raises(gt.TunerError, match=message):
        replace(plan, revision=1).apply(*model)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda plan, model: gt.Plan.load(3), "path"),
        (lambda plan, model: plan.save(None), "path"),
        (lambda plan, model: plan.apply(model[0], [1]), "params"),
        (lambda plan, model: plan.build(model[0], "weights"), "params"),
        (lambda plan, model: plan.build(None), "IRModule"),
        (lambda plan, model: plan.as_pass(7), "params"),
        (lambda plan, model: gt.register_role(["nn.relu"], "fixed"), "op is"),
        (lambda plan, model: gt.register_role("nn.relu", []), "role"),
        (lambda plan, model: gt.load_model(None), "model is"),
        (lambda plan, model: gt.load_model(CNN, [1, 3]), "input_shapes"),
        (lambda plan, model: gt.load_model(CNN, {"x": (1, 3, "a", 2)}), "input_shapes"),
    ],
)
def test_a_wrong_argument_is_named(call, name, tuned_cnn):
    with pytest.raises(gt.TunerError, match=name):
        call(*tuned_cnn)


@pytest.fixture(scope="module")
def tuned_cnn():
    model = gt.load_model(CNN)
    return gt.tune(*model, budget=0), model
