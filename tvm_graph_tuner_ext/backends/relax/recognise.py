"""Ops that come as code: the ONNX importer's Clip and Pad, and index maps that change a layout.

Each is a guess that counts only if building the guessed op gives the same code.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx, topi
from tvm.relax.utils import gen_call_tir_inputs

from ...graph.layouts import PLAIN, Shape, block_of, blocked, logical_shape
from ...graph.ops.spec import Attrs
from .modules import type_tree


class Found(NamedTuple):
    op: str
    attrs: Attrs
    operand: np.ndarray | None = None  # a last one, which was written into the code


def primitive(call: Any, function: Any) -> Found | None:
    """The op that a call_tir runs."""
    op = str(call.args[0].name_hint).rstrip("0123456789")
    args = list(call.args[1].fields)
    if op not in ("maximum", "minimum", "pad") or (store := _only_store(function)) is None:
        return None

    def is_same(compute: Any, *extra: Any) -> bool:
        return bool(
            tvm_ffi.structural_equal(gen_call_tir_inputs(compute, *args, *extra)[0], function)
        )

    try:
        if op != "pad" and len(args) == 2:
            return Found(op, {}) if is_same(getattr(topi, op)) else None
        shape, dtype = type_tree(args[0].ty)
        out, _ = type_tree(call.ty)
        if op != "pad":
            bound = store.value.b.value
            return (
                Found(op, {}, np.array(bound, dtype)) if is_same(getattr(topi, op), bound) else None
            )
        _, load, fill = store.value.args
        before = [i.b.value if isinstance(i, tirx.Sub) else 0 for i in load.indices]
        after = [total - size - first for total, size, first in zip(out, shape, before)]
        if min(before + after) < 0 or not is_same(topi.nn.pad, before, after, fill.value):
            return None
    except (AttributeError, TypeError, ValueError, IndexError):  # other code under such a name
        return None
    attrs = {"pad_width": tuple(zip(before, after)), "pad_mode": "constant"}
    return Found("nn.pad", attrs | {"pad_value": float(fill.value)})


def _only_store(function: Any) -> Any:
    statement = getattr(function, "body", None)
    while statement is not None and not isinstance(statement, tirx.BufferStore):
        statement = getattr(getattr(statement, "block", statement), "body", None)
    return statement


def relayout(index_map: Any, shape: Shape, out: Shape) -> Found | None:
    """The transpose or layout_transform that an index map makes of a tensor."""
    axes = {var: axis for axis, var in enumerate(index_map.initial_indices)}
    order = tuple(axes.get(index, -1) for index in index_map.final_indices)
    if sorted(order) == list(range(len(shape))):
        return Found("transpose", {"axes": order})
    for src, dst in itertools.product(_layouts(shape), _layouts(out)):
        logical = logical_shape(shape, src)
        if logical == logical_shape(out, dst) and _maps(index_map, src, dst):
            return Found("layout_transform", {"src_layout": src, "dst_layout": dst})
    return None


def _layouts(shape: Shape) -> list[str]:
    if len(shape) == 4:
        return [PLAIN, "NHWC"]
    return [blocked(shape[4])] if len(shape) == 5 and shape[4] else []


def _maps(index_map: Any, src: str, dst: str) -> bool:
    indices = list(index_map.initial_indices)
    at = dict(zip(src[:4], indices))
    channel = at["C"] * block_of(src) + indices[4] if block_of(src) else at["C"]
    block = block_of(dst)
    at["C"] = channel // block if block else channel
    expected = [at[axis] for axis in dst[:4]] + ([channel % block] if block else [])
    analyzer = tvm.sym.Analyzer()
    return all(map(analyzer.can_prove_equal, expected, index_map.final_indices))
