"""The layout problem in which only convs choose, and AlterOpLayout places everything else.

That pass hands layouts forward. A unary op takes its input's, a binary op that of its first
operand of full rank, and a concat the one that all its inputs share. An op that cannot run in
that layout gets its inputs as they were written.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tvm

from ..graph.layouts import Transform, block_of
from ..graph.roles import ELEMENTWISE
from ..kernels.spec import Candidate
from ..planning.network import Network, Op
from ..planning.problem import LayoutProblem, Option, held_layout
from ..solvers import Problem

_NEVER_BLOCKED = ("if", "image.resize2d")


class _Case(NamedTuple):
    """An op runs in `layout` when each of these values is held in one of the given layouts."""

    layout: str
    when: dict[int, set[str]]


class PropagatedProblem(LayoutProblem):
    """`twins` are ops that the compiler sees as one, such as a conv in a function called twice."""

    def __init__(
        self,
        net: Network,
        candidates: Mapping[int, Sequence[Candidate]],
        twins: Sequence[Sequence[int]],
    ) -> None:
        options: list[list[Option]] = []
        self._allowed: list[tuple[int, int, np.ndarray]] = []

        def held(value: int) -> list[str]:
            producer = net.producers.get(value)
            row = [None] if producer is None else options[producer]
            return [held_layout(net, value, option) for option in row]

        for i, op in enumerate(net.ops):
            if i in candidates:
                options.append(
                    [Option(op.written and c.config.out_layout, c) for c in candidates[i]]
                )
                continue
            leaders = {value: held(value) for value in _leaders(net, op)}
            if not leaders:
                options.append([Option()])
                continue
            cases = _cases(net, op, {value: set(row) for value, row in leaders.items()})
            options.append([Option(case.layout) for case in cases])
            for value, row in leaders.items():
                if value in net.producers:
                    table = [[a in case.when.get(value, row) for case in cases] for a in row]
                    self._allowed.append((net.producers[value], i, np.array(table)))
        for first, *others in twins:
            self._allowed += [(first, i, np.eye(len(options[i]), dtype=bool)) for i in others]
        super().__init__(net, options, {})

    def encode(self, prices: Mapping[Transform, float]) -> Problem:
        problem = super().encode(prices)
        for a, b, allowed in self._allowed:
            problem.add_edge(a, b, np.where(allowed, 0.0, math.inf))
        return problem


def _leaders(net: Network, op: Op) -> list[int]:
    """The values whose layouts settle the op's; none if it stays as written."""
    name = op.node.op
    if op.rule is None or name in _NEVER_BLOCKED or op.node.attrs.get("out_layout"):
        return []
    if name in net.opt_out_ops and op.rule is ELEMENTWISE:
        return [use.value for use in op.uses if use.written and use.shape][:1]
    if tvm.ir.Op.get(name).get_attr("FInferCorrectLayout") is None:
        return []
    uses = op.uses
    if name != "concatenate":
        uses = (max(uses, key=lambda use: len(net.graph.shape(use.value))),)
    return [use.value for use in uses] if all(use.written for use in uses) else []


def _cases(net: Network, op: Op, held: dict[int, set[str]]) -> list[_Case]:
    written = str(op.written)
    first, *others = held
    shared = set.intersection(*held.values())
    carried = sorted(a for a in shared - {written} if _carries(net, op, a))
    cases = [_Case(layout, {value: {layout} for value in held}) for layout in carried]
    if rest := held[first] - set(carried):
        cases.append(_Case(written, {first: {a for a in rest if not _breaks(net, op, a)}}))
    # "Not all alike" is no pairwise condition, so there is a case for each input that may differ.
    for layout in carried:
        cases += [
            _Case(written, {first: {layout}, value: held[value] - {layout}})
            for value in others
            if held[value] != {layout}
        ]
    return cases


def _carries(net: Network, op: Op, layout: str) -> bool:
    attrs = op.node.attrs
    if op.node.op == "strided_slice" and (block := block_of(layout)):
        # TVM divides the bounds as they are written, even one far past the end.
        axes = attrs["axes"] or range(len(attrs["begin"]))
        for axis, begin, end in zip(axes, attrs["begin"], attrs["end"]):
            if axis % 4 == 1 and (begin % block or end % block):
                return False
    return net.moved_attrs(op, layout) is not None


def _breaks(net: Network, op: Op, layout: str) -> bool:
    """Whether the build fails: TVM splits into equal parts in any layout, fit or not."""
    equal_parts = isinstance(op.node.attrs.get("indices_or_sections"), int)
    return equal_parts and net.moved_attrs(op, layout) is None
