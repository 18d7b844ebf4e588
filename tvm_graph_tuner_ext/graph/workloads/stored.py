"""A workload as plans and stores hold it: one record for all kinds.

What only some kinds have is a list of numbers in `extra`, which nothing but this module reads.
"""

from dataclasses import astuple, fields
from typing import Any, NamedTuple

import msgspec

from ..layouts import Shape
from ..sizes import int_or_size, parsed, stored
from ..strided import Strided
from .base import Storage, Weighted, Workload, kind_of
from .batches import SCATTERS, Attention, Join, Scatter, Top, Transpose
from .images import COORDINATES, DepthToSpace, GroupNorm, Lrn, Pool, Resize
from .matrices import Lookup, Norm

_Extra = tuple[int | float, ...]
_Sizes = tuple[int | str, ...]  # text stands for an open size


class _View(NamedTuple):
    size: int | str
    offset: int | str
    steps: tuple[tuple[int | str, int | str], ...]


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    shape: _Sizes
    channels: int | str
    window: _Sizes = (1, 1)
    strides: Shape = (1, 1)
    padding: _Sizes = (0, 0, 0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1
    dtypes: tuple[str, ...] = ("float32", "float32", "float32")
    extra: tuple[int | float | str, ...] = ()
    views: tuple[_View, ...] = ()
    score_steps: tuple[str, ...] = ()
    usual: dict[str, Shape] = {}  # the values of each open size


_WITH_SIZES = "shape", "channels", "window", "padding", "extra", "views"


def to_stored(workload: Workload) -> dict[str, Any]:
    row = msgspec.structs.asdict(_record_of(workload))
    if not row["views"]:
        del row["views"], row["score_steps"]
    if not row["usual"]:
        del row["usual"]
    else:
        row |= {name: stored(row[name]) for name in _WITH_SIZES if name in row}
    return row


def from_stored(row: Any) -> Workload:
    """Raises ValueError unless the workload would be stored just so."""
    record: Any = msgspec.convert(row, _Record)
    for name in _WITH_SIZES:
        try:
            setattr(record, name, parsed(getattr(record, name), record.usual))
        except ValueError as error:
            raise ValueError(f"in its {name}, {error}") from None
    record.views = tuple(Strided(*view) for view in record.views)
    kind = kind_of(record.op)
    try:
        workload = kind(**_shared_fields(record, kind), **_parameters(record, kind))
    except (ValueError, LookupError, OverflowError):
        raise ValueError(f"{record.op} cannot have the parameters {record.extra}") from None
    again = _record_of(workload)
    for name in _Record.__struct_fields__:
        if getattr(again, name) != getattr(record, name):
            raise ValueError(f"{record.op} cannot have the {name} {getattr(record, name)}")
    return workload


def _shared_fields(source: Workload | _Record, kind: type[Workload]) -> dict[str, Any]:
    names = (each.name for each in fields(kind) if each.name in _Record.__struct_fields__)
    return {name: getattr(source, name) for name in names}


def _record_of(workload: Workload) -> _Record:
    record = _Record(**_shared_fields(workload, type(workload)), extra=_extra_of(workload))
    if isinstance(workload, DepthToSpace):
        record.window = workload.block
    record.usual = {symbol.name: symbol.usual for symbol in workload.symbols}
    return record


def _extra_of(w: Workload) -> _Extra:
    match w:
        case Weighted(has_zero_point=True):
            return (1,)
        case Weighted(storage=Storage() as storage):
            return 0, *map(int, astuple(storage))
        case Pool(op="avg_pool2d"):
            return w.counted_padding
        case Lrn():
            return w.size, w.bias, w.alpha, w.beta
        case Norm() | GroupNorm():
            return (w.epsilon,)
        case Lookup():
            return (w.table_rows,)
        case Resize():
            return *w.plane, COORDINATES.index(w.coordinates)
        case DepthToSpace():
            return *w.plane, *w.corner
        case Attention():
            return w.keys, int(w.zeros_for_nan)
        case Top():
            return w.count, int(w.largest_first)
        case Scatter():
            return w.count, SCATTERS.index(w.way), int(w.whole_rows)
        case Transpose():
            return *w.sizes, *w.order
        case Join():
            return w.widths
    return ()


def _parameters(record: Any, kind: type[Workload]) -> dict[str, Any]:
    """The inverse of `_extra_of`."""
    extra = record.extra
    if kind is Lrn:
        return dict(size=int(extra[0]), bias=extra[1], alpha=extra[2], beta=extra[3])
    if kind in (Norm, GroupNorm):
        return dict(epsilon=extra[0])
    whole = tuple(map(int_or_size, extra))
    if issubclass(kind, Weighted) and len(whole) > 1:
        _, bits, block, has_zeros, rounds = extra
        return dict(storage=Storage(bits, block, bool(has_zeros), bool(rounds)))
    if issubclass(kind, Weighted):
        return dict(has_zero_point=bool(whole))
    if record.op == "avg_pool2d":
        return dict(counted_padding=whole)
    if kind is Lookup:
        return dict(table_rows=whole[0])
    if kind is Resize:
        return dict(plane=whole[:2], coordinates=COORDINATES[whole[2]])
    if kind is DepthToSpace:
        return dict(plane=whole[:2], corner=whole[2:], block=record.window)
    if kind is Attention:
        return dict(keys=whole[0], zeros_for_nan=bool(whole[1]))
    if kind is Top:
        return dict(count=whole[0], largest_first=bool(whole[1]))
    if kind is Scatter:
        return dict(count=whole[0], way=SCATTERS[whole[1]], whole_rows=bool(whole[2]))
    if kind is Transpose:
        rank = len(whole) // 2
        return dict(sizes=whole[:rank], order=whole[rank:])
    if kind is Join:
        return dict(widths=whole)
    return {}
