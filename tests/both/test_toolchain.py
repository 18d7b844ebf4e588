from dataclasses import replace

import numpy as np
import pytest

import tvm_graph_tuner_ext as gt
from tests.support import cpus, qemu
from tvm_graph_tuner_ext.backends.runner import load_runtime
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.cost import shipped
from tvm_graph_tuner_ext.measure.device import Device
from tvm_graph_tuner_ext.measure.jobs import Site
from tvm_graph_tuner_ext.measure.samples import Samples
from tvm_graph_tuner_ext.measure.timing import example, time_transform

TOOLS = load_toolchain()
T = gt.Transform((1, 16, 5, 7), "NCHW", "NCHW8c")
X86 = "llvm -mtriple=x86_64-linux-gnu"


@pytest.mark.parametrize(
    ("spec", "arch", "lanes", "registers"),
    [
        (X86, "x86_64", 4, 16),
        (f"{X86} -mcpu=core-avx2", "x86_64", 8, 16),
        (f"{X86} -mattr=+avx2,+fma -num-cores 4", "x86_64", 8, 16),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}, "x86_64", 16, 32),
        (qemu.TARGET, "aarch64", 4, 32),
        ("raspberry-pi/4b-aarch64", "aarch64", 4, 32),
    ],
)
def test_every_spelling_of_a_target_is_one_target(spec, arch, lanes, registers):
    info = TOOLS.target(spec)
    assert (info.kind, info.arch, info.lanes, info.registers) == ("llvm", arch, lanes, registers)
    for spelling in info, info.text, str(info), info.options, TOOLS.tvm_target(info):
        assert TOOLS.target(spelling) == info


def test_the_text_is_the_same_under_both_tvms():
    expected = '{"kind": "llvm", "mattr": ["+neon"], "mtriple": "aarch64-linux-gnu"}'
    assert TOOLS.target(f"{qemu.TARGET} -keys=arm_cpu,cpu").text == expected


@pytest.mark.parametrize(
    ("files", "mcpu"),
    [(cpus.PI_5, "cortex-a76"), (cpus.RK3588, "cortex-a76"), (cpus.GRAVITON_3, "neoverse-v1")],
)
def test_a_board_is_targeted_by_its_big_cores(files, mcpu):
    board = cpus.processor(files, range(4 if files is cpus.PI_5 else 8))
    info = TOOLS.target(board)
    assert (info.arch, info.options["mcpu"], info.lanes) == ("aarch64", mcpu, 4)
    assert "asimddp" in info.flags and set(info.flags.split()) <= board.flags


@pytest.mark.parametrize(
    "files, arch, kept, dropped",
    [
        (cpus.APPLE_VM, "aarch64", {"i8mm", "bf16", "asimddp"}, {"sve", "sve2"}),
        (cpus.GRAVITON_3, "aarch64", {"sve"}, {"sve2"}),
        (
            {path: text.replace(" bmi2", " bmi2 avx512_vnni") for path, text in cpus.RYZEN.items()},
            "x86_64",
            {"avx2"},
            {"avx512f", "avx512_vnni"},
        ),
    ],
    ids=["sve2 alone", "sve", "vnni alone"],
)
def test_a_machine_runs_its_own_target_whatever_it_lists(files, arch, kept, dropped, monkeypatch):
    processor = cpus.processor(files, range(4), arch)
    monkeypatch.setattr("tvm_graph_tuner_ext.core.targets.this_processor", lambda: processor)
    monkeypatch.setattr("tvm_graph_tuner_ext.core.targets.this_machine", lambda: processor.machine)
    monkeypatch.setattr("tvm.target.codegen.llvm_get_system_cpu", lambda: "generic")
    monkeypatch.setattr("tvm.target.codegen.llvm_get_system_triple", lambda: f"{arch}-linux-gnu")
    info = TOOLS.target()
    assert info.native and set(info.flags.split()) & (kept | dropped) == kept


def test_only_code_that_runs_here_is_native():
    assert TOOLS.target(None).native and TOOLS.target("llvm").native
    assert not TOOLS.target(f"{X86} -mattr=+xop,+avx512f").native  # no CPU has both
    with pytest.raises(gt.TunerError, match="cannot run code.*--export"):
        gt.measure_transforms([T], f"{X86} -mattr=+xop,+avx512f")


@pytest.mark.parametrize(
    "spec", ["", "opencl", "llvm -bogus=1", "llvm -mtriple=pdp11", "{", 3, "cuda -arch=x", {}]
)
def test_a_bad_target_is_one_line(spec):
    with pytest.raises(gt.TunerError) as error:
        TOOLS.target(spec)
    assert "\n" not in str(error.value)


def test_an_unknown_cpu_offers_the_nearest():
    with pytest.raises(gt.TunerError, match="did you mean 'skylake-avx512'"):
        TOOLS.target(f"{X86} -mcpu=skylake-avx51")


def test_an_exported_transform_loads_and_runs(tmp_path):
    info = TOOLS.target()
    TOOLS.export(TOOLS.compile_transform(T, info), tmp_path / "t.so", info)
    source, expected = example(T)
    result = TOOLS.tensor(np.zeros_like(expected))
    load_runtime().load_module(str(tmp_path / "t.so"))["transform"](TOOLS.tensor(source), result)
    np.testing.assert_array_equal(result.numpy(), expected)


def test_a_wrong_kernel_is_not_timed():
    info = TOOLS.target()
    square = gt.Transform((1, 4, 4, 4), "NCHW", "NHWC")
    wrong = TOOLS.compile_transform(replace(square, dst="NWHC"), info)
    with pytest.raises(gt.TunerError, match="numpy's result"):
        time_transform(Site(info), wrong, "transform", square, 1, check=True)


def test_measurements_are_stored_and_reused(monkeypatch):
    asked = [T, replace(T, dst=T.src), replace(T, dtype="int8")]
    first = gt.measure_transforms(asked, threads=1)
    assert [seconds > 0 for seconds in first] == [True, False, True]
    monkeypatch.delattr(Device, "time_transforms")
    assert gt.measure_transforms(asked, threads=1) == first


def test_shipped_profiles_are_of_the_present_schedule():
    setups = [Samples.load(path).setup for path in shipped.FOLDER.iterdir()]
    versions = {setup.schedule_version for setup in setups if setup.ir == TOOLS.name}
    assert versions == {TOOLS.transform_version}
