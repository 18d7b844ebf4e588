"""The kinds of argument, and the one table of conversions between them.

Every conversion takes the values at hand and the types needed, and gives one expression for each
type. They are generators under `unwind`, because tuples nest to any depth.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relay

from ....core.walks import Steps, each, unwind
from ..trees import type_tree


class Kind(Enum):
    TENSOR = "tensor"
    SCALAR = "scalar"
    TUPLE = "tuple"
    UNPACKED = "unpacked tuple"
    OTHER = "non-tensor value"  # a function, a reference or a data type: it never converts


class Typed(NamedTuple):
    """An expression with its type."""

    expr: relay.Expr
    type: relay.Type


Values = Sequence[Typed]
Types = Sequence[relay.Type]
Converted = Steps[list[relay.Expr]]


class Impossible(Exception):
    """No conversion gives what is needed. `arguments` are the positions of the values at fault."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.arguments = range(0)
        self.have = self.need = Kind.OTHER


def kind_of(types: Types) -> Kind:
    if len(types) != 1:
        return Kind.UNPACKED
    if isinstance(types[0], relay.TensorType):
        return Kind.TENSOR if len(types[0].shape) else Kind.SCALAR
    return Kind.TUPLE if isinstance(types[0], relay.TupleType) else Kind.OTHER


def dims(tensor: relay.TensorType) -> list[int | None]:
    if (static := type_tree(tensor)[0]) is not None:
        return list(static)
    return [int(size) if isinstance(size, tvm.tir.IntImm) else None for size in tensor.shape]


def is_open(of: relay.Type) -> bool:
    """Whether the type is yet to be inferred, so that anything may suit it."""
    return isinstance(of, relay.IncompleteType | relay.TypeVar)


def suits(have: Types, need: Types) -> bool:
    """Whether values of the types `have` can be passed as they are."""
    pending = [(have, need)]
    while pending:
        have, need = pending.pop()
        if len(have) != len(need):
            return False
        for a, b in zip(have, need):
            if is_open(a) or is_open(b) or tvm.ir.structural_equal(a, b):
                continue
            kind = kind_of([a])
            if kind is not kind_of([b]):
                return False
            if kind is Kind.TUPLE:
                pending.append((a.fields, b.fields))
            elif kind is not Kind.OTHER and not _same_tensor(a, b):
                return False
    return True


def _same_tensor(a: relay.TensorType, b: relay.TensorType) -> bool:
    sizes_agree = all(x == y or None in (x, y) for x, y in zip(dims(a), dims(b)))
    return a.dtype == b.dtype and len(a.shape) == len(b.shape) and sizes_agree


def fields(value: Typed) -> list[Typed]:
    if isinstance(value.expr, relay.Tuple):
        return [Typed(*pair) for pair in zip(value.expr.fields[:], value.type.fields[:])]
    return [Typed(relay.TupleGetItem(value.expr, i), of) for i, of in enumerate(value.type.fields)]


def leaves(values: Values, keep_empty: bool = False) -> list[Typed]:
    found = []
    pending = list(values)[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value.type, relay.TupleType) and (value.type.fields or not keep_empty):
            pending.extend(fields(value)[::-1])
        else:
            found.append(value)
    return found


def leaf_types(types: Types) -> list[relay.Type]:
    found = []
    pending = list(types)[::-1]
    while pending:
        if isinstance(of := pending.pop(), relay.TupleType):
            pending += of.fields[:][::-1]
        else:
            found.append(of)
    return found


def convert(values: Values, needs: Types) -> list[relay.Expr]:
    """One expression for each type in `needs`, made of all the `values`. Raises `Impossible`."""
    return unwind(_convert(values, needs))


def _convert(values: Values, needs: Types) -> Converted:
    types = [value.type for value in values]
    if suits(types, needs):
        return [value.expr for value in values]
    pair = kind_of(types), kind_of(needs)
    if Kind.TUPLE in pair and Kind.UNPACKED not in pair and _same_leaves(types, needs):
        pair = Kind.UNPACKED, Kind.UNPACKED  # a lone value is also an unpacked tuple of one
    try:
        if pair not in CONVERSIONS:
            same = pair[0] is pair[1]
            raise Impossible(f"{types[0]} is not {needs[0]}" if same else "there is no conversion")
        return (yield CONVERSIONS[pair](values, needs))
    except Impossible as error:
        if pair != (Kind.UNPACKED, Kind.UNPACKED):  # which knows better where the fault is
            error.arguments = range(len(values))
            error.have, error.need = pair
        raise


def _same_leaves(have: Types, need: Types) -> bool:
    return suits(leaf_types(have), leaf_types(need))


def _pack(values: Values, needs: Types) -> Converted:
    return [relay.Tuple((yield _regroup(values, list(needs[0].fields))))]


def _repack(values: Values, needs: Types) -> Converted:
    return (yield _pack(fields(values[0]), needs))


def _unpack(values: Values, needs: Types) -> Converted:
    return (yield _regroup(fields(values[0]), needs))


def _regroup(values: Values, needs: Types) -> Converted:
    """Change the nesting alone where that is enough, since it moves no data."""
    if _same_leaves([value.type for value in values], needs):
        exprs = iter([leaf.expr for leaf in leaves(values)])
        return (yield each(_nest(exprs, need) for need in needs))
    return (yield _align(values, needs))


def _nest(exprs: Iterator[relay.Expr], need: relay.Type) -> Steps[relay.Expr]:
    if not isinstance(need, relay.TupleType):
        return next(exprs)
    return relay.Tuple((yield each(_nest(exprs, field) for field in need.fields)))


def _align(values: Values, needs: Types) -> Converted:
    """Share the values out among the needs: one to one first, else in runs. Depth first."""
    have_ends = [0, *accumulate(len(leaf_types([value.type])) for value in values)]
    need_ends = [0, *accumulate(len(leaf_types([need])) for need in needs)]
    count = Impossible(f"{len(values)} values do not make {len(needs)}")
    count.arguments = range(len(values))
    count.have = Kind.UNPACKED
    count.need = Kind.UNPACKED
    fault: Impossible | None = None
    made: dict[tuple[int, int], list[relay.Expr]] = {}
    moves: list[tuple[int, int, int, int]] = [(0, 0, 0, 0)]
    while moves:
        i, j, to_i, to_j = moves.pop()
        if (to_i, to_j) in made:
            continue
        try:
            exprs = yield _convert(values[i:to_i], needs[j:to_j])
        except Impossible as error:
            # Blame the furthest group that leaves as many values as needs.
            balanced = len(values) - to_i == len(needs) - to_j
            if balanced and (fault is None or i > fault.arguments.start):
                fault = error
                error.arguments = range(i, to_i)
            continue
        i, j, made[to_i, to_j] = to_i, to_j, made.get((i, j), []) + exprs
        if (i, j) == (len(values), len(needs)):
            return made[i, j]
        if i < len(values) and j < len(needs):
            moves += [(i, j, end, j + 1) for end in _run_ends(needs[j], have_ends, i)]
            if isinstance(values[i].type, relay.TupleType):
                moves += [(i, j, i + 1, end) for end in _run_ends(values[i].type, need_ends, j)]
            moves.append((i, j, i + 1, j + 1))
    raise fault or count


def _run_ends(whole: relay.Type, leaves_before: list[int], start: int) -> list[int]:
    """Where a run of two or more items that makes up `whole` can end."""
    ends = range(start + 2, len(leaves_before))
    kind = kind_of([whole])
    if kind is Kind.TENSOR:
        rows = dims(whole)[0]
        return [end for end in ends if rows in (None, end - start)]
    if kind is Kind.TUPLE:
        width = len(whole.fields)
        goal = leaves_before[start] + len(leaf_types([whole]))
        return [end for end in ends if end - start == width or leaves_before[end] == goal]
    return []


def _stack(values: Values, needs: Types) -> Converted:
    need = needs[0]
    if not values or dims(need)[0] not in (None, len(values)):
        raise Impossible(f"{len(values)} values do not stack to {need}")
    row = relay.TensorType(list(need.shape)[1:], need.dtype)
    tensors = [value.type for value in values if isinstance(value.type, relay.TensorType)]
    for tensor in tensors:
        if not _same_tensor(tensor, tensors[0]):
            raise Impossible(f"it is ragged, with both {tensors[0]} and {tensor}")
        if not _same_tensor(tensor, row):
            raise Impossible(f"values of {tensor} do not stack to {need}")
    rows = [made[0] for made in (yield each(_convert([value], [row]) for value in values))]
    if all(isinstance(expr, relay.Constant) for expr in rows):
        return [_constant(np.stack([expr.data.numpy() for expr in rows]), need)]
    return [relay.stack(rows, 0)]


def _stack_fields(values: Values, needs: Types) -> Converted:
    return (yield _stack(fields(values[0]), needs))


def _unstack(values: Values, needs: Types) -> Converted:
    expr, have = values[0]
    wanted = list(needs[0].fields)
    if dims(have)[0] != len(wanted):
        raise Impossible(f"{have} does not have {len(wanted)} rows")
    row = relay.TensorType(list(have.shape)[1:], have.dtype)
    if any(isinstance(of, relay.TensorType) and not _same_tensor(of, row) for of in wanted):
        raise Impossible(f"the rows of {have} do not make {needs[0]}")
    if isinstance(expr, relay.Constant):
        rows = [_constant(array, have) for array in expr.data.numpy()]
    else:
        rows = [relay.take(expr, relay.const(index), axis=0) for index in range(len(wanted))]
    made = yield each(_convert([Typed(r, row)], [of]) for r, of in zip(rows, wanted))
    return [relay.Tuple([exprs[0] for exprs in made])]


def _resize(values: Values, needs: Types) -> Converted:
    """Between a scalar and a tensor: fill the tensor, or take its only element."""
    yield from ()
    expr, have = values[0]
    need = needs[0]
    if have.dtype != need.dtype:
        raise Impossible(f"{have.dtype} is not {need.dtype}")
    if any(size != 1 for size in dims(have)):
        raise Impossible(f"{have} does not have exactly one element")
    shape = [1 if size is None else size for size in dims(need)]
    if isinstance(expr, relay.Constant):
        return [_constant(np.broadcast_to(expr.data.numpy().reshape(()), shape), need)]
    return [relay.broadcast_to(expr, shape) if shape else relay.squeeze(expr)]


def _constant(array: np.ndarray, like: relay.TensorType) -> relay.Constant:
    array = np.array(array, order="C")  # `relay.const` would narrow 64-bit types
    return relay.Constant(tvm.nd.empty(array.shape, like.dtype).copyfrom(array))


CONVERSIONS: dict[tuple[Kind, Kind], Callable[[Values, Types], Converted]] = {
    (Kind.UNPACKED, Kind.UNPACKED): _regroup,
    (Kind.UNPACKED, Kind.TUPLE): _pack,
    (Kind.UNPACKED, Kind.TENSOR): _stack,
    (Kind.TUPLE, Kind.UNPACKED): _unpack,
    (Kind.TUPLE, Kind.TUPLE): _repack,
    (Kind.TUPLE, Kind.TENSOR): _stack_fields,
    (Kind.SCALAR, Kind.TENSOR): _resize,
    (Kind.TENSOR, Kind.TUPLE): _unstack,
    (Kind.TENSOR, Kind.SCALAR): _resize,
}
