"""ONNX's schemas and functions: a model's own, and those that define standard ops."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from ..core.errors import TunerError
from ..core.walks import post_order
from ..graph.builder import Tensor
from ..graph.graph import check_size


def local_functions(model: Any) -> dict[tuple[str, str, str], Any]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


@cache
def schema_of(domain: str, op: str, opset: int) -> Any:
    """The op's schema, or None if this onnx package does not know it.

    Exporters wrote some ops before the standard had them, with the meaning that they first got.
    """
    newest = opset if domain else defs.onnx_opset_version()  # later additions are refused by name
    for version in range(min(opset, newest), newest + 1):
        if defs.has(op, version, domain):
            return defs.get_schema(op, version, domain)
    return None


@cache
def defaults_of(schema: Any) -> dict[str, Any]:
    given = (attribute.default_value for attribute in schema.attributes.values()) if schema else ()
    return {default.name: default for default in given if default.name}


def attributes_of(node: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    """A node's attributes, with references to those of the enclosing function followed."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in bound:
            found[attribute.name] = onnx.AttributeProto()
            found[attribute.name].CopyFrom(bound[attribute.ref_attr_name])
            found[attribute.name].name = attribute.name
    return found


def body_of(
    schema: Any, opset: int, node: Any, inputs: Sequence[Any]
) -> tuple[Any, dict[str, int]]:
    """The function that defines a standard op, and the opsets that it is written in."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_function:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [type_of(x) if isinstance(x, Tensor) else onnx.TypeProto() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type_.SerializeToString() for type_ in types]
        )
    function = onnx.FunctionProto.FromString(text)
    del function.output[len(node.output) :]  # its nodes leave out those that are not asked for
    return function, {"": version} | {
        entry.domain: entry.version for entry in function.opset_import
    }


def type_of(x: Tensor) -> Any:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape
    )


def graphs_of(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def outer_names(node: Any) -> set[str]:
    """The values that a node's graphs read from around it."""
    found: set[str] = set()
    for graph in graphs_of(node):
        used = {name for inner in graph.node for name in (*inner.input, *outer_names(inner))}
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        found |= (used | {value.name for value in graph.output}) - own - {""}
    return found


def nodes_within(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for inner in graphs_of(node):
            yield from nodes_within(inner)


def check_node_count(model: Any) -> None:
    """Refuse a model that has too many once its functions are expanded."""
    known = local_functions(model)
    totals = dict[Any, int]()

    def nodes(key: Any) -> list[Any]:
        holder = known[key] if key else model.graph
        return [(node.domain, node.op_type, node.overload) for node in nodes_within(holder)]

    for key in post_order([()], lambda key: [each for each in nodes(key) if each in known]):
        for _, name, _ in (set(keys := nodes(key)) & known.keys()) - totals.keys():
            raise TunerError(f"the function {name} calls itself; export the model again")
        totals[key] = max(sum(totals.get(each, 1) for each in keys), 1)
        check_size(totals[key])
