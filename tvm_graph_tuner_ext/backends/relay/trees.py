"""Relay's tuples and tuple types, as trees."""

from functools import lru_cache
from typing import Any

from tvm import ir, relay, tir

from ...graph.graph import Type
from ...graph.trees import joined, leaves, parts, shaped

__all__ = ["leaves", "pack", "shaped", "type_tree", "unpack"]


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
    return joined(tree, relay.Tuple)


def unpack(expr: Any, tree: Any) -> list[Any]:
    return parts(expr, tree, relay.TupleGetItem)
