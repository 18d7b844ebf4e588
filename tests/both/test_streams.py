"""A dense layer of one row multiplies several panels side by side."""

from dataclasses import replace

import numpy as np
import pytest

from tests.both.test_kernels import RESIDUAL, assert_close
from tests.support.dots import stand_in
from tests.support.kernel_digests import CPUS
from tests.support.kernel_reference import example
from tests.support.kernel_runs import run_guarded
from tvm_graph_tuner_ext.graph.epilogues import Task
from tvm_graph_tuner_ext.graph.sizes import Symbol
from tvm_graph_tuner_ext.graph.workloads import MATRIX, Workload
from tvm_graph_tuner_ext.kernels.families import FAMILIES
from tvm_graph_tuner_ext.kernels.spec import Kernel
from tvm_graph_tuner_ext.kernels.streams import stream_count

OPEN_ROWS = Symbol("rows", (1, 16)).size
ON_BYTES = dict(dtypes=("uint8", "int8", "int32"), has_zero_point=True)


def config_of(name, w, cpu, **knobs):
    config = next(iter(FAMILIES[name].proposals(w, MATRIX, MATRIX, CPUS[cpu])))
    return replace(config, knobs=tuple((dict(config.knobs) | knobs).items()))


@pytest.mark.parametrize(
    ("name", "cpu", "rows", "channels", "splits"),
    [
        ("direct_streaming", "avx2", 1, 379, 1),  # a stream ends in the partial panel
        ("direct", "sse", 1, 301, 3),  # panels are left over
        ("direct", "avx512", OPEN_ROWS, 300, 2),
        ("direct", "neon", OPEN_ROWS, 290, 1),
        ("direct_pmaddwd", "avx2", OPEN_ROWS, 635, 2),
        ("direct_sdot", "neon", 1, 1001, 1),
    ],
)
def test_panels_side_by_side_match_numpy(name, cpu, rows, channels, splits, monkeypatch):
    types = ON_BYTES if FAMILIES[name].dot else {}
    w = Workload("dense", (rows, 135), channels, **types)
    config = config_of(name, w, cpu, vectors=2, pixels=4, splits=splits)
    stand_in(monkeypatch, config["lanes"])
    kernel = Kernel(Task(w, RESIDUAL), config)
    for count in [1, 2, 5] if w.symbols else [1]:
        point = {"rows": count}
        arguments, expected = example(kernel, np.random.default_rng(count), point=point)
        assert_close(run_guarded(kernel, arguments, point), expected, MATRIX)


@pytest.mark.parametrize(
    ("cpu", "rows", "panels", "vectors", "streams"),
    [
        ("avx2", 1, 50, 2, 4),
        ("avx2", OPEN_ROWS, 50, 2, 4),
        ("avx2", 1, 3, 2, 3),
        ("avx2", 1, 50, 6, 2),
        ("avx512", 1, 50, 6, 4),
        ("avx2", 2, 50, 2, 1),
        ("avx2", Symbol("rows", (1000,)).size, 50, 2, 1),
    ],
)
def test_streams_are_for_one_row_and_fit_the_registers(cpu, rows, panels, vectors, streams):
    config = config_of("direct", Workload("dense", (1, 64), 64), cpu)
    assert stream_count(rows, panels, vectors, config) == streams
