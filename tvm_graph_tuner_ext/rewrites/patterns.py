"""The one matcher. A pattern describes a value by the ops behind it, and names what it finds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Found = dict[str, Any]

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")


class Producer(NamedTuple):
    op: str
    operands: Sequence[Any]
    node: Any


class Dataflow(Protocol):
    """What is matched against: a Graph, or one of TVM's expressions."""

    def producer(self, value: Any) -> Producer | None: ...

    def is_constant(self, value: Any) -> bool: ...

    def number(self, value: Any) -> float | None:
        """The value of a single number that is written in the model."""

    def is_private(self, value: Any) -> bool:
        """Whether only one op reads the value."""


@dataclass(frozen=True)
class Leaf:
    """Any value for which `capture` gives something. Where a name recurs, so must its find."""

    name: str
    capture: Callable[[Dataflow, Any], Any] = lambda flow, value: value


def constant(name: str) -> Leaf:
    return Leaf(name, lambda flow, value: value if flow.is_constant(value) else None)


def number(name: str) -> Leaf:
    """It finds the number itself."""
    return Leaf(name, lambda flow, value: flow.number(value))


class Call:
    """The result of one of `ops`, whose node is found as `name`, the same wherever that recurs.

    A string operand is any value, found under that name. With no operands given, any will do.
    Those of a commutative op match in either order.
    """

    def __init__(
        self, ops: str, *operands: "Pattern", name: str = "", private: bool = False
    ) -> None:
        self.ops = ops.split()
        self.operands = operands
        self.name = name
        self.private = private


Pattern = Call | Leaf | str


def matches(pattern: Pattern, value: Any, flow: Dataflow, found: Found) -> Iterator[Found]:
    """Each way in which the value fits the pattern and agrees with what is `found` already."""
    if not isinstance(pattern, Call):
        leaf = Leaf(pattern) if isinstance(pattern, str) else pattern
        captured = leaf.capture(flow, value)
        if captured is not None and found.get(leaf.name, captured) == captured:
            yield found | {leaf.name: captured}
        return
    producer = flow.producer(value)
    if producer is None or producer.op not in pattern.ops:
        return
    if pattern.private and not flow.is_private(value):
        return
    if found.get(pattern.name, producer.node) is not producer.node:
        return
    found = found | {pattern.name: producer.node} if pattern.name else found
    if not pattern.operands:
        yield found
    elif len(pattern.operands) == len(producer.operands):
        for step in (1, -1) if producer.op in _COMMUTATIVE else (1,):
            yield from _each(pattern.operands, producer.operands[::step], flow, found)


def _each(
    patterns: Sequence[Pattern], values: Sequence[Any], flow: Dataflow, found: Found
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in matches(patterns[0], values[0], flow, found):
        yield from _each(patterns[1:], values[1:], flow, more)
