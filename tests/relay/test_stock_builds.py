"""What the drop-in tuners write must build under TVM's apply_graph_best, as it was priced."""

import pytest

from tests.support import checks
from tests.support.relay_graphs import GRAPHS, NEEDS_VM
from tests.support.stock_tuning import assert_untuned_numbers, build_with, records_for, tuned
from tvm_graph_tuner_ext import PBQPTuner, Plan

pytestmark = pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.errors.TunerWarning")


@pytest.mark.parametrize("name", GRAPHS)
def test_log_builds_as_priced(name, tmp_path):
    (mod, params), log, vm = GRAPHS[name](), tmp_path / "best.log", name in NEEDS_VM
    records = records_for(mod)
    # Looking through a layout_transform is the one thing that TVM's build cannot do.
    exact = tuned(mod, params, records, opt_out_ops=[])
    heuristic = tuned(mod, params, records, PBQPTuner, opt_out_ops=[])
    assert exact.plan.optimal
    heuristic.write_opt_sch2record_file(log)
    written = log.read_text()
    exact.write_opt_sch2record_file(log)
    assert log.read_text() == written
    outputs, transforms = build_with(log, mod, params, vm)
    assert transforms == sorted(exact.plan.transforms)
    assert_untuned_numbers(outputs, mod, params, vm)


def test_a_saved_plan_of_a_tuner_still_applies(tmp_path):
    mod, params = GRAPHS["batch_norm"]()
    tuned(mod, params, records_for(mod)).plan.save(tmp_path / "plan.json")
    checks.assert_untuned_numbers(Plan.load(tmp_path / "plan.json"), mod, params)
