"""model.so from C with no TVM, here and under qemu, and as a TVM module from C++."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import qemu
from tests.support.checks import assert_close
from tests.support.served import BRANCH, MIXED, OPEN, ROOT, expected, inputs, open_inputs, tuned
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.runtime.model import Library

STRICT = "-Wall", "-Wextra", "-Werror"
ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"


def run_example(folder, arrays, compiler="cc", launcher=()):
    """The outputs of tutorials/run_model.c, or what it stopped with."""
    source = ROOT / "tutorials/run_model.c"
    subprocess.run([compiler, *STRICT, source, "-o", "run", "-I.", "-ldl"], cwd=folder, check=True)
    command = [*launcher, "./run", "./model.so"]
    for name, array in reversed(arrays.items()):
        array.tofile(folder / f"{name}.bin")
        command += [name, f"{name}.bin", ",".join(map(str, array.shape))]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode:
        assert done.returncode == 1
        return done.stderr
    return [
        np.fromfile(folder / file, dtype).reshape(list(map(int, shape)))
        for file, dtype, *shape in map(str.split, done.stdout.splitlines())
    ]


def test_it_needs_only_libc_and_libm(mixed):
    with open(mixed / "model.so", "rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        needed = {tag.needed.split(".")[0] for tag in tags}
    assert {"libc"} <= needed <= {"libc", "libm", "libpthread"}  # older glibcs keep that apart


def test_the_example_runs_and_reports_errors(mixed, tmp_path):
    folder = shutil.copytree(mixed, tmp_path / "copy")
    assert_close(run_example(folder, inputs()), expected(folder, inputs()))
    outside = inputs() | {"ids": np.full((2, 3), 7)}
    assert "input 'ids' holds the index 7" in run_example(folder, outside)
    with open(folder / "model.so", "r+b") as file:
        file.seek(Library(folder / "model.so").description["weights"][0])
        file.write(bytes(512))
    assert "the library is damaged" in run_example(folder, inputs())


def test_the_example_takes_open_sizes(opened, tmp_path):
    folder = shutil.copytree(opened, tmp_path / "copy")
    for arrays in open_inputs(), open_inputs(batch=1, tokens=0, rows=3):
        assert_close(run_example(folder, arrays), expected(folder, arrays))
    assert "cannot take height = 2" in run_example(folder, open_inputs(height=2))


@qemu.needs_qemu
def test_open_sizes_on_arm(tmp_path):
    folder = tuned(tmp_path, OPEN, qemu.TARGET)
    for arrays in open_inputs(), open_inputs(batch=3, tokens=37, height=19, width=32):
        outputs = run_example(folder, arrays, qemu.COMPILER.replace("g++", "gcc"), ARM)
        assert_close(outputs, expected(folder, arrays))


@qemu.needs_qemu
def test_the_example_runs_on_arm_and_refuses_an_older_core(tmp_path):
    folder = tuned(tmp_path, MIXED, f"{qemu.TARGET},+dotprod")
    compiler = qemu.COMPILER.replace("g++", "gcc")
    outputs = run_example(folder, inputs(), compiler, ARM)
    assert_close(outputs, expected(folder, inputs()))
    refusal = run_example(folder, inputs(), compiler, (*ARM, "-cpu", "cortex-a53"))
    assert "instructions that this CPU lacks (asimddp)" in refusal


def test_a_library_for_another_cpu_is_refused_from_c_and_python(tmp_path):
    if this_machine().arch == "x86_64":
        target = "llvm -mcpu=bdver2"  # it has XOP and FMA4
    else:
        target = "llvm -mtriple=aarch64-linux-gnu -mattr=+sve2,+i8mm,+bf16"
    folder = tuned(tmp_path, BRANCH, target)
    if gt.Plan.load(folder / "plan.json").target_here().native:
        pytest.skip(f"this CPU has all the instructions of {target}")
    arrays = {"flag": np.array(True), "x": np.ones(4, "float32")}
    assert "instructions that this CPU lacks" in run_example(folder, arrays)
    with pytest.raises(gt.TunerError, match="instructions that this CPU lacks"):
        gt.load(folder)


TWO_MODELS = """
#include <dlfcn.h>
#include <stdio.h>
#include "model.h"

int main(int, char **argv) {  // as C++, linked with one model, and opening another
  auto other = (const model_api *)dlsym(dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL), "model_functions");
  const model_api *apis[] = {&model_functions, other};
  for (const model_api *api : apis) {
    printf("%s %d\\n", api->describe()->inputs[0].name, api->threads(api->create(3)));
  }
}
"""


def test_two_models_in_one_process(mixed, branch, tmp_path):
    (tmp_path / "two.cc").write_text(TWO_MODELS)
    command = ["g++", *STRICT, "two.cc", f"-I{mixed}", mixed / "model.so", "-ldl"]
    subprocess.run(command, cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./a.out", branch / "model.so"], cwd=tmp_path, text=True)
    assert printed == "image 3\nflag 3\n"


def test_a_cpp_program_on_tvms_runtime_compiles_as_documented_and_runs(mixed, branch, tmp_path):
    page = (ROOT / "docs/serving.md").read_text()
    (commands,) = re.findall(rf"`{IR}` extra:\n\n```sh\n(.*?)```", page, re.DOTALL)
    shutil.copy(ROOT / "tests/support/tvm_program.cc", tmp_path / "program.cc")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = dict(cwd=tmp_path, env={**os.environ, "PATH": path}, text=True, check=True)
    subprocess.run(["sh", "-ec", commands], **options)
    flags = {"flag": np.array(False), "x": np.arange(4, dtype="float32")}
    for folder, arrays in (mixed, inputs()), (branch, flags):
        command = ["./program", folder / "model.so"]
        outputs = []
        for name, array in arrays.items():
            array.tofile(tmp_path / name)
            command += [name, str(array.dtype), ",".join(map(str, array.shape)), name]
        for line in subprocess.run(command, stdout=subprocess.PIPE, **options).stdout.splitlines():
            file, dtype, shape = line.split()
            outputs.append(np.fromfile(tmp_path / file, dtype).reshape(json.loads(f"[{shape}]")))
        assert_close(outputs, expected(folder, arrays))
