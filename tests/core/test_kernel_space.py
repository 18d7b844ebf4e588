"""Kernel configs: what is proposed, and what is refused."""

from dataclasses import replace

import numpy as np
import pytest

from tvm_graph_tuner_ext.core.errors import TunerError
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.workloads import Workload
from tvm_graph_tuner_ext.kernels.arguments import argument_shapes, pack_channel, pack_weight
from tvm_graph_tuner_ext.kernels.conv import cook_toom
from tvm_graph_tuner_ext.kernels.space import estimate, neighbours, proposals, relayout
from tvm_graph_tuner_ext.kernels.spec import Config, Cpu, Kernel

CPU = Cpu(8, 16, 2)
CONV = Workload("conv2d", (1, 64, 28, 28), 64, (3, 3), padding=(1, 1, 1, 1))
POOL = Workload("max_pool2d", CONV.shape, 64, CONV.window, padding=CONV.padding)
BLOCKED = ("NCHW16c", "NCHW16c")


@pytest.mark.parametrize("taps", range(1, 8))
def test_cook_toom_matrices_correlate(taps):
    rng = np.random.default_rng(taps)
    for outputs in range(1, cook_toom.LARGEST - taps + 2):
        data = rng.random(outputs + taps - 1)
        weight = rng.random(taps)
        m = cook_toom.matrices(outputs, taps)
        result = m.result @ ((m.weight @ weight) * (m.data @ data))
        np.testing.assert_allclose(result, np.correlate(data, weight))


def test_the_default_is_direct_and_winograd_comes_next():
    configs = proposals(CONV, *BLOCKED, CPU)
    assert [config.kernel for config in configs[:2]] == ["direct", "winograd"]
    assert len(set(configs)) == len(configs)
    assert all(Config.from_json(config.to_json()) == config for config in configs)


@pytest.mark.parametrize("cpu", [CPU, Cpu(16, 32, 8), Cpu(4, 32, 3)])
def test_proposals_fit_the_registers_and_occupy_the_threads(cpu):
    configs = proposals(CONV, *BLOCKED, cpu)
    assert all(c["vectors"] * c["pixels"] < cpu.registers for c in configs)
    assert configs[0]["chunks"] * configs[0]["splits"] % cpu.threads == 0


@pytest.mark.parametrize(
    "workload, layouts",
    [
        (replace(CONV, dtypes=("int16", "int16", "int32")), BLOCKED),
        (replace(CONV, op="softmax"), BLOCKED),
        (replace(CONV, window=(40, 40)), BLOCKED),
        (CONV, ("NCHW7c", "NCHW")),
        (CONV, ("HWNC", "NCHW")),
        (POOL, ("NCHW8c", "NCHW16c")),
    ],
)
def test_nothing_is_proposed_for_what_no_kernel_runs(workload, layouts):
    assert proposals(workload, *layouts, CPU) == []


def test_neighbours_change_one_knob():
    for config in proposals(CONV, *BLOCKED, CPU)[:2]:
        found = neighbours(CONV, config, CPU)
        assert found and all(len(set(other.knobs) - set(config.knobs)) == 1 for other in found)


def test_relayout_keeps_the_knobs_and_the_estimate_sees_the_layout():
    config = proposals(CONV, *BLOCKED, CPU)[0]
    plain = relayout(CONV, config, "NCHW", "NCHW", CPU)
    assert plain == replace(config, in_layout="NCHW", out_layout="NCHW")
    assert estimate(CONV, plain, CPU) > estimate(CONV, config, CPU)
    assert relayout(CONV, config, "NCHW7c", "NCHW", CPU) is None


@pytest.mark.parametrize(
    "change",
    [
        {"lanes": 6},
        {"pixels": 0},
        {"pixels": 10**9},
        {"pixels": "6"},
        {"pixels": 6.0},
        {"vectors": 16, "pixels": 32},
        {"gather": 1},
        {"colour": 1},
        {"neon": 0},
        {"neon": True},
    ],
)
def test_bad_knobs_are_refused(change):
    good = proposals(CONV, *BLOCKED, CPU)[0]
    bad = replace(good, knobs=tuple({**dict(good.knobs), **change}.items()))
    with pytest.raises(TunerError, match="cannot run conv2d"):
        argument_shapes(Kernel(Task(CONV), bad))


def test_constants_of_the_wrong_size_are_refused():
    config = proposals(CONV, *BLOCKED, CPU)[0]
    with pytest.raises(TunerError, match="weight"):
        pack_weight(CONV, config, np.zeros((64, 64, 1, 1), "float32"))
    with pytest.raises(TunerError, match="per output channel"):
        pack_channel(CONV, config, np.zeros(63, "float32"))


@pytest.mark.parametrize("workload", [CONV, POOL])
@pytest.mark.parametrize("cpu", [Cpu(4, 32, 2), Cpu(4, 16, 2), Cpu(16, 32, 2)])
def test_only_aarch64_gets_the_neon_form(workload, cpu):
    configs = proposals(workload, *BLOCKED, cpu)
    configs += [near for config in configs for near in neighbours(workload, config, cpu)]
    assert {dict(c.knobs).get("neon") for c in configs} == {1 if cpu == Cpu(4, 32, 2) else None}
