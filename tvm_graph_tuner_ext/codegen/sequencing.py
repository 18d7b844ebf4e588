"""From a graph whose ops are all compiled to a Program."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..graph.branches import Branch, nodes_by_branch, walk_branches
from ..graph.graph import Graph, Node
from ..graph.needs import distinct, listed, needs_of_tensor
from ..graph.sizes import equal
from ..kernels.arguments import check_arguments, signature
from ..kernels.families import are_adjacent, function_name
from ..kernels.spec import Kernel
from .checks import CHECK
from .compiler import EXTERN
from .loops import LOOP
from .program import (
    Buffer,
    BufferView,
    CheckDivisors,
    CheckIndices,
    Copy,
    Else,
    End,
    If,
    KernelCall,
    Kind,
    LoopCall,
    Program,
    bytes_of,
)

_ALIASES = ("reshape", CHECK)

SymbolOf = Callable[[Sequence[Kernel]], str]


def functions_of(node: Node) -> list[Sequence[Kernel]]:
    """The functions that a "kernel" node calls. A concat has one for each part, if it can."""
    kernels = node.attrs["kernels"]
    return [[kernel] for kernel in kernels] if are_adjacent(kernels) else [kernels]


def output_names(graph: Graph) -> list[str]:
    return list(graph.output_names) or [f"output_{i}" for i in range(len(graph.outputs))]


def program_of(graph: Graph, symbol_of: SymbolOf) -> Program:
    """The graph has only kernels, EXTERN and LOOP nodes, reshapes, checks and branches."""
    return _Sequencer(graph.pruned(), symbol_of).run()


class _Sequencer:
    def __init__(self, graph: Graph, symbol_of: SymbolOf) -> None:
        self.graph = graph
        self.symbol_of = symbol_of
        self.members = nodes_by_branch(graph)
        self.program = Program(symbols=graph.symbols, requirements=list(graph.requirements))
        self.temporaries = itertools.count()
        self.buffers: dict[int, Buffer] = {}  # of the values that are no aliases
        self.sources: dict[int, int] = {}  # of those that are
        for node in graph.nodes:
            if node.op in _ALIASES:
                self.sources[node.outputs[0]] = self._source(node.inputs[0])

    def run(self) -> Program:
        graph = self.graph
        program = self.program
        for number, (name, value) in enumerate(graph.inputs.items()):
            self.buffers[value] = self._new_buffer("input", number, value)
            program.inputs.append((name, self._tensor(value)))
        copied = []
        for number, (name, value) in enumerate(zip(output_names(graph), graph.outputs)):
            output = BufferView(
                self._new_buffer("output", number, value), *graph.static_type(value)
            )
            program.outputs.append((name, output))
            source = self._source(value)
            if source in self.buffers or source in graph.constants:
                copied.append((value, output))
            else:  # it is computed straight into the caller's memory
                self.buffers[source] = output.buffer
        walk_branches(self._branch)
        for value, output in copied:
            self._copy(self._tensor(value), output)
        program.requirements = distinct(program.requirements)
        return program

    def _source(self, value: int) -> int:
        return self.sources.get(value, value)

    def _new_buffer(self, kind: Kind, number: int, value: int) -> Buffer:
        return Buffer(kind, number, bytes_of(*self.graph.static_type(value)))

    def _tensor(self, value: int) -> BufferView:
        source = self._source(value)
        if source not in self.buffers:
            if load := self.graph.constants.get(source):
                self.buffers[source] = self._new_buffer("weight", len(self.program.weights), source)
                self.program.weights[self.buffers[source]] = load
            else:
                self.buffers[source] = self._new_buffer("temporary", next(self.temporaries), source)
        tensor = BufferView(self.buffers[source], *self.graph.static_type(value))
        reason = f"a tensor cannot have the shape {listed(tensor.shape)}"
        self.program.requirements += needs_of_tensor(tensor.shape)
        self.program.requirements.append(equal(tensor.bytes, tensor.buffer.bytes, reason))
        return tensor

    def _copy(self, source: BufferView, target: BufferView) -> None:
        if target.bytes:
            self.program.steps.append(Copy((source, target)))

    def _branch(self, branch: Branch) -> Iterator[Branch]:
        """Add a branch's steps. It yields each inner branch when that is due."""
        steps = self.program.steps
        for i in self.members[branch]:
            node = self.graph.nodes[i]
            if node.op != "if":
                self._add(node)
                continue
            steps.append(If((self._tensor(node.inputs[0]),)))
            for side, ending in enumerate((Else(()), End(()))):
                yield Branch(branch.depth + 1, i, side)
                for value, result in zip(node.inputs[1 + side * len(node.outputs) :], node.outputs):
                    self._copy(self._tensor(value), self._tensor(result))
                steps.append(ending)

    def _add(self, node: Node) -> None:
        if node.op == "reshape":
            return
        inputs = [self._tensor(value) for value in node.inputs]
        if node.op == CHECK:
            self._add_check(node, inputs[0])
            return
        outputs = [self._tensor(value) for value in node.outputs]
        if not any(tensor.bytes for tensor in outputs):
            return
        if node.op == EXTERN:
            self.program.steps.append(
                KernelCall((*inputs, *outputs), node.attrs["symbol"], node.name)
            )
        elif node.op == LOOP:
            self._add_loop(node, inputs, outputs[0])
        else:
            self._add_kernels(node, inputs, outputs[0])

    def _add_loop(self, node: Node, inputs: list[BufferView], output: BufferView) -> None:
        function = node.attrs["function"]
        self.program.steps.append(LoopCall((*inputs, output), function.symbol, node.name, function))
        if node.attrs["may_alias"] and inputs[0].buffer.kind == output.buffer.kind == "temporary":
            self.program.aliases[output.buffer] = inputs[0].buffer

    def _add_kernels(self, node: Node, inputs: list[BufferView], output: BufferView) -> None:
        check_arguments(node.attrs["kernels"], [tensor.shape for tensor in inputs])
        remaining = iter(inputs)
        offset = 0
        for kernels in functions_of(node):
            *arguments, (shape, _) = signature(*kernels)
            result = replace(output, shape=shape, offset=offset)
            tensors = (*itertools.islice(remaining, len(arguments)), result)
            self.program.steps.append(
                KernelCall(tensors, self.symbol_of(kernels), function_name(kernels))
            )
            offset += result.bytes

    def _add_check(self, node: Node, tensor: BufferView) -> None:
        if tensor.buffer.kind == "input":
            subject = f"input {self.program.inputs[tensor.buffer.number][0]!r} holds"
        else:
            subject = f"the op {node.name!r} is given" if node.name else "the model computes"
        if node.attrs["axes"] is None:
            self.program.steps.append(CheckDivisors((tensor,), subject))
        else:
            self.program.steps.append(CheckIndices((tensor,), subject, **node.attrs))
