"""Workloads that see a tensor of any rank as a batch of matrices, and give a flat result.

Their `shape` is the batch, rows and columns. Reductions, scans, sorts and scatters work down each
column, which is called a line.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from ..layouts import Shape
from ..strided import Strided, is_run
from .base import BYTES, NUMBERS, Count, Counts, Offset, Workload, dimensions

REDUCTIONS = ("sum", "mean", "max", "min", "prod")
SCANS = ("cumsum", "cumprod")
SCATTERS = ("update", "add", "mul", "min", "max")  # how an update meets what is there
# What an attention does to its scores with an operand. "fill" replaces them, but where it is inf.
SCORE_STEPS = ("add", "multiply", "fill")
# TVM leaves these to the C library, one element at a time.
FLOAT64_FUNCTIONS = ("exp", "sigmoid", "erf", "log") + tuple(
    f"{inverse}{name}{hyperbolic}"
    for name in ("sin", "cos", "tan")
    for inverse in ("", "a")
    for hyperbolic in ("", "h")
)


@dataclass(frozen=True)
class Batched(Workload):
    ranks = (3,)

    @property
    def out_rows(self) -> int:
        return self.shape[1]

    @property
    def out_shape(self) -> Shape:
        return (self.shape[0] * self.out_rows * self.channels,)

    @property
    def _summary(self) -> str:
        return f"{self.op} {dimensions(self.shape)} -> {self.channels}{self._details}"

    def __str__(self) -> str:
        is_marked = self.dtypes[0] in (*BYTES, *NUMBERS) and self.dtypes[0] != "float32"
        return f"{self._summary} {self.dtypes[0]}" if is_marked else self._summary


@dataclass(frozen=True)
class BatchedProduct(Batched):
    """Products of activations. `shape` is the left operand's: batch, rows and depth."""

    # Where each of `tensor_shapes` lies in its argument.
    views: tuple[Strided, ...] = field(default=(), kw_only=True)

    @property
    def matrix_shapes(self) -> list[Shape]:
        """The operands that are multiplied. A kernel can also read these transposed."""
        raise NotImplementedError

    @property
    def other_shapes(self) -> list[Shape]:
        return []

    @property
    def tensor_shapes(self) -> list[Shape]:
        """The shapes of the operands, then of the result."""
        return [*self.matrix_shapes, *self.other_shapes, (*self.shape[:2], self.channels)]

    @property
    def flops(self) -> int:
        return 2 * self.shape[1] * sum(map(math.prod, self.matrix_shapes[1:]))

    @property
    def largest_tensor(self) -> int:
        return max([super().largest_tensor, *(view.size for view in self.views)])

    def _contradictions(self) -> Iterable[str]:
        if len(self.views) != len(self.tensor_shapes):
            yield f"{self.op} needs a view of each operand and of its result"
        for i, (view, shape) in enumerate(zip(self.views, self.tensor_shapes)):
            if not view.is_in_bounds:
                yield "a view must lie within its tensor"
            if not view.holds_matrices(shape, or_transposed=i < len(self.matrix_shapes)):
                yield f"a view does not hold a batch of {shape}"
        result = self.views[-1]
        *_, columns = result.axes(self.tensor_shapes[-1]) or [()]
        if result.size != result.elements or not is_run(columns):
            yield "a result must fill its tensor, row by row"


@dataclass(frozen=True)
class Matmul(BatchedProduct):
    ops = ("matmul",)

    @property
    def matrix_shapes(self) -> list[Shape]:
        batch, _, depth = self.shape
        return [self.shape, (batch, depth, self.channels)]


@dataclass(frozen=True)
class Attention(BatchedProduct):
    """The rows are queries, and the channels are the columns of the values."""

    ops = ("attention",)

    keys: Count
    score_steps: tuple[str, ...] = ()  # each is one of SCORE_STEPS
    # Whether a query whose softmax is NaN, as when all is masked, gets weights of zero.
    zeros_for_nan: bool = False

    @property
    def matrix_shapes(self) -> list[Shape]:
        """Queries, keys and values. The keys are columns."""
        batch, _, depth = self.shape
        return [self.shape, (batch, depth, self.keys), (batch, self.keys, self.channels)]

    @property
    def other_shapes(self) -> list[Shape]:
        """The scale, and an operand for each step."""
        scores = (*self.shape[:2], self.keys)
        return [(1, 1, 1), *(scores for _ in self.score_steps)]

    def _contradictions(self) -> Iterable[str]:
        if not all(step in SCORE_STEPS for step in self.score_steps):
            yield f"a score step is one of {', '.join(SCORE_STEPS)}"
        yield from super()._contradictions()

    @property
    def _details(self) -> str:
        return f" over {self.keys} keys"


@dataclass(frozen=True)
class Reduction(Batched):
    ops = REDUCTIONS

    @property
    def out_rows(self) -> int:
        return 1

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        if self.op == "mean" and "int" in self.dtypes[0]:
            yield "a mean is of floats"


@dataclass(frozen=True)
class Scan(Batched):
    ops = SCANS


@dataclass(frozen=True)
class Float64Function(Batched):
    """A function of each element. Epilogues compute in float32, so this needs its own kernel."""

    ops = FLOAT64_FUNCTIONS


@dataclass(frozen=True)
class Top(Batched):
    """The positions of each line's first `count` elements in sorted order."""

    ops = ("top",)

    count: Count
    largest_first: bool

    @property
    def out_rows(self) -> int:
        return self.count

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        if self.count > self.shape[1]:
            yield "top cannot give more than a line holds"

    @property
    def _details(self) -> str:
        return f" for {self.count} rows"


@dataclass(frozen=True)
class Scatter(Batched):
    ops = ("scatter",)

    count: Count  # the rows of each matrix of updates
    way: str  # one of SCATTERS
    whole_rows: bool  # whether an index places a row of updates, and not just one

    @property
    def largest_tensor(self) -> int:
        return max(super().largest_tensor, self.shape[0] * self.count * self.channels)

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        if self.way not in SCATTERS:
            yield "a scatter has no such way to update"

    @property
    def _details(self) -> str:
        return f" for {self.count} rows"


@dataclass(frozen=True)
class Transpose(Batched):
    """Its data is one row, which holds a tensor of `sizes`."""

    ops = ("transpose",)

    sizes: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=32)]
    order: tuple[Offset, ...]  # of those axes in the result

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        is_order = sorted(self.order) == list(range(len(self.sizes)))
        if not is_order or self.shape != (1, 1, math.prod(self.sizes)):
            yield "a transpose needs a shape of its size, and an order of those axes"

    @property
    def _summary(self) -> str:
        return f"transpose {dimensions(self.sizes)} by {self.order}"


@dataclass(frozen=True)
class Join(Batched):
    """Matrices side by side. `shape` is the result's, with a batch of one."""

    ops = ("join",)

    widths: Counts

    def _contradictions(self) -> Iterable[str]:
        yield from super()._contradictions()
        if self.shape[0] != 1 or sum(self.widths) != self.channels:
            yield "a join's parts must fill its rows"
