"""A file with open sizes, as its user meets it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support import onnx_nets
from tests.support.boards import two_boards
from tests.support.checks import assert_close, run_built
from tests.support.guards import guarded
from tests.support.served import OPEN, expected, open_inputs, open_weights, python
from tvm_graph_tuner_ext.backends.origins import OnnxGraph
from tvm_graph_tuner_ext.backends.reading import read_graph
from tvm_graph_tuner_ext.planning.problem import Option, needed_layout


def assert_right(model, folder, **sizes):
    arrays = {name: guarded(x) for name, x in open_inputs(**sizes).items()}
    assert_close(list(model(arrays).values()), expected(folder, arrays))


@pytest.fixture
def file(tmp_path):
    return onnx_nets.saved(tmp_path, OPEN, **open_weights())


def test_the_sizes_are_shown_by_name(opened):
    model = gt.load(opened)
    assert model.inputs["ids"] == (("batch", "tokens"), np.dtype("int64"))
    assert model.outputs["pairs"][0] == ("batch", 8, "height - 2", "(width//2) - 1", 2)
    assert model.plan.usual["batch"] == (1,) and model.plan.usual["tokens"] == (16, 64, 128)
    assert "tokens=16,64,128" in str(model.plan)
    assert not model.plan.untuned and model.plan.check.sizes > 10


@pytest.mark.parametrize(
    "sizes",
    [
        dict(batch=1, tokens=1, height=3, width=4),
        dict(batch=3, tokens=200, height=70, width=102, rows=3),
        dict(batch=1, rows=4),
        dict(tokens=0),
        dict(batch=1, rows=0),
    ],
    ids=str,
)
def test_any_size_gives_the_right_numbers(opened, sizes):
    assert_right(gt.load(opened), opened, **sizes)


def test_an_empty_batch_gives_empty_outputs(opened):
    outputs = gt.load(opened)(open_inputs(batch=0))
    assert [x.shape for x in outputs.values()] == [(0, 7, 16), (0, 8, 3, 2, 2), (0, 16)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (open_inputs(tokens=201), "cannot take tokens = 201: .* cannot broadcast"),
        (open_inputs(height=2), "cannot take height = 2: the window of the op 'c' does not fit"),
        (open_inputs(width=7), "width = 7: the op 'pairs' cannot reshape"),
        (open_inputs(rows=3), "batch = 2 and rows = 3: the op 'sums' cannot broadcast"),
        (
            {"ids": np.zeros((3, 7), "int64")},
            "'image' has batch = 2, but input 'ids' has batch = 3",
        ),
        ({"column": np.zeros((1, 2), "float32")}, "axis 1 of input 'column' is 2; give 1"),
        ({"ids": np.zeros(7, "int64")}, r"give int64 \('batch', 'tokens'\)"),
        ({"ids": np.full((2, 7), 5)}, "input 'ids' holds the index 5"),
        (open_inputs(batch=0, tokens=2**31), "cannot take tokens = 2147483648"),
    ],
)
def test_sizes_that_the_model_cannot_take_are_named(opened, changes, message):
    model = gt.load(opened)
    with pytest.raises(gt.TunerError, match=message):
        model(open_inputs() | changes)
    assert_right(model, opened)


def test_callers_with_different_sizes_share_a_model(opened):
    model = gt.load(opened)
    calls = [open_inputs(tokens=n, height=n + 2, width=2 * n + 2) for n in range(1, 40, 3)]
    right = [expected(opened, arrays) for arrays in calls]
    with ThreadPoolExecutor(4) as pool:
        for outputs, wanted in zip(pool.map(model, calls * 8), right * 8):
            assert_close(list(outputs.values()), wanted)


COUNTING = """
import resource, sys
import tvm_graph_tuner_ext as gt
from tests.support.served import open_inputs
model = gt.load(sys.argv[1])
calls = [open_inputs(batch=n, tokens=200) for n in (1, 40, 7)]
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for arrays in calls * 20:
        model(arrays)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), min(faults(), faults()))
"""


def test_sizes_that_were_seen_take_no_new_memory(opened):
    keep_freed = dict(MALLOC_TRIM_THRESHOLD_="1000000000", MALLOC_MMAP_THRESHOLD_="30000000")
    first, again = map(int, python(COUNTING, opened, **keep_freed).split())
    assert again < 20 < first


def test_a_size_is_fixed_unless_it_has_usual_values(file, run, tmp_path):
    np.savez(tmp_path / "given.npz", **open_inputs())
    options = "--inputs", tmp_path / "given.npz", "--usual", "tokens=4,30", "--budget", 0
    status, printed = run("tune", file, "-o", tmp_path / "out", *options)
    assert status == 0 and "tokens=4,30" in printed
    model = gt.load(tmp_path / "out")
    assert [shape for shape, _ in model.inputs.values()] == [(2, "tokens"), (2, 8, 5, 6), (1, 1)]
    assert_right(model, tmp_path, tokens=33)
    plan = gt.tune(file, budget=0, input_shapes={"image": (1, 8, None, 6)})
    assert set(plan.usual) == {"tokens", "height", "rows"}


@pytest.mark.parametrize(("shape", "layout"), [("s, n", 0), ("s, 1", 0), ("n, s", 1)])
def test_the_steps_of_a_recurrence_are_not_taken_for_its_batch(shape, layout, tmp_path):
    text = f"""g (float[{shape}, 4] x) => (y) {{
        y = GRU <hidden_size = 2, layout = {layout}> (x, w, r) }}"""
    file = onnx_nets.saved(tmp_path, text, w=np.ones((1, 6, 4)), r=np.ones((1, 6, 2)))
    usual = gt.tune(file, budget=0).chosen_usual
    assert usual.get("n", (1,)) == (1,) and min(usual["s"]) >= 16


@pytest.mark.parametrize("side", ["h", 20])
def test_the_range_of_a_tensor_is_taken_in_any_layout(side, tmp_path):
    text = f"""g (float[1, 32, {side}, 20] x) => (y) {{
        c = Conv <pads = [1, 1, 1, 1]> (x, w)  q, scale, zero = DynamicQuantizeLinear (c)
        d = DequantizeLinear (q, scale, zero)  y = Conv <pads = [1, 1, 1, 1]> (d, w) }}"""
    file = onnx_nets.saved(tmp_path, text, w=np.random.default_rng(0).normal(size=(32, 32, 3, 3)))
    plan = gt.tune(file, budget=0, output=tmp_path)
    assert plan.check.reference.startswith("ONNX Runtime") and not plan.untuned
    net = plan.with_network(OnnxGraph(read_graph(file), ""))[1]
    (flattening,) = (op for op in net.ops if op.node.op == "reshape" and op.uses[0].written)
    assert needed_layout(flattening, flattening.uses[0], Option()) is None


def test_usual_values_that_the_model_cannot_take_are_refused(file):
    with pytest.raises(gt.TunerError, match="cannot take tokens = 300.*--usual tokens=N"):
        gt.tune(file, budget=0, usual={"tokens": 300})


@pytest.mark.parametrize(
    ("call", "index"),
    [("Gather", 4), ("Gather", [1, -5]), ("GatherND", [[4]]), ("GatherElements", [[4, 0]])],
)
def test_an_open_axis_is_usually_long_enough_for_a_constant_index(call, index, tmp_path):
    text = f"net (float[n, 2] x) => (y) {{ y = {call}(x, index) }}"
    file = onnx_nets.saved(tmp_path, text, index=index)
    assert gt.tune(file, budget=0).usual["n"] == (5,)


def test_a_size_that_must_be_fixed_comes_from_the_graph_or_is_asked_for(tmp_path):
    text = "net (float[n, c, h, w] x) => (y) { y = Conv(x, weight) }"
    plan = gt.tune(onnx_nets.saved(tmp_path, text, weight=np.ones((4, 3, 1, 1))), budget=0)
    assert plan.inputs["x"][0][1] == 3 and set(plan.usual) == {"n", "h", "w"}
    text = "net (float[n, c, c] x) => (y) { y = Det(x) }"
    with pytest.raises(gt.TunerError, match=r"needs c to be fixed, so give --input-shape x=\?,N,N"):
        gt.tune(onnx_nets.saved(tmp_path, text), budget=0)


def test_the_other_commands_take_the_folder(opened, run, tmp_path):
    folder = shutil.copytree(opened, tmp_path / "copy")
    assert run("verify", folder, folder / "net.onnx")[0] == 0
    status, printed = run("ops", folder)
    assert status == 0 and "conv2d" in printed
    assert run("build", folder / "net.onnx", "--plan", folder, "-o", tmp_path / "out")[0] == 0
    assert_right(gt.load(tmp_path / "out"), folder, tokens=99)
    assert "tokens" in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/plan.json").read_text())["usual"]["batch"] == [1]


def test_it_is_measured_and_checked_on_boards(file, tmp_path):
    usual = dict(tokens=8, height=8, width=8)
    with two_boards(tmp_path) as (name, _):
        plan = gt.tune(file, budget=4, device=name, threads=1, usual=usual, output=tmp_path / "out")
    assert plan.check.sizes > 10 and plan.timing.tuned > 0 and not plan.untuned
    assert_right(gt.load(tmp_path / "out"), tmp_path)


@pytest.mark.skipif(IR != "relay", reason="Relax takes symbolic sizes")
def test_relay_says_what_runs_open_sizes(opened):
    with pytest.raises(gt.TunerError, match="has open sizes .* load or the C API"):
        gt.load_model(opened / "net.onnx")
    library = tvm.runtime.load_module(str(opened / "model.so"))
    with pytest.raises(tvm.TVMError, match="has open sizes.*tvm_graph_tuner_ext.load"):
        library["default"](tvm.cpu())


@pytest.mark.skipif(IR != "relax", reason="Relay has no symbolic sizes")
def test_relax_runs_the_library_and_the_plans_module(opened):
    from tvm_graph_tuner_ext.backends.relax.running import start_library

    plan = gt.Plan.load(opened / "plan.json")
    built = plan.build(*gt.load_model(opened / "net.onnx"))
    for arrays in open_inputs(), open_inputs(batch=1, tokens=0, rows=3):
        assert_close(start_library(opened / "model.so", arrays)[1], expected(opened, arrays))
        assert_close(run_built(built, arrays), expected(opened, arrays))
    with pytest.raises(ValueError, match="cannot take this .*width: the op 'pairs' cannot reshape"):
        run_built(built, open_inputs(width=7))
