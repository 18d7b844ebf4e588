"""Nested tuples, as Python lists, and their flat leaves."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from tvm import ir, relay, tir

from ..planning.graph import Type


def leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list) else [tree]


def shaped(tree: Any, items: Sequence[Any]) -> Any:
    """`items`, nested like `tree`."""

    def fill(part: Any, rest: Iterator[Any]) -> Any:
        return [fill(item, rest) for item in part] if isinstance(part, list) else next(rest)

    return fill(tree, iter(items))


def type_tree(type_: Any) -> Any:
    if isinstance(type_, relay.TupleType):
        return [type_tree(field) for field in type_.fields]
    return _leaf_type(type_)


def _leaf_type(type_: Any) -> Type:
    if not isinstance(type_, relay.TensorType):
        return None, ""
    return _tensor_type(ir.save_json(type_))  # one call into TVM, where reading it takes twenty


@lru_cache(maxsize=4096)
def _tensor_type(saved: str) -> Type:
    type_ = ir.load_json(saved)
    sizes = list(type_.shape)
    static = all(isinstance(size, tir.IntImm) for size in sizes)
    return (tuple(size.value for size in sizes) if static else None), str(type_.dtype)


def pack(tree: Any) -> Any:
    """The expression for a tree of expressions."""
    return relay.Tuple([pack(item) for item in tree]) if isinstance(tree, list) else tree


def unpack(expr: Any, tree: Any) -> list[Any]:
    """The leaves of an expression that is nested like `tree`."""
    if not isinstance(tree, list):
        return [expr]
    return [
        leaf for i, item in enumerate(tree) for leaf in unpack(relay.TupleGetItem(expr, i), item)
    ]
