"""Random graphs of every op that the reader knows agree with ONNX Runtime."""

import random
import re
from functools import cache

import onnx
import pytest

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support.checks import library_of
from tests.support.guards import guarded
from tests.support.onnx_checks import built_from, faults_of
from tests.support.onnx_random import RECIPES, exists, random_model
from tests.support.onnx_random.open_sizes import open_model
from tvm_graph_tuner_ext.backends.reading import read_model
from tvm_graph_tuner_ext.onnx.converters import CONVERTERS
from tvm_graph_tuner_ext.onnx.functions import nodes_within

NEWEST = onnx.defs.onnx_opset_version()
OPSETS = sorted({7, 9, 11, 13, 18, 21, 23, min(24, NEWEST), NEWEST})
# ONNX Runtime draws other numbers for these, or lacks them. They have tests of their own.
APART = """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Affine AllClassNMS FC LinearRegressor ParametricSoftplus Scale ScaledTanh SparseAttention
    SpatialBN"""
KNOWN = [key for key in RECIPES if any(exists(key, opset) for opset in OPSETS)]


# These ops take some open sizes from the graph, or ask for them. docs/open-sizes.md says which.
MAY_ASK = """Conv ConvInteger QLinearConv ConvTranspose GroupNormalization Det STFT Resize RoiAlign
    Squeeze SplitToSequence QAttention Attention LinearAttention MoE QMoE RotaryEmbedding"""
PROGRAM_ONLY = "NonZero Compress Unique NonMaxSuppression GroupQueryAttention MoE QMoE"
NO_MODULE = f"{PROGRAM_ONLY} RNN GRU LSTM If Loop Scan"


def ops_in(opset):
    """Each op is dealt to one of the opsets that have it, and that ONNX Runtime has if any."""

    def home(key):
        having = [each for each in OPSETS if exists(key, each) and (each > 12 or not key[0])]
        having = [each for each in having if each < 22 or key[1] != "MaxRoiPool"]
        return random.Random(str(key)).choice([each for each in having if each <= 24] or having)

    return [key for key in KNOWN if home(key) == opset]


@cache
def model_in(opset):
    """TVM compiles its ops. With one that only a Program has, plain loops would run them all."""
    if opset is None:
        return random_model(0, 21, [key for key in KNOWN if key[1] in PROGRAM_ONLY.split()])
    return random_model(
        opset, opset, [x for x in ops_in(opset) if x[1] not in PROGRAM_ONLY.split()]
    )


def test_every_op_that_the_reader_knows_is_drawn():
    assert RECIPES.keys() == {key for key in CONVERTERS if key[1] not in APART.split()}
    graphs = [model_in(opset)[0].graph for opset in [*OPSETS, None]]
    assert {(n.domain, n.op_type) for graph in graphs for n in nodes_within(graph)} == set(KNOWN)


@pytest.mark.parametrize("opset", [*OPSETS, None])
def test_a_random_graph(opset, tmp_path):
    model, ordinary, special = model_in(opset)
    built = built_from(model, tmp_path)
    assert not faults_of(built, *ordinary)
    assert not faults_of(built, *special)


@pytest.mark.parametrize("opset", OPSETS)
def test_a_random_graph_with_open_sizes(opset, tmp_path):
    drawn = open_model(opset, opset, ops_in(opset))
    assert drawn.asked <= set(MAY_ASK.split())
    assert all(re.search("does not fit|empty|at least 1", reason) for reason in drawn.refusals)
    onnx.save(drawn.model, file := tmp_path / "model.onnx")
    plan = gt.tune(file, budget=0, usual=drawn.usual)
    built = library_of(plan, read_model(file, usual=plan.chosen_usual), None, tmp_path)
    assert_right_at_each_size(built, drawn)


def assert_right_at_each_size(built, drawn):
    for inputs, expected in drawn.runs:
        assert not faults_of(built, {name: guarded(x) for name, x in inputs.items()}, expected)


@pytest.mark.skipif(IR != "relax", reason="Relay has no symbolic sizes")
@pytest.mark.parametrize("opset", [9, 11])  # TVM is slow to compile symbolic sizes
def test_a_random_module_with_open_sizes(opset, tmp_path):
    keys = [key for key in ops_in(opset) if key[1] not in NO_MODULE.split()]
    drawn = open_model(opset, opset, keys)
    onnx.save(drawn.model, file := tmp_path / "model.onnx")
    plan = gt.tune(file, budget=0, usual=drawn.usual)
    assert_right_at_each_size(plan.build(*gt.load_model(file), check=False), drawn)
