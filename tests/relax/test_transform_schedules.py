import ctypes
import math
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.support import qemu
from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relax import toolchain
from tvm_graph_tuner_ext.backends.relax.transforms import transform_func
from tvm_graph_tuner_ext.core.samples import ScheduledTransform
from tvm_graph_tuner_ext.core.transform_nest import axes_of, offsets
from tvm_graph_tuner_ext.devices.bundle import export_bundle
from tvm_graph_tuner_ext.devices.timing import example

CUDA = "cuda -arch=sm_80"
AWKWARD = [
    Transform((1, 32, 9, 9), "NCHW", "NCHW16c"),
    Transform((2, 40, 7, 11), "NHWC", "NCHW", "float16"),
    Transform((1, 3, 33, 31), "NCHW3c", "NCHW", "int8"),
    Transform((1, 16, 13, 5), "NCHW2c", "NCHW16c"),
    Transform((1, 80, 3, 7), "NCHW40c", "NHWC"),
    Transform((2, 24, 5, 3), "NCHW6c", "NCHW4c"),
    Transform((1, 5, 23, 29), "NCHW", "NCHW1c"),
    Transform((1, 1, 1, 1), "NCHW", "NHWC", "int64"),
]


def random_transforms(count):
    rng = random.Random(0)
    for _ in range(count):
        shape = rng.choice([1, 2]), rng.choice([1, 6, 12, 30, 64]), *rng.choices([1, 2, 5, 16], k=2)
        blocks = ["", "", *(f"{b}c" for b in range(1, 65) if shape[1] % b == 0)]
        orders = rng.choices(["NCHW", "NCHW", "NCHW", "NHWC", "HWCN", "CNWH"], k=2)
        yield Transform(shape, *(order + rng.choice(blocks) for order in orders))


def test_the_axes_visit_every_element_once():
    for transform in random_transforms(500):
        (source, expected), axes = example(transform), axes_of(transform)
        assert math.prod(axis.extent for axis in axes) == transform.elements
        src, dst = offsets(axes, np.indices([axis.extent for axis in axes]))
        result = np.zeros_like(expected)
        result.flat[dst] = source.flat[src]
        np.testing.assert_array_equal(result, expected, str(transform))


@pytest.mark.parametrize("transform", [*AWKWARD, *random_transforms(25)], ids=str)
def test_the_cpu_schedule_matches_numpy(transform):
    source, expected = example(transform)
    result = toolchain.tensor(np.zeros_like(expected))
    module = toolchain.compile_transform(transform, toolchain.target())
    module["transform"](toolchain.tensor(source), result)
    np.testing.assert_array_equal(result.numpy(), expected)


def test_cuda_source_matches_numpy_when_run_on_cpu_threads(tmp_path):
    cases = [ScheduledTransform(t, schedule) for t in AWKWARD for schedule in ("default", "plain")]
    sources = []
    for index, trial in enumerate(cases):
        path, _ = toolchain.write_kernel(trial, toolchain.target(CUDA), tmp_path / f"k{index}")
        sources.append(path.read_text())
    assert ["__shared__" in source for source in sources[:8]] == [True, False] * 4
    launch = r'extern "C" \1 { launch(\3, [=] { \2\4; }); }'
    text = re.sub(r"(void k\d+\(.*?\)) { (\w+)<<<(.*)>>>(.*); }", launch, "".join(sources))
    (tmp_path / "all.cc").write_text(text)
    (tmp_path / "cuda.h").touch()
    shim = Path(__file__).parents[1] / "support/cuda_on_cpu.h"
    command = [
        "g++",
        "-shared",
        "-fPIC",
        "-pthread",
        "-I.",
        "-include",
        shim,
        "all.cc",
        "-o",
        "all.so",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "all.so"))
    for index, (transform, _) in enumerate(cases):
        source, expected = example(transform)
        result = np.zeros(expected.size + 4096, expected.dtype)  # with room to see an overrun
        library[f"k{index}"](source.ctypes, result.ctypes)
        np.testing.assert_array_equal(result, np.pad(expected.ravel(), (0, 4096)), str(transform))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_cuda_bundle_compiles_and_runs_or_says_why_not(tmp_path):
    count, size = export_bundle(tmp_path, toolchain.target(CUDA), None, 200, 6, lambda *_: None)
    assert count == 6 and size < 40e6
    done = subprocess.run([tmp_path / "run"], capture_output=True, text=True)
    assert done.returncode == 0 or "GPU" in done.stderr


@qemu.needs_qemu
def test_a_model_with_a_neon_transform_runs_under_emulation(tmp_path):
    transform, info, builder = AWKWARD[0], toolchain.target(qemu.TARGET), relax.BlockBuilder()
    source, expected = example(transform)
    x = relax.Var("x", relax.TensorType(source.shape, "float32"))
    with builder.function("main", [x]):
        function = builder.add_func(transform_func(transform, info), "transform")
        y = builder.emit(relax.call_tir(function, x, relax.TensorType(expected.shape, "float32")))
        builder.emit_func_output(relax.Tuple([y, x]))
    toolchain.export(
        tvm.compile(builder.get(), toolchain.tvm_target(info)), tmp_path / "m.so", info
    )
    np.testing.assert_equal(qemu.run_relax_model(tmp_path / "m.so", [source]), [expected, source])
