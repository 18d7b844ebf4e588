"""Nested tuples, as Python lists, and their flat leaves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


def leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list) else [tree]


def shaped(tree: Any, items: Sequence[Any]) -> Any:
    """`items`, nested like `tree`."""

    def fill(part: Any, rest: Iterator[Any]) -> Any:
        return [fill(item, rest) for item in part] if isinstance(part, list) else next(rest)

    return fill(tree, iter(items))


def joined(tree: Any, make_tuple: Callable[[list[Any]], Any]) -> Any:
    """The expression for a tree of expressions."""
    if not isinstance(tree, list):
        return tree
    return make_tuple([joined(item, make_tuple) for item in tree])


def parts(expr: Any, tree: Any, get_item: Callable[[Any, int], Any]) -> list[Any]:
    """The leaves of an expression that is nested like `tree`."""
    if not isinstance(tree, list):
        return [expr]
    return [
        leaf for i, item in enumerate(tree) for leaf in parts(get_item(expr, i), item, get_item)
    ]
