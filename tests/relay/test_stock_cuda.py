"""The drop-in tuners on CUDA, from MADE-UP logs. Builds stop short of the code generator."""

import pytest
import tvm
from tvm import autotvm, relay

import tvm_graph_tuner_ext as gt
from tests.relay.test_gpu_plans import NCHW, NHWC, WINOGRAD, one_conv, pointwise_residual
from tests.support.relay_graphs import Net, data
from tests.support.stock_tuning import make
from tests.support.template_logs import (
    CUDA,
    convs_of,
    made_up_log,
    stand_in_code_generator,
    write_log,
)
from tvm_graph_tuner_ext.backends.relay.context import offline

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")


def with_head():
    n = Net()
    x = n.block(n.block(data(4, 4), 4, 8, k=1), 8, 8, groups=8)
    x = relay.nn.batch_flatten(relay.nn.global_avg_pool2d(x))
    return n.finish(relay.nn.dense(x, n.weight(4, 8)))


def solved(model, log, tuner=gt.DPTuner):
    tuner = make(*model, log, tuner, target=CUDA)
    tuner.benchmark_layout_transform()
    tuner.run()
    return tuner


def launched(model, context):
    """The code of each conv's kernels, as TVM's own build makes it under the context."""
    relay.backend.te_compiler.get().clear()
    passes = tvm.transform.PassContext(opt_level=3)
    with offline(), context, passes, stand_in_code_generator() as kernels:
        relay.build(model[0].clone(), CUDA, params=model[1])
    return sorted(kernel.script() for kernel in kernels if "conv2d" in kernel.script())


@pytest.mark.parametrize(
    "model, fastest",
    [
        (with_head(), NCHW),
        (one_conv(k=3, channels=4), WINOGRAD),
        (one_conv(layout="NHWC"), NHWC),
        (one_conv("int8"), "int8"),
    ],
    ids=["depthwise and dense", "winograd", "nhwc", "int8"],
)
def test_the_log_builds_the_module_as_written_by_its_fastest_records(model, fastest, tmp_path):
    tasks = autotvm.task.extract_from_program(
        model[0], model[1], CUDA, ops=[relay.op.get("nn.conv2d")]
    )
    log = made_up_log(tasks, fastest)
    tuner = solved(model, iter(log))
    assert fastest in convs_of(tuner.plan)[0][0]
    tuner.write_opt_sch2record_file(tmp_path / "best.log")
    expected = launched(model, autotvm.apply_history_best(str(write_log(tmp_path / "log", log))))
    assert launched(model, autotvm.apply_graph_best(str(tmp_path / "best.log"))) == expected
    assert launched(model, autotvm.apply_history_best(str(tmp_path / "best.log"))) == expected


@pytest.mark.parametrize("tuner", [gt.DPTuner, gt.PBQPTuner])
def test_the_gain_of_tune_is_told(tuner):
    model = pointwise_residual()
    log = made_up_log(gt.extract_tasks(*model, CUDA), fastest="nhwc")
    written = solved(model, log, tuner).plan
    assert convs_of(written) == [(NCHW, "NCHW")] * 3 and not written.transforms
    gain = 1 - gt.tune(*model, CUDA, records=log).cost / written.cost
    assert gain > 0.9 and f"would gain {gain:.1%}" in str(written.notes)
    assert "250 GB/s" in str(written.notes)
    one_layout = [pair for pair in log if pair[0].task.name == NCHW]
    assert "would gain nothing" in str(solved(model, one_layout, tuner).plan.notes)
