import random

import numpy as np
import pytest
import tvm
from tvm import autotvm, relay
from tvm.contrib import graph_executor
from tvm.topi.testing import conv2d_nchw_python

from tests.support.records import TARGET
from tvm_graph_tuner_ext.backends.relay import tasks, template_configs, templates
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.layouts import from_layout, to_layout
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.arguments import pack_weight, signature
from tvm_graph_tuner_ext.kernels.families import config_fault
from tvm_graph_tuner_ext.kernels.space import template_proposals
from tvm_graph_tuner_ext.kernels.spec import Cpu, Kernel
from tvm_graph_tuner_ext.kernels.templates import TEMPLATES, config_of

AVX2 = tvm.target.Target(TARGET)
CPU = Cpu(lanes=8, registers=16, threads=1)
CONV = Workload("conv2d", (1, 8, 6, 6), 16, (3, 3), padding=(1, 1, 1, 1))
DENSE = Workload("dense", (2, 24), 20)
INT8 = Workload("conv2d", (1, 8, 5, 5), 16, (3, 3), dtypes=("uint8", "int8", "int32"))
CASES = {
    "conv2d_NCHWc.x86": Workload("conv2d", (2, 6, 9, 7), 16, (3, 2), (2, 1), (1, 0, 2, 1)),
    "depthwise_conv2d_NCHWc.x86": Workload("conv2d", (1, 16, 6, 6), 16, (3, 3), groups=16),
    "conv2d_NCHWc_int8.x86": INT8,
    "dense_pack.x86": DENSE,
}


def operands(w):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 8, w.shape).astype(w.dtypes[0])
    weight = rng.integers(-4, 4, w.weight_shape).astype(w.dtypes[1])
    wide = data.astype("float64"), weight.astype("float64")
    if w.op == "dense":
        return data, weight, wide[0] @ wide[1].T
    return data, weight, conv2d_nchw_python(*wide, w.strides, w.padding, w.groups)


def run_kernel(w, config):
    data, weight, expected = operands(w)
    kernel = Kernel(Task(w), config)
    module = templates.compile_kernel(kernel, AVX2)
    arguments = signature(kernel)
    data = data if w.op == "dense" else to_layout(data, config.in_layout)
    arrays = [data, pack_weight(w, config, weight), np.zeros(*arguments[-1])]
    assert [(a.shape, a.dtype.name) for a in arrays] == arguments
    arrays = [tvm.nd.array(a) for a in arrays]
    module["main"](*arrays)
    out = arrays[-1].numpy()
    return (out if w.op == "dense" else from_layout(out, config.out_layout)), expected


@pytest.mark.parametrize("kernel", CASES)
def test_default_computes_the_workload(kernel):
    config = template_configs.default(CASES[kernel], AVX2)
    assert config.kernel == kernel
    np.testing.assert_array_equal(*run_kernel(CASES[kernel], config))


def test_proposals_compute_the_workload():
    pointwise = Workload("conv2d", (1, 8, 6, 6), 16)
    dense = {c.kernel: c for c in reversed(template_proposals(DENSE, MATRIX, MATRIX, CPU))}
    best = template_proposals(pointwise, "NCHW4c", "NCHW16c", CPU)[0]
    assert best["tile_ow"][-1] * best["tile_oh"] == 6  # 12 accumulators of 16 registers
    for w, config in [(pointwise, best), (DENSE, dense["dense_nopack.x86"])]:
        np.testing.assert_array_equal(*run_kernel(w, config))


def odd_config(w, kernel, rng):
    """Any splits that pass the check, whether or not autotvm would try them."""
    sizes = [1, 2, 3, 4, 5, 6, 8, 16, 37]
    while True:
        knobs = {"tile_oh": rng.choice(sizes), "unroll_kw": rng.random() < 0.5}
        for name, parts in TEMPLATES[kernel].splits.items():
            knobs[name] = (-1, *rng.choices(sizes, k=parts - 1))
        if config := config_of(w, kernel, knobs.items()):
            return config


ODD = [*CASES.items(), ("dense_nopack.x86", DENSE)]
ODD.append(("conv2d_NCHWc.x86", Workload("conv2d", (1, 8, 5, 7), 12)))


@pytest.mark.parametrize("kernel, w", ODD)
def test_any_config_that_passes_the_check_computes_the_workload(kernel, w):
    config = odd_config(w, kernel, random.Random(0))
    assert config_fault(w, config) is None
    np.testing.assert_array_equal(*run_kernel(w, config))


@pytest.mark.parametrize("kernel, w", ODD)
def test_all_of_autotvms_search_space_passes_the_check(kernel, w):
    space = autotvm.task.create(kernel, tasks.task_of(w, kernel)[1:], AVX2).config_space
    for index in range(len(space)):
        config = config_of(w, kernel, tasks.knobs_of(space.get(index).to_json_dict()))
        assert config and config_fault(w, config) is None


def test_no_config_where_no_template_applies():
    grouped = Workload("conv2d", (1, 8, 6, 6), 16, groups=2)
    assert template_configs.default(grouped, AVX2) is None
    assert template_proposals(grouped, "NCHW4c", "NCHW8c", CPU) == []
    for layouts in [("NCHW", "NCHW8c"), ("NCHW3c", "NCHW8c"), ("NHWC8c", "NCHW8c")]:
        assert template_proposals(CONV, *layouts, CPU) == []
    assert template_configs.default(INT8, tvm.target.Target("llvm")).kernel == "conv2d_NCHWc.x86"


def test_like_convs_keep_their_own_configs_and_fuse():
    data, weight, expected = operands(CONV)
    x = relay.var("x", shape=(1, 1, 6, 6, 8))
    outs = []
    for config in template_proposals(CONV, "NCHW8c", "NCHW16c", CPU)[:2]:
        packed = relay.const(pack_weight(CONV, config, weight))
        outs.append(relay.nn.relu(templates.call(CONV, config, x, packed)))
    mod = tvm.IRModule.from_expr(relay.Tuple(outs))
    with tvm.transform.PassContext(opt_level=3):
        built = relay.build(mod, AVX2)
        vm = relay.vm.compile(mod, AVX2)
    kernels = [str(name) for name in built.function_metadata if "fused" in str(name)]
    assert len(kernels) == 2 and all("template_nn_relu" in name for name in kernels)

    executor = graph_executor.GraphModule(built["default"](tvm.cpu()))
    executor.run(x=to_layout(data, "NCHW8c"))
    from_vm = tvm.runtime.vm.VirtualMachine(vm, tvm.cpu()).run(to_layout(data, "NCHW8c"))
    for out in [executor.get_output(0), executor.get_output(1), *from_vm]:
        np.testing.assert_array_equal(from_layout(out.numpy(), "NCHW16c"), expected.clip(0))
