"""Relay's compiled functions as object files for a Program, which then needs no executor."""

import json
import re
from pathlib import Path
from typing import Any

from ...codegen.compiler import EXTERN, CompiledOps, NeedsExecutor
from ...graph.graph import Graph


def ops_of(built: Any, part: Graph, folder: Path) -> CompiledOps:
    """`built` is what relay.build made of `part`."""
    graph = _graph_of(json.loads(built.get_graph_json()), built.get_params(), part)
    if not any(node.op == EXTERN for node in graph.nodes):
        return CompiledOps(graph, [])
    code = built.get_lib()
    if code.type_key != "llvm" or code.imported_modules:
        raise NeedsExecutor("a part of it is for another compiler than LLVM")
    code.save(str(folder / "ops.o"))
    return CompiledOps(graph, [folder / "ops.o"])


def _graph_of(listing: dict[str, Any], weights: dict[str, Any], part: Graph) -> Graph:
    """Read the graph executor's JSON. An entry there is a node's number, and which result of it."""
    graph = Graph()
    shapes, dtypes = (listing["attrs"][name][1] for name in ("shape", "dltype"))
    types = [(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes)]
    starts = listing["node_row_ptr"]
    results: list[tuple[int, ...]] = []
    for node, start, end in zip(listing["nodes"], starts, starts[1:]):
        name = node["name"]
        if node["op"] == "null" and name in part.inputs:
            results.append((graph.add_input(name, types[start]),))
        elif node["op"] == "null":
            results.append((graph.add_constant(types[start], weights[name].numpy),))
        else:
            symbol = node["attrs"]["func_name"]
            op = "reshape" if symbol == "__nop" else EXTERN
            inputs = [results[source][which] for source, which, *_ in node["inputs"]]
            details: dict[str, Any] = {"opaque": True, "name": re.sub(r"^.*?fused_", "", symbol)}
            results.append(
                graph.add_node(op, inputs, types[start:end], {"symbol": symbol}, **details)
            )
    graph.outputs = [results[source][which] for source, which, *_ in listing["heads"]]
    return graph
