"""The attributes of Relay's ops and calls, as plain data."""

from typing import Any

import tvm

# Listing an attribute node's fields is slow, and an op always has the same ones.
_FIELDS: dict[str, list[str]] = {}


def op_attr(op: str, name: str) -> Any:
    return _plain(tvm.ir.Op.get(op).get_attr(name))


def plain_attrs(op: str, attrs: Any) -> dict[str, Any]:
    if attrs is None:
        return {}
    if op not in _FIELDS or isinstance(attrs, tvm.ir.DictAttrs):
        _FIELDS[op] = list(map(str, attrs.keys()))
    return {name: _plain(attrs[name]) for name in _FIELDS[op]}


def _plain(value: Any) -> Any:
    if isinstance(value, tvm.ir.Array):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        return "".join(value)  # not TVM's subclass of str
    if isinstance(value, tvm.Object) and hasattr(value, "value"):  # a boxed number
        return _plain(value.value)
    if isinstance(value, tvm.Object):
        return tvm.ir.save_json(value)
    return value
