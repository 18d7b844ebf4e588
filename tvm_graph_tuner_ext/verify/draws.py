"""Giving the reference the numbers that a library draws in a check."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..backends.libraries import CHECK_SEED
from ..backends.reading import fallback
from ..onnx import draws
from ..onnx.draft import Draft
from ..onnx.functions import graphs_of, nodes_within
from .editing import Editor

_RANDOM = [
    *(f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")),
    "Bernoulli",
    "Multinomial",
]
_POOL = 1 << 21  # numbers, of which an op whose size is not written takes the first


def unrepeatable_op(model: Any) -> str | None:
    """A random op that runs several times in a call, so that no constant can stand for it."""
    loops = (n for n in nodes_within(model.graph) if n.op_type != "If")
    holders = [*model.functions, *(graph for node in loops for graph in graphs_of(node))]
    kinds = (node.op_type for holder in holders for node in nodes_within(holder))
    return next((kind for kind in kinds if kind in _RANDOM), None)


def fix_draws(model: Any) -> None:
    if any(node.op_type in _RANDOM for node in nodes_within(model.graph)):
        Editor(model, "drawn").replace_nodes(_fix_node)


def _fix_node(editor: Editor, node: Any) -> None:
    if node.op_type not in _RANDOM:
        editor.add(node)
        return
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    op = editor.op
    own = node.input and editor.type_of(node.input[0])
    dtype = attrs.get("dtype") or own or TensorProto.FLOAT
    if node.op_type == "Multinomial":
        dtype = attrs.get("dtype", TensorProto.INT32)
        result = _multinomial(editor, node, attrs)
    elif node.op_type == "Bernoulli":
        shares = _numbers(editor, node, attrs, op("Shape", node.input[0]))
        result = op("Less", shares, op("Cast", node.input[0], to=TensorProto.FLOAT))
    else:
        x = _numbers(editor, node, attrs, op("Shape", node.input[0]) if node.input else "")
        start = attrs.get("mean", attrs.get("low", 0.0))
        spread = attrs.get("scale", attrs.get("high", 1.0) - attrs.get("low", 0.0))
        result = op("Add", op("Mul", x, editor.number(spread)), editor.number(start))
    op("Cast", result, to=dtype, to_name=node.output[0])


def _numbers(editor: Editor, node: Any, attrs: dict[str, Any], shape: str) -> str:
    """`shape` names a tensor, or is empty where the node has it as an attribute."""
    count = _POOL if shape else math.prod(attrs["shape"])
    entropy = Draft(fallback()).constant([CHECK_SEED, 0], "uint64")
    label = f"{node.name or node.output[0]}/{node.output[0]}"
    bits = draws.random_bits(entropy, label, attrs.get("seed"), [], count)
    numbers = (draws.normal if "Normal" in node.op_type else draws.uniform)(bits).known()
    if not shape:
        return editor.array(numbers.reshape(attrs["shape"]))
    flat = editor.op("Concat", shape, editor.array(np.array([1])), axis=0)
    ends = editor.array(np.array([0])), editor.op("ReduceProd", flat)
    return editor.op("Reshape", editor.op("Slice", editor.array(numbers), *ends), shape)


def _multinomial(editor: Editor, node: Any, attrs: dict[str, Any]) -> str:
    op = editor.op
    samples = attrs.get("sample_size", 1)
    logits = op("Cast", node.input[0], to=TensorProto.DOUBLE)
    batch = op("Gather", op("Shape", logits), editor.array(np.array([0])))
    shape = op("Concat", batch, editor.array(np.array([samples, 1])), axis=0)
    shares = op("Cast", _numbers(editor, node, attrs, shape), to=TensorProto.DOUBLE)
    sums = op("CumSum", op("Softmax", logits, axis=1), editor.array(np.array(1)))
    sums = op("Reshape", sums, editor.array(np.array([0, 1, -1])))
    return op(
        "ArgMax", op("Cast", op("Less", shares, sums), to=TensorProto.FLOAT), axis=2, keepdims=0
    )
