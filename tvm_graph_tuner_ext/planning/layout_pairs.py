"""The layouts in which a kernel is worth timing."""

import itertools

from ..graph.layouts import blocked
from ..graph.workloads import BYTES, MATRIX
from .network import Network, Op

LayoutPair = tuple[str, str]


def layouts_to_time(net: Network, lanes: int) -> dict[int, list[LayoutPair]]:
    """The input and output layouts to try for each op with a workload, the likeliest first.

    They are blocks of whole vectors, and the written layouts of the graph's inputs, outputs and
    fixed ops that reach the op with no conv between.
    """
    before: dict[int, set[str]] = {v: {layout} for v, layout in net.layouts.items()}
    for op in net.ops:
        if op.rule or op.workload:
            reaching = [before[u.value] for u in op.uses if u.written and _passes_layout(op)]
            before.update(dict.fromkeys(op.node.outputs, set().union(*reaching)))
    after: dict[int, set[str]] = {value: set() for value in net.layouts}
    for use in net.outputs:
        if use.written:
            after[use.value].add(use.written)
    for op in reversed(net.ops):
        for use in (use for use in op.uses if use.written and not use.is_view):
            if _passes_layout(op):
                after[use.value].update(*(after.get(v, ()) for v in op.node.outputs))
            elif not op.workload:
                after[use.value].add(str(use.written))

    convs = [op.workload for op in net.ops if op.workload and op.workload.op == "conv2d"]
    has_float_convs = not convs or any(w.dtypes[0] not in BYTES for w in convs)
    pairs = {}
    for i, op in enumerate(net.ops):
        if op.workload and len(op.workload.shape) < 4:
            pairs[i] = [(MATRIX, MATRIX)]
        elif op.workload and op.written:
            read = (before[use.value] for use in op.uses if use.written and not use.is_view)
            given = set().union(*read)
            asked = after[op.node.outputs[0]]
            ins = _natural(op.workload.shape[1], lanes, op.written)
            outs = _natural(op.workload.channels, lanes, op.written)
            if op.workload.dtypes[0] in BYTES or not has_float_convs:
                # A block of bytes would fill only a part of a cache line.
                ins, outs = (["NHWC", *row[:has_float_convs]] for row in (ins, outs))
            if op.workload.has_weight:
                row = list(itertools.product(ins + sorted(given), outs + sorted(asked)))
            else:
                row = [(layout, layout) for layout in outs + sorted(given | asked)]
            pairs[i] = list(dict.fromkeys(row))
    return pairs


def _passes_layout(op: Op) -> bool:
    return not op.workload.has_weight if op.workload else op.rule is not None


def _natural(channels: int, lanes: int, written: str) -> list[str]:
    if blocks := [blocked(block) for block in (lanes, 2 * lanes) if channels % block == 0]:
        return blocks
    if channels <= lanes:
        return [written]
    return ["NHWC", written] + ([blocked(lanes // 2)] if channels % (lanes // 2) == 0 else [])
