"""The steps around a branch's sides and a loop's body.

Each function yields an inner branch when the steps of that are due.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..graph.branches import ENTERED, REPEATED, Branch
from ..graph.graph import Node
from .program import Append, Define, Else, End, If, Keep, Repeat, Until
from .recording import Recorder


def branch_steps(r: Recorder, index: int, depth: int) -> Iterator[Branch]:
    node = r.graph.nodes[index]
    count = len(node.outputs)
    for value in node.outputs:
        r.view(value)  # its buffer belongs to the block around the sides
    r.add(If((r.tensor(node.inputs[0]),)))
    for side, ending in enumerate((Else(()), End(()))):
        with r.block(node.attrs["needs"][side] if "needs" in node.attrs else ()):
            yield Branch(depth + 1, index, side)
            _pass_on(r, node.inputs[1 + side * count :][:count], node.outputs, node, node.outputs)
        r.add(ending)
    r.take_as_defined(node.defines)


def _pass_on(
    r: Recorder, values: Sequence[int], targets: Sequence[int], definer: Node, named: Sequence[int]
) -> None:
    """Copy values as if all at once. Their sizes go to those that the `named` values have."""
    buffers = [r.view(target).buffer for target in targets]
    sources = []
    for source, buffer in zip(map(r.tensor, values), buffers):
        if source.buffer != buffer and source.buffer in buffers:
            source = r.copy(source, r.new_buffer(source.shape, source.dtype))
        sources.append(source)
    for source, buffer in zip(sources, buffers):
        if source.buffer != buffer:
            r.copy(source, buffer)
    r.assign(definer.defines, list(map(r.graph.shape, named)), [x.shape for x in sources])


def loop_steps(r: Recorder, index: int, depth: int, start: Node) -> Iterator[Branch]:
    """Between two steps, the sizes of the states are held in those of the loop's results."""
    graph = r.graph
    end = graph.nodes[index]
    counter, *states = start.outputs
    nexts = end.inputs[2:][: len(states)]
    rows = end.inputs[2 + len(states) :]
    lasts = end.outputs[: len(states)]
    stacks = end.outputs[len(states) :]
    step = r.view(counter)
    going = r.view(start.inputs[0])
    r.copy(r.tensor(start.inputs[1]), step.buffer)
    _pass_on(r, start.inputs[2:], states, end, lasts)
    counts = {graph.shape(stack)[0] for stack in stacks}.intersection(end.defines)
    filled = [r.view(stack) if counts else r.target(stack) for stack in stacks]
    r.add(If((going,)))
    with r.block(start.attrs["needs"][0]):
        yield Branch(depth + 1, index, ENTERED)
        r.add(Repeat((step, *filled, *map(r.view, states))))
        with r.block():
            r.assign(start.defines, list(map(graph.shape, states)), list(map(graph.shape, lasts)))
            r.take_as_defined(start.defines)
            yield Branch(depth + 2, index, REPEATED)
            for row, stack in zip(rows, filled):
                r.add(Append((r.tensor(row), stack, step), grows=bool(counts)))
            going = r.tensor(end.inputs[0])
            if going.buffer in (r.view(state).buffer for state in states):
                going = r.copy(going, r.new_buffer(going.shape, going.dtype))
            _pass_on(r, nexts, states, end, lasts)
        r.add(Until((step, going), end.attrs["trips"]))
    r.add(End(()))
    for count in counts:
        r.add(Define((step,), count))
    r.take_as_defined(end.defines)
    for state, last in zip(states, lasts):
        result = r.tensor(last)
        r.copy(replace(result, buffer=r.view(state).buffer), result.buffer)
    r.add(Keep(tuple(filled)))
