import json
from pathlib import Path

import pytest

import tvm_graph_tuner_ext as gt

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan-v1-relay.json"


def within(saved, stored):
    """What was saved, without the fields that are newer than what was stored."""
    if isinstance(stored, dict):
        return {name: within(saved[name], value) for name, value in stored.items()}
    if isinstance(stored, list):
        return [within(*pair) for pair in zip(saved, stored, strict=True)]
    return saved


def test_version_1_opens_whole(tmp_path):
    plan = gt.Plan.load(FIXTURE)
    plan.save(tmp_path / "plan.json")
    saved, released = (json.loads(path.read_text()) for path in (tmp_path / "plan.json", FIXTURE))
    assert within(saved, released) == released | {"version": 3}
    assert gt.Plan.load(tmp_path / "plan.json") == plan
    assert plan.cost == pytest.approx(plan.kernel_seconds + plan.transform_seconds)
    kernels = sum(layer.kernel is not None for layer in plan.layers)
    assert len(str(plan).splitlines()) == 10 + kernels + len(plan.transforms)


def test_version_2_opens_whole(tmp_path):
    plan = gt.Plan.load(fixture := FIXTURE.with_name("plan-v2.json"))
    plan.save(tmp_path / "plan.json")
    saved, stored = (json.loads(path.read_text()) for path in (tmp_path / "plan.json", fixture))
    assert within(saved, stored) == stored | {"version": 3}
    assert (plan.check.number_type, plan.tolerances["float32"]) == ("float32", 1e-3)
    assert f"{plan.check.error:.2g} of an output's scale  (float32 allows 0.001)" in str(plan)


def test_version_3_opens_whole(tmp_path):
    plan = gt.Plan.load(fixture := FIXTURE.with_name("plan-v3.json"))
    plan.save(tmp_path / "plan.json")
    saved, stored = (json.loads(path.read_text()) for path in (tmp_path / "plan.json", fixture))
    assert within(saved, stored) == stored
    assert plan.model_digest and plan.library_digest and plan.check.made_up_sets == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:900], "corrupt"),
        (lambda text: "[]", "not a plan"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "upgrade"),
        (lambda text: text.replace('"layers"', '"levels"'), "no field 'layers'"),
        (lambda text: text.replace('"NCHW', '"NCW'), "unknown layout"),
        (lambda text: text.replace('"layout": "NCHW', '"layout": "NHWC'), "layer 0 .nn.conv2d"),
        (lambda text: text.replace('"threads": 2', '"threads": "2"'), r"\$.cpu.threads"),
        (lambda text: text.replace('"readers": [', '"readers": [999,'), "does not have"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(gt.TunerError, match=message):
        gt.Plan.load(tmp_path / "plan.json")


def test_a_plan_with_open_sizes_opens_whole(tmp_path):
    plan = gt.Plan.load(fixture := FIXTURE.with_name("plan-v3-open.json"))
    plan.save(tmp_path / "plan.json")
    saved, stored = (json.loads(path.read_text()) for path in (tmp_path / "plan.json", fixture))
    assert within(saved, stored) == stored
    assert [str(size) for size in plan.inputs["ids"][0]] == ["batch", "tokens"]
    assert plan.usual["tokens"] == (16, 64, 128)
