"""Giving the reference the numbers that a library draws in a check."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..backends.libraries import CHECK_SEED
from ..onnx import draws
from .editing import Editor
from .sites import LABEL, add_sites, draws_within, is_random
from .wires import Wire, arange, integer, length_of, running_sums

_FIRST_WITH_ALLOWZERO = 14  # opset


def fix_draws(model: Any) -> None:
    if draws_within([model.graph, *model.functions]):
        add_sites(model)
        Editor(model, "drawn").replace_nodes(_fix_node)


def _fix_node(editor: Editor, node: Any) -> None:
    if not is_random(node):
        editor.add(node)
        return
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    op = editor.op
    like = node.input[0] if len(node.input) > 1 else ""
    dtype = attrs.get("dtype") or editor.type_of(like) or TensorProto.FLOAT
    if node.op_type == "Multinomial":
        dtype = attrs.get("dtype", TensorProto.INT32)
        result = _multinomial(editor, node, attrs)
    elif node.op_type == "Bernoulli":
        shares = _shaped_numbers(editor, node, attrs, like)
        result = op("Less", shares.name, op("Cast", like, to=TensorProto.FLOAT))
    else:
        start = attrs.get("mean", attrs.get("low", 0.0))
        spread = attrs.get("scale", attrs.get("high", 1.0) - attrs.get("low", 0.0))
        result = (_shaped_numbers(editor, node, attrs, like) * spread + start).name
    op("Cast", result, to=dtype, to_name=node.output[0])


def _numbers(editor: Editor, node: Any, attrs: dict[str, Any], count: Wire) -> str:
    bits = draws.random_bits(
        model_seed=integer(editor, CHECK_SEED),
        call=integer(editor, 0),
        site=Wire(editor, node.input[-1]),
        label=attrs[LABEL],
        own_seed=attrs.get("seed"),
        places=arange(count),
    )
    return (draws.normal if "Normal" in node.op_type else draws.uniform)(bits).name


def _shaped_numbers(editor: Editor, node: Any, attrs: dict[str, Any], like: str) -> Wire:
    """`like` names a tensor, or is empty where the node has its shape as an attribute."""
    if like:
        shape = editor.op("Shape", like)
        count = Wire(editor, editor.op("Size", like))
    else:
        shape = editor.array(np.array(attrs["shape"], "int64"))
        count = integer(editor, math.prod(attrs["shape"]))
    options: dict[str, Any] = {"allowzero": 1} if editor.opset >= _FIRST_WITH_ALLOWZERO else {}
    numbers = _numbers(editor, node, attrs, count)
    return Wire(editor, editor.op("Reshape", numbers, shape, **options), "float32")


def _multinomial(editor: Editor, node: Any, attrs: dict[str, Any]) -> str:
    op = editor.op
    samples = attrs.get("sample_size", 1)
    logits = op("Cast", node.input[0], to=TensorProto.DOUBLE)
    numbers = _numbers(editor, node, attrs, length_of(editor, logits) * samples)
    shares = op("Reshape", numbers, editor.array(np.array([-1, samples, 1])))
    shares = op("Cast", shares, to=TensorProto.DOUBLE)
    by_class = Wire(editor, op("Transpose", op("Softmax", logits, axis=1)), "float64")
    sums = op("Transpose", running_sums(by_class).name)
    sums = op("Reshape", sums, editor.array(np.array([0, 1, -1])))
    return op(
        "ArgMax", op("Cast", op("Less", shares, sums), to=TensorProto.FLOAT), axis=2, keepdims=0
    )
