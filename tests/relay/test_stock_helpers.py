"""The helper functions, beside the stock ones."""

import importlib
import inspect
import pkgutil
import re

import pytest
import tvm
from tvm import relay
from tvm.autotvm.graph_tuner import utils as theirs

import tvm_graph_tuner_ext as gt
from tests.support.records import CONV2D, TARGET
from tests.support.relay_graphs import GRAPHS, Net, data, input_shapes
from tests.support.stock_tuning import records_for
from tvm_graph_tuner_ext import utils as ours
from tvm_graph_tuner_ext._base import OPT_OUT_OP


def nodes_of(expr, helpers=ours, ops=(CONV2D,)):
    indices = {}
    nodes = []
    helpers.expr2graph(expr, ops, indices, nodes, tvm.target.Target(TARGET))
    assert [indices[node["node"]] for node in nodes] == list(range(len(nodes)))
    return nodes


def lt(x, src="NCHW", dst="NCHW"):
    return relay.layout_transform(x, src, dst)


def test_stock_import_paths():
    for path in ["", "._base", ".base_graph_tuner", ".dynamic_programming_tuner", ".pbqp_tuner"]:
        importlib.import_module(f"tvm_graph_tuner_ext{path}")
    assert ours.traverse_graph.get_in_nodes is ours.get_in_nodes
    assert ours.utils.bind_inputs is ours.bind_inputs
    assert ours.OPT_OUT_OP is OPT_OUT_OP is gt.OPT_OUT_OP == ["layout_transform"]


def test_node_dicts_equal_stock_on_an_untyped_graph():
    x = relay.var("data")
    conv = relay.nn.conv2d(x, relay.var("w"))
    out = relay.split(relay.concatenate([x * relay.const(3.0), conv], 1), 2, 1)[1]
    function = relay.Function(relay.analysis.free_vars(out), out)
    shapes = {"data": (1, 4, 8, 8), "w": (4, 4, 1, 1)}
    bound = ours.bind_inputs(function, shapes)
    tvm.ir.assert_structural_equal(bound, theirs.bind_inputs(function, shapes))
    assert ours.bind_inputs(function) is function
    assert nodes_of(bound) == nodes_of(bound, theirs)


@pytest.mark.parametrize(
    "name",
    ["residual", "inception", "channel_shuffle", "batch_norm", "expanded_bias", "two_inputs"],
)
def test_ancestry_equals_stock(name):
    mod, params = GRAPHS[name]()
    inputs = list(input_shapes(mod, params))
    nodes = nodes_of(mod["main"], ops=())
    assert nodes == nodes_of(mod["main"], theirs, ops=())

    def answers(helpers):
        visited = {}
        edges = helpers.get_in_nodes(nodes, [CONV2D], inputs)
        return [edges, helpers.get_out_nodes(edges), visited] + [
            (
                helpers.get_direct_ancestor(nodes, visited, [CONV2D], i, inputs),
                helpers.has_multiple_inputs(nodes, i, inputs, OPT_OUT_OP),
                helpers.is_boundary_node(node, inputs),
                helpers.utils.is_skipped_node(node),
            )
            for i, node in enumerate(nodes)
        ]

    assert answers(ours) == answers(theirs)


@pytest.mark.parametrize(
    "operand, is_data",
    [
        (lambda x, conv, p: lt(p), False),
        (lambda x, conv, p: lt(x), True),
        (lambda x, conv, p: lt(lt(conv)), True),
        (lambda x, conv, p: lt(relay.nn.relu(lt(conv))), True),
        (lambda x, conv, p: lt(-p + relay.negative(p)), False),
    ],
)
def test_an_opt_out_op_counts_when_data_flows_through_it(operand, is_data):
    n = Net()
    x = data()
    mod, _ = n.finish(n.conv(x, 16, 16) + operand(x, n.conv(x, 16, 16), n.param((1, 16, 8, 8))))
    nodes = nodes_of(mod["main"])
    add = len(nodes) - 1
    assert ours.has_multiple_inputs(nodes, add, ["data"], OPT_OUT_OP) == is_data
    assert (add in ours.get_in_nodes(nodes, [CONV2D], ["data"])) == is_data
    assert ours.has_multiple_inputs(nodes, add, ["data"], [])
    assert add in ours.get_in_nodes(nodes, [CONV2D], ["data"], opt_out_op=[])


def test_the_list_reaches_get_direct_ancestor():
    mod, _ = GRAPHS["expanded_bias"]()
    nodes = nodes_of(mod["main"])
    for listed, op in [([], "add"), (["expand_dims"], "nn.conv2d")]:
        (found,) = ours.get_direct_ancestor(nodes, {}, [CONV2D], len(nodes) - 3, ["data"], listed)
        assert nodes[found]["op"].name == op


@pytest.mark.parametrize(
    "name, joins",
    [("input_residual", 1), ("let_bindings", 1), ("nested_tuple", 0), ("if_else", 1)],
)
def test_graphs_that_stock_cannot_list(name, joins):
    mod, params = GRAPHS[name]()
    nodes = nodes_of(mod["main"])
    edges = ours.get_in_nodes(nodes, [CONV2D], list(input_shapes(mod, params)))
    assert [nodes[i]["op"] == CONV2D for i in edges].count(False) == joins
    assert {i for i, node in enumerate(nodes) if node["op"] == CONV2D} <= set(edges)


def test_depth_needs_no_recursion():
    nodes = [{"node": None, "op": None, "name": "data", "inputs": []}]
    relu = relay.op.get("nn.relu")
    nodes += [{"node": None, "op": relu, "name": None, "inputs": [[i, 0, 0]]} for i in range(5000)]
    assert ours.get_direct_ancestor(nodes, {}, [CONV2D], 5000, ["data"]) == [0]


@pytest.mark.parametrize("name", sorted(set(ours.__all__) - {"OPT_OUT_OP"}))
def test_a_wrong_argument_is_named(name):
    main = GRAPHS["single"]()[0]["main"]
    helper = getattr(ours, name)
    nodes = nodes_of(main)
    sound = dict(expr=main, input_shapes={"data": (1, 16, 8, 8)}, input_dtypes="float32")
    sound |= dict(node_list=nodes, node_idx=2, node_entry=nodes[2], input_names=["data"])
    sound |= dict(target_ops=[CONV2D], opt_out_op=OPT_OUT_OP, tvm_target="llvm")
    sound |= dict(node_dict={}, visited_dict={}, in_node_dict={})
    given = {key: sound[key] for key in inspect.signature(helper).parameters}
    for key in given:
        with pytest.raises(gt.TunerError, match=key):
            helper(**given | {key: 99})
    helper(**given)


def test_every_module_and_public_name_of_the_stock_package_has_a_counterpart():
    stock = importlib.import_module("tvm.autotvm.graph_tuner")
    for found in pkgutil.walk_packages(stock.__path__, f"{stock.__name__}."):
        module = importlib.import_module(found.name)
        twin = importlib.import_module(found.name.replace(stock.__name__, gt.__name__))
        defined = re.findall(r"^(?:def|class) ([a-zA-Z]\w*)", inspect.getsource(module), re.M)
        assert [name for name in defined if not hasattr(twin, name)] == [], found.name


def test_get_infer_layout_gives_the_layouts_of_a_record():
    from tvm_graph_tuner_ext.base_graph_tuner import get_infer_layout

    given, _ = records_for(GRAPHS["single"]()[0])[0]
    with tvm.target.Target(TARGET):
        reads, writes = get_infer_layout(given.task.name)(given.task.workload, given.config)
    blocks = (given.config[knob].size[-1] for knob in ("tile_ic", "tile_oc"))
    assert [reads[0][1], writes[0][1]] == [f"NCHW{block}c" for block in blocks]
