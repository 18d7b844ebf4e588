"""Checks of the values that would make an op read outside a table, or divide an integer by 0.

A "check" node gives its input back. A Program fails the call there. A TVM module cannot, and leaves
the node out, so the op after it is also made safe for every value.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.builder import GraphBuilder, where
from ..graph.graph import Graph, Node
from ..graph.layouts import Shape
from ..graph.ops.composites import SCATTER
from ..graph.sizes import is_open
from ..graph.workloads import Lookup
from ..kernels.arguments import argument_shapes

CHECK = "check"  # its `axes` are the sizes that indices point into, or None for divisors

_QUOTIENTS = ("divide", "floor_divide", "trunc_divide")
_REMAINDERS = ("mod", "floor_mod", "trunc_mod")
_ALONG_AN_AXIS = ("gather", "gather_elements", "scatter", "scatter_elements")
_BY_COORDINATES = ("gather_nd", "scatter_nd")
_WITH_A_TENSOR_PER_AXIS = ("adv_index", "index_tensor", "index_put")


class _Indices(NamedTuple):
    position: int  # among the node's inputs
    axes: Shape  # the sizes that it points into, in turn
    is_safe: bool  # whether the op already stays inside its table, whatever the index
    coordinates_first: bool = False  # with several axes, whether its first axis tells which


def with_checks(graph: Graph) -> Graph:
    checked = graph.emptied()
    for node in graph.nodes:
        if not graph.has_shapes(node) or not any(math.prod(graph.shape(v)) for v in node.outputs):
            checked.nodes.append(node)
        elif node.op in _QUOTIENTS + _REMAINDERS:
            _add_division(checked, node)
        else:
            inputs = list(node.inputs)
            for indices in _indices_of(graph, node):
                inputs[indices.position] = _checked_indices(checked, node, indices)
            checked.nodes.append(replace(node, inputs=tuple(inputs)))
    checked.outputs = graph.outputs
    return checked


def _indices_of(graph: Graph, node: Node) -> list[_Indices]:
    # In a model from ONNX every index first goes through a "take" that wraps. There that stands for
    # negative indices alone, and in a module for what it says.
    is_from_onnx = bool(graph.output_names)
    if node.op == "kernel":
        return _indices_of_kernels(node, is_from_onnx)
    if len(node.inputs) < 2:
        return []
    table = graph.shape(node.inputs[0])
    if node.op == "take" and node.attrs.get("mode") == ("wrap" if is_from_onnx else "fast"):
        axis = node.attrs["axis"]
        return [_Indices(1, (math.prod(table) if axis is None else table[axis],), is_from_onnx)]
    if is_from_onnx:
        return []
    if node.op == SCATTER:
        return [_Indices(1, table[1:2], False)]
    if node.op in _ALONG_AN_AXIS:
        return [_Indices(1, (table[node.attrs["axis"] or 0],), False)]
    if node.op in _BY_COORDINATES:
        is_relays = "mode" in node.attrs or "index_rank" in node.attrs
        count = graph.shape(node.inputs[1])[0 if is_relays else -1]
        first = node.attrs.get("batch_dims") or 0
        return [_Indices(1, table[first : first + count], False, is_relays)] if count else []
    if node.op in _WITH_A_TENSOR_PER_AXIS:
        count = len(node.inputs) - (2 if node.op == "index_put" else 1)
        return [_Indices(1 + axis, (table[axis],), False) for axis in range(count)]
    return []


def _indices_of_kernels(node: Node, is_from_onnx: bool) -> list[_Indices]:
    found = []
    first = 0
    for kernel in node.attrs["kernels"]:
        workload = kernel.task.workload
        if isinstance(workload, Lookup) and is_from_onnx:
            found.append(_Indices(first, (workload.table_rows,), True))
        if workload.op == "scatter" and not is_from_onnx:
            found.append(_Indices(first + 1, workload.shape[1:2], True))
        first += len(argument_shapes(kernel))
    return found


def _known(graph: Graph, value: int) -> np.ndarray | None:
    load = graph.constants.get(value)
    return load() if load else None


def _checked_indices(graph: Graph, node: Node, indices: _Indices) -> int:
    value = node.inputs[indices.position]
    shape, dtype = graph.static_type(value)
    if "int" not in dtype or not math.prod(shape):
        return value
    if is_open(indices.axes):
        size, *others = indices.axes
        if others:  # TVM's executor runs such an op, and makes no checks
            return value
        value = _add_check(graph, value, node, axes=indices.axes, period=math.prod(shape))
        return value if indices.is_safe else _wrapped(graph, value, size)
    sizes = np.array(indices.axes, "int64")
    if indices.coordinates_first:
        sizes = sizes.reshape(-1, *[1] * (len(shape) - 1))
    elif len(sizes) == 1:
        sizes = sizes.reshape(())
    known = _known(graph, value)
    least = -sizes if indices.is_safe else 0
    if known is not None and ((known >= least) & (known < sizes)).all():
        return value
    if len(indices.axes) == 1:
        period = math.prod(shape)
    else:
        period = math.prod(shape[1:]) if indices.coordinates_first else 1
    value = _add_check(graph, value, node, axes=indices.axes, period=period)
    if indices.is_safe or 0 in indices.axes:
        return value
    return _wrapped(graph, value, sizes)


def _wrapped(graph: Graph, value: int, sizes: np.ndarray | int) -> int:
    return (GraphBuilder(graph).tensor(value).astype("int64") % sizes).value


def _add_check(graph: Graph, value: int, reader: Node, **attrs: object) -> int:
    return graph.add_node(CHECK, [value], [graph.static_type(value)], attrs, name=reader.name)[0]


def _add_division(graph: Graph, node: Node) -> None:
    """The CPU traps on a divisor of 0, and on the least integer over -1."""
    dividend, divisor = node.inputs
    dtype = graph.values[divisor].dtype
    known = _known(graph, divisor) if "int" in dtype else None
    if "int" not in dtype or (known is not None and not np.isin(known, (0, -1)).any()):
        graph.nodes.append(node)
        return

    builder = GraphBuilder(graph)
    checked = builder.tensor(_add_check(graph, divisor, node, axes=None))
    is_signed = dtype.startswith("int")
    traps = checked.equals(0) | checked.equals(-1) if is_signed else checked.equals(0)
    inputs = dividend, where(traps, 1, checked).value
    if not is_signed or node.op in _REMAINDERS:
        graph.nodes.append(replace(node, inputs=inputs))
        return
    types = [graph.static_type(node.outputs[0])]
    (quotient,) = graph.add_node(node.op, inputs, types, node.attrs, origin=node.origin)
    choices = checked.equals(-1).value, (-builder.tensor(quotient)).value, quotient
    graph.nodes.append(Node("where", choices, node.outputs, {}, name=node.name))
