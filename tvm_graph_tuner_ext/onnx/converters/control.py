"""Branches, loops that are unrolled, and sequences, which are Python lists while reading."""

import sys
from collections.abc import Sequence
from typing import Any

from ...graph.builder import Tensor, concat, stack
from ...graph.graph import check_size
from ..draft import NotStatic, Unsupported, integers
from ..functions import outer_names
from .table import NodeView, add_converters, converts

Items = list[Tensor]


@converts("If")
def _branch(condition: Tensor, then_branch: Any, else_branch: Any, node: NodeView) -> list[Any]:
    if condition.is_constant:
        return node.call(then_branch if condition.known().item() else else_branch, [])
    sides = node.call(then_branch, []), node.call(else_branch, [])
    tensors = all(isinstance(x, Tensor) for side in sides for x in side)
    if not tensors or any(
        (a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(*sides, strict=True)
    ):
        if node.draft.entries(condition) is not None:
            condition.known()  # which names the open sizes that choose the branch
        raise NotStatic("its branches give results of different shapes")
    results = node.draft.apply("if", condition.reshape(), *sides[0], *sides[1])
    return [result.declaring(like.declared) for result, like in zip(results, sides[0])]


def _stacked(
    rows: Sequence[Sequence[Tensor]], axes: Sequence[int], backward: Sequence[int]
) -> Items:
    """Each step's outputs, as a tensor for each output."""
    columns = zip(zip(*rows), axes, backward)
    return [
        stack(column[:: -1 if reverse else 1], axis).declaring(column[0].declared)
        for column, axis, reverse in columns
    ]


def _may_stop(body: Any) -> bool:
    """Whether a loop's condition depends on the step or the state."""
    varying = {value.name for value in (body.input[0], *body.input[2:])}
    for node in body.node:
        if not varying.isdisjoint([*node.input, *outer_names(node)]):
            varying.update(node.output)
    return body.output[0].name in varying


@converts("Loop")
def _loop(
    trips: Tensor | None, going: Tensor | None, *state: Any, body: Any, node: NodeView
) -> list[Any]:
    if trips is None and going is None:
        raise Unsupported("it never ends")
    count = len(state)
    rows = list[Any]()
    condition = going or node.draft.constant(True)
    most = trips.known().item() if trips else sys.maxsize
    if most and going and not going.known().item():
        most = 0
    for step in range(most) if going and _may_stop(body) else node.steps(most):
        check_size(step)
        condition, *results = node.call(
            body, [node.draft.constant(step, "int64"), condition, *state]
        )
        state = tuple(results[:count])
        rows.append(results[count:])
        if going and step + 1 < most and not condition.known().item():
            break
    scanned = len(body.output) - 1 - count
    if scanned and not rows:
        raise NotStatic("it has outputs for each step, and takes none")
    return [*state, *_stacked(rows, [0] * scanned, [0] * scanned)]


@converts("Scan")
def _scan(
    *inputs: Any,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    node: NodeView,
) -> Items:
    def scan(*tensors: Tensor) -> Items:
        count = len(tensors) - num_scan_inputs
        zeros = [0] * (len(tensors) + len(body.output))
        ways = zip(scan_input_axes or zeros, scan_input_directions or directions or zeros)
        columns = [
            x.unstack(axis)[:: -1 if back else 1] for x, (axis, back) in zip(tensors[count:], ways)
        ]
        state = list(tensors[:count])
        rows = []
        for _, step in zip(node.steps(len(columns[0])), zip(*columns, strict=True), strict=True):
            results = node.call(body, [*state, *step])
            state = results[:count]
            rows.append(results[count:])
        return state + _stacked(rows, scan_output_axes or zeros, scan_output_directions or zeros)

    if node.opset > 8:
        return scan(*inputs)
    lengths, *batched = inputs
    if lengths:
        raise Unsupported("it has sequence_lens", "export the model with opset 9 or later")
    rows = [scan(*item) for item in zip(*(x.unstack(0) for x in batched))]
    return [stack(column, 0) for column in zip(*rows)]


def _place(position: Tensor | None, otherwise: int) -> int:
    return otherwise if position is None else integers(position)[0]


def _erased(items: Items, position: Tensor | None = None) -> Items:
    rest = list(items)
    del rest[_place(position, -1)]
    return rest


def _inserted(items: Items, x: Tensor, position: Tensor | None = None) -> Items:
    at = _place(position, len(items))
    return [*items[:at], x, *items[at:]]


def _split(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> Items:
    if split is None and not keepdims:
        return x.unstack(axis)
    size = x.shape[axis]
    sizes = integers(split or 1)
    if split is None or not split.rank:
        check_size(size // sizes[0])
        sizes = [min(sizes[0], size - start) for start in range(0, size, sizes[0])]
    return x.split(sizes, axis)


def _mapped(*inputs: Any, body: Any, node: NodeView) -> list[Items]:
    steps = [[x[i] if isinstance(x, list) else x for x in inputs] for i in range(len(inputs[0]))]
    rows = [node.call(body, step) for step in steps]
    return [[row[i] for row in rows] for i in range(len(body.output))]


def _present(x: Any) -> list[Any]:
    if x is None:
        raise ValueError("its input is empty")
    return [x]


# A converter's list holds its outputs, so a sequence comes inside another.
_SEQUENCES: dict[str, Any] = {
    "SequenceEmpty": lambda dtype=None: [[]],
    "SequenceConstruct": lambda *items: [list(items)],
    "SequenceInsert": lambda items, x, position=None: [_inserted(items, x, position)],
    "SequenceErase": lambda items, position=None: [_erased(items, position)],
    "SequenceAt": lambda items, position: items[_place(position, 0)],
    "SequenceLength": lambda items, node: node.draft.constant(len(items), "int64"),
    "SequenceMap": _mapped,
    "SplitToSequence": lambda x, split=None, *, axis, keepdims: [
        _split(x, split, axis=axis, keepdims=keepdims)
    ],
    "ConcatFromSequence": lambda items, axis, new_axis: (stack if new_axis else concat)(
        items, axis
    ),
    "Identity": lambda x: [x],
    "Optional": lambda x=None, type=None: [x],
    "OptionalGetElement": _present,
    "OptionalHasElement": lambda x=None, *, node: node.draft.constant(x is not None),
}
add_converters(_SEQUENCES)
