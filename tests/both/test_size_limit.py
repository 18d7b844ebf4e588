"""A model of too many operators is refused at once, in a process with little memory to spare."""

import multiprocessing
import resource
from pathlib import Path

import onnx
import pytest
import tvm
from onnx import helper, parser

import tvm_graph_tuner_ext as gt
from tests.conftest import IR
from tests.support.growing_modules import MODULES, TENSOR, chain
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_graph
from tvm_graph_tuner_ext.graph import graph

SPARE_BYTES = 128 << 20
CPU_SECONDS = 60  # only so that a failure ends


def assert_refused(call):
    def capped():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        with pytest.raises(gt.TunerError, match=f"^the model has over {graph.MAX_NODES:,} oper"):
            call()

    child = multiprocessing.get_context("fork").Process(target=capped)
    child.start()
    child.join()
    assert child.exitcode == 0


def tuning(model):
    return lambda: gt.tune(model, budget=0)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_doubles_with_each_function(name, monkeypatch):
    small = MODULES[name](4)
    large = MODULES[name](40)
    assert_refused(tuning(large))
    nodes = load_backend().read(small, {}).nodes
    assert [node.op for node in nodes].count("tanh") == 16
    monkeypatch.setattr(graph, "MAX_NODES", 16 + 4)  # a call that only makes a function counts as 1
    load_backend().read(small, {})


def test_a_long_module(monkeypatch):
    monkeypatch.setattr(graph, "MAX_NODES", 1000)
    monkeypatch.delattr(graph.Graph, "add_node")
    assert_refused(tuning(chain(1001)))


if IR == "relay":

    def test_the_drop_in_tuners_count_too():
        large = MODULES["calls"](40)
        assert_refused(lambda: gt.DPTuner(large, {"x": (2,)}, [], [], "llvm", log_file=None))

    def test_a_long_chain_of_lets_does_not_overflow_the_count(monkeypatch):
        x = body = tvm.relay.var("x", shape=(2,))
        for _ in range(60_000):
            body = tvm.relay.Let(tvm.relay.Var("unused"), x, body)
        monkeypatch.setattr(graph, "MAX_NODES", 1000)
        assert_refused(tuning(tvm.IRModule({"main": tvm.relay.Function([x], body)})))

else:

    def test_an_expression_counts_each_time_that_it_is_used():
        x = body = tvm.relax.Var("x", TENSOR)
        for _ in range(40):
            body = tvm.relax.op.add(body, body)
        assert_refused(tuning(tvm.relax.Function([x], body, TENSOR)))


def saved(folder, body, functions=""):
    text = f"""<ir_version: 10, opset_import: ["": 18, "mine": 1]>
        g (float[2] x, float[4000000000, 2] rows) => (y)
        <bool yes = {{1}}, int64 thousand = {{1000}}, int64 endless = {{{2**63 - 1}}}>
        {{ {body} }} {functions}"""
    onnx.save(parser.parse_model(text), path := folder / "model.onnx")
    return path


def loop(trips, source, result, step, going="go"):
    return f"""{result} = Loop <body = b (int64 i, bool go, a) => (on, b) {{
        {step}  on = Identity ({going}) }}> ({trips}, yes, {source})"""


def test_a_file_that_is_too_large_to_parse(tmp_path):
    # Protobuf joins the lists of messages that follow one another.
    more = onnx.ModelProto(graph=onnx.GraphProto(node=[helper.make_node("Abs", "x", "y")] * 1000))
    with (path := saved(tmp_path, "y = Abs (x)")).open("ab") as file:
        file.write(more.SerializeToString() * 2000)
    assert_refused(tuning(path))


def test_functions_that_double(tmp_path):
    head = '<domain: "mine", opset_import: ["mine": 1]>'
    functions = "".join(
        f"{head} F{i} (a) => (c) {{ b = mine.F{i + 1} (a)  c = mine.F{i + 1} (b) }}"
        for i in range(2000)
    )
    assert_refused(tuning(saved(tmp_path, "y = mine.F0 (x)", functions)))


@pytest.mark.parametrize(
    "body",
    [
        loop("endless", "x", "y", "b = Tanh (a)"),
        loop("thousand", "x", "y", loop("thousand", "a", "b", "b = Tanh (a)")),
        loop("thousand", "yes", "y", loop("thousand", "a", "b", "b = Identity (a)")),
        "y = Scan <num_scan_inputs = 1, body = b (a, r) => (b) { b = Add (a, r) }> (x, rows)",
        "s = SplitToSequence (rows)  y = SequenceAt (s, thousand)",
    ],
    ids=["loop", "loops", "loops of constants", "scan", "sequence"],
)
def test_what_a_module_would_unroll(body, tmp_path):
    assert_refused(lambda: gt.load_model(saved(tmp_path, body)))


def test_a_loop_of_a_file_is_not_unrolled(tmp_path):
    body = loop("thousand", "x", "y", loop("thousand", "a", "b", "b = Tanh (a)"))
    nodes = read_graph(saved(tmp_path, body)).nodes
    assert [node.op for node in nodes].count("tanh") == 1


def test_a_loop_that_stops_itself_is_not_judged_by_its_trip_count(tmp_path):
    step = "b = Tanh (a)  three = Constant <value_int = 3> ()  more = Less (i, three)"
    file = saved(tmp_path, loop("endless", "x", "y", step, "more"))
    nodes = read_graph(file, is_for_module=True).nodes
    assert [node.op for node in nodes] == ["tanh"] * 4
