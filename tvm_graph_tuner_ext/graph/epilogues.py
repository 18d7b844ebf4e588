"""The element-wise steps that a kernel runs on its result, and a workload with those steps."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from .sizes import substituted
from .workloads import BYTES, FLOAT64_FUNCTIONS, Workload, from_stored, to_stored

# The number type of each kind of epilogue argument that is a whole tensor.
TENSORS = {"tensor": "float32", **{f"tensor_{dtype}": dtype for dtype in (*BYTES, "int32")}}


class Operand(NamedTuple):
    """An input of an epilogue step.

    "step": the result of step `value`, where 0 is the kernel's own result and 1 the first step's.
    "scalar": the number `value`.
    "channel": epilogue argument `value`, a constant with one number per output channel.
    "plane": epilogue argument `value`, with one number per image and output channel.
    "tensor": epilogue argument `value`, with the output's shape and layout. `TENSORS` has the
    kinds for other number types.
    """

    kind: str
    value: int | float


class Step(NamedTuple):
    op: str  # one of STEP_OPS
    operands: tuple[Operand, ...]


# TVM leaves these to the C library, one element at a time. A power of float64 has no kernel,
# since it must be rounded only once.
LIBRARY_OPS = (*FLOAT64_FUNCTIONS, "power")
# prelu(x, slope) is x where x > 0, else x * slope. gate(x, y) is x * sigmoid(y), as in SiLU.
# if_less(x, y, yes, no) is yes where x < y, else no.
# Steps compute in float32. Those named after a byte type round to its nearest value, and the last
# step's name gives the result's type.
STEP_OPS = frozenset(
    ["add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu", "gate"]
    + [*LIBRARY_OPS, "gelu", "sqrt", "rsqrt", "abs", "negative", "if_less", "if_less_equal"]
    + ["multiply_add", "floor", "ceil", "round_even", "float32", *BYTES]
)


@dataclass(frozen=True)
class Task:
    """A workload with the element-wise steps that run on its result before it is stored."""

    workload: Workload
    epilogue: tuple[Step, ...] = ()

    @property
    def epilogue_arguments(self) -> list[str]:
        """The kind of each epilogue argument, in order."""
        operands = (operand for step in self.epilogue for operand in step.operands)
        kinds = {o.value: o.kind for o in operands if o.kind in ("channel", "plane", *TENSORS)}
        return [kinds[index] for index in sorted(kinds)]

    @property
    def result_type(self) -> str:
        if not self.epilogue:
            return self.workload.dtypes[2]
        return self.epilogue[-1].op if self.epilogue[-1].op in BYTES else "float32"

    @property
    def anonymous(self) -> "Task":
        """With its open sizes named by their order, which is all that its kernel knows of them.

        So the experts of a mixture, which each count their own tokens, share code and trials.
        """
        symbols = enumerate(self.workload.symbols)
        renamed = {symbol: replace(symbol, name=f"size{i:03}").size for i, symbol in symbols}
        return substituted(self, renamed.__getitem__) if renamed else self

    def to_json(self) -> dict[str, Any]:
        return {**to_stored(self.workload), "epilogue": self.epilogue}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Task":
        workload = from_stored({name: data[name] for name in data if name != "epilogue"})
        return Task(workload, msgspec.convert(data["epilogue"], tuple[Step, ...]))
