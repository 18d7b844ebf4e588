"""Random graphs of every op that the reader knows agree with ONNX Runtime."""

import random
from functools import cache

import onnx
import pytest

from tests.support.onnx_checks import built_from, faults_of
from tests.support.onnx_random import RECIPES, exists, random_model
from tvm_graph_tuner_ext.onnx.converters import CONVERTERS
from tvm_graph_tuner_ext.onnx.functions import nodes_within

NEWEST = onnx.defs.onnx_opset_version()
OPSETS = sorted({7, 9, 11, 13, 18, 21, 23, min(24, NEWEST), NEWEST})
KNOWN = [key for key in CONVERTERS if any(exists(key, opset) for opset in OPSETS)]


@cache
def model_in(opset):
    """Each op is dealt to one of the opsets that have it, and that ONNX Runtime has if any."""

    def home(key):
        having = [each for each in OPSETS if exists(key, each) and (each > 12 or not key[0])]
        return random.Random(str(key)).choice([each for each in having if each <= 24] or having)

    return random_model(opset, opset, [key for key in KNOWN if home(key) == opset])


def test_every_op_that_the_reader_knows_is_drawn():
    assert RECIPES.keys() == CONVERTERS.keys()
    graphs = [model_in(opset)[0].graph for opset in OPSETS]
    assert {(n.domain, n.op_type) for graph in graphs for n in nodes_within(graph)} == set(KNOWN)


@pytest.mark.parametrize("opset", OPSETS)
def test_a_random_graph(opset, tmp_path):
    model, ordinary, special = model_in(opset)
    built = built_from(model, tmp_path)
    assert not faults_of(built, *ordinary)
    assert not faults_of(built, *special)
