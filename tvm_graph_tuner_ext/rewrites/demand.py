"""Finding the tensors of which every reader needs only the same part."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ..graph.graph import Graph, Node
from ..graph.ops import CONV, DENSE
from ..graph.ops.quantized import QUANTIZE
from ..graph.sizes import Undecided

Part = TypeVar("Part", bound=Hashable)
_PRODUCTS = (CONV, DENSE, "matmul")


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
        if not any(node.op == QUANTIZE for node in graph.nodes):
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
