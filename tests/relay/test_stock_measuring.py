"""Where benchmark_layout_transform gets its times."""

import socket

import pytest
from tvm import autotvm
from tvm.autotvm.measure import MeasureResult
from tvm.autotvm.measure.measure import Runner
from tvm.rpc import Server
from tvm.rpc.tracker import Tracker

from tests.support.records import CONV2D
from tests.support.relay_graphs import GRAPHS, input_shapes
from tests.support.stock_tuning import QUIET, records_for
from tvm_graph_tuner_ext import DPTuner, TunerError, TunerWarning

LOOPBACK = "127.0.0.1"


@pytest.fixture
def tuner():
    """One conv with two records, for a target that any machine runs."""
    mod, params = GRAPHS["single"]()
    records = [(given._replace(target="llvm"), r) for given, r in records_for(mod, count=2)]
    return DPTuner(mod, input_shapes(mod, params), records, [CONV2D], "llvm", **QUIET)


def sources(tuner):
    tuner.run()
    return {conversion.source for conversion in tuner.plan.conversions}


class FakeRunner(Runner):
    """Answers 1 ms for whatever was built, and fails the first."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def get_build_kwargs(self):
        return {}

    def run(self, inputs, built):
        assert built[0].error is None and inputs[0].task is self.task
        self.seen.append(self.task.workload)
        failure = MeasureResult(("trace", RuntimeError("unplugged")), 4, 0, 0)
        return [MeasureResult((1e-3,), 0, 0, 0) if self.seen[1:] else failure]


def test_local_measurements_can_be_saved_and_given_back(tuner, tmp_path):
    tuner.benchmark_layout_transform(budget=600)
    assert sources(tuner) == {"measured"}
    measured = tuner.layout_transform_perf_records
    cost = tuner.plan.cost
    assert len(measured) == 4
    log = tmp_path / "layouts.log"
    log.write_text("".join(autotvm.record.encode(*pair) + "\n" for pair in measured.values()))
    runner = FakeRunner()
    tuner.benchmark_layout_transform(layout_records=str(log), runner=runner)
    assert sources(tuner) == {"given"} and tuner.plan.cost == cost and not runner.seen


def test_a_custom_runner_is_asked_for_each_transform(tuner):
    runner = FakeRunner()
    with pytest.warns(TunerWarning, match="unplugged"):
        tuner.benchmark_layout_transform(runner=runner)
    found = tuner.layout_transform_perf_records
    assert len(runner.seen) == 4 and list(found) == runner.seen[1:]
    assert {result.costs for _, result in found.values()} == {(1e-3,)}


def test_a_cost_model_needs_no_measuring(tuner):
    tuner.benchmark_layout_transform(cost_model=lambda transform: 0.5)
    tuner.run()
    assert tuner.plan.transform_seconds == 1.0
    results = {result for _, result in tuner.layout_transform_perf_records.values()}
    assert results == {MeasureResult((0.5,), 0, -1, -1)}


def test_rpc(tuner):
    tracker = Tracker(LOOPBACK, 9300, 9400, silent=True)
    address = (LOOPBACK, tracker.port)
    server = Server(LOOPBACK, 9400, 9500, key="board", tracker_addr=address, silent=True)
    where = dict(use_rpc=True, host=LOOPBACK, port=tracker.port, min_exec_num=2, timeout=60)
    try:
        autotvm.measure.request_remote("board", *address)  # returns once it has registered
        with pytest.raises(TunerError, match="did you mean 'board'"):
            tuner.benchmark_layout_transform(device_key="bored", **where)
        tuner.benchmark_layout_transform(device_key="board", **where)
    finally:
        server.terminate()
        tracker.terminate()
    assert sources(tuner) == {"measured"} and len(tuner.layout_transform_perf_records) == 4


def test_an_absent_tracker_is_reported(tuner):
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        with pytest.raises(TunerError, match="cannot reach"):
            port = reserved.getsockname()[1]
            tuner.benchmark_layout_transform(use_rpc=True, device_key="board", port=port)
