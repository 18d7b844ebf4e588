"""A Program: a model as buffers and a flat list of steps. It prints, and is rendered as C."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..graph.layouts import Shape
from ..graph.sizes import Requirement, Symbol
from .loops import Function

Kind = Literal["input", "output", "weight", "temporary"]


def bytes_of(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


@dataclass(frozen=True)
class Buffer:
    kind: Kind
    number: int  # among those of its kind
    bytes: int

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


@dataclass(frozen=True)
class BufferView:
    """Several may lie in one buffer: a reshape beside its source, or the parts of a concat."""

    buffer: Buffer
    shape: Shape
    dtype: str
    offset: int = 0  # in bytes

    @property
    def bytes(self) -> int:
        return bytes_of(self.shape, self.dtype)

    def __str__(self) -> str:
        place = f"{self.buffer}+{self.offset}" if self.offset else str(self.buffer)
        return f"{place}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class ProgramStep:
    tensors: tuple[BufferView, ...]


@dataclass(frozen=True)
class KernelCall(ProgramStep):
    """A call of a compiled function. Its results come last."""

    symbol: str
    name: str  # for people


@dataclass(frozen=True)
class LoopCall(KernelCall):
    """A call of generated C, whose one result comes last."""

    function: Function


@dataclass(frozen=True)
class Copy(ProgramStep):
    """A copy from the first tensor to the second."""


@dataclass(frozen=True)
class CheckDivisors(ProgramStep):
    subject: str  # how an error begins, such as "input 'n' holds"


@dataclass(frozen=True)
class CheckIndices(ProgramStep):
    """Each `period` indices in a row point into one of the `axes`, which take turns."""

    subject: str
    axes: Shape
    period: int


@dataclass(frozen=True)
class If(ProgramStep):
    """The steps up to its Else run if the tensor is true, and otherwise those up to its End."""


@dataclass(frozen=True)
class Else(ProgramStep):
    pass


@dataclass(frozen=True)
class End(ProgramStep):
    pass


@dataclass
class Program:
    inputs: list[tuple[str, BufferView]] = field(default_factory=list)
    outputs: list[tuple[str, BufferView]] = field(default_factory=list)
    weights: dict[Buffer, Callable[[], np.ndarray]] = field(default_factory=dict)
    steps: list[ProgramStep] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    # A temporary that lies in another in every call in which the two are as large.
    aliases: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in self.steps if isinstance(step, KernelCall)]

    def __str__(self) -> str:
        lines = [f"{tensor}  # {name!r}" for name, tensor in self.inputs + self.outputs]
        depth = 0
        for step in self.steps:
            depth -= isinstance(step, Else | End)
            name = step.name if isinstance(step, KernelCall) else type(step).__name__
            operands = f"({', '.join(map(str, step.tensors))})" if step.tensors else ""
            lines.append(f"{'  ' * depth}{name}{operands}")
            depth += isinstance(step, If | Else)
        return "\n".join(lines)
