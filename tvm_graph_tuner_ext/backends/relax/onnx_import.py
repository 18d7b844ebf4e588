"""TVM's ONNX importer, with shape arithmetic worked out as it goes."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from ...core.layouts import Shape
from .modules import constant, type_tree

# The ops that exporters compute shapes, pads and scales with, and the most numbers in one.
_ARITHMETIC = """
    Add Sub Mul Div Mod Neg Floor Ceil Sqrt Min Max Equal Less Greater Not Where Cast Gather
    Slice Concat Squeeze Unsqueeze Reshape Transpose ReduceProd
"""
_SHORT = 64


class _Importer(ONNXGraphImporter):
    """TVM's own keeps shapes apart from tensors, and few of its converters take both."""

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        given = [x for x in inputs if x is not None]
        if op_name == "Shape" and (shape := type_tree(given[0].ty)[0]) is not None:
            return constant(np.array(shape[attrs.get("start", 0) : attrs.get("end")], "int64"))
        if op_name in _ARITHMETIC.split() and all(map(_is_short_constant, given)):
            names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
            options = {name: value for name, value in attrs.items() if name != "tvm_custom"}
            node = onnx.helper.make_node(op_name, names, ["y"], **options)
            arrays = dict(zip(filter(None, names), (x.value.numpy() for x in given)))
            with contextlib.suppress(Exception):  # the reference lacks some old opsets
                (result,) = ReferenceEvaluator(node, opsets={"": opset}).run(None, arrays)
                return constant(np.asarray(result))
        return super()._convert_operator(op_name, inputs, attrs, opset)


def _is_short_constant(expr: Any) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and np.prod(expr.value.shape) <= _SHORT


def import_model(model: Any, shapes: Mapping[str, Shape]) -> Any:
    opsets = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    importer = _Importer({name: list(shape) for name, shape in shapes.items()}, {})
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a failing op's operands
        return importer.from_onnx(model.graph, opsets[0] if opsets else 1)
