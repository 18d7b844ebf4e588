"""Predicted times of the ops that have no kernel, and so run TVM's default schedule.

They come from counts of elements, on the scale of the kernels' estimates.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from ..graph.epilogues import LIBRARY_OPS
from ..graph.layouts import physical_shape
from ..graph.ops import CONV, DENSE
from ..graph.ops.composites import SCATTER, TOP
from ..graph.ops.dynamic import BLOCKS, MEASURE
from ..graph.ops.open_sizes import STRETCH
from ..graph.ops.quantized import INTEGER_CONV, INTEGER_DENSE, QUANTIZE
from ..graph.roles import ELEMENTWISE, RULES
from ..graph.sizes import usual
from ..graph.workloads import REDUCTIONS
from ..kernels import space
from ..kernels.estimates import FROM_CACHE, Work, untuned_product
from ..kernels.families import is_template
from ..kernels.spec import Candidate, Cpu
from .fusion import parts_in_place
from .network import Network, Op

_FREE = ("reshape", STRETCH, MEASURE, *BLOCKS)
# TVM makes one loop of these and the ops that they read.
_MOVES = ("transpose", "strided_slice", "split", "broadcast_to", "nn.pad", "take")
# Cycles for an element, whatever the vectors' width.
_EACH = {
    **dict.fromkeys((*LIBRARY_OPS, "nn.gelu", "nn.softmax", "nn.log_softmax"), 16.0),
    **dict.fromkeys(("argsort", "sort", "topk", TOP), 100.0),
    **dict.fromkeys(("cumsum", "cumprod", "scatter_elements", SCATTER), 4.0),
    **dict.fromkeys(("transpose", "take", "image.resize2d"), 0.6),
    QUANTIZE: 1.7,
}
_CALL_SECONDS = Work(0, 1).seconds(1)
_PRODUCTS = (CONV, DENSE, INTEGER_CONV, INTEGER_DENSE, "matmul")


def _pace_of(net: Network, candidates: Mapping[int, Sequence[Candidate]], cpu: Cpu) -> float:
    """How much longer than their estimates our kernels were measured to take."""
    ratios = [
        first.seconds / space.estimate(workload, first.config, cpu)
        for i, row in candidates.items()
        for first in row[:1]
        if first.source == "measured"
        and not is_template(first.config)
        and (workload := net.ops[i].workload)
    ]
    return statistics.median(ratios) if ratios else 1.0


class Leftovers:
    """Prices for a network whose other ops have these candidates."""

    def __init__(
        self, net: Network, candidates: Mapping[int, Sequence[Candidate]], cpu: Cpu
    ) -> None:
        self._net = net
        self._cpu = cpu
        self._pace = _pace_of(net, candidates, cpu)
        self._groups = {i: net.groups[i] for i, row in candidates.items() if row}
        groups = self._groups.values()
        self._inside = {i for group in groups for i in group.members[1:]}
        self._kernel_results = {net.ops[group.members[-1]].node.outputs[0] for group in groups}

    def seconds(self, i: int, layout: str | None) -> float:
        """The time of op `i`, when its results are in `layout`."""
        net = self._net
        op = self._net.ops[i]
        if i in self._inside or op.transform or op.node.op in _FREE:
            return 0.0
        results = sum(map(self._size, op.node.outputs))
        read = [use.value for use in op.uses if not self._is_fused(use.value)]
        if in_place := parts_in_place(net, i, layout, self._kernel_results):
            read = [value for value in read if value not in in_place]
            results = sum(map(self._size, read))
        stored = 0 if self._is_fused(op.node.outputs[0]) else results
        most = results if op.node.op in _MOVES else math.inf
        moved = FROM_CACHE * (sum(min(self._size(value), most) for value in read) + stored)
        work = Work(max(moved, self._cycles(op, layout, results)), self._cpu.threads)
        seconds = work.seconds(self._cpu.threads) - (0.0 if stored else _CALL_SECONDS)
        return self._pace * max(seconds, 0.0)

    def after_template(self, anchor: int) -> float:
        """The time of the slow ops in an epilogue. Our kernels are timed with them, TVM's bare."""
        nodes = (self._net.ops[i].node for i in self._groups[anchor].members[1:])
        cycles = sum(_EACH.get(node.op, 0.0) * self._size(node.outputs[0]) for node in nodes)
        threads = self._cpu.threads
        return self._pace * (Work(cycles, threads).seconds(threads) - _CALL_SECONDS)

    def _cycles(self, op: Op, layout: str | None, results: int) -> float:
        net = self._net
        name = op.node.op
        value = op.node.outputs[0]
        shape = net.graph.values[value].shape or (1,)
        if layout and value in net.layouts:
            shape = physical_shape(net.logical_shape(value), layout)
        shape = usual(shape)
        lanes = math.gcd(self._cpu.lanes, shape[-1]) if shape[-1] < 64 else self._cpu.lanes
        if name in _PRODUCTS and net.graph.has_shapes(op.node):
            weight = usual(net.graph.shape(op.node.inputs[1]))
            depth = weight[-2] if name == "matmul" and weight[1:] else math.prod(weight[1:])
            return untuned_product(2 * results * depth, self._cpu).cycles
        steps = results * math.prod(usual(op.node.attrs.get("pool_size", ())))
        if name in REDUCTIONS or "global" in name:
            steps = 2 * self._size(op.node.inputs[0])
        elif name in (TOP, "topk"):  # TVM sorts whole lines
            steps = self._size(op.node.inputs[0])
        return steps * (_EACH.get(name, 0.0) + 1 / lanes)

    def _size(self, value: int) -> int:
        """A size that only a run tells counts as nothing."""
        return math.prod(usual(self._net.graph.values[value].shape or (0,)))

    def _is_fused(self, value: int) -> bool:
        """Whether TVM passes the value from one of its ops to the next without storing it."""
        net = self._net
        readers = self._net.consumers[value]
        if value not in net.producers or len(readers) != 1 or readers[0] == len(net.ops):
            return False
        ends = net.producers[value], readers[0]
        if value in self._kernel_results or any(
            net.ops[i].workload or i in self._inside for i in ends
        ):
            return False
        first, second = (net.ops[i].node.op for i in ends)
        return _is_light(first) and (_is_light(second) or second in REDUCTIONS)


def _is_light(op: str) -> bool:
    return op in _MOVES or RULES.get(op) is ELEMENTWISE
