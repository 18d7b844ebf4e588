"""A model whose roundings differ from run to run, as those of two right runtimes do.

How far its outputs then move is the error that the reference itself may have on those inputs.
"""

from itertools import count
from typing import Any

from onnx import TensorProto

from ..onnx.converters.narrow_weights import IN_BYTES
from .editing import Editor

_ROUNDING = 4e-6  # of a result
_SMALL_VALUES = 1e-6  # of 1, for the activations whose small values are differences of large ones
_TIPPING = 2e-5  # of a quantizer's scale, which takes a few values in a thousand to the next step

# Sums, whose order is free, and functions, which each runtime approximates in its own way.
_INEXACT_NAMES = """
    Conv ConvTranspose DeformConv Gemm MatMul Einsum Det DFT STFT Attention QAttention
    AveragePool GlobalAveragePool LpPool GlobalLpPool Resize GridSample RoiAlign CumSum
    ReduceSum ReduceMean ReduceProd ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    BatchNormalization InstanceNormalization GroupNormalization LayerNormalization LRN
    RMSNormalization LpNormalization MeanVarianceNormalization SkipLayerNormalization
    EmbedLayerNormalization Softmax LogSoftmax Exp Log Pow Erf Sigmoid Softplus Mish
    FusedConv FusedGemm FusedMatMul MatMulNBits MultiHeadAttention GroupQueryAttention MoE QMoE
    SimplifiedLayerNormalization SkipSimplifiedLayerNormalization LinearAttention
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh
"""
_CANCELLING_NAMES = "Gelu FastGelu BiasGelu QuickGelu Swish Elu Selu Celu RNN GRU LSTM"
_INEXACT = set(_INEXACT_NAMES.split())
_CANCELLING = set(_CANCELLING_NAMES.split())
_LAST_WITH_DRAWS = 21  # in later opsets ONNX Runtime has none, and the last digits stand in
_QUANTIZERS = "QuantizeLinear", "DynamicQuantizeLinear"


def is_inexact(node: Any) -> bool:
    return node.op_type in _INEXACT or node.op_type in _CANCELLING


def rounds_inside(node: Any) -> bool:
    """Whether it rounds its first operand to bytes, which no tensor shows."""
    is_allowed = any(x.name == "accuracy_level" and x.i == IN_BYTES for x in node.attribute)
    return is_allowed or node.op_type in ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


def shake(model: Any) -> None:
    seeds = count(1)

    def noise(editor: Editor, x: str, centre: float, size: float) -> str:
        # Neighbouring seeds would begin with nearly the same number.
        seed = float(next(seeds) * 1_000_003 % (1 << 24))
        if editor.opset <= _LAST_WITH_DRAWS:
            return editor.op(
                "RandomUniformLike", x, seed=seed, low=centre - size, high=centre + size
            )
        wave = editor.op("Sin", editor.op("Mul", x, editor.number(seed + (1 << 24))))
        wave = editor.op("Where", editor.op("IsNaN", wave), editor.number(0), wave)
        return editor.op("Add", editor.op("Mul", wave, editor.number(size)), editor.number(centre))

    def rounded(editor: Editor, x: str, name: str = "") -> str:
        """Whole numbers are exact in any runtime, and stay."""
        moved = editor.op("Mul", x, noise(editor, x, 1.0, _ROUNDING))
        if not editor.has_where:
            return editor.op("Identity", moved, to_name=name)
        is_fraction = editor.op("Less", editor.op("Floor", x), x)
        return editor.op("Where", is_fraction, moved, x, to_name=name)

    def edit(editor: Editor, node: Any) -> None:
        op = node.op_type
        if (op in _QUANTIZERS or rounds_inside(node)) and _may_be_float(editor, node.input[0]):
            node.input[0] = rounded(editor, node.input[0])
            for level in (x for x in node.attribute if x.name == "accuracy_level"):
                level.i = 0  # it allows a rounding, and a right runtime may do without
        elif op == "QGemm" or op.startswith("QLinear"):
            place = {"QLinearConcat": 0, "QLinearWhere": 2}.get(op, 1)
            if _may_be_float(editor, scale := node.input[place]):
                node.input[place] = editor.op("Mul", scale, noise(editor, scale, 1.0, _TIPPING))
        is_float = node.output and node.output[0] and _may_be_float(editor, node.output[0])
        if is_float and op in _CANCELLING:
            result, name = editor.add_diverted(node)
            editor.op("Add", result, noise(editor, result, 0.0, _SMALL_VALUES), to_name=name)
        elif is_float and op in _INEXACT:
            rounded(editor, *editor.add_diverted(node))
        else:
            editor.add(node)

    Editor(model, "shaken").replace_nodes(edit)


def _may_be_float(editor: Editor, tensor: str) -> bool:
    return editor.type_of(tensor) in (0, TensorProto.FLOAT)
