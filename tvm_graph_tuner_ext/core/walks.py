"""Walks with no recursion, for models that are deeper than Python's stack."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[Any, Any, T]


def post_order(roots: Iterable[T], children: Callable[[T], list[T]]) -> dict[T, list[T]]:
    """Everything below `roots` with its children, children first. Cycles are cut."""
    order: dict[T, list[T]] = {}
    seen: set[T] = set()
    stack: list[tuple[T, list[T] | None]] = [(root, None) for root in reversed([*roots])]
    while stack:
        node, below = stack.pop()
        if below is not None:
            order[node] = below
        elif node not in seen:
            seen.add(node)
            below = children(node)
            stack.append((node, below))
            stack.extend((child, None) for child in reversed(below))
    return order


def unwind(steps: Steps[T]) -> T:
    """Run a generator that yields the calls which it would otherwise make recursively."""
    stack = [steps]
    value: Any = None
    error: Exception | None = None
    while stack:
        try:
            stack.append(stack[-1].throw(error) if error else stack[-1].send(value))
            value = error = None
        except StopIteration as done:
            stack.pop()
            value = done.value
            error = None
        except Exception as raised:
            stack.pop()
            error = raised.with_traceback(None) if stack else raised
    if error:
        raise error
    return value


def each(calls: Iterable[Steps[T]]) -> Steps[list[T]]:
    """The results of several calls under `unwind`."""
    results = []
    for call in calls:
        results.append((yield call))
    return results
