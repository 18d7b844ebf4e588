"""The C runtime alone, under the sanitizers."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.cpus import QUOTAS
from tvm_graph_tuner_ext.codegen.linking import C_OPTIONS, RUNTIME_FOLDER
from tvm_graph_tuner_ext.core import targets

SOURCE = Path(__file__).parents[1] / "support/runtime_test.c"
STRICT = *C_OPTIONS, "-Wall", "-Wextra", "-Werror"


def compiled(folder, *options):
    command = ["gcc", *STRICT, "-DTVM_FFI", "-g", *options, SOURCE, "-o", folder / "test"]
    subprocess.run([*command, "-pthread"], check=True)
    return folder / "test"


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_many_callers_and_wrong_calls(sanitizer, tmp_path):
    program = compiled(tmp_path, f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
    # Older sanitizers crash where the kernel places memory at random.
    command = ["setarch", platform.machine(), "-R", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


def test_it_compiles_for_relay_with_no_warning():
    subprocess.run(["gcc", *STRICT, "-fsyntax-only", RUNTIME_FOLDER / "runtime.c"], check=True)


def test_it_can_test_for_every_instruction_set_that_a_library_lists():
    source = (RUNTIME_FOLDER / "instructions.c").read_text()
    assert [flag for flag in targets._FLAGS.values() if f'{{"{flag}",' not in source] == []


def test_cores_are_counted_within_the_quota(tmp_path):
    program = compiled(tmp_path, '-DFILE_ROOT="."')
    for name, (files, quota) in QUOTAS.items():
        for path, text in files.items():
            (file := tmp_path / name / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")
        cores = subprocess.check_output([program, "cores"], cwd=tmp_path / name)
        assert int(cores) == min(quota or 4096, len(os.sched_getaffinity(0))), name


def test_big_cores_are_those_faster_than_the_slowest(tmp_path):
    program = compiled(tmp_path, '-DFILE_ROOT="."')
    little, *big = allowed = sorted(os.sched_getaffinity(0))
    assert subprocess.check_output([program, "big"], cwd=tmp_path) == b"0\n"
    for core in allowed:
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{core}/cpufreq").mkdir(parents=True)
        (folder / "cpuinfo_max_freq").write_text("1800000\n" if core == little else "2400000\n")
    assert int(subprocess.check_output([program, "big"], cwd=tmp_path)) == len(big)
