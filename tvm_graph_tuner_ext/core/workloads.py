"""What a kernel computes: the plain data that plans, stores and backends exchange."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import msgspec

from .layouts import Shape

# The layout of a dense layer's matrices, which never changes.
MATRIX = "NC"


class Lrn(NamedTuple):
    """x / (bias + alpha / size * the sum of the squares of `size` channels) ** beta."""

    size: int
    bias: float
    alpha: float
    beta: float


@dataclass(frozen=True)
class Workload:
    """One operator at one size, in logical NCHW (or, for dense, rows by columns)."""

    op: str  # conv2d, dense, max_pool2d, avg_pool2d, lrn, channel_shuffle or copy
    shape: Shape
    channels: int  # of the output
    window: Shape = (1, 1)
    strides: Shape = (1, 1)
    padding: Shape = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: Shape = (1, 1)
    groups: int = 1  # of a conv, or of a channel shuffle
    dtypes: tuple[str, ...] = ("float32", "float32", "float32")  # data, weight, output
    # How `counted_padding` and `lrn` are stored. `of_avg_pool` and `of_lrn` set it.
    extra: tuple[int | float, ...] = ()

    @staticmethod
    def of_avg_pool(
        shape: Shape,
        window: Shape,
        strides: Shape = (1, 1),
        padding: Shape = (0, 0, 0, 0),
        counted_padding: Shape = (0, 0, 0, 0),
    ) -> "Workload":
        return Workload(
            "avg_pool2d", shape, shape[1], window, strides, padding, extra=counted_padding
        )

    @staticmethod
    def of_lrn(shape: Shape, size: int, bias: float, alpha: float, beta: float) -> "Workload":
        return Workload("lrn", shape, shape[1], extra=(size, bias, alpha, beta))

    @property
    def counted_padding(self) -> Shape:
        """The part of an average pool's `padding` that counts in its divisor."""
        return tuple(map(int, self.extra)) or (0, 0, 0, 0)

    @property
    def lrn(self) -> Lrn:
        size, bias, alpha, beta = self.extra
        return Lrn(int(size), bias, alpha, beta)

    @property
    def has_weight(self) -> bool:
        return self.op in ("conv2d", "dense")

    @property
    def is_depthwise(self) -> bool:
        return self.op == "conv2d" and 1 < self.groups == self.shape[1]

    @property
    def weight_shape(self) -> Shape:
        """OIHW for a conv, (outputs, inputs) for dense."""
        matrix = (self.channels, self.shape[1] // self.groups)
        return matrix if self.op == "dense" else matrix + self.window

    @property
    def out_shape(self) -> Shape:
        sizes = []
        for i, size in enumerate(self.shape[2:]):
            span = (self.window[i] - 1) * self.dilation[i] + 1
            padded = size + self.padding[i] + self.padding[i + 2]
            sizes.append((padded - span) // self.strides[i] + 1)
        return (self.shape[0], self.channels, *sizes)

    @property
    def flops(self) -> int:
        per_output = 2 * math.prod(self.weight_shape[1:]) if self.has_weight else 1
        return math.prod(self.out_shape) * max(per_output, math.prod(self.window))

    @property
    def number_types(self) -> str:
        return number_types(self.dtypes)

    def __str__(self) -> str:
        text = f"{self.op} {'x'.join(map(str, self.shape))} -> {self.channels}"
        if self.op == "conv2d" or self.op.endswith("pool2d"):
            text += f" k{self.window[0]}x{self.window[1]} s{self.strides[0]}"
        return text + (f" g{self.groups}" if self.groups > 1 else "")


def number_types(dtypes: tuple[str, ...]) -> str:
    """In a user's words: "float32", "uint8 x int8" or "float16 into float32"."""
    data, weight, output = dtypes
    operands = data if data == weight else f"{data} x {weight}"
    usual = output == data or (output == "int32" and "int" in data)
    return operands if usual else f"{operands} into {output}"


class Operand(NamedTuple):
    """An input of an epilogue step.

    "step": the result of step `value`, where 0 is the kernel's own result and 1 the first step's.
    "scalar": the number `value`.
    "channel": epilogue argument `value`, a constant with one number per output channel.
    "tensor": epilogue argument `value`, with the output's shape and layout.
    """

    kind: str
    value: int | float


class Step(NamedTuple):
    op: str  # one of STEP_OPS
    operands: tuple[Operand, ...]


# prelu(x, slope) is x where x > 0, else x * slope.
STEP_OPS = frozenset(
    ["add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu"]
    + ["sigmoid", "tanh", "exp", "erf", "sqrt", "abs", "negative"]
)


@dataclass(frozen=True)
class Task:
    """A workload with the element-wise steps that run on its result before it is stored."""

    workload: Workload
    epilogue: tuple[Step, ...] = ()

    @property
    def epilogue_arguments(self) -> list[str]:
        """The kind of each epilogue argument, "channel" or "tensor", in order."""
        operands = (operand for step in self.epilogue for operand in step.operands)
        kinds = {o.value: o.kind for o in operands if o.kind in ("channel", "tensor")}
        return [kinds[index] for index in sorted(kinds)]

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.workload), "epilogue": self.epilogue}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Task":
        if unknown := data.keys() - {"epilogue", *Workload.__annotations__}:
            raise ValueError(f"a workload has no field {min(unknown)!r}")
        steps = msgspec.convert(data["epilogue"], tuple[Step, ...])
        return Task(msgspec.convert(data, Workload), steps)
