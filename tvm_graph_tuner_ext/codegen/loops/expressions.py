"""An element-wise op as an expression of C. runtime/loops.h has the functions that it calls."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.ops.dynamic import MIX
from ...graph.ops.quantized import QUANTIZE

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The types in which they are computed. A float16 is rounded again after each op.
NUMBER_TYPES = {
    **{name: f"{name}_t" for name in _INTEGERS},
    "bool": "uint8_t",
    "float16": "float",
    "float32": "float",
    "float64": "double",
}

_OPERATORS = {
    **dict(add="+", subtract="-", multiply="*", divide="/"),
    **dict(left_shift="<<", right_shift=">>", bitwise_and="&", bitwise_or="|", bitwise_xor="^"),
    **dict(equal="==", not_equal="!=", less="<", less_equal="<=", greater=">", greater_equal=">="),
    **dict(logical_and="&", logical_or="|", logical_xor="^"),
}
_OF_LIBM = """
    log sqrt erf sin cos tan sinh cosh asin acos atan asinh acosh atanh floor ceil trunc
"""
# {f} is the suffix of libm's functions, and {kind} that of ours.
_FORMS = {
    **{op: f"{{0}} {operator} {{1}}" for op, operator in _OPERATORS.items()},
    **{op: f"{op}{{f}}({{0}})" for op in _OF_LIBM.split()},
    **{op: f"{op}_{{kind}}({{0}}, {{1}})" for op in ("maximum", "minimum", "mod", "floor_mod")},
    "floor_divide": "floor_divide_{kind}({0}, {1})",
    "abs": "abs_{kind}({0})",
    "sign": "sign_{kind}({0})",
    "power": "pow{f}({0}, {1})",
    "round_even": "nearbyint{f}({0})",
    "negative": "-{0}",
    "bitwise_not": "~{0}",
    "logical_not": "!{0}",
    "isnan": "isnan((double){0}) != 0",
    "isinf": "isinf((double){0}) != 0",
    "isfinite": "isfinite((double){0}) != 0",
    "rsqrt": "1 / sqrt{f}({0})",
    "sigmoid": "1 / (1 + exp_{kind}(-{0}))",
    "exp": "exp_{kind}({0})",
    "tanh": "tanh_{kind}({0})",
    "where": "chosen_{kind}({0}, {1}, {2})",
    "guarded": "{0} ? {1} : {2}",
    "nn.relu": "maximum_{kind}({0}, 0)",
    "nn.leaky_relu": "leaky_relu_{kind}({0}, {alpha})",
    "clip": "maximum_{kind}(minimum_{kind}({0}, {a_max}), {a_min})",
    MIX: "mixed({0})",
    "inside": "(uint64_t){0} < (uint64_t){1}",
    "wrap": "wrapped({0}, {1})",
    "clamp": "maximum_signed(minimum_signed({0}, {1} - 1), 0)",
}
ELEMENTWISE_OPS = (*_FORMS, "cast", QUANTIZE)
# Those of float32 for which a compiler has vectors.
_IN_VECTORS = """
    add subtract multiply divide negative abs maximum minimum clip where nn.relu nn.leaky_relu
    exp sigmoid tanh sqrt rsqrt equal not_equal less less_equal greater greater_equal
"""
IN_VECTORS = frozenset(_IN_VECTORS.split())
_ROUNDINGS = "floor", "ceil", "trunc", "round_even"


def number(value: float, dtype: str) -> str:
    if "float" not in dtype:
        if dtype != "bool":
            value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
        return f"({NUMBER_TYPES[dtype]}){int(value) % 2**64}u"
    if math.isfinite(value):
        return f"({NUMBER_TYPES[dtype]}){float(value).hex()}"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"


def expression(
    op: str, operands: Sequence[str], operand_type: str, dtype: str, attrs: dict[str, Any]
) -> str:
    """`operand_type` is that of the last operand."""
    if op in ("cast", QUANTIZE):
        text = _converted(op, operands[0], operand_type, dtype)
    elif op in _ROUNDINGS and "float" not in dtype:
        text = operands[0]
    else:
        numbers = {name: number(value, dtype) for name, value in attrs.items()}
        suffix = "f" if NUMBER_TYPES[operand_type] == "float" else ""
        text = _FORMS[op].format(*operands, f=suffix, kind=_kind(operand_type), **numbers)
    if dtype == "float16":
        return f"of_half(to_half({text}))"
    return f"(({NUMBER_TYPES[dtype]})({text}))"


def _kind(dtype: str) -> str:
    if "float" in dtype:
        return NUMBER_TYPES[dtype]
    return "signed" if dtype.startswith("int") else "unsigned"


def _converted(op: str, x: str, source: str, target: str) -> str:
    if op == QUANTIZE:
        ends = np.iinfo(target)
        return f"quantized({x}, {ends.min}, {ends.max})"
    if target == "bool":
        return f"{x} != 0"
    if "float" in source and "int" in target:  # C leaves open what does not fit
        return f"truncated({x}, {number(np.iinfo(target).min, 'int64')})"
    return x
