import ctypes
import math
import random

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.support import qemu
from tests.support.cuda import kernels_on_cpu
from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relax import toolchain
from tvm_graph_tuner_ext.backends.relax.transforms import transform_func
from tvm_graph_tuner_ext.kernels.transforms.cuda_grid import THREADS, grid_of
from tvm_graph_tuner_ext.kernels.transforms.nest import axes_of, offsets
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.timing import example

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
RAGGED = [  # several blocks, the last of which overhang
    Transform((2, 75, 9, 15), "NCHW", "NHWC"),
    Transform((1, 150, 7, 11), "NCHW3c", "NHWC", "float16"),
    Transform((3, 48, 5, 7), "NCHW8c", "NCHW24c"),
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
        source, expected = example(transform)
        axes = axes_of(transform)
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


def test_a_cuda_grid_moves_every_element_once():
    for transform in [*AWKWARD, *random_transforms(300)]:
        source, expected = example(transform)
        grid = grid_of(transform)
        block, index = np.indices((grid.blocks, grid.steps * THREADS))
        loads, stores = (grid.place(block, index, loading) for loading in (True, False))
        loaded, stored = (np.logical_and.reduce(p.inside) for p in (loads, stores))
        src = (loads.src + 0 * block)[loaded]
        dst = (stores.dst + 0 * block)[stored]
        assert np.array_equal(np.sort([src, dst]), [range(transform.elements)] * 2), transform
        values = source.flat[src]
        if grid.slots:
            tiles = np.zeros((grid.blocks, grid.slots), source.dtype)
            filled = loads.slot[0][loads.inside[0][0]]
            assert len(set(filled)) == len(filled) and filled.max() < grid.slots <= 4096
            tiles[block[loaded], loads.slot[loaded]] = values
            values = tiles[block[stored], stores.slot[stored]]
        np.testing.assert_array_equal(values, expected.flat[dst], str(transform))


def test_cuda_source_matches_numpy_when_run_on_the_cpu(tmp_path):
    cases = [ScheduledTransform(t, schedule) for t in AWKWARD for schedule in ("default", "plain")]
    cases += map(ScheduledTransform, RAGGED)
    library = ctypes.CDLL(str(kernels_on_cpu(cases, tmp_path)))
    tiled = ["__shared__" in (tmp_path / f"k{index}.cu").read_text() for index in range(8)]
    assert tiled == [True, False] * 4
    for index, (transform, _) in enumerate(cases):
        source, expected = example(transform)
        result = np.zeros(expected.size + 4096, expected.dtype)  # with room to see an overrun
        library[f"k{index}"](source.ctypes, result.ctypes)
        np.testing.assert_array_equal(result, np.pad(expected.ravel(), (0, 4096)), str(transform))


@qemu.needs_qemu
def test_a_model_with_a_neon_transform_runs_under_emulation(tmp_path):
    transform = AWKWARD[0]
    info = toolchain.target(qemu.TARGET)
    builder = relax.BlockBuilder()
    source, expected = example(transform)
    x = relax.Var("x", relax.TensorType(source.shape, "float32"))
    with builder.function("main", [x]):
        function = builder.add_func(transform_func(transform, info), "transform")
        y = builder.emit(relax.call_tir(function, x, relax.TensorType(expected.shape, "float32")))
        builder.emit_func_output(relax.Tuple([y, x]))
    toolchain.export(
        tvm.compile(builder.get(), toolchain.tvm_target(info)), tmp_path / "m.so", info
    )
    np.testing.assert_equal(qemu.run_model(tmp_path / "m.so", [source]), [expected, source])
