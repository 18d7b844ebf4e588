"""Branches, loops, and sequences, which are Python lists while reading."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from ...graph.builder import Tensor, concat, stack
from ...graph.graph import check_size
from ...graph.sizes import Requirement, Undecided, equal, is_open
from ..blocks import Side, Stacked, Step, either, most_steps, repeated, repeats, row_of
from ..draft import Draft, NotStatic, Unsupported, integers, is_data
from ..functions import outer_names
from .table import NodeView, add_converters, converts

Items = list[Tensor]


@converts("If")
def _branch(condition: Tensor, then_branch: Any, else_branch: Any, node: NodeView) -> list[Any]:
    if condition.is_constant:
        return node.call(then_branch if condition.known().item() else else_branch, [])
    sides = []
    for graph in (then_branch, else_branch):
        with node.draft.block() as needs:
            sides.append(Side(node.call_if_valid(graph), needs))
    yes, no = sides
    if not all(isinstance(x, Tensor) for x in (*yes.results, *no.results)):
        if not is_data(condition):
            condition.known()  # which names the open sizes that choose the branch
        raise NotStatic("its branches give sequences or optionals")
    ranks = [[x.rank for x in side.results] for side in sides]
    if yes.results and ranks[0] == ranks[1]:
        if [x.dtype for x in yes.results] != [x.dtype for x in no.results]:
            raise ValueError("its branches give different types")
        return either(condition, yes, no)
    if yes.results and no.results and is_data(condition):
        raise NotStatic("its branches give results of different ranks")
    # No call can take the other side. Or exporters squeeze an axis if it is 1, and mean that it is.
    is_true = not no.results or (bool(yes.results) and ranks[0] < ranks[1])
    reason = f"{node.draft.label} can only take its {'true' if is_true else 'false'} side"
    results = node.call(then_branch if is_true else else_branch, [])
    if not is_data(condition):
        node.draft.require(equal(integers(condition)[0], int(is_true), reason))
        return results
    sides = [Side(results, []), Side(results, [Requirement(1, reason)])]
    return either(condition, *sides[:: 1 if is_true else -1])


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
    draft = node.draft
    count = len(state)
    most = most_steps(trips, draft)
    if going and going.is_constant and not going.known().item():
        most = 0

    has_sequences = not all(isinstance(x, Tensor) for x in state)
    is_known = not is_open(most) and (going is None or going.is_constant)
    has_shapes = most or count + 1 == len(body.output)  # only a step tells those of its rows
    if is_known and has_shapes and (has_sequences or not repeats(draft, most)):
        with suppress(NotStatic, Undecided):  # the data decide when it ends
            return _unrolled(most, going, state, body, node)
    if has_sequences:
        return _appending(most, going, state, body, node)

    def one_step(counter: Tensor, states: Sequence[Tensor]) -> Step:
        goes_on, *results = node.call(body, [counter, draft.constant(True), *states], counter)
        return Step(results[:count], results[count:], goes_on)

    lasts, stacks = repeated(draft, most, state, one_step, going)
    return [*lasts, *stacks]


def _appending(
    most: int, going: Tensor | None, state: Sequence[Any], body: Any, node: NodeView
) -> list[Any]:
    """A loop whose steps each append one item to each of its sequences, and do not read them."""
    lists = [i for i, x in enumerate(state) if not isinstance(x, Tensor)]
    tensors = [x for x in state if isinstance(x, Tensor)]
    for i in lists:
        name = body.input[2 + i].name
        readers = [n for n in body.node if name in (*n.input, *outer_names(n))]
        appends = [(n.op_type, list(filter(None, n.input))[2:]) for n in readers] == [
            ("SequenceInsert", [])
        ]
        if not (
            isinstance(state[i], list)
            and appends
            and readers[0].output[0] == body.output[1 + i].name
        ):
            raise NotStatic("it changes a sequence, in steps whose number depends on the data")

    def one_step(counter: Tensor, states: Sequence[Tensor]) -> Step:
        rest = iter(states)
        given: list[Any] = [[] if i in lists else next(rest) for i in range(len(state))]
        goes_on, *results = node.call(body, [counter, node.draft.constant(True), *given], counter)
        kept = [x for i, x in enumerate(results[: len(state)]) if i not in lists]
        return Step(kept, [*(results[i][0] for i in lists), *results[len(state) :]], goes_on)

    lasts, stacks = map(iter, repeated(node.draft, most, tensors, one_step, going))
    ends = [Stacked(x, next(stacks)) if i in lists else next(lasts) for i, x in enumerate(state)]
    return [*ends, *stacks]


def _unrolled(
    most: int, going: Tensor | None, state: Sequence[Any], body: Any, node: NodeView
) -> list[Any]:
    count = len(state)
    rows = list[Any]()
    condition = going or node.draft.constant(True)
    for step in range(most) if going and _may_stop(body) else node.steps(most):
        check_size(step)
        counter = node.draft.constant(step, "int64")
        condition, *results = node.call(body, [counter, condition, *state], step)
        state = tuple(results[:count])
        rows.append(results[count:])
        if going and step + 1 < most and not condition.known().item():
            break
    scanned = len(body.output) - 1 - count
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
    def scan(tensors: Sequence[Tensor], *item: int) -> Items:
        """In opset 8 each `item` of a batch has a scan of its own."""

        def run(arguments: Sequence[Tensor], step: Tensor | int) -> list[Any]:
            return node.call(body, arguments, *item, step)

        count = len(tensors) - num_scan_inputs
        zeros = [0] * (len(tensors) + len(body.output))
        ways = zip(scan_input_axes or zeros, scan_input_directions or directions or zeros)
        scanned = [(x, axis, back) for x, (axis, back) in zip(tensors[count:], ways)]
        first, axis, _ = scanned[0]
        if not first.shape[axis] or repeats(node.draft, first.shape[axis]):
            placed = zip(scan_output_axes or zeros, scan_output_directions or zeros)
            return _scan_block(tensors[:count], scanned, placed, run, node.draft)
        columns = [x.unstack(axis)[:: -1 if back else 1] for x, axis, back in scanned]
        state = list(tensors[:count])
        rows = []
        for step, row in zip(node.steps(len(columns[0])), zip(*columns, strict=True), strict=True):
            results = run([*state, *row], step)
            state = results[:count]
            rows.append(results[count:])
        return state + _stacked(rows, scan_output_axes or zeros, scan_output_directions or zeros)

    if node.opset > 8:
        return scan(inputs)
    lengths, *batched = inputs
    if lengths:
        raise Unsupported("it has sequence_lens", "export the model with opset 9 or later")
    rows = [scan(tensors, i) for i, tensors in enumerate(zip(*(x.unstack(0) for x in batched)))]
    return [stack(column, 0) for column in zip(*rows)]


def _scan_block(
    states: Sequence[Tensor],
    scanned: Sequence[tuple[Tensor, int, int]],
    placed: Iterable[tuple[int, int]],
    run: Callable[[Sequence[Tensor], Tensor], list[Any]],
    draft: Draft,
) -> Items:
    """Each scanned input, and each output that is `placed`, has an axis and a direction."""
    steps = scanned[0][0].shape[scanned[0][1]]
    for x, axis, _ in scanned:
        draft.require_equal(x.shape[axis], steps)

    def one_step(counter: Tensor, current: Sequence[Tensor]) -> Step:
        items = (row_of(x, axis, counter, back) for x, axis, back in scanned)
        results = run([*current, *items], counter)
        return Step(results[: len(states)], results[len(states) :])

    lasts, stacks = repeated(draft, steps, states, one_step)
    for x, (axis, back) in zip(stacks, placed):
        lasts.append(
            x.slice(0, None, None, -1 if back else 1).moveaxis(0, axis).declaring(x.declared)
        )
    return lasts


def _joined(items: Items | Stacked, axis: int, new_axis: int) -> Tensor:
    if not isinstance(items, Stacked):
        return (stack if new_axis else concat)(items, axis)
    firsts = items.firsts
    rows = items.rows
    axis %= rows.rank if new_axis else rows.rank - 1
    rows = rows.moveaxis(0, axis)
    if not new_axis:
        rows = rows.resized(axis, axis + 2, rows.shape[axis] * rows.shape[axis + 1])
    return concat([_joined(firsts, axis, new_axis), rows], axis) if firsts else rows


def _item(items: Items, position: Tensor) -> Tensor:
    if position.is_constant:
        return items[_place(position, 0)]
    if len({x.shape for x in items}) > 1:
        raise NotStatic("the data choose among items of different shapes")
    return stack(items, 0).take(position.reshape(), 0)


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
    rows = [node.call(body, arguments, i) for i, arguments in enumerate(steps)]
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
    "SequenceAt": _item,
    "SequenceLength": lambda items, node: node.draft.constant(len(items), "int64"),
    "SequenceMap": _mapped,
    "SplitToSequence": lambda x, split=None, *, axis, keepdims: [
        _split(x, split, axis=axis, keepdims=keepdims)
    ],
    "ConcatFromSequence": _joined,
    "Identity": lambda x: [x],
    "Optional": lambda x=None, type=None: [x],
    "OptionalGetElement": _present,
    "OptionalHasElement": lambda x=None, *, node: node.draft.constant(x is not None),
}
add_converters(_SEQUENCES)
