"""DPTuner and PBQPTuner, used as scripts use the stock classes."""

import logging
import math

import pytest
import tvm
from tvm import autotvm, relay, te
from tvm.autotvm.measure import MeasureInput, MeasureResult
from tvm.autotvm.task import ConfigEntity

from tests.support.records import CONV2D, TARGET, rate_record
from tests.support.relay_graphs import GRAPHS, Net, data
from tests.support.stock_tuning import QUIET, make, records_for, transforms_with, tuned
from tvm_graph_tuner_ext import DPTuner, PBQPTuner, TunerError, TunerWarning

SHAPES = {"data": (1, 3, 8, 8)}
both = pytest.mark.parametrize("tuner_class", [DPTuner, PBQPTuner])


def untyped_block():
    """Nothing has a shape until the tuner gives the input one."""
    x = relay.var("data")
    a = relay.nn.conv2d(x, relay.var("w0"), channels=16, kernel_size=(3, 3), padding=(1, 1))
    b = relay.nn.conv2d(a, relay.var("w1"), channels=32, kernel_size=(1, 1))
    out = b + relay.nn.conv2d(b, relay.var("w2"), channels=32, kernel_size=(3, 3), padding=(1, 1))
    return relay.Function(relay.analysis.free_vars(out), out)


def hand_made(cin, cout, k, ic, oc, seconds):
    tensors = te.placeholder((1, cin, 8, 8)), te.placeholder((cout, cin, k, k))
    args = (*tensors, (1, 1), (k // 2,) * 4, (1, 1), "NCHW", "NCHW", "float32")
    task = autotvm.task.create("conv2d_NCHWc.x86", args, "llvm")
    entity = [["tile_ic", "sp", [cin // ic, ic]], ["tile_oc", "sp", [cout // oc, oc]]]
    entity += [
        ["tile_ow", "sp", [4, 2]],
        ["tile_oh", "ot", 1] if k == 1 else ["unroll_kw", "ot", True],
    ]
    config = ConfigEntity.from_json_dict({"index": -1, "code_hash": None, "entity": entity})
    return MeasureInput("llvm", task, config), MeasureResult((seconds,), 0, -1, -1)


def layout_rate(seconds):
    args = [te.placeholder((1, 64, 16, 16, 8)), "NCHW8c", "NCHW16c"]
    task = autotvm.task.create("layout_transform", args, "llvm")
    return [(MeasureInput("llvm", task, None), MeasureResult((seconds,), 0, -1, -1))]


@pytest.fixture(scope="module")
def records():
    rows = [(3, 16, 3, 1, 4, 0.04), (16, 32, 1, 8, 32, 0.012), (32, 32, 3, 4, 8, 0.03)]
    rows += [(3, 16, 3, 3, 8, 0.02), (16, 32, 1, 4, 16, 0.02), (32, 32, 3, 32, 32, 0.045)]
    return [hand_made(*row) for row in rows]


@both
@pytest.mark.parametrize("seconds, picks", [(2e-5, [3, 1, 2]), (2.0, [3, 1, 5])])
def test_hand_made_records_come_back_themselves(tuner_class, records, seconds, picks, tmp_path):
    log = tmp_path / "tuner.log"
    tuner = tuner_class(untyped_block(), SHAPES, iter(records), [CONV2D], "llvm", log_file=str(log))
    tuner.benchmark_layout_transform(layout_records=layout_rate(seconds), infer_layout=True)
    tuner.run()
    assert tuner.get_optimal_records() == [records[i] for i in picks]
    assert "optimal" in log.read_text()
    assert not logging.getLogger("graph_tuner_logger").handlers


def test_inferred_times_are_the_stock_formula(records):
    tuner = DPTuner(untyped_block(), SHAPES, records, [CONV2D], "llvm", **QUIET)
    given = layout_rate(1.91e-5) + [(i._replace(target="llvm"), r) for i, r in rate_record()]
    tuner.benchmark_layout_transform(layout_records=given, infer_layout=True)
    found = dict(tuner.layout_transform_perf_records)
    assert [found.pop(record[0].task.workload) for record in given] == given
    assert ("layout_transform", ("TENSOR", (1, 4, 8, 8, 4), "float32"), "NCHW4c", "NCHW8c") in found
    rate = (given[0][1].costs[0] + given[1][1].costs[0]) / (64 * 16 * 16 * 8 + 1024)
    for (_, (_, shape, _), _, _), (_, result) in found.items():
        assert result.costs == (math.prod(shape) * rate,)


def test_a_log_on_disk_and_max_sch_num(records, tmp_path):
    kernels = tmp_path / "kernels.log"
    best = tmp_path / "best.log"
    kernels.write_text("".join(autotvm.record.encode(*record) + "\n" for record in records))
    mod = tvm.IRModule.from_expr(untyped_block())
    before = mod.astext()
    tuner = DPTuner(mod, SHAPES, str(kernels), [CONV2D], "llvm", max_sch_num=1, **QUIET)
    tuner.benchmark_layout_transform(layout_records=layout_rate(2.0), infer_layout=True)
    tuner.run(max_num_states=1000)
    tuner.write_opt_sch2record_file(best)
    for loaded in (tuner.get_optimal_records(), autotvm.record.load_from_file(best)):
        texts = [(str(given.config), result) for given, result in loaded]
        assert texts == [(str(records[i][0].config), records[i][1]) for i in (3, 1, 2)]
    assert mod.astext() == before


def test_mistakes_are_one_line_runtime_errors(tmp_path):
    mod, params = GRAPHS["diamond"]()
    shapes = {"data": (1, 8, 8, 8)}
    records = records_for(mod)
    tuner = make(mod, params, records)
    (tmp_path / "empty").touch()
    caller = GRAPHS["global_call"]()[0]["main"]
    price = tuner.benchmark_layout_transform
    mistakes = {
        "call run": tuner.write_opt_sch2record_file,
        "infer_layout=True needs": lambda: price(infer_layout=True),
        "at least one": lambda: price(layout_records=tmp_path / "empty", infer_layout=True),
        "device_key": lambda: price(use_rpc=True),
        "budget is -1": lambda: price(budget=-1),
        "Too many states": lambda: tuner.run(max_num_states=3),
        "none of the target_ops": lambda: make(mod, params, records, ops=["nn.dense"]),
        "did you mean 'data'": lambda: DPTuner(mod, {"date": (1,)}, [], [CONV2D], TARGET, **QUIET),
        "pass a Function": lambda: DPTuner(mod["main"].body, shapes, [], [CONV2D], TARGET, **QUIET),
        "pass the IRModule": lambda: DPTuner(caller, shapes, [], [CONV2D], TARGET, **QUIET),
        "positive whole": lambda: DPTuner(mod, {"data": (-1, 8)}, [], [CONV2D], TARGET, **QUIET),
        "call tune": lambda: DPTuner(mod, shapes, [], [CONV2D], "llvm -keys=hexagon", **QUIET),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(RuntimeError, match=message) as caught:
            mistake()
        assert isinstance(caught.value, TunerError) and "\n" not in str(caught.value)


def test_running_without_a_benchmark_predicts():
    tuner = make(*GRAPHS["single"]())
    with pytest.warns(TunerWarning, match="predicted"):
        tuner.run()
    assert {conversion.source for conversion in tuner.plan.conversions} == {"predicted"}


# ---- Opt-out operators


def custom_op():
    """An element-wise op that neither the role table nor AlterOpLayout knows."""
    name = "tests.stock_double"
    if name not in tvm.ir.Op.list_op_names():
        relay.op.op.register(name)
        relay.op.get(name).set_num_inputs(1)
        relay.op.get(name).add_type_rel("Identity")
        relay.op.register_pattern(name, relay.op.OpPattern.ELEMWISE)
    return relay.op.get(name)


def around(op):
    n = Net()
    return n.finish(n.conv(op(n.conv(data(8), 8, 16)), 16, 8))


def layouts(tuner):
    return {layout for t in tuner.plan.transforms for layout in (t.src, t.dst)}


@both
def test_a_listed_layout_transform_is_looked_through(tuner_class):
    mod, params = GRAPHS["data_transform"]()
    records = records_for(mod)
    listed = tuned(mod, params, records, tuner_class)
    diamond = tuned(*GRAPHS["diamond"](), records, tuner_class)
    assert listed.get_optimal_records() == diamond.get_optimal_records()
    assert listed.plan.transforms == diamond.plan.transforms
    assert "NHWC" in {t.dst for t in transforms_with(listed.get_optimal_records(), mod)}
    assert "NHWC" in layouts(tuned(mod, params, records, tuner_class, opt_out_ops=[]))


@both
def test_a_listed_custom_op_carries_the_layout(tuner_class):
    mod, params = around(lambda x: relay.Call(custom_op(), [x]))
    records = records_for(mod)
    listed = tuned(mod, params, records, tuner_class, opt_out_ops=[custom_op()])
    unlisted = tuned(mod, params, records, tuner_class)
    assert listed.plan.transforms == tuned(*around(relay.nn.relu), records).plan.transforms
    assert listed.plan.layers[1].layout == listed.plan.layers[0].layout != "NCHW"
    assert unlisted.plan.layers[1].layout == "NCHW" and len(unlisted.plan.transforms) == 4


@both
def test_bad_opt_out_ops_are_named(tuner_class):
    mod, params = around(relay.nn.lrn)
    with pytest.raises(TunerError, match="nn.lrn cannot carry"):
        make(mod, params, [], tuner_class, opt_out_ops=["nn.lrn"])
    with pytest.raises(TunerError, match="did you mean 'layout_transform'"):
        make(mod, params, [], tuner_class, opt_out_ops=["layout_transfrom"])
