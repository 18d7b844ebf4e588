"""A Program while it is written: the buffer of each value, and what each block has proved."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..graph.graph import Graph
from ..graph.layouts import Shape
from ..graph.needs import listed, needs_of_tensor
from ..graph.sizes import Requirement, Symbol, equal, is_open, symbols_in
from .checks import CHECK
from .program import (
    Buffer,
    BufferView,
    Copy,
    Define,
    Kind,
    Program,
    ProgramStep,
    Require,
    Reserve,
    bytes_of,
)

_ALIASES = ("reshape", CHECK)


@dataclass
class _Block:
    defined: set[Symbol]  # the sizes that have their values by now
    tested: set[int] = field(default_factory=set)  # the gaps of the requirements so far
    waiting: list[Requirement] = field(default_factory=list)  # for a size to be defined


class Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.program = Program(symbols=graph.symbols)
        self.buffers: dict[int, Buffer] = {}  # of the values that are no aliases
        self._sources: dict[int, int] = {}  # of those that are
        self._numbers = itertools.count()
        self._chosen = set(graph.symbols)
        self._blocks = [_Block(set(graph.symbols))]
        for node in graph.nodes:
            if node.op in _ALIASES:
                self._sources[node.outputs[0]] = self.source(node.inputs[0])

    def add(self, step: ProgramStep) -> None:
        self.program.steps.append(step)

    # Tensors.

    def source(self, value: int) -> int:
        return self._sources.get(value, value)

    def is_late(self, sizes: object) -> bool:
        """Whether only a run tells them."""
        return not self._chosen.issuperset(symbols_in(sizes))

    def new_buffer(self, shape: Shape, dtype: str) -> Buffer:
        """Sizes need make no sense in a block that does not run, so the arena cannot have those."""
        size = bytes_of(shape, dtype)
        kind: Kind = "temporary"
        if is_open(size) and (self.is_late(size) or len(self._blocks) > 1):
            kind = "slot"
        return Buffer(kind, next(self._numbers), size)

    def view(self, value: int) -> BufferView:
        """As `tensor`, for one whose sizes are not all defined yet."""
        source = self.source(value)
        if source not in self.buffers:
            type_ = self.graph.static_type(source)
            if load := self.graph.constants.get(source):
                buffer = Buffer("weight", len(self.program.weights), bytes_of(*type_))
                self.program.weights[buffer] = load
            else:
                buffer = self.new_buffer(*type_)
            self.buffers[source] = buffer
        return BufferView(self.buffers[source], *self.graph.static_type(value))

    def tensor(self, value: int) -> BufferView:
        tensor = self.view(value)
        reason = f"a tensor cannot have the shape {listed(tensor.shape)}"
        self.require(needs_of_tensor(tensor.shape))
        self.require([equal(tensor.bytes, tensor.buffer.bytes, reason)])
        return tensor

    def target(self, value: int) -> BufferView:
        """The tensor, for a step that writes it."""
        return self.reserved(self.tensor(value))

    def reserved(self, tensor: BufferView) -> BufferView:
        if tensor.buffer.kind == "slot":
            self.add(Reserve((tensor,)))
        return tensor

    def copy(self, source: BufferView, buffer: Buffer) -> BufferView:
        target = self.reserved(BufferView(buffer, source.shape, source.dtype))
        if target.bytes:
            self.add(Copy((source, target)))
        return target

    # Sizes.

    def require(self, requirements: Iterable[Requirement]) -> None:
        """Each is tested as soon as its sizes are defined: before the run, if it can be."""
        block = self._blocks[-1]
        for requirement in requirements:
            gap = requirement.gap
            if not gap or any(gap in each.tested for each in self._blocks):
                continue
            if not block.defined.issuperset(symbols_in(gap)):
                block.waiting.append(requirement)
                continue
            block.tested.add(gap)
            if len(self._blocks) > 1 or self.is_late(gap):
                self.add(Require((), requirement))
            else:
                self.program.requirements.append(requirement)

    def assign(
        self, sizes: Sequence[int], shapes: Sequence[Shape], values: Sequence[Shape]
    ) -> None:
        """Each of the `sizes` gets what stands in `values` where it does in `shapes`."""
        found = dict(zip(itertools.chain(*shapes), itertools.chain(*values), strict=True))
        for size in sizes:
            if size in found:
                self.add(Define((), size, found[size]))

    def take_as_defined(self, sizes: Sequence[int]) -> None:
        """From here to the end of the block. The requirements that waited for them are tested."""
        self._blocks[-1].defined.update(symbols_in(sizes))
        waiting = [need for block in self._blocks for need in block.waiting]
        self._blocks[-1].waiting.clear()
        self.require(dict.fromkeys(waiting))

    @contextmanager
    def block(self, needs: Iterable[Requirement] = ()) -> Iterator[None]:
        """The steps that only some calls get to."""
        self._blocks.append(_Block(self._blocks[-1].defined.copy()))
        self.require(needs)
        yield
        self._blocks.pop()
