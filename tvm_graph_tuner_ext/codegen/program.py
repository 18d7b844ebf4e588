"""A Program: a model as buffers and a flat list of steps. It prints, and is rendered as C."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..graph.layouts import Shape
from ..graph.sizes import Requirement, Symbol, symbols_in
from .loops import Function

# A temporary lies in the arena. A slot is one whose size is known only once a call has got to it.
Kind = Literal["input", "output", "weight", "temporary", "slot"]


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
    # For a product, in floating-point operations. With little work, a call runs on one thread.
    work: int | None = field(default=None, kw_only=True)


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


@dataclass(frozen=True)
class Repeat(ProgramStep):
    """The steps up to its Until run at least once. Its tensors live through them all."""


@dataclass(frozen=True)
class Until(ProgramStep):
    """It counts a step in its first tensor. The next runs if the second is true, up to `trips`."""

    trips: int


@dataclass(frozen=True)
class Append(ProgramStep):
    """A copy of the first tensor to that row of the second which the third tells."""

    grows: bool  # whether the second is a slot that has no room for it yet


@dataclass(frozen=True)
class Define(ProgramStep):
    """An open size gets the value of its tensor, or without one that of another size."""

    size: int
    value: int = 0
    subject: str = "the model computes"


@dataclass(frozen=True)
class Require(ProgramStep):
    requirement: Requirement


@dataclass(frozen=True)
class Reserve(ProgramStep):
    """Its slot gets room for the tensor."""


@dataclass(frozen=True)
class Draw(ProgramStep):
    """Its tensor gets the seed, and the number of the call."""


@dataclass(frozen=True)
class Keep(ProgramStep):
    """Its tensors live up to here."""


@dataclass
class Program:
    inputs: list[tuple[str, BufferView]] = field(default_factory=list)
    outputs: list[tuple[str, BufferView]] = field(default_factory=list)
    weights: dict[Buffer, Callable[[], np.ndarray]] = field(default_factory=dict)
    steps: list[ProgramStep] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # those that the caller chooses
    requirements: list[Requirement] = field(default_factory=list)  # those to test before a run
    # Whether only a run tells the outputs' sizes. They are then copied to the caller after it.
    has_late_outputs: bool = False
    # By an output's number, that of the input whose memory it may take.
    caches: dict[int, int] = field(default_factory=dict)
    # A temporary that lies in another in every call in which the two are as large.
    aliases: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in self.steps if isinstance(step, KernelCall)]

    @property
    def is_random(self) -> bool:
        return any(isinstance(step, Draw) for step in self.steps)

    @property
    def measured(self) -> list[Symbol]:
        """The open sizes that its steps define, in the order in which they first do."""
        sizes = dict.fromkeys(step.size for step in self.steps if isinstance(step, Define))
        return [symbol for size in sizes for symbol in symbols_in(size)]

    def __str__(self) -> str:
        lines = [f"{tensor}  # {name!r}" for name, tensor in self.inputs + self.outputs]
        depth = 0
        for step in self.steps:
            depth -= isinstance(step, Else | End | Until)
            name = step.name if isinstance(step, KernelCall) else type(step).__name__
            operands = f"({', '.join(map(str, step.tensors))})" if step.tensors else ""
            if isinstance(step, Define):
                operands = f" {step.size} = {operands or step.value}"
            elif isinstance(step, Require):
                operands = f" {step.requirement.gap} == 0"
            lines.append(f"{'  ' * depth}{name}{operands}")
            depth += isinstance(step, If | Else | Repeat)
        return "\n".join(lines)
