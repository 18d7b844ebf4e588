"""Plans for CUDA, from MADE-UP logs. No GPU runs here: numbers come from the CPU."""

import json
from collections import Counter

import numpy as np
import pytest
import tvm
from tvm import autotvm, relay

import tvm_graph_tuner_ext as gt
from tests.support import optimum
from tests.support import relay_graphs as graphs
from tests.support.checks import assert_close, assert_optimum, random_price, untuned_numbers
from tests.support.onnx_nets import conv_net
from tests.support.relay_graphs import Net, data
from tests.support.template_logs import (
    CUDA,
    convs_of,
    launch_of,
    made_up_log,
    record,
    run_on_cpu,
    stand_in_code_generator,
    write_log,
)
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_gpu_network
from tvm_graph_tuner_ext.backends.relay.backend import transforms_in
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.graph.roles import OPT_OUT_OP

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")

NCHW = "conv2d_nchw.cuda"
NHWC = "conv2d_nhwc.gpu"
HWCN = "conv2d_hwcn.cuda"
HWNC = "conv2d_HWNCnc_tensorcore.cuda"
DEPTHWISE_NHWC = "depthwise_conv2d_nhwc.cuda"
BLOCKED = "conv2d_NCHWc_int8.cuda"
TENSOR_CORES = "conv2d_nhwc_tensorcore.cuda"
WINOGRAD = "conv2d_nchw_winograd.cuda"


def one_conv(dtype="float32", batch=1, channels=16, k=1, groups=1, size=4, layout="NCHW"):
    n = Net()
    is_integer = "int" in dtype
    bounds = (-8, 8) if is_integer else (-0.3, 0.3)
    sizes = dict(N=batch, C=channels, H=size, W=size, O=channels, I=channels // groups)
    kernel_layout = "OIHW" if layout == "NCHW" else "HWOI" if groups == channels else "HWIO"
    shape = [k if axis in "HW" else sizes[axis] for axis in kernel_layout]
    conv = relay.nn.conv2d(
        relay.var("data", shape=[sizes[axis] for axis in layout], dtype=dtype),
        n.param(shape, "w", *bounds, "int8" if is_integer else dtype),
        padding=(k // 2, k // 2),
        groups=groups,
        channels=channels,
        kernel_size=(k, k),
        data_layout=layout,
        kernel_layout=kernel_layout,
        out_dtype="int32" if is_integer else dtype,
    )
    return n.finish(relay.nn.relu(conv))


def pointwise_residual():
    n = Net()
    x = n.block(data(8, 4), 8, 16, k=1)
    y = n.conv(n.block(x, 16, 32, k=1), 32, 16, k=1)
    return n.finish(relay.nn.max_pool2d(x + y, (2, 2), (2, 2)))


def with_zero_points():
    """As a quantized file has it: uint8 data, padding, and channels that fill no group of four."""
    x = relay.var("data", shape=(1, 3, 4, 4), dtype="uint8")
    weight = np.random.default_rng(0).integers(-128, 128, (6, 3, 3, 3), "int8")
    constants = map(relay.const, (weight, 5, 0, 1.0, 1.0))
    return Net().finish(relay.qnn.op.conv2d(x, *constants, (3, 3), 6, padding=(1, 1)))


def log_with(model, *names):
    """A log of those templates alone."""
    return made_up_log([x for x in gt.extract_tasks(*model, CUDA) if x.name in names])


def assert_right(plan, model, tolerance=None):
    """Priced is built, each kernel keeps a GPU's limits, and the numbers are the model's."""
    module = plan.apply(*model)
    assert Counter(transforms_in(module)) == Counter(plan.transforms)
    with stand_in_code_generator() as kernels:
        plan.build(*model)
    blocks = [[x.get(f"threadIdx.{axis}", 1) for axis in "xyz"] for x in map(launch_of, kernels)]
    assert np.prod(blocks, axis=1).max() <= 1024
    inputs, expected = untuned_numbers(*model, graphs.random_inputs(*model))
    outputs = run_on_cpu(module, inputs)
    if tolerance is None:
        assert_close(outputs, expected)
    else:
        np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "conv, names",
    [
        (dict(), [NCHW, NHWC, HWCN]),
        (dict(layout="NHWC"), [NCHW, NHWC, HWCN]),
        (dict(k=3), [NCHW, NHWC, HWCN, WINOGRAD, "conv2d_nhwc_winograd_direct.cuda"]),
        (dict(k=3, groups=16), ["depthwise_conv2d_nchw.cuda", DEPTHWISE_NHWC]),
        (dict(dtype="float16", batch=16), [NCHW, NHWC, HWCN, TENSOR_CORES]),
        (dict(dtype="int8", k=3), [BLOCKED, NHWC, HWCN]),
        (dict(dtype="int8", batch=8, channels=32), [BLOCKED, NHWC, HWCN, HWNC]),
    ],
    ids=str,
)
def test_a_conv_has_tasks_in_every_layout(conv, names):
    tasks = gt.extract_tasks(*one_conv(**conv), CUDA)
    assert sorted(task.name for task in tasks) == sorted(names)
    assert all(len(task.config_space) and task.flop for task in tasks)


def test_the_tasks_include_those_that_autotvm_extracts():
    mod, params = graphs.depthwise()
    theirs = autotvm.task.extract_from_program(mod["main"], params, CUDA)
    ours = gt.extract_tasks(mod, params, CUDA)
    assert {task.workload for task in theirs} < {task.workload for task in ours}


@pytest.mark.parametrize(
    "conv, name, layout, tolerance",
    [
        (dict(k=3), NHWC, "NHWC", None),
        (dict(k=3, layout="NHWC"), NCHW, "NCHW", None),
        (dict(k=3, channels=4), WINOGRAD, "NCHW", None),
        (dict(k=3, groups=16, layout="NHWC"), "depthwise_conv2d_nchw.cuda", "NCHW", None),
        (dict(k=3, groups=16), DEPTHWISE_NHWC, "NHWC", None),
        (dict(k=3, batch=2), HWCN, "HWCN", None),
        (dict(dtype="int8", k=3, batch=8, channels=32), HWNC, "HWNC", 0),
        (dict(groups=2), "group_conv2d_nchw.cuda", "NCHW", None),
        (dict(dtype="float16", batch=16), TENSOR_CORES, "NHWC", 4e-3),
        (dict(dtype="int8", k=3), BLOCKED, "NCHW4c", 0),
        (dict(dtype="uint8"), NHWC, "NHWC", 0),
    ],
    ids=str,
)
def test_each_kind_of_template_gives_the_numbers_of_the_model(conv, name, layout, tolerance):
    model = one_conv(**conv)
    plan = gt.tune(*model, CUDA, records=log_with(model, name))
    assert convs_of(plan) == [(name, layout)]
    assert len(plan.transforms) == (0 if layout == conv.get("layout", "NCHW") else 2)
    assert_right(plan, model, tolerance)


def test_zero_points_and_odd_channels_are_exact():
    model = with_zero_points()
    plan = gt.tune(*model, CUDA, records=log_with(model, BLOCKED))
    assert convs_of(plan) == [(BLOCKED, "NCHW4c")]
    assert_right(plan, model, 0)


def test_the_optimum_equals_brute_force():
    model = pointwise_residual()
    tasks = gt.extract_tasks(*model, CUDA)
    net, _ = read_gpu_network(*model, OPT_OUT_OP)
    layers = {i: op.workload for i, op in enumerate(net.ops) if op.node.op == "nn.conv2d"}
    plans = []
    for seed in range(6):
        log = made_up_log(tasks, seed=seed)

        def price(transform, seed=seed):
            return 10 * random_price(transform, seed)

        plans.append(gt.tune(*model, CUDA, records=log, transform_cost=price))
        logged = load_backend().read_records(log, load_toolchain().target(CUDA), layers.values())
        candidates = {i: logged[workload] for i, workload in layers.items()}
        assert_optimum(plans[-1], optimum.brute_force(net, candidates, price))
    mixed = next(plan for plan in plans if len(set(convs_of(plan))) == 2)
    assert_right(mixed, model)


def test_a_log_of_one_layout_gives_it_and_the_fastest_records():
    model = pointwise_residual()
    tasks = [task for task in gt.extract_tasks(*model, CUDA) if task.name == NCHW]
    slow = [record(task, 9e-5, task.config_space.get(0)) for task in tasks]
    plan = gt.tune(*model, CUDA, records=[*slow, *(record(task, 2e-5) for task in tasks), *slow])
    assert convs_of(plan) == [(NCHW, "NCHW")] * 3 and not plan.transforms
    assert plan.cost == pytest.approx(6e-5)


def test_a_record_over_the_limits_of_a_gpu_gives_way_to_the_next():
    model = one_conv(channels=64, size=16)
    (task,) = (task for task in gt.extract_tasks(*model, CUDA) if task.name == NCHW)
    threads = dict(tile_f=8, tile_y=16, tile_x=16)
    entity = task.config_space.get(0).to_json_dict()
    entity["entity"] = [
        (knob, kind, [-1, 1, threads[knob], 1] if knob in threads else value)
        for knob, kind, value in entity["entity"]
    ]
    too_wide = autotvm.task.ConfigEntity.from_json_dict(entity)
    log = [record(task, 1e-6, too_wide), record(task, 2e-5, task.config_space.get(0))]
    with pytest.warns(gt.TunerWarning, match="is not used, as it is over"):
        assert gt.tune(*model, CUDA, records=log).cost == pytest.approx(2e-5)


def test_records_of_another_gpu_serve_with_a_warning_and_only_where_ours_has_none():
    model = one_conv()
    nchw, nhwc, _ = gt.extract_tasks(*model, CUDA)
    other = [record(nhwc, 1e-6, target=tvm.target.Target("cuda -arch=sm_61"))]
    with pytest.warns(gt.TunerWarning, match="sm_61"):
        assert convs_of(gt.tune(*model, CUDA, records=other)) == [(NHWC, "NHWC")]
    plan = gt.tune(*model, CUDA, records=[*other, record(nchw, 1.0)])
    assert convs_of(plan) == [(NCHW, "NCHW")]


def test_a_conv_with_no_record_is_named_and_follows_its_neighbours():
    model = pointwise_residual()
    first, _, last = log_with(model, NHWC)
    with pytest.warns(gt.TunerWarning, match="no usable record for .*32"):
        plan = gt.tune(*model, CUDA, records=[first, last])
    assert convs_of(plan) == [(NHWC, "NHWC")] * 3


def test_float32_is_rounded_on_tensor_cores_only_when_asked():
    model = one_conv(batch=16)
    log = made_up_log(gt.extract_tasks(*model, CUDA), fastest="tensorcore")
    exact = gt.tune(*model, CUDA, records=log)
    assert TENSOR_CORES not in dict(convs_of(exact)) and 'precision="float16"' in str(exact.notes)
    rounded = gt.tune(*model, CUDA, records=log, precision="float16")
    assert convs_of(rounded) == [(TENSOR_CORES, "NHWC")] and "float16" in str(rounded)


def test_winograd_can_be_switched_off():
    model = one_conv(k=3, channels=4)
    log = made_up_log([x for x in gt.extract_tasks(*model, CUDA) if "nchw" in x.name], "winograd")
    assert convs_of(gt.tune(*model, CUDA, records=log)) == [(WINOGRAD, "NCHW")]
    assert convs_of(gt.tune(*model, CUDA, records=log, winograd=False)) == [(NCHW, "NCHW")]


def test_with_no_profile_a_bandwidth_is_stated_and_a_cpu_profile_is_refused():
    model = one_conv()
    log = log_with(model, NHWC)
    plan = gt.tune(*model, CUDA, records=log)
    assert "250 GB/s" in str(plan.notes)
    assert plan.transform_seconds == pytest.approx(2 * (4e-6 + 2 * 1024 / 250e9))
    of_a_cpu = gt.CostModel.load(f"{gt.__path__[0]}/cost/profiles/zen3-relay-1")
    with pytest.raises(gt.TunerError, match="is of a CPU"):
        gt.tune(*model, CUDA, records=log, transform_cost=of_a_cpu)


def test_the_command_writes_a_plan_that_opens_and_names_the_cure(run, tmp_path):
    path = tmp_path / "net.onnx"
    conv_net(path)
    model = gt.load_model(path)
    log = write_log(tmp_path / "gpu.log", log_with(model, NHWC))
    folder = tmp_path / "tuned"
    status, printed = run("tune", path, "-o", folder, "--target", CUDA, "--records", log)
    assert status == 0 and "2 from the log" in printed
    assert {file.name for file in folder.iterdir()} == {"plan.json", "report.html"}
    plan = gt.Plan.load(folder / "plan.json")
    assert_right(plan, model)
    with pytest.raises(gt.TunerError, match="USE_CUDA=ON"):
        plan.build(*model)
    with pytest.raises(gt.TunerError, match="a plan for a GPU"):
        gt.load(folder)
    for command in ("verify", folder, path), ("ops", folder), ("build", path, "--plan", folder):
        assert "a plan for a GPU" in str(run(*command)[0])


def test_an_edited_config_is_refused(tmp_path):
    model = one_conv()
    gt.tune(*model, CUDA, records=log_with(model, NCHW)).save(tmp_path / "plan.json")
    text = json.dumps(json.loads((tmp_path / "plan.json").read_text()))
    (tmp_path / "plan.json").write_text(text.replace('"tile_f"', '"tile_g"'))
    with pytest.raises(gt.TunerError, match="search space"):
        gt.Plan.load(tmp_path / "plan.json").apply(*model)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(), "extract_tasks"),
        (dict(records=[], precision="bfloat16"), "use float16"),
        (dict(records=[], tolerance=0.1), "builds no library"),
    ],
)
def test_what_a_gpu_plan_cannot_do_is_an_error(options, message):
    with pytest.raises(gt.TunerError, match=message):
        gt.tune(*one_conv(), CUDA, **options)
