"""Plans on random costs give the untuned numbers, the optimum, and the transforms they priced."""

import pytest

from tests.support.checks import check_plan
from tests.support.relax_built import built_transforms
from tests.support.relay_graphs import GRAPHS
from tests.support.relay_random import random_graph


# Calls are written another way in Relax: see test_relax_programs.py.
@pytest.mark.parametrize("name", sorted(set(GRAPHS) - {"global_call"}))
def test_known_structures(name):
    check_plan(*GRAPHS[name](), built_transforms, seed=len(name))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    check_plan(*random_graph(seed), built_transforms, seed)
