"""Edits that keep a model's meaning, and take it around ONNX Runtime's own inexact corners."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .editing import Editor, constant_node

_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16
_EXTREMES = {"MaxPool": 1, "GlobalMaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}
# Where integer products have each operand and its zero point, and the result's zero point.
_PRODUCTS = {
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QAttention": ([(0, 6), (1, 7)], None),
    "MatMulIntegerToFloat": ([(0, 4), (1, 5)], None),
    "QGemm": ([(0, 2), (3, 5)], 8),
}


def mend(model: Any) -> None:
    _make_products_unsigned(model.graph)
    Editor(model, "mended").replace_nodes(_mend_node)


def _mend_node(editor: Editor, node: Any) -> None:
    is_standard = node.domain in ("", "ai.onnx") and node.input
    code = editor.type_of(node.input[0]) if is_standard else 0
    if node.op_type == "Sigmoid" and code == TensorProto.FLOAT:
        _spell_sigmoid(editor, node)
    elif node.op_type in _EXTREMES and code in _FLOATS and editor.has_where:
        _keep_non_finite(editor, node, code)
    elif node.op_type == "DynamicQuantizeLinear" and is_standard:
        _keep_nan_in_scale(editor, node)
    elif node.op_type == "GroupQueryAttention" and _attribute(node, "sliding_window_cache"):
        _clear_unused_rows(editor, node)
    else:
        editor.add(node)


def _attribute(node: Any, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def _clear_unused_rows(editor: Editor, node: Any) -> None:
    """ONNX Runtime leaves whatever was in its memory past the rows that a sliding cache holds."""
    op = editor.op
    zero = editor.number(0, TensorProto.INT64)
    one = editor.number(1, TensorProto.INT64)
    capacity = op("Gather", op("Shape", node.input[3]), editor.number(2, TensorProto.INT64))
    window = editor.number(_attribute(node, "local_window_size"), TensorProto.INT64)
    spare = op("Sub", capacity, window)
    at_once = op("Add", spare, one)
    ends = op("Add", op("Cast", node.input[5], to=TensorProto.INT64), one)
    slides = op("Div", op("Add", op("Max", op("Sub", ends, capacity), zero), spare), at_once)
    held = op("Sub", ends, op("Mul", slides, at_once))
    rows = op("Reshape", op("Range", zero, capacity, one), editor.array(np.array([-1, 1])))
    is_held = op("Less", rows, op("Reshape", held, editor.array(np.array([-1, 1, 1, 1]))))
    names = list(node.output)
    node.output[1:3] = [f"{name}/uncleared" for name in names[1:3]]
    editor.add(node)
    for past, present, name in zip(node.input[3:5], node.output[1:3], names[1:3]):
        wide = op("Cast", present, to=TensorProto.FLOAT)  # Where does not take int8
        cleared = op("Where", is_held, wide, editor.number(0))
        op("Cast", cleared, to=editor.type_of(past), to_name=name)


def _spell_sigmoid(editor: Editor, node: Any) -> None:
    """ONNX Runtime's sigmoid is off by 1e-7, which is all that a small probability has."""
    power = editor.op("Exp", editor.op("Neg", node.input[0]))
    editor.op("Reciprocal", editor.op("Add", power, editor.number(1)), to_name=node.output[0])


def _keep_non_finite(editor: Editor, node: Any, code: int) -> None:
    """ONNX Runtime's extremes drop a NaN in some positions, and its pools lose -inf."""
    x = node.input[0]
    sign = _EXTREMES[node.op_type]
    number = editor.number
    op = editor.op
    beyond = "Greater" if sign > 0 else "Less"
    start = number(-sign * math.inf, code)
    ranks = op("Where", op(beyond, x, start), number(sign), number(0))
    best = editor.add_copy(node, op("Where", op("IsNaN", x), number(2 * sign), ranks))
    result, name = editor.add_diverted(node)
    result = op("Where", op(beyond, best, number(0.5 * sign)), result, start)
    op("Where", op(beyond, best, number(1.5 * sign)), number(math.nan, code), result, to_name=name)


def _keep_nan_in_scale(editor: Editor, node: Any) -> None:
    """The spec takes the scale from the extremes."""
    total = editor.op("ReduceL1", node.input[0], keepdims=0)
    scale, name = editor.add_diverted(node, output=1)
    editor.op("Where", editor.op("IsNaN", total), total, scale, to_name=name)


def _make_products_unsigned(graph: Any) -> None:
    """On x86 without VNNI, ONNX Runtime's sums saturate if an operand is signed.

    Adding 128 to a tensor and to its zero point means the same, and is summed exactly.
    """
    signed = {w.name for w in graph.initializer if w.data_type == TensorProto.INT8}
    signed |= {v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.INT8}
    for node in graph.node:
        holds = node.op_type == "Constant" and node.attribute[0].t.data_type == TensorProto.INT8
        if holds or (node.op_type == "QuantizeLinear" and signed.intersection(node.input[2:])):
            signed.add(node.output[0])
    nodes: list[Any] = []
    for i, node in enumerate(graph.node):
        operands, result = _PRODUCTS.get(node.op_type, ([], None))
        names = [*node.input, *[""] * 9]
        after = []
        slots = [slot for pair in operands if signed & {names[k] for k in pair} for slot in pair]
        if result and names[result] in signed:
            slots.append(result)
            after = list(_shifted(f"unsigned/{i}", node.output[0], -128))
            node.output[0] = f"unsigned/{i}"
        for slot in slots:
            node.input.extend([""] * (slot + 1 - len(node.input)))
            node.input[slot] = f"unsigned/{i}/{slot}"
            if names[slot]:
                nodes += _shifted(names[slot], node.input[slot], 128)
            else:
                nodes.append(constant_node(node.input[slot], np.array(128, "uint8")))
        nodes += [node, *after]
    if len(nodes) > len(graph.node):
        del graph.node[:]
        graph.node.extend(nodes)


def _shifted(source: str, result: str, shift: int) -> Iterator[Any]:
    wide, by, moved = (f"{result}/{part}" for part in ("wide", "shift", "shifted"))
    narrow = TensorProto.UINT8 if shift > 0 else TensorProto.INT8
    yield constant_node(by, np.array(shift, "int32"))
    yield helper.make_node("Cast", [source], [wide], to=TensorProto.INT32)
    yield helper.make_node("Add", [wide, by], [moved])
    yield helper.make_node("Cast", [moved], [result], to=narrow)
