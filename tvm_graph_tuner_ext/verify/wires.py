"""Arithmetic that writes itself into a copy of an ONNX model, in ops that every opset has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..graph.ops.dynamic import MIX
from .editing import Editor

_FIRST_WITH_RANGE = 11  # opset, which is also the first with CumSum
_KEY = 0x58B4E7C16D3A92F5
_HALF = 1 << 32


@dataclass(frozen=True)
class Wire:
    """A tensor of the copy, whose arithmetic adds nodes."""

    editor: Editor
    name: str
    dtype: str = "int64"

    def __add__(self, other: Any) -> "Wire":
        return self._with("Add", other)

    def __sub__(self, other: Any) -> "Wire":
        return self._with("Sub", other)

    def __mul__(self, other: Any) -> "Wire":
        return self._with("Mul", other)

    def __truediv__(self, other: Any) -> "Wire":
        return self._with("Div", other)

    def like(self, number: Any) -> "Wire":
        return Wire(self.editor, self.editor.array(np.array(number, self.dtype)), self.dtype)

    def astype(self, dtype: str) -> "Wire":
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return Wire(self.editor, self.editor.op("Cast", self.name, to=code), dtype)

    def apply(self, op: str) -> "Wire":
        if op == MIX:
            return _mixed(self)
        return Wire(self.editor, self.editor.op(op.capitalize(), self.name), self.dtype)

    def _with(self, op: str, other: Any) -> "Wire":
        operand = other if isinstance(other, Wire) else self.like(other)
        return Wire(self.editor, self.editor.op(op, self.name, operand.name), self.dtype)


def integer(editor: Editor, value: int) -> Wire:
    return Wire(editor, editor.number(value, TensorProto.INT64))


def length_of(editor: Editor, tensor: str) -> Wire:
    """The size of its first axis."""
    return Wire(editor, editor.op("Gather", editor.op("Shape", tensor), integer(editor, 0).name))


def scalar_info(name: str, code: int = TensorProto.INT64) -> Any:
    return helper.make_tensor_value_info(name, code, [])


def arange(count: Wire) -> Wire:
    editor = count.editor
    if editor.opset >= _FIRST_WITH_RANGE:
        return Wire(editor, editor.op("Range", count.like(0).name, count.name, count.like(1).name))
    return _states(count, count, [], lambda step, _: step)


def running_sums(rows: Wire) -> Wire:
    """Of a matrix, along its first axis."""
    editor = rows.editor
    if editor.opset >= _FIRST_WITH_RANGE:
        return replace(rows, name=editor.op("CumSum", rows.name, integer(editor, 0).name))

    def row(index: Wire) -> Wire:
        return replace(rows, name=editor.op("Gather", rows.name, index.name))

    zeros = row(integer(editor, 0)) * 0
    return _states(length_of(editor, rows.name), zeros, [None], lambda i, sums: sums + row(i))


def _states(
    count: Wire, first: Wire, shape: list[None], advance: Callable[[Wire, Wire], Wire]
) -> Wire:
    """A loop's states, stacked. `advance` gives each from its step's number and the last state."""
    editor = count.editor
    step = Wire(editor, editor.new_name())
    state = replace(first, name=editor.new_name())
    going = editor.new_name()
    code = helper.np_dtype_to_tensor_dtype(np.dtype(first.dtype))
    body = helper.make_graph([], "steps", [], [])
    body.input.append(scalar_info(step.name))
    body.input.append(scalar_info(going, TensorProto.BOOL))
    body.input.append(helper.make_tensor_value_info(state.name, code, shape))
    with editor.extending(body):
        body.output.append(scalar_info(editor.op("Identity", going), TensorProto.BOOL))
        new = advance(step, state)
        for _ in "carried", "stacked":
            copy = editor.op("Identity", new.name)
            body.output.append(helper.make_tensor_value_info(copy, code, shape))
    arguments = count.name, editor.array(np.array(True)), first.name
    stacked = editor.new_name()
    editor.add(helper.make_node("Loop", arguments, [editor.new_name(), stacked], body=body))
    return replace(first, name=stacked)


def _low(x: Wire) -> Wire:
    return x.astype("uint32").astype("int64")


def _high(x: Wire) -> Wire:
    return _low((x - _low(x)) / _HALF)


def _mixed(counter: Wire) -> Wire:
    """As `mixed` in runtime/loops.h."""
    first = counter * _KEY
    second = first + _KEY
    x = first
    for addend in first, second, first, second:
        square = x * x + addend
        x = _low(square) * _HALF + _high(square)
    return square + _high(x * x + first)
