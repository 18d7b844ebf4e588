"""Which side of which "if", or which loop, each node of a graph runs in."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from .graph import Graph
from .ops.dynamic import BRANCHES, LOOP_END, LOOP_START


class Branch(NamedTuple):
    depth: int
    owner: int  # the index of its "if" node, or of its loop's end
    side: (
        int  # of an "if", 0 where the condition is true and else 1; of a loop, ENTERED or REPEATED
    )


TOP = Branch(0, -1, 0)
# What is the same in all of a loop's steps runs once, and only if there is a first step.
ENTERED = 0
REPEATED = 1


def nodes_by_branch(graph: Graph) -> dict[Branch, list[int]]:
    """The nodes of each branch: a node lies in the innermost that holds all its users."""
    needed = dict.fromkeys(graph.outputs, TOP)
    homes: dict[int, Branch] = {}
    dependencies = list(map(graph.dependencies(), graph.nodes))
    loops = _loops_of_nodes(graph, dependencies)

    def is_repeated(branch: Branch) -> bool:
        return branch.side == REPEATED and graph.nodes[branch.owner].op == LOOP_END

    def parent(branch: Branch) -> Branch:
        if is_repeated(branch):
            return Branch(branch.depth - 1, branch.owner, ENTERED)
        return homes[branch.owner]

    def common(a: Branch, b: Branch) -> Branch:
        while a != b:
            a, b = (parent(a), b) if a.depth >= b.depth else (a, parent(b))
        return a

    def place_of_use(i: int, position: int) -> Branch:
        node = graph.nodes[i]
        home = homes[i]
        if node.op == LOOP_START:
            return homes[home.owner]
        if node.op == LOOP_END and position < len(node.inputs):
            return Branch(home.depth + 2, i, REPEATED)
        if node.op in BRANCHES and 0 < position < len(node.inputs):
            return Branch(home.depth + 1, i, (position - 1) // len(node.outputs))
        return home

    for i, node in reversed(list(enumerate(graph.nodes))):
        home = reduce(common, (needed[value] for value in node.outputs if value in needed))
        if is_repeated(home) and graph.nodes[home.owner].attrs["number"] not in loops[i]:
            home = parent(home)
        homes[i] = home
        for position, value in enumerate(dependencies[i]):
            use = place_of_use(i, position)
            needed[value] = common(needed.get(value, use), use)
    members = defaultdict(list)
    for i in range(len(graph.nodes)):
        members[homes[i]].append(i)
    return members


def _loops_of_nodes(graph: Graph, dependencies: Sequence[Sequence[int]]) -> list[set[int]]:
    """For each node, the numbers of the loops from whose steps its results differ."""
    of_values: dict[int, set[int]] = {}
    of_nodes = []
    for node, sources in zip(graph.nodes, dependencies):
        loops = set[int]().union(*(of_values.get(value, ()) for value in sources))
        if node.op == LOOP_START:
            loops.add(node.attrs["number"])
        elif node.op == LOOP_END:
            loops.remove(node.attrs["number"])
        of_nodes.append(loops)
        of_values.update(dict.fromkeys(node.outputs, loops))
    return of_nodes


def walk_branches(visit: Callable[[Branch], Iterator[Branch]]) -> None:
    """`visit` goes through a branch, and yields each inner one when that is due.

    So nested branches need no deep Python stack.
    """
    stack = [visit(TOP)]
    while stack:
        if inner := next(stack[-1], None):
            stack.append(visit(inner))
        else:
            stack.pop()
