"""Workloads that treat each row of a matrix alike. Their `shape` is rows and columns."""

from dataclasses import dataclass
from typing import ClassVar

from ..layouts import Shape
from .base import Count, Finite, Weighted, Workload


@dataclass(frozen=True)
class Dense(Weighted):
    ops = ("dense",)
    ranks = (2,)

    @property
    def weight_shape(self) -> Shape:
        """The weight has a row for each output."""
        return self.channels, self.shape[1]

    @property
    def out_shape(self) -> Shape:
        return self.shape[0], self.channels


@dataclass(frozen=True)
class RowWise(Workload):
    """An op whose result has the shape of its data."""

    ranks: ClassVar[tuple[int, ...]] = (2,)

    @property
    def has_epilogue(self) -> bool:
        return True


@dataclass(frozen=True)
class Softmax(RowWise):
    ops = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Norm(RowWise):
    """A norm over each row. Its scale and its shift are the epilogue."""

    ops = ("layer_norm", "rms_norm")

    epsilon: Finite


@dataclass(frozen=True)
class Lookup(RowWise):
    """Rows of a table. The data is one index for each row of `shape`."""

    ops = ("lookup",)

    table_rows: Count


@dataclass(frozen=True)
class Elementwise(RowWise):
    """It is nothing but its epilogue, and so takes an image too."""

    ops = ("map",)
    ranks = (2, 4)
