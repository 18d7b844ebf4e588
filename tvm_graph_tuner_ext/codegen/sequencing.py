"""From a graph whose ops are all compiled to a Program."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..graph.branches import TOP, Branch, nodes_by_branch, walk_branches
from ..graph.graph import Graph, Node
from ..graph.needs import listed, needs_of_tensor
from ..graph.ops.dynamic import BRANCHES, ENTROPY, LOOP_END, LOOP_START, MEASURE
from ..graph.sizes import equal
from ..graph.workloads import BatchedProduct, Weighted
from ..kernels.arguments import check_arguments, signature
from ..kernels.families import are_adjacent, function_name
from ..kernels.spec import Kernel
from .blocks import branch_steps, loop_steps
from .checks import CHECK
from .compiler import EXTERN, has_late_outputs
from .loops import LOOP
from .program import (
    Buffer,
    BufferView,
    CheckDivisors,
    CheckIndices,
    Define,
    Draw,
    Keep,
    KernelCall,
    LoopCall,
    Program,
    bytes_of,
)
from .recording import Recorder

SymbolOf = Callable[[Sequence[Kernel]], str]


def functions_of(node: Node) -> list[Sequence[Kernel]]:
    """The functions that a "kernel" node calls. A concat has one for each part, if it can."""
    kernels = node.attrs["kernels"]
    return [[kernel] for kernel in kernels] if are_adjacent(kernels) else [kernels]


def output_names(graph: Graph) -> list[str]:
    return list(graph.output_names) or [f"output_{i}" for i in range(len(graph.outputs))]


def program_of(graph: Graph, symbol_of: SymbolOf) -> Program:
    """The graph has only kernels, EXTERN and LOOP nodes, reshapes, checks, sizes and blocks."""
    return _Sequencer(graph.pruned(), symbol_of).run()


class _Sequencer(Recorder):
    def __init__(self, graph: Graph, symbol_of: SymbolOf) -> None:
        super().__init__(graph)
        self.symbol_of = symbol_of
        self.members = nodes_by_branch(graph)
        self.starts = {node.attrs["number"]: node for node in graph.nodes if node.op == LOOP_START}

    def run(self) -> Program:
        graph = self.graph
        program = self.program
        self.require(graph.requirements)
        for number, (name, value) in enumerate(graph.inputs.items()):
            self.buffers[value] = Buffer("input", number, bytes_of(*graph.static_type(value)))
            program.inputs.append((name, self.tensor(value)))
        program.has_late_outputs = has_late_outputs(graph)
        if program.has_late_outputs:
            walk_branches(self._branch)
            results = list(map(self.tensor, graph.outputs))
            self.add(Keep(tuple(results)))
        else:
            results = self._into_callers_memory()
        program.outputs = list(zip(output_names(graph), results))
        return program

    def _into_callers_memory(self) -> list[BufferView]:
        results = []
        for number, value in enumerate(self.graph.outputs):
            type_ = self.graph.static_type(value)
            results.append(BufferView(Buffer("output", number, bytes_of(*type_)), *type_))
            self.require(needs_of_tensor(type_[0]))
            source = self.source(value)
            # Where a size is measured, what is computed may be larger than the output.
            if source not in self.graph.constants and not self.is_late(self.graph.shape(source)):
                reason = f"a tensor cannot have the shape {listed(type_[0])}"
                self.buffers.setdefault(source, results[-1].buffer)
                self.require(
                    [equal(bytes_of(*self.graph.static_type(source)), results[-1].bytes, reason)]
                )
        walk_branches(self._branch)
        for value, result in zip(self.graph.outputs, results):
            if (tensor := self.tensor(value)).buffer != result.buffer:
                self.copy(tensor, result.buffer)
        self._find_caches()
        return results

    def _find_caches(self) -> None:
        """An input that only updates of a cache read may lie where the last one's result does."""
        readers = Counter(tensor.buffer for step in self.program.steps for tensor in step.tensors)
        for i in self.members[TOP]:
            node = self.graph.nodes[i]
            if node.op == LOOP and node.attrs["may_overwrite"]:
                old = self.view(node.inputs[0]).buffer
                new = self.view(node.outputs[0]).buffer
                readers[old] -= 1
                if (old.kind, new.kind, readers[old]) == ("input", "output", 0):
                    self.program.caches[new.number] = old.number

    def _branch(self, branch: Branch) -> Iterator[Branch]:
        """Add a branch's steps. It yields each inner branch when that is due."""
        for i in self.members[branch]:
            node = self.graph.nodes[i]
            if node.op in BRANCHES:
                yield from branch_steps(self, i, branch.depth)
            elif node.op == LOOP_END:
                yield from loop_steps(self, i, branch.depth, self.starts[node.attrs["number"]])
            elif node.op not in ("reshape", LOOP_START):
                self._add(node)

    def _add(self, node: Node) -> None:
        inputs = [self.tensor(value) for value in node.inputs]
        if node.op == CHECK:
            self._add_check(node, inputs[0])
            return
        if node.op == MEASURE:
            self.add(Define(tuple(inputs), node.defines[0], subject=self._subject(node, inputs[0])))
            self.take_as_defined(node.defines)
            return
        outputs = [self.target(value) for value in node.outputs]
        if not any(tensor.bytes for tensor in outputs):
            return
        if node.op == ENTROPY:
            self.add(Draw(tuple(outputs)))
        elif node.op == EXTERN:
            self.add(KernelCall((*inputs, *outputs), node.attrs["symbol"], node.name))
        elif node.op == LOOP:
            self._add_loop(node, inputs, outputs)
        else:
            self._add_kernels(node, inputs, outputs[0])

    def _add_loop(self, node: Node, inputs: list[BufferView], outputs: list[BufferView]) -> None:
        function = node.attrs["function"]
        self.add(LoopCall((*inputs, *outputs), function.symbol, node.name, function))
        output = outputs[0]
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
            work = work_of(kernels, tensors)
            symbol = self.symbol_of(kernels)
            self.add(KernelCall(tensors, symbol, function_name(kernels), work=work))
            offset += result.bytes

    def _subject(self, node: Node, tensor: BufferView) -> str:
        if tensor.buffer.kind == "input":
            return f"input {self.program.inputs[tensor.buffer.number][0]!r} holds"
        return f"the op {node.name!r} is given" if node.name else "the model computes"

    def _add_check(self, node: Node, tensor: BufferView) -> None:
        subject = self._subject(node, tensor)
        if node.attrs["axes"] is None:
            self.add(CheckDivisors((tensor,), subject))
        else:
            self.add(CheckIndices((tensor,), subject, **node.attrs))


def work_of(kernels: Sequence[Kernel], tensors: Sequence[BufferView]) -> int | None:
    """Moving a byte takes about as long as two operations. Only products have such a count."""
    workloads = [kernel.task.workload for kernel in kernels]
    if not all(isinstance(w, Weighted | BatchedProduct) for w in workloads):
        return None
    return sum(w.flops for w in workloads) + 2 * sum(tensor.bytes for tensor in tensors)
