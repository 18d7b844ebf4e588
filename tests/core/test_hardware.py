import os

import pytest

from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.backends import toolchain
from tvm_graph_tuner_ext.backends.toolchain import TargetInfo, find_compiler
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


def test_no_tvm_names_the_cure(monkeypatch):
    monkeypatch.setattr(toolchain, "installed_ir", lambda: None)
    with pytest.raises(WrongTVM, match=r'not installed.*pip install "\.\[relay\]"'):
        toolchain.load_toolchain.__wrapped__()


def test_a_crashing_ffi_is_warned_of(monkeypatch):
    monkeypatch.setattr(toolchain.importlib.metadata, "version", lambda _: "0.1.15")
    with pytest.warns(TunerWarning, match="apache-tvm-ffi==0.1.14.post1"):
        toolchain._check_ffi()


def test_a_missing_cross_compiler_names_its_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    info = TargetInfo('{"mtriple": "riscv64-linux-gnu"}', "llvm", "riscv64", 4, 16, False)
    with pytest.raises(TunerError, match=r"apt install g\+\+-riscv64-linux-gnu"):
        find_compiler(info)
