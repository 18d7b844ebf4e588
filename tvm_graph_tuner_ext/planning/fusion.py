"""The element-wise ops that fuse into the kernel before them."""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from ..graph.epilogues import STEP_OPS, TENSORS, Operand, Step, Task
from ..graph.layouts import PLAIN, is_vector
from ..graph.ops.composites import CHOICE
from ..graph.ops.quantized import AFFINE, QUANTIZE
from ..graph.roles import ELEMENTWISE, RULES
from ..graph.sizes import is_open
from ..graph.workloads import BYTES
from ..kernels.families import is_template
from ..kernels.spec import Candidate
from .network import FusionGroup, Network, Op, Use

_LONGEST = 32  # keeps the search for chains linear
_LARGEST = float(np.finfo("float32").max)
_KINDS = {dtype: kind for kind, dtype in TENSORS.items()}


def chain(net: Network, anchor: int, accepts: Callable[[int], bool] = lambda i: True) -> list[int]:
    """`anchor`, then the most ops after it that run with no result but the last being stored."""
    workload = net.ops[anchor].workload
    members = [anchor]
    complete = 1
    waiting: list[int] = []  # readers of the chain's values, other than of the latest
    while workload and workload.has_epilogue and len(members) < _LONGEST:
        for reader in net.consumers[net.ops[members[-1]].node.outputs[0]]:
            if reader not in waiting:
                heapq.heappush(waiting, reader)
        i = heapq.heappop(waiting)
        if (
            i == len(net.ops)
            or not _is_pointwise(net, net.ops[i], net.ops[anchor])
            or not accepts(i)
        ):
            break
        if workload.op == "map" and not net.ops[anchor].written:
            members += _branches(net, i, members, accepts, _LONGEST - len(members)) or []
        members.append(i)
        if not waiting:
            complete = len(members)
    return members[:complete]


def _branches(
    net: Network, i: int, members: list[int], accepts: Callable[[int], bool], room: int
) -> list[int] | None:
    """The element-wise ops that compute operands for op `i` alone, in order.

    None if they follow another kernel, which runs them as well.
    """
    found: list[int] = []
    for value in dict.fromkeys(use.value for use in net.ops[i].uses):
        source = net.producers.get(value)
        if source is None or source in members or net.consumers[value] != [i]:
            continue
        op = net.ops[source]
        left = room - len(found) - 1
        if op.workload and op.workload.has_epilogue:
            return None
        if left > 0 and _is_pointwise(net, op, net.ops[members[0]]) and accepts(source):
            if (earlier := _branches(net, source, members, accepts, left)) is None:
                return None
            found += [*earlier, source]
    return found


def _is_pointwise(net: Network, op: Op, anchor: Op) -> bool:
    result = op.node.outputs[0]
    first = anchor.node.outputs[0]
    if op.workload and not op.workload.has_epilogue:
        return False  # a function of float64, which has a kernel of its own
    if anchor.written:
        # A plane with too few axes has no layout, so the op cannot follow the kernel's.
        if any(u.is_view and u.shape and not is_vector(u.shape) for u in op.uses):
            return False
        return op.rule is ELEMENTWISE and net.logical_shape(result) == net.logical_shape(first)
    same_shape = net.graph.values[result].shape == net.graph.shape(first)
    return same_shape and not op.rule and RULES.get(op.node.op) is ELEMENTWISE


def group_of(net: Network, anchor: int, taken: Collection[int]) -> FusionGroup:
    """What the anchor's kernel computes, if the ops that are `taken` belong to other kernels."""
    return _as_group(net, chain(net, anchor, lambda i: i not in taken and is_step(net, i)))


def fusion_ties(
    net: Network, candidates: Mapping[int, Sequence[Candidate]]
) -> dict[int, list[int]]:
    """For each op that fuses, the ops before it of which it must share one's layout.

    TVM fuses an op into whichever template it can. A kernel of ours is timed with its whole group.
    """
    anchors = [i for i, row in candidates.items() if row and net.ops[i].written]
    ties: dict[int, list[int]] = {}
    for anchor in anchors:
        for i, parent in _parents(net, chain(net, anchor)):
            if parent not in ties.setdefault(i, []):
                ties[i].append(parent)
    for anchor in anchors:
        if not all(is_template(candidate.config) for candidate in candidates[anchor]):
            ties.update({i: [parent] for i, parent in _parents(net, net.groups[anchor].members)})
    return ties


def _parents(net: Network, members: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each member but the anchor, with the first member that it reads."""
    for i in members[1:]:
        sources = (net.producers.get(use.value) for use in net.ops[i].uses)
        yield i, next(source for source in sources if source is not None and source in members)


def parts_in_place(net: Network, i: int, layout: str | None, results: Collection[int]) -> list[int]:
    """If op `i` is a concat in `layout`, the `results` of kernels that go straight into it."""
    op = net.ops[i]
    if op.node.op != "concatenate" or not layout or not all(use.written for use in op.uses):
        return []
    in_bytes = net.graph.values[op.node.outputs[0]].dtype in BYTES
    if not (layout[:4] == PLAIN or (layout == "NHWC" and in_bytes)):
        return []
    if str(op.written)[op.node.attrs["axis"]] != "C":
        return []
    parts = [use.value for use in op.uses]
    return [v for v in parts if v in results and net.consumers[v] == [i] and parts.count(v) == 1]


def operand_kind(net: Network, op: Op, use: Use) -> str | None:
    result = op.node.outputs[0]
    out = net.logical_shape(result) if op.written else net.graph.shape(result)
    value = net.graph.values[use.value]
    if value.shape is None:
        return None
    shape = use.shape or (1,) * (len(out) - len(value.shape)) + value.shape
    whole = _KINDS.get(value.dtype) if shape == out and not use.is_view else None
    if value.dtype != "float32" or not out:
        return whole if out else None
    is_channels = math.prod(shape) == shape[1 if op.written else -1]
    if is_channels and not value.is_data:
        return "plane" if is_open(out[1 if op.written else -1]) else "channel"
    if whole:
        return whole
    is_planes = shape == (*out[:2], 1, 1) if op.written else is_channels and shape[-1] == out[-1]
    return "plane" if is_planes or math.prod(shape) == 1 else None


def mapped_operand(net: Network, op: Op) -> Use | None:
    """What a kernel that begins with the element-wise op takes as its data."""
    whole = (use for use in op.uses if operand_kind(net, op, use) in TENSORS)
    return next((use for use in whole if net.graph.values[use.value].is_data), None)


_SPELLED_OUT = ("nn.relu", "nn.leaky_relu", "nn.gelu", "clip", "cast", AFFINE, QUANTIZE, CHOICE)


def is_step(net: Network, i: int) -> bool:
    op = net.ops[i]
    return (
        (op.node.op in STEP_OPS or op.node.op in _SPELLED_OUT)
        and (net.graph.values[op.node.outputs[0]].dtype == "float32" or op.node.op == QUANTIZE)
        and all(operand_kind(net, op, use) for use in op.uses)
    )


def _gated(net: Network, op: Op, args: list[Operand], steps: list[Step]) -> list[Operand]:
    """A product's other factor, if one is the last step: a sigmoid that nothing else reads."""
    last = Operand("step", len(steps))
    if not steps or steps[-1].op != "sigmoid" or args.count(last) != 1:
        return []
    is_private = len(net.consumers[op.uses[args.index(last)].value]) == 1
    return [arg for arg in args if arg != last and is_private]


def _as_group(net: Network, members: list[int]) -> FusionGroup:
    anchor = net.ops[members[0]]
    assert anchor.workload is not None
    steps: list[Step] = []
    arguments: list[Use] = []
    operands = anchor.uses
    first = anchor.node.outputs[0]
    ops = members[1:]
    if anchor.workload.op == "map":  # its own op is the first step
        data = mapped_operand(net, anchor)
        assert data is not None
        operands = (data,)
        first = data.value
        ops = members
    results = {first: Operand("step", 0)}

    def step(name: str, *operands: Operand | float) -> Operand:
        wrapped = (o if isinstance(o, Operand) else Operand("scalar", float(o)) for o in operands)
        steps.append(Step(name, tuple(wrapped)))
        return Operand("step", len(steps))

    for op in (net.ops[i] for i in ops):
        args = []
        for use in op.uses:
            if use.value not in results:
                arguments.append(use)
            kind = str(operand_kind(net, op, use))
            args.append(results.get(use.value, Operand(kind, len(arguments) - 1)))
        name = op.node.op.removeprefix("nn.")
        attrs = op.node.attrs
        if name == "relu":
            result = step("maximum", args[0], 0)
        elif name == "leaky_relu":
            result = step("prelu", args[0], attrs["alpha"])
        elif name in ("cast", QUANTIZE):
            result = step(attrs["dtype"], *args)
        elif name == AFFINE:
            result = step("multiply_add", *args)
        elif name == CHOICE:
            result = step(f"if_{attrs['test']}", *args)
        elif name == "clip":
            # A bound that no float passes is left out, as the store cannot hold an infinity.
            result = args[0]
            if attrs["a_max"] <= _LARGEST:
                result = step("minimum", result, attrs["a_max"])
            if attrs["a_min"] >= -_LARGEST:
                result = step("maximum", result, attrs["a_min"])
            if result == args[0]:
                result = step("float32", result)
        elif name == "multiply" and (gated := _gated(net, op, args, steps)):
            result = step("gate", *gated, *steps.pop().operands)
        else:
            # One order of operands, so that like layers share their measurements.
            commutes = name in ("add", "multiply")
            result = step(name, *sorted(args, key=lambda o: commutes and o.kind != "step"))
        results[op.node.outputs[0]] = result
    if anchor.workload.op == "lookup":
        operands = operands[::-1]  # the indices are its data
    return FusionGroup(
        Task(anchor.workload, tuple(steps)), tuple(members), operands, tuple(arguments)
    )
