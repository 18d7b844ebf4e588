"""Plans on random costs give the untuned numbers, the optimum, and the transforms they priced."""

import pytest

from tests.support.checks import check_plan
from tests.support.relax_built import built_transforms
from tests.support.relay_graphs import GRAPHS
from tests.support.relay_random import random_graph

# A second exact solver checks every optimum. Brute force does too, but for these names and seeds.
TOO_LARGE = {"ssd_heads", 1, 2, 3, 5}


# Calls are written another way in Relax: see test_relax_programs.py.
@pytest.mark.parametrize("name", sorted(set(GRAPHS) - {"global_call"}))
def test_known_structures(name):
    check_plan(*GRAPHS[name](), built_transforms, seed=len(name), brute_force=name not in TOO_LARGE)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    check_plan(*random_graph(seed), built_transforms, seed, brute_force=seed not in TOO_LARGE)
