"""The programs, none of them ours or TVM's, that can run an ONNX model."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..devices.onnx_runtime import open_session
from ..devices.worker import TrialFailed
from .apart import apart
from .inputs import Arrays

Results = tuple[str, list[Arrays]]  # the runtime's name, and the outputs for each set of inputs
# From a model, the folder of its external data, and sets of inputs.
Runtime = Callable[[Any, str, list[Arrays]], Results]

_SMALL_BYTES, _SMALL_SECONDS = 16 << 20, 120
# Where integer products have each operand and its zero point, and the result's zero point.
_PRODUCTS = {
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QAttention": ([(0, 6), (1, 7)], None),
    "QGemm": ([(0, 2), (3, 5)], 8),
}


def onnx_runtime(model: Any, folder: str, runs: list[Arrays]) -> Results:
    def run() -> Results:
        _make_products_unsigned(model.graph)
        name, session = open_session(model.SerializeToString(), folder, 1, optimised=False)
        names = [output.name for output in model.graph.output]
        return name, [dict(zip(names, session.run(names, inputs))) for inputs in runs]

    return apart(run)


def reference_evaluator(model: Any, folder: str, runs: list[Arrays]) -> Results:
    def run() -> Results:
        from onnx.reference import ReferenceEvaluator

        onnx.load_external_data_for_model(model, folder)
        if model.ByteSize() > _SMALL_BYTES:
            raise TrialFailed("the model is too large for it")
        evaluator = ReferenceEvaluator(model)
        outputs = [dict(zip(evaluator.output_names, evaluator.run(None, x))) for x in runs]
        return f"the reference evaluator of onnx {onnx.__version__}", outputs

    return apart(run, _SMALL_SECONDS)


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
        names, after = [*node.input, *[""] * 9], []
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
                nodes.append(_constant(node.input[slot], np.array(128, "uint8")))
        nodes += [node, *after]
    if len(nodes) > len(graph.node):
        del graph.node[:]
        graph.node.extend(nodes)


def _shifted(source: str, result: str, shift: int) -> Iterator[Any]:
    wide, by, moved = (f"{result}/{part}" for part in ("wide", "shift", "shifted"))
    narrow = TensorProto.UINT8 if shift > 0 else TensorProto.INT8
    yield _constant(by, np.array(shift, "int32"))
    yield helper.make_node("Cast", [source], [wide], to=TensorProto.INT32)
    yield helper.make_node("Add", [wide, by], [moved])
    yield helper.make_node("Cast", [moved], [result], to=narrow)


def _constant(name: str, array: np.ndarray) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
