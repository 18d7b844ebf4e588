"""Serving on TVM's executor: a model that a Program cannot express, and a folder of plan 2."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tvm

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.served import THREADS, edit_plan, python
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.thread_pool import run_on
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.runtime import model as loader

ORDERED = """
ordered (float[2] z, float[2] p0, float[2] a) => (float[2] y) <float[2] w = {10, 20}> {
    d = Sub(z, a)
    m = Mul(d, w)
    y = Div(m, p0)
}"""
ARRAYS = {"a": np.float32([1, 2]), "p0": np.float32([2, 4]), "z": np.float32([5, 5])}


@pytest.fixture(scope="module")
def open_sizes(tmp_path_factory):
    """From a module with one of TVM's own ops whose result's size depends on the data."""
    if IR == "relay":
        from tvm import relay

        x = relay.var("x", shape=(3,))
        module = relay.Function([x], relay.transpose(relay.argwhere(x)))
    else:
        from tvm import relax

        x = relax.Var("x", relax.TensorType((3,), "float32"))
        builder = relax.BlockBuilder()
        with builder.function("main", [x]):
            builder.emit_func_output(builder.emit(relax.op.nonzero(x)))
        module = builder.get()
    folder = tmp_path_factory.mktemp("open")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        gt.tune(module, budget=0, threads=THREADS, output=folder)
    return folder


@pytest.fixture(scope="module")
def built_by_tvm(tmp_path_factory):
    """As a folder of plan 2 is: its library is TVM's export, with no description."""
    folder = tmp_path_factory.mktemp("older")
    module = gt.load_model(onnx_nets.saved(folder, ORDERED))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        plan = gt.tune(*module, budget=0, threads=THREADS)
    info = plan.target_here()
    load_backend().export(plan.build(*module, check=False), folder / "model.so", info)
    plan = replace(plan, instructions=(info.arch, *info.flags.split()))
    plan.save(folder / "plan.json")
    return folder


@pytest.fixture
def older(built_by_tvm, tmp_path):
    return shutil.copytree(built_by_tvm, tmp_path / "copy")


def test_a_model_with_open_sizes_says_that_it_needs_tvm(open_sizes):
    model = gt.load(open_sizes)
    assert model(x=np.float32([1, 0, 2]))["output_0"].tolist() == [[0, 2]]
    assert any("needs TVM" in note for note in model.plan.notes)
    assert not (open_sizes / "model.py").exists()
    with pytest.raises(loader.ModelError, match="runs on TVM's executor"):
        loader.load(open_sizes)


def test_inputs_are_bound_by_name_whatever_their_order_in_the_plan(older):
    edit_plan(older, outputs=None)
    assert gt.load(older)(ARRAYS)["output_0"].tolist() == [20, 15]
    edit_plan(older, inputs={name: [[2], "float32"] for name in ("a", "p0", "other")})
    with pytest.raises(gt.TunerError, match="not the model of its plan.json"):
        gt.load(older)


SERVER = """
import gc, os, sys
import numpy as np
import tvm_graph_tuner_ext as gt

def use(folder):
    model = gt.load(folder)
    outputs = model({name: np.ones(*type_) for name, type_ in model.inputs.items()})
    return sum(x.sum() for x in outputs.values())

print(use(sys.argv[1]), use(sys.argv[1]))
gc.collect()
maps = open("/proc/self/maps").read()
print("model.so" in maps, "LLVM" in maps or "libtvm_compiler" in maps, flush=True)
if not os.fork():
    os._exit(int(use(sys.argv[1]) != 0))
print(os.wait()[1], use(sys.argv[2]))
"""


def test_tvms_runtime_alone_serves_frees_and_forks(older, open_sizes):
    lines = python(SERVER, older, older, TVM_USE_RUNTIME_LIB="1").splitlines()
    assert lines[-3:] == ["0.0 0.0", "False False", "0 0.0"]
    assert python(SERVER, older, open_sizes).split()[-1] == "3"  # an op that TVM wrote in Python


def test_a_callers_pool_takes_each_thread_count():
    count = tvm.get_global_func("runtime.NumThreads")

    def counts(wanted):
        cores = os.sched_getaffinity(0)
        found = [run_on(threads, count) for threads in wanted]
        return found if os.sched_getaffinity(0) == cores else "the caller was moved"

    for wanted in [THREADS, 1, THREADS], [1, THREADS, 1, THREADS]:
        with ThreadPoolExecutor(1) as caller:
            assert caller.submit(counts, wanted).result() == wanted


FOREIGN = {
    "x86_64": ["llvm -mtriple=aarch64-linux-gnu", "llvm -mcpu=bdver2"],  # it has XOP and FMA4
    "aarch64": ["llvm -mtriple=x86_64-linux-gnu"],
}[this_machine().arch]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ir": {"relay": "relax", "relax": "relay"}[IR]}, "but this TVM has"),
        ({"tvm_version": "0.1.0"}, "built by TVM 0.1.0"),
        *(({"target": target}, "instructions that this CPU") for target in FOREIGN),
        ({"outputs": ["one", "two"]}, "1 outputs and plan.json 2"),
    ],
)
def test_a_plan_for_something_else_is_refused(older, fields, message):
    edit_plan(older, **fields)
    with pytest.raises(gt.TunerError, match=message):
        gt.load(older)(ARRAYS)


def test_a_library_that_is_not_whole_is_refused(older):
    whole = (older / "model.so").read_bytes()
    for content, message in [
        (whole[: len(whole) // 2], "not a whole library"),
        (whole[:20], "not a whole library"),
        (b"text" * 100, "TVM cannot load"),
    ]:
        (older / "model.so").write_bytes(content)
        with pytest.raises(gt.TunerError, match=message):
            gt.load(older)
