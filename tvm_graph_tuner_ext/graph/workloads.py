"""What a kernel computes: the plain data that plans, stores and backends exchange."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import msgspec

from .layouts import Shape
from .strided import Strided

# The layout of matrices and of stacks of them, which never changes.
MATRIX = "NC"

RESAMPLING = ("depth_to_space", "resize_nearest", "resize_linear")
# A `shape` is N, C, H and W, but for these: rows and columns, or stacks. "map" has either.
ON_ROWS = ("dense", "layer_norm", "rms_norm", "softmax", "log_softmax", "lookup", "map")
ON_STACKS = ("matmul", "attention")
# These see a tensor as a stack too, and work down each column of each matrix: a line.
REDUCTIONS = ("sum", "mean", "max", "min", "prod")
SCANS = ("cumsum", "cumprod")
ON_LINES = (*REDUCTIONS, *SCANS, "top", "scatter")
NUMBERS = ("float32", "float64", "int32", "int64")  # what lines may hold
SCATTERS = ("update", "add", "mul", "min", "max")  # how an update meets what is there
COORDINATES = ("asymmetric", "half_pixel", "align_corners")  # how a resize maps its pixels
# What an attention does to its scores with an operand. "fill" replaces them, but where it is inf.
SCORE_STEPS = ("add", "multiply", "fill")
BYTES = ("uint8", "int8")
# The number type of each kind of epilogue argument that is a whole tensor.
TENSORS = {"tensor": "float32", **{f"tensor_{dtype}": dtype for dtype in (*BYTES, "int32")}}


class Lrn(NamedTuple):
    """x / (bias + alpha / size * the sum of the squares of `size` channels) ** beta."""

    size: int
    bias: float
    alpha: float
    beta: float


@dataclass(frozen=True)
class Workload:
    """One operator at one size. "map" is nothing but its epilogue."""

    op: str
    shape: Shape
    channels: int  # of the output
    window: Shape = (1, 1)
    strides: Shape = (1, 1)
    padding: Shape = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: Shape = (1, 1)
    groups: int = 1  # of a conv, a channel shuffle or a group norm
    dtypes: tuple[str, ...] = ("float32", "float32", "float32")  # data, weight, output
    # What only some operators have. The `of_` methods set it, and properties name its parts.
    extra: tuple[int | float, ...] = ()
    # Where each of `stacks` lies in its argument.
    views: tuple[Strided, ...] = ()
    score_steps: tuple[str, ...] = ()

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

    @staticmethod
    def of_norm(op: str, shape: Shape, epsilon: float, groups: int = 1) -> "Workload":
        return Workload(op, shape, shape[1], groups=groups, extra=(epsilon,))

    @staticmethod
    def of_lookup(count: int, table: Shape, index_type: str) -> "Workload":
        types = index_type, "float32", "float32"
        return Workload("lookup", (count, table[1]), table[1], dtypes=types, extra=table[:1])

    @staticmethod
    def of_resize(op: str, shape: Shape, plane: Shape, coordinates: str) -> "Workload":
        return Workload(op, shape, shape[1], extra=(*plane, COORDINATES.index(coordinates)))

    @staticmethod
    def of_depth_to_space(shape: Shape, block: Shape, corner: Shape, plane: Shape) -> "Workload":
        """The channels hold a block of pixels, then their channels. The result is cropped."""
        channels = shape[1] // math.prod(block)
        return Workload("depth_to_space", shape, channels, block, extra=(*plane, *corner))

    @staticmethod
    def of_matmul(sizes: Shape, views: tuple[Strided, ...]) -> "Workload":
        """`sizes` are the batch, rows, depth and columns."""
        return Workload("matmul", sizes[:3], sizes[3], views=views)

    @staticmethod
    def of_attention(
        sizes: Shape, views: tuple[Strided, ...], steps: tuple[str, ...], zeros_for_nan: bool
    ) -> "Workload":
        """`sizes` are the batch, queries, depth, keys and the values' columns."""
        extra = sizes[3], int(zeros_for_nan)
        return Workload(
            "attention", sizes[:3], sizes[4], extra=extra, views=views, score_steps=steps
        )

    @staticmethod
    def of_lines(op: str, stack: Shape, dtype: str) -> "Workload":
        """A reduction or a scan. A function of each element has one row."""
        return Workload(op, stack, stack[2], dtypes=(dtype,) * 3)

    @staticmethod
    def of_top(stack: Shape, dtype: str, count: int, largest: bool, index_type: str) -> "Workload":
        """The places of each line's first `count` in sorted order."""
        types = dtype, dtype, index_type
        return Workload("top", stack, stack[2], dtypes=types, extra=(count, int(largest)))

    @staticmethod
    def of_scatter(stack: Shape, dtype: str, indices: Shape, way: str) -> "Workload":
        """`indices` is the shape of theirs. With one column, each places a whole row."""
        extra = indices[1], SCATTERS.index(way), int(indices[2] < stack[2])
        return Workload("scatter", stack, stack[2], dtypes=(dtype, "int64", dtype), extra=extra)

    @staticmethod
    def of_transpose(shape: Shape, order: Shape, dtype: str) -> "Workload":
        size, types = math.prod(shape), (dtype,) * 3
        return Workload("transpose", (1, 1, size), size, dtypes=types, extra=(*shape, *order))

    @staticmethod
    def of_join(rows: int, widths: Shape, dtype: str) -> "Workload":
        """Matrices side by side."""
        total, types = sum(widths), (dtype,) * 3
        return Workload("join", (1, rows, total), total, dtypes=types, extra=widths)

    @property
    def widths(self) -> Shape:
        return tuple(map(int, self.extra))

    @property
    def count(self) -> int:
        """The rows that a "top" gives, or that a scatter's updates have."""
        return int(self.extra[0])

    @property
    def largest_first(self) -> bool:
        return bool(self.extra[1])

    @property
    def scatter_way(self) -> str:
        return SCATTERS[int(self.extra[1])]

    @property
    def scatters_rows(self) -> bool:
        return bool(self.extra[2])

    @property
    def permutation(self) -> tuple[Shape, Shape]:
        """A transpose's input shape, and the order of its axes in the result."""
        numbers, rank = tuple(map(int, self.extra)), len(self.extra) // 2
        return numbers[:rank], numbers[rank:]

    @property
    def epsilon(self) -> float:
        return self.extra[0]

    @property
    def keys(self) -> int:
        """Of an attention, or the rows of a lookup's table."""
        return int(self.extra[0])

    @property
    def zeros_for_nan(self) -> bool:
        """Whether a query whose softmax is NaN, as when all is masked, gets shares of zero."""
        return bool(self.extra[1])

    @property
    def coordinates(self) -> str:
        return COORDINATES[int(self.extra[2])]

    @property
    def corner(self) -> Shape:
        return tuple(map(int, self.extra[2:]))

    @property
    def stacks(self) -> list[Shape]:
        """The shapes of the operands, then of the result. Keys are depth by keys."""
        batch, rows, depth = self.shape
        result = batch, rows, self.channels
        if self.op == "matmul":
            return [self.shape, (batch, depth, self.channels), result]
        keys, values = (batch, depth, self.keys), (batch, self.keys, self.channels)
        biases = [(batch, rows, self.keys)] * len(self.score_steps)
        return [self.shape, keys, values, (1, 1, 1), *biases, result]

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
    def has_zero_point(self) -> bool:
        """Whether a third operand, one integer, stands for zero in the data and its padding."""
        return self.has_weight and self.extra == (1,)

    @property
    def has_epilogue(self) -> bool:
        """Whether the element-wise ops after it run in its kernel."""
        if self.op == "avg_pool2d":
            return self.dtypes[0] in BYTES
        return self.op in ("conv2d", "group_norm", *ON_ROWS, *RESAMPLING)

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
        if self.op in ON_STACKS:  # flat, as its view gives the order
            return (math.prod(self.shape[:2]) * self.channels,)
        if len(self.shape) == 3:
            rows = 1 if self.op in REDUCTIONS else self.count if self.op == "top" else self.shape[1]
            return (self.shape[0] * rows * self.channels,)
        if self.op in RESAMPLING:
            return (self.shape[0], self.channels, *map(int, self.extra[:2]))
        sizes = []
        for i, size in enumerate(self.shape[2:]):
            span = (self.window[i] - 1) * self.dilation[i] + 1
            padded = size + self.padding[i] + self.padding[i + 2]
            sizes.append((padded - span) // self.strides[i] + 1)
        return (self.shape[0], self.channels, *sizes)

    @property
    def flops(self) -> int:
        if self.op in ON_STACKS:
            batch, rows, depth = self.shape
            each = (
                depth * self.channels
                if self.op == "matmul"
                else self.keys * (depth + self.channels)
            )
            return 2 * batch * rows * each
        per_output = 2 * math.prod(self.weight_shape[1:]) if self.has_weight else 1
        return math.prod(self.out_shape) * max(per_output, math.prod(self.window))

    @property
    def number_types(self) -> str:
        return number_types(self.dtypes)

    def __str__(self) -> str:
        text = f"{self.op} {'x'.join(map(str, self.shape))} -> {self.channels}"
        if self.op == "conv2d" or self.op.endswith("pool2d"):
            text += f" k{self.window[0]}x{self.window[1]} s{self.strides[0]}"
        if self.op == "transpose":
            shape, order = self.permutation
            text = f"transpose {'x'.join(map(str, shape))} by {order}"
        if self.op in ("top", "scatter"):
            text += f" for {self.count} rows"
        if self.op == "attention":
            text += f" over {self.keys} keys"
        if self.op in RESAMPLING:
            text += f"x{self.out_shape[2]}x{self.out_shape[3]}"
        text += f" g{self.groups}" if self.groups > 1 else ""
        marked = (*BYTES, *NUMBERS[1:]) if len(self.shape) == 3 else BYTES
        return text + "".join(f" {dtype}" for dtype in self.dtypes[:1] if dtype in marked)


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
    "plane": epilogue argument `value`, with one number per image and output channel.
    "tensor": epilogue argument `value`, with the output's shape and layout. `TENSORS` has the
    kinds for other number types.
    """

    kind: str
    value: int | float


class Step(NamedTuple):
    op: str  # one of STEP_OPS
    operands: tuple[Operand, ...]


# What TVM leaves to the C library, one element at a time.
LIBRARY_OPS = ("exp", "sigmoid", "erf", "log", "power") + tuple(
    f"{inverse}{name}{hyperbolic}"
    for name in ("sin", "cos", "tan")
    for inverse in ("", "a")
    for hyperbolic in ("", "h")
)
# Those of one operand have a kernel in float64 too. A power there must be rounded only once.
FLOAT64_FUNCTIONS = tuple(op for op in LIBRARY_OPS if op != "power")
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

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self.workload)
        if not self.workload.views:
            del fields["views"], fields["score_steps"]
        return {**fields, "epilogue": self.epilogue}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Task":
        if unknown := data.keys() - {"epilogue", *Workload.__annotations__}:
            raise ValueError(f"a workload has no field {min(unknown)!r}")
        steps = msgspec.convert(data["epilogue"], tuple[Step, ...])
        return Task(msgspec.convert(data, Workload), steps)
