import os

import pytest

from tests.support import cpus
from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.backends import toolchain
from tvm_graph_tuner_ext.backends.toolchain import TargetInfo
from tvm_graph_tuner_ext.core import hardware
from tvm_graph_tuner_ext.core.compilers import find_compiler
from tvm_graph_tuner_ext.core.errors import TunerWarning, WrongTVM
from tvm_graph_tuner_ext.core.hardware import Machine, cpu_name, default_threads, resolve_threads


def test_threads_come_from_the_environment_or_the_cores(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    assert (default_threads(), resolve_threads(None), resolve_threads(5)) == (3, 3, 5)
    monkeypatch.delenv("TVM_NUM_THREADS")
    assert 1 <= default_threads() <= os.cpu_count()


@pytest.mark.parametrize("value", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_count_is_named(monkeypatch, value):
    monkeypatch.setenv("TVM_NUM_THREADS", value)
    with pytest.raises(TunerError, match=f"TVM_NUM_THREADS is '{value}'"):
        default_threads()


def test_a_cpu_is_known_by_its_family_and_model():
    name = cpu_name("cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD  EPYC\n\nmodel: 9\n")
    assert name == "AMD EPYC (family 25 model 1)"
    virtual = Machine(name, "x86_64", 2)
    assert virtual.same_design(Machine("AMD EPYC 7763 (family 25 model 1)", "x86_64", 64))
    assert not virtual.same_design(Machine("AMD EPYC (family 25 model 17)", "x86_64", 2))
    assert cpu_name("CPU implementer: 0x41\nCPU part: 0xd08") == "CPU (implementer 0x41 part 0xd08)"


A55 = "Cortex-A55"
A76 = "Cortex-A76"
V1 = "Neoverse-V1"
PARTS = {A55: "0xd05", A76: "0xd0b", V1: "0xd40"}


@pytest.mark.parametrize(
    ("files", "allowed", "name", "cores", "kilobytes"),
    [
        (cpus.PI_5, range(4), A76, range(4), (64, 512, 2048)),
        (cpus.RK3588, range(8), A76, range(4, 8), (64, 512, 3072)),
        (cpus.RK3588, (0, 1, 6), A76, (6,), (64, 512, 3072)),
        (cpus.RK3588, (2, 3), A55, (2, 3), (32, 128, 3072)),
        (cpus.without(cpus.RK3588, "cpufreq"), range(8), A55, range(8), (32, 128, 3072)),
        (cpus.GRAVITON_3, range(16), V1, range(16), (64, 1024, 32768)),
    ],
)
def test_a_machine_is_the_cores_that_run_the_model(files, allowed, name, cores, kilobytes):
    found = cpus.processor(files, allowed)
    stored = f"CPU (implementer 0x41 part {PARTS[name]})"
    assert found.machine == Machine(
        stored, "aarch64", len(cores), tuple(k << 10 for k in kilobytes)
    )
    assert found.cores == tuple(cores) and str(found.machine).startswith(name)
    assert "asimddp" in found.flags and not found.machine.assumptions


def test_this_machine_counts_and_uses_its_big_cores(monkeypatch):
    monkeypatch.setattr(hardware, "_read", lambda path: cpus.RK3588.get(path, ""))
    monkeypatch.setattr(hardware, "allowed_cores", lambda: list(range(8)))
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    assert (default_threads(), hardware.usable_cores()) == (4, 8)
    assert hardware.cores_for(1) == hardware.cores_for(4) == [4, 5, 6, 7]
    assert hardware.cores_for(5) == list(range(8))


def test_missing_cache_sizes_are_assumed_and_remarked_on():
    pi = cpus.processor(cpus.without(cpus.PI_5, "size"), range(4))
    server = cpus.processor(cpus.without(cpus.GRAVITON_3, "cache"), range(16))
    for found, megabytes in (pi, 2), (server, 32):
        assert not found.machine.caches and found.machine.last_cache == megabytes << 20
        assert (
            f"no cache sizes, so its last is taken for {megabytes} MB"
            in found.machine.assumptions[0]
        )


@pytest.mark.parametrize("allowed", [range(4), (2, 3), (9,)])
def test_an_x86_is_its_first_core_whatever_the_mask_and_frequencies(allowed):
    name = "AMD Ryzen 9 7950X3D (family 25 model 97)"
    expected = Machine(name, "x86_64", len(allowed), (32 << 10, 1 << 20, 96 << 20))
    assert cpus.processor(cpus.RYZEN, allowed, "x86_64").machine == expected


def test_an_emulator_is_not_named_after_its_host():
    assert cpus.processor(cpus.RYZEN, range(4), "aarch64").machine.name == "Emulator"


def test_no_tvm_names_the_cure(monkeypatch):
    monkeypatch.setattr(toolchain, "installed_ir", lambda: None)
    with pytest.raises(WrongTVM, match=r'not installed.*pip install "\.\[relay\]"'):
        toolchain.import_tvm.__wrapped__()


def test_a_crashing_ffi_is_warned_of(monkeypatch):
    monkeypatch.setattr(toolchain.importlib.metadata, "version", lambda _: "0.1.15")
    with pytest.warns(TunerWarning, match="apache-tvm-ffi==0.1.14.post1"):
        toolchain._check_ffi()


def test_a_missing_cross_compiler_names_its_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    info = TargetInfo('{"mtriple": "riscv64-linux-gnu"}', "llvm", "riscv64", 4, 16, False)
    with pytest.raises(TunerError, match=r"apt install g\+\+-riscv64-linux-gnu"):
        find_compiler(info)


@pytest.mark.parametrize(("files", "quota"), cpus.QUOTAS.values(), ids=cpus.QUOTAS)
def test_default_threads_are_within_the_quota(files, quota):
    assert cpus.processor(cpus.GRAVITON_3 | files, range(16)).threads == (quota or 16)


@pytest.mark.parametrize(
    ("allowed", "cores"), [(range(4), (0, 1)), ([1, 2, 3], (1, 2)), ([2], (2,))]
)
def test_default_threads_are_physical_cores(allowed, cores):
    siblings = {
        f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 2},{n % 2 + 2}"
        for n in range(4)
    }
    processor = cpus.processor(cpus.RYZEN | siblings, allowed, "x86_64")
    assert (processor.cores, processor.threads) == (cores, len(cores))
