"""Weights folded with numpy, where TVM's FoldConstant would compile a kernel for every step."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relay

from ...graph.workloads import BYTES
from .walk import dag_of, op_name, rebuild, sealed_nodes


def _relaid(attrs: Any, array: np.ndarray) -> np.ndarray:
    """Move an array from a layout with no blocks, such as OIHW, to any, such as OIHW8i8o."""
    source = str(attrs.src_layout)
    target = re.findall(r"(\d*)(\D)", str(attrs.dst_layout))
    blocks = {letter.upper(): int(size) for size, letter in target if size}
    letters = [letter for _, letter in target]
    if not source.isupper() or len(set(letters)) != len(letters):
        raise ValueError("TVM's own pass takes it")
    pairs = [(n // (block := blocks.get(c, 1)), block) for c, n in zip(source, array.shape)]
    axes = [2 * source.index(letter.upper()) + letter.islower() for letter in letters]
    split = array.reshape([size for pair in pairs for size in pair])  # it fails where TVM pads
    moved = np.moveaxis(split, axes, range(len(axes)))
    return moved.reshape(moved.shape[: len(axes)])


def _with_new_axes(attrs: Any, array: np.ndarray) -> np.ndarray:
    axis = int(attrs.axis) % (array.ndim + 1)
    return np.expand_dims(array, tuple(range(axis, axis + int(attrs.num_newaxis))))


def _reshaped(attrs: Any, array: np.ndarray) -> np.ndarray:
    if min(shape := list(map(int, attrs.newshape)), default=1) < 1:
        raise ValueError("TVM gives 0 and negative sizes meanings of its own")
    return array.reshape(shape)


# What dequantizing, folding batch norms and scales, and blocking the convs, do to weights.
_OPS: dict[str | None, Callable[..., np.ndarray]] = {
    "add": lambda _, a, b: a + b,
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "divide": lambda _, a, b: a / b,
    "cast": lambda attrs, a: a.astype(str(attrs.dtype)),
    "transpose": lambda attrs, a: a.transpose(attrs.axes and list(map(int, attrs.axes)) or None),
    "negative": lambda _, a: -a,
    "sqrt": lambda _, a: np.sqrt(a),
    "squeeze": lambda attrs, a: a.squeeze(
        None if attrs.axis is None else tuple(map(int, attrs.axis))
    ),
    "expand_dims": _with_new_axes,
    "reshape": _reshaped,
    "layout_transform": _relaid,
}


@tvm.instrument.pass_instrument
class QuickFolding:
    """Does most of FoldConstant's work before each run of it, so the pipeline stays TVM's own."""

    def run_before_pass(self, module: Any, info: Any) -> None:
        if info.name == "FoldConstant":
            for name, function in module.functions.items():
                if name.name_hint == "main" and (folded := _folded(function)) != function:
                    module[name] = folded


def _folded(function: Any) -> Any:
    dag = dag_of(function)
    new = dict[Any, Any]()
    sealed = sealed_nodes(dag)
    for node, parts in dag.items():
        new[node] = (
            node if node in sealed else _value(rebuild(node, parts, [new[x] for x in parts]))
        )
    return new[function]


def _value(node: Any) -> Any:
    compute = _OPS.get(name := op_name(node))
    if not compute or not all(isinstance(x, relay.Constant) for x in node.args):
        return node
    dtypes = {x.data.dtype for x in node.args}
    if name == "cast":  # numpy and TVM agree wherever it widens
        is_known = dtypes <= {*BYTES} and str(node.attrs.dtype) in ("int16", "float32")
    else:
        is_known = dtypes == {"float32"} or (dtypes == {"int16"} and name not in ("divide", "sqrt"))
    if not is_known:
        return node
    try:
        with np.errstate(all="ignore"):
            array = compute(node.attrs, *(x.data.numpy() for x in node.args))
    except ValueError:
        return node
    return relay.Constant(tvm.nd.array(array), node.span)
