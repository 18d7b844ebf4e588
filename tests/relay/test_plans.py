"""Plans on random costs give the untuned numbers, the optimum, and the transforms they priced."""

import pytest

from tests.support.checks import check_plan, untuned_numbers
from tests.support.relay_built import built_transforms
from tests.support.relay_graphs import GRAPHS, NEEDS_VM, random_inputs
from tests.support.relay_random import random_graph
from tests.support.stock_tuning import assert_builds_right, records_for, tuned
from tvm_graph_tuner_ext import PBQPTuner

# A second exact solver checks every optimum. Brute force does too, but for these names and seeds.
TOO_LARGE = {"ssd_heads", 1, 2, 3, 5}


@pytest.fixture(scope="module", params=GRAPHS)
def known(request):
    model = GRAPHS[request.param]()
    return request.param, model, untuned_numbers(*model, random_inputs(*model))


def test_known_structures(known):
    name, model, untuned = known
    check_plan(*model, built_transforms, len(name), untuned, brute_force=name not in TOO_LARGE)


@pytest.mark.filterwarnings("error::tvm_graph_tuner_ext.TunerWarning")
def test_a_drop_in_tuners_log_builds_as_priced(known, tmp_path):
    name, model, untuned = known
    log = tmp_path / "best.log"
    records = records_for(model[0])
    # Looking through a layout_transform is the one thing that TVM's build cannot do.
    exact = tuned(*model, records, opt_out_ops=[])
    assert exact.plan.optimal
    tuned(*model, records, PBQPTuner, opt_out_ops=[]).write_opt_sch2record_file(log)
    written = log.read_text()
    exact.write_opt_sch2record_file(log)
    assert log.read_text() == written
    transforms = assert_builds_right(log, *model, name in NEEDS_VM, untuned)
    assert transforms == sorted(exact.plan.transforms)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    check_plan(*random_graph(seed), built_transforms, seed, brute_force=seed not in TOO_LARGE)
