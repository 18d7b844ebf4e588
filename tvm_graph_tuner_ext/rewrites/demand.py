"""Finding the tensors of which every reader needs only the same part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ..graph.builder import Tensor
from ..graph.graph import Graph, Node
from ..graph.ops import CONV, DENSE
from ..graph.ops.quantized import QUANTIZE
from ..graph.sizes import Undecided
from ..graph.workloads import BYTES
from .rewriter import Operation, Rewriter

Part = TypeVar("Part", bound=Hashable)
_PRODUCTS = (CONV, DENSE, "matmul")
_DEEPEST = 200  # ops, which keeps the recursion within Python's limit


class Demand(Generic[Part]):
    """The ops that could compute just a part of their result, since no reader needs the rest.

    `read_by` gives the part of its first input that an op reads, if that is not all of it.
    `needed_for` gives the part of each input that an op needs for a part of its result, with None
    for the whole input. It gives None itself if the op cannot compute a part.
    """

    def __init__(
        self,
        graph: Graph,
        read_by: Callable[[Graph, Node], Part | None],
        needed_for: Callable[[Graph, Node, Part], Sequence[Part | None] | None],
    ) -> None:
        self.reads: dict[int, Part] = {}  # by the result of the op that reads a part
        self.parts: dict[int, Part] = {}  # by the result of the op that could compute one
        self.needs: dict[int, Sequence[Part | None]] = {}  # of those ops' inputs
        # Where integers stand for floats, each layer must stay as the file has it.
        if not any(_rounds_to_bytes(graph, node) for node in graph.nodes):
            self._walk(graph, read_by, needed_for)
        self._saving: set[int] = set()
        for node in graph.nodes:
            is_narrowed = node.outputs[0] in self.parts
            if is_narrowed and (node.op in _PRODUCTS or not self._saving.isdisjoint(node.inputs)):
                self._saving.add(node.outputs[0])

    def saves_work(self, value: int) -> bool:
        """Whether a conv or a product would shrink, if the tensor's op computed only its part."""
        return value in self._saving

    def _walk(
        self,
        graph: Graph,
        read_by: Callable[[Graph, Node], Part | None],
        needed_for: Callable[[Graph, Node, Part], Sequence[Part | None] | None],
    ) -> None:
        wanted: dict[int, Part | None] = dict.fromkeys(graph.outputs)
        for node in reversed(graph.nodes):
            result = node.outputs[0]
            needs: Sequence[Part | None] | None = None
            if (
                node.spec
                and len(node.outputs) == 1
                and graph.has_shapes(node)
                and graph.is_data(node)
            ):
                with suppress(Undecided):
                    if (part := wanted.get(result)) and (needs := needed_for(graph, node, part)):
                        self.parts[result] = part
                        self.needs[result] = needs
                    elif read := read_by(graph, node):
                        self.reads[result] = read
                        needs = [read, *(None for _ in node.inputs[1:])]
            for value, need in zip(node.inputs, needs or [None for _ in node.inputs]):
                wanted[value] = need if wanted.get(value, need) == need else None


def _rounds_to_bytes(graph: Graph, node: Node) -> bool:
    """A reader writes this as a cast of rounded floats, and a later rewrite makes it one op."""
    is_cast = node.op == "cast" and node.attrs["dtype"] in BYTES and graph.is_data(node)
    return node.op == QUANTIZE or (is_cast and graph.values[node.inputs[0]].dtype == "float32")


class Narrowing(ABC, Generic[Part]):
    """Writes the ops of a `Demand` again, so that they compute only their parts."""

    def __init__(self, r: Rewriter, demand: Demand[Part]) -> None:
        self.r = r
        self.demand = demand
        self._parts: dict[tuple[Tensor, Part], Tensor] = {}

    @abstractmethod
    def taken(self, x: Tensor, part: Part) -> Tensor:
        """The part, from the whole tensor."""

    @abstractmethod
    def computed(self, node: Operation, part: Part, depth: int) -> Tensor:
        """The part of the op's result, from those of its inputs."""

    def read_by(self, node: Operation) -> Part | None:
        """The part that the op reads, if it saves work to compute no more."""
        part = self.demand.reads.get(node.result.value)
        return part if part and self.demand.saves_work(node.inputs[0].value) else None

    def part_of(self, x: Tensor, part: Part, depth: int = _DEEPEST) -> Tensor:
        if (x, part) not in self._parts:
            source = self.r.source(x)
            if source and depth and self.demand.parts.get(x.value) == part:
                self._parts[x, part] = self.computed(source, part, depth - 1)
            else:
                self._parts[x, part] = self.taken(x, part)
        return self._parts[x, part]
