import re
from itertools import islice

import pytest
import tvm
from tvm import relay

from tests.support.template_logs import CUDA, launch_of, stand_in_code_generator
from tvm_graph_tuner_ext import Transform
from tvm_graph_tuner_ext.backends.relay import toolchain
from tvm_graph_tuner_ext.core.errors import WrongTVM
from tvm_graph_tuner_ext.kernels.transforms.cuda_grid import grid_of
from tvm_graph_tuner_ext.measure.sampling import profile_kernels

T = Transform((1, 32, 6, 20), "NCHW8c", "NCHW")


@tvm.instrument.pass_instrument
class Loops:
    """The kind and extent of each loop that reaches vectorisation."""

    def __init__(self, found):
        self.found = found

    def run_before_pass(self, mod, info):
        if info.name == "tir.VectorizeLoop":
            self.found += re.findall(r"for .* in (.*):", mod.script())


@pytest.mark.parametrize("target", [None, "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"])
def test_a_transform_is_timed_under_the_schedule_of_a_built_model(target, monkeypatch):
    info = toolchain.target(target)
    built = []
    timed = []
    context = tvm.transform.PassContext
    x = relay.var("x", shape=T.src_shape)
    mod = tvm.IRModule.from_expr(relay.layout_transform(x, T.src, T.dst))
    relay.backend.te_compiler.get().clear()
    with context(opt_level=3, instruments=[Loops(built)]):
        relay.build(mod, toolchain.tvm_target(info))
    monkeypatch.setattr(
        tvm.transform,
        "PassContext",
        lambda **options: context(**options, instruments=[Loops(timed)]),
    )
    toolchain.compile_transform(T, info)
    assert timed == built and any("parallel" in loop for loop in built)


def test_a_tvm_with_no_cuda_names_the_cure():
    with pytest.raises(WrongTVM, match="USE_CUDA=ON"):
        toolchain.compile_transform(T, toolchain.target(CUDA))


@pytest.mark.parametrize(
    "transform",
    [
        T,
        Transform((1, 4, 5, 5), "NCHW", "NCHW4c", "int8"),
        Transform((1, 70, 90, 91), "NHWC", "NCHW"),
        Transform((1, 8, 5, 5), "NCHW", "NHWC", "float16"),
        Transform((1, 64, 14, 14), "NCHW", "NHWC", "float16"),
        Transform((1, 70, 90, 91), "NCHW", "NHWC", "float16"),
        Transform((8, 96, 56, 56), "NHWC", "NCHW", "float16"),
    ],
    ids=str,
)
def test_a_gpu_transform_is_timed_and_bundled_with_the_launch_of_a_built_model(transform):
    x = relay.var("x", shape=transform.src_shape, dtype=transform.dtype)
    mod = tvm.IRModule.from_expr(relay.layout_transform(x, transform.src, transform.dst))
    with stand_in_code_generator() as kernels:
        relay.build(mod, CUDA)
        toolchain.compile_transform(transform, toolchain.target(CUDA))
    grid = grid_of(transform, plain=True)
    expected = {"blockIdx.x": grid.blocks, "threadIdx.x": grid.threads}
    assert list(map(launch_of, kernels)) == [expected] * 2


def test_a_cuda_build_compiles_every_kind_of_kernel_in_a_profile():
    info = toolchain.target(CUDA)
    trials = islice(profile_kernels(info, ir="relay"), 8)
    with stand_in_code_generator() as kernels:
        toolchain.compile_trials({f"k{index}": trial for index, trial in enumerate(trials)}, info)
    assert len(kernels) == 8
