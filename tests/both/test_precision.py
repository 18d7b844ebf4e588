"""bfloat16 when it is asked for, and within the tolerance."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tvm_graph_tuner_ext as gt
from tests.support import onnx_nets, qemu, quantized_nets
from tests.support.checks import inputs_of
from tests.support.dots import stand_in
from tests.support.kernel_assembly import arm_target
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.targets import TargetInfo
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import is_bfloat16


@pytest.fixture(autouse=True)
def bfloat16_is_the_faster(monkeypatch):
    """On whichever CPU the test runs."""

    def seconds(study, config):
        predicted = space.estimate(study.task.workload, config, study.cpu)
        return predicted / 10 if is_bfloat16(config) else predicted

    monkeypatch.setattr("tvm_graph_tuner_ext.search.study.Study._estimate", seconds)


@pytest.fixture
def with_bfloat16(monkeypatch):
    """This CPU, with a stand-in if it lacks the instruction."""
    host = load_toolchain().target(None)
    stand_in(monkeypatch, host.lanes)
    if not {"vdpbf16ps", "bfdot"}.intersection(host.dots):
        monkeypatch.setattr(TargetInfo, "dots", (*host.dots, "vdpbf16ps"))


@pytest.fixture
def touchy(tmp_path):
    """Three convs. The second takes differences of numbers near 100, which rounding spoils."""
    rng = np.random.default_rng(0)
    first, second, third = (rng.normal(0, c**-0.5, (64, c, 1, 1)) for c in (8, 64, 64))
    arrays = dict(a=first, b=second - second.mean(1, keepdims=True), c=third, high=np.full(64, 100))
    nodes = [
        helper.make_node("Conv", ["image", "a", "high"], ["x"]),
        helper.make_node("Conv", ["x", "b"], ["y"]),
        helper.make_node("Conv", ["y", "c"], ["z"]),
    ]
    weights = [numpy_helper.from_array(x.astype("float32"), name) for name, x in arrays.items()]
    return onnx_nets.save(tmp_path / "touchy.onnx", nodes, weights)


def precisions(plan):
    return [x.precision for x in plan.layers if x.op == "nn.conv2d"]


def test_it_is_used_only_when_asked_for(with_bfloat16, tmp_path):
    path = onnx_nets.conv_net(tmp_path / "net.onnx", (32, 32))
    folder = tmp_path / "out"
    assert not gt.tune(path, budget=0).rounded
    plan = gt.tune(path, budget=0, precision="bfloat16", output=folder)
    assert plan.rounded and plan.check.number_type == "bfloat16" and 1e-4 < plan.check.error < 0.02
    assert f"{len(plan.rounded)} bfloat16" in str(plan)
    assert "<td>bfloat16</td>" in (folder / "report.html").read_text()
    again = gt.Plan.load(folder / "plan.json")
    assert again.rounded == plan.rounded
    again.build(*gt.load_model(path))  # which checks it


def test_the_most_harmful_layer_goes_back_to_float32(with_bfloat16, touchy):
    loose = gt.tune(touchy, budget=0, precision="bfloat16", tolerance=10)
    assert precisions(loose)[1:] == ["bfloat16"] * 2 and loose.check.error > 0.05
    plan = gt.tune(touchy, budget=0, precision="bfloat16", tolerance=0.02)
    assert precisions(plan) == [precisions(loose)[0], "float32", "bfloat16"] and not plan.untuned
    assert plan.check.error <= plan.check.allowed == 0.02
    assert any(note.startswith("1 of") and "back from bfloat16" in note for note in plan.notes)


def test_a_tolerance_that_no_rounding_holds_gives_float32(with_bfloat16, touchy):
    plan = gt.tune(touchy, budget=0, precision="bfloat16", tolerance=2e-4)
    assert not plan.rounded and not plan.untuned and plan.check.error <= 2e-4


def test_a_tolerance_holds_for_float32_too(touchy):
    def one_percent_off(inputs):
        return 1.01 * onnx_nets.reference(touchy, inputs)[0]

    assert gt.tune(touchy, budget=0, reference=one_percent_off, tolerance=0.02).check.error > 0.009
    with pytest.raises(gt.TunerError, match="where 0.005 is allowed"):
        gt.tune(touchy, budget=0, reference=one_percent_off, tolerance=0.005)


def test_a_cpu_without_the_instructions_warns(touchy):
    with pytest.warns(UserWarning, match="has no bfloat16 instructions"):
        plan = gt.tune(touchy, target=arm_target("cortex-a76"), budget=0, precision="bfloat16")
    assert not plan.rounded and any("stay in float32" in note for note in plan.notes)


def test_a_quantized_model_rounds_nowhere_else(with_bfloat16, tmp_path):
    onnx.save(quantized_nets.dynamic(), path := tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match="rounds only where it says so"):
        gt.tune(path, budget=0, precision="bfloat16")


def test_a_plan_cannot_be_edited_to_an_instruction_that_its_target_lacks(touchy):
    with pytest.warns(UserWarning, match="is not measured"):
        plan = gt.tune(touchy, target=arm_target("neoverse-v1"), budget=0, precision="bfloat16")
    model = gt.load_model(touchy)
    older = load_toolchain().target(arm_target("cortex-a76")).text
    with pytest.raises(gt.TunerError, match="has no instruction for 'direct_bfdot"):
        replace(plan, cpu=replace(plan.cpu, dots=())).build(*model)
    with pytest.raises(gt.TunerError, match="has instructions that .* lacks"):
        replace(plan, target=older).build(*model)


@qemu.needs_qemu
@pytest.mark.filterwarnings("ignore:the error of the layers")
def test_a_whole_model_is_right_under_qemu(tmp_path):
    path = onnx_nets.conv_net(tmp_path / "net.onnx", (32, 32))
    plan = gt.tune(path, target=arm_target("neoverse-v1"), budget=0, precision="bfloat16")
    model = gt.load_model(path)
    load_backend().export(plan.build(*model, check=False), tmp_path / "a.so", plan.target_here())
    inputs = inputs_of(*model)
    (ours,) = qemu.run_model(tmp_path / "a.so", list(inputs.values()))
    (theirs,) = onnx_nets.reference(path, inputs)
    assert plan.rounded and 1e-4 < np.abs(ours - theirs).max() / theirs.max() < 0.02
