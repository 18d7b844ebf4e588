"""Which side of which "if" each node of a graph runs in."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .graph import Graph


class Branch(NamedTuple):
    depth: int
    owner: int  # the index of its "if" node
    side: int  # 0 if the condition is true, else 1


TOP = Branch(0, -1, 0)


def nodes_by_branch(graph: Graph) -> dict[Branch, list[int]]:
    """The nodes of each branch: a node lies in the innermost that holds all its users."""
    needed = dict.fromkeys(graph.outputs, TOP)
    homes: dict[int, Branch] = {}

    def common(a: Branch, b: Branch) -> Branch:
        while a != b:
            a, b = (homes[a.owner], b) if a.depth >= b.depth else (a, homes[b.owner])
        return a

    for i, node in reversed(list(enumerate(graph.nodes))):
        home, *others = (needed[value] for value in node.outputs if value in needed)
        for other in others:
            home = common(home, other)
        homes[i] = home
        for k, value in enumerate(node.inputs):
            inside = node.op == "if" and k > 0
            use = Branch(home.depth + 1, i, (k - 1) // len(node.outputs)) if inside else home
            needed[value] = common(needed.get(value, use), use)
    members = defaultdict(list)
    for i in range(len(graph.nodes)):
        members[homes[i]].append(i)
    return members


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
