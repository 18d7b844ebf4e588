"""The element-wise steps of an epilogue, on whole vectors."""

from collections.abc import Callable, Sequence

from ...graph.epilogues import Operand, Step
from ...graph.workloads import BYTES
from .builder import Builder, Expr
from .functions import FUNCTIONS, WHOLE


def apply_steps(
    b: Builder, steps: Sequence[Step], value: Expr, lanes: int, argument: Callable[[Operand], Expr]
) -> Expr:
    """The last step's result. `argument` loads a "channel" or "tensor" operand."""
    if not steps:
        return value
    results = [b.to_float(value, lanes)]
    for step in steps:
        if len(results) > 1:
            results[-1] = b.let(results[-1])
        operands = []
        ordered = _in_order(step)
        for place, operand in enumerate(ordered):
            if operand.kind == "step":
                given = results[int(operand.value)]
            elif operand.kind == "scalar":
                given = b.splat(operand.value, lanes)
            else:
                given = b.to_float(argument(operand), lanes)
            # TVM would take x - x and x * 0 for 0, and x <= x for true, unless they are hidden.
            is_zero_slope = step.op == "prelu" and operand == Operand("scalar", 0)
            operands.append(b.let(given) if is_zero_slope or operand in ordered[:place] else given)
        if len(results) == len(steps) and step.op in BYTES:
            bits = b.bits(_saturated(b, lanes, operands[0], step.op), "int32", lanes)
            return b.cast(bits, step.op, lanes)
        results.append(_STEPS[step.op](b, lanes, *operands))
    return results[-1]


def _in_order(step: Step) -> Sequence[Operand]:
    """An extreme tests its first operand for NaN, which costs least where that is a constant."""
    if step.op not in ("maximum", "minimum"):
        return step.operands
    return sorted(step.operands, key=lambda operand: operand.kind not in ("scalar", "channel"))


def _saturated(b: Builder, lanes: int, x: Expr, dtype: str) -> Expr:
    """`WHOLE` plus the nearest value of a byte type. NaN gives the least, as in ONNX Runtime."""
    low = 0 if dtype == "uint8" else -128
    return b.let(b.min(b.max(x, b.splat(low, lanes)), b.splat(low + 255, lanes)) + WHOLE)


_STEPS: dict[str, Callable[..., Expr]] = {
    "add": lambda b, lanes, x, y: x + y,
    "subtract": lambda b, lanes, x, y: x - y,
    "multiply": lambda b, lanes, x, y: x * y,
    "divide": lambda b, lanes, x, y: x / y,
    "maximum": lambda b, lanes, x, y: b.maximum(x, y),
    "minimum": lambda b, lanes, x, y: b.minimum(x, y),
    "prelu": lambda b, lanes, x, slope: b.tir.Select(x > b.splat(0, lanes), x, x * slope),
    "if_less": lambda b, lanes, x, y, yes, no: b.tir.Select(x < y, yes, no),
    "if_less_equal": lambda b, lanes, x, y, yes, no: b.tir.Select(x <= y, yes, no),
    **FUNCTIONS,
    "sqrt": lambda b, lanes, x: b.tir.sqrt(x),
    "rsqrt": lambda b, lanes, x: b.splat(1, lanes) / b.tir.sqrt(x),
    "floor": lambda b, lanes, x: b.tir.floor(x),
    "ceil": lambda b, lanes, x: b.tir.ceil(x),
    "abs": lambda b, lanes, x: b.tir.abs(x),
    "negative": lambda b, lanes, x: x * -1.0,
    "multiply_add": lambda b, lanes, x, y, z: x * y + z,
    "round_even": lambda b, lanes, x: b.tir.nearbyint(x),
    "float32": lambda b, lanes, x: x,
    "uint8": lambda b, lanes, x: _saturated(b, lanes, x, "uint8") - WHOLE,
    "int8": lambda b, lanes, x: _saturated(b, lanes, x, "int8") - WHOLE,
}
