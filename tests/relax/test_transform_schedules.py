import ctypes
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.support import qemu
from tests.support.cuda import kernels_on_cpu
from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relax import toolchain
from tvm_graph_tuner_ext.backends.relax.transforms import transform_func
from tvm_graph_tuner_ext.cost.gpu_features import traffic
from tvm_graph_tuner_ext.kernels.transforms.cuda_grid import grid_of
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
    Transform((16, 8, 13, 11), "NCHW4c", "HWCN", "int8"),
    Transform((3, 4, 21, 19), "HWCN", "NCHW2c"),
]
NARROW = [  # both sides of each can move 16 bytes at once
    Transform((1, 144, 12, 12), "NCHW", "NHWC", "int8"),
    Transform((2, 160, 7, 7), "NHWC", "NCHW", "int8"),
    Transform((1, 8, 56, 56), "NCHW", "NCHW4c", "int8"),
    Transform((1, 8, 56, 56), "NCHW4c", "NCHW", "int8"),
    Transform((1, 48, 14, 14), "NCHW4c", "NHWC", "int8"),
    Transform((1, 72, 10, 12), "NCHW", "NHWC", "float16"),
    Transform((1, 96, 13, 13), "NCHW16c", "NCHW32c", "float16"),
]
TRAP_MISALIGNED = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"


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


def moves_of(grid, loading):
    """For each element that a sweep moves: its block, its offset in memory, and its slot."""
    steps, width = grid.loads if loading else grid.stores
    block, index = np.indices((grid.blocks, steps * grid.threads * width))
    place = grid.place(block, index, loading)
    inside = np.logical_and.reduce(place.inside)
    offset = (place.src if loading else place.dst) + 0 * block
    slot = place.slot if grid.slots else index
    vectors = inside.reshape(-1, width)
    assert (vectors == vectors[:, :1]).all(), "a vector is partly inside"
    return block[inside], offset[inside], slot[inside]


def assert_whole_vectors(offsets, width):
    vectors = offsets.reshape(-1, width)
    assert (vectors == vectors[:, :1] // width * width + np.arange(width)).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_cuda_grid_moves_every_element_once_in_aligned_vectors(dtype):
    for transform in [*AWKWARD, *RAGGED, *NARROW, *random_transforms(200)]:
        transform = replace(transform, dtype=dtype)
        source, expected = example(transform)
        grid = grid_of(transform)
        block, src, slot = moves_of(grid, loading=True)
        stored_block, dst, stored_slot = moves_of(grid, loading=False)
        assert np.array_equal(np.sort([src, dst]), [range(transform.elements)] * 2), transform
        assert_whole_vectors(src, grid.loads.width)
        assert_whole_vectors(dst, grid.stores.width)
        assert_whole_vectors(slot, min(grid.loads.width, 4 // transform.item_size))
        assert grid.slots * transform.item_size <= 16 << 10
        tiles = np.zeros((grid.blocks, grid.slots or slot.max() + 1), source.dtype)
        tiles[block, slot] = source.flat[src]
        moved = tiles[stored_block, stored_slot]
        np.testing.assert_array_equal(moved, expected.flat[dst], str(transform))


@pytest.mark.parametrize("layouts", [("NCHW4c", "HWCN"), ("HWCN", "NCHW4c")])
def test_a_tile_of_short_rows_is_deep_enough_to_fill_its_threads(layouts):
    launch = traffic(Transform((8, 64, 56, 56), *layouts, "int8"))
    sectors = 8 * 64 * 56 * 56 / 32
    assert launch.fill > 0.9 and launch.read_sectors == launch.written_sectors == sectors


def test_cuda_source_matches_numpy_when_run_on_the_cpu(tmp_path):
    cases = [ScheduledTransform(t, schedule) for t in AWKWARD for schedule in ("default", "plain")]
    cases += map(ScheduledTransform, [*RAGGED, *NARROW])
    cases += [ScheduledTransform(Transform((1, 70, 90, 91), "NCHW", "NHWC", "float16"), "plain")]
    # The sanitizer ends the process at a vector that a GPU would refuse as misaligned.
    library = ctypes.CDLL(str(kernels_on_cpu(cases, tmp_path, *TRAP_MISALIGNED)))
    sources = [(tmp_path / f"k{index}.cu").read_text() for index in range(len(cases))]
    assert ["__shared__" in source for source in sources[:8]] == [True, False] * 4
    for source in sources[-1 - len(NARROW) : -1]:
        assert re.search(r"\(uint4\*\)\(src", source) and re.search(r"\(uint4\*\)\(dst", source)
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
