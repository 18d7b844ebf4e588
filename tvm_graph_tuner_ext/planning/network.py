"""The data path of a graph as the planner sees it: ops with roles, and no written transforms."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..core.errors import TunerError
from ..graph.epilogues import Task
from ..graph.fragility import fragile_values
from ..graph.graph import Graph, Node
from ..graph.layouts import (
    PLAIN,
    Shape,
    Transform,
    block_of,
    blocked,
    fits,
    is_vector,
    logical_shape,
)
from ..graph.ops.spec import Attrs, LayoutRule, Move
from ..graph.roles import ELEMENTWISE, OPT_OUT_OP, RULES
from ..graph.sizes import usual
from ..graph.workloads import Weighted, Workload
from .orientation import named_layouts, written_layouts
from .workloads import SHUFFLE, storage_of, workload_of


class Use(NamedTuple):
    """A read of a value, seen through the transforms that were dissolved."""

    value: int
    written: str | None  # the layout it was read in; None for a tensor that has none
    # For an operand that follows its op's layout: its NCHW shape, with 1 where it broadcasts.
    shape: Shape | None = None
    # Whether a reshape serves in place of a transform: as for one number per channel, or where
    # the order of the elements does not matter.
    is_view: bool = False


@dataclass(frozen=True)
class Op:
    node: Node
    uses: tuple[Use, ...]
    written: str | None  # the layout of its first result
    rule: LayoutRule | None = None  # a flexible op has one
    workload: Workload | None = None  # an op that a kernel can run has one
    transform: Transform | None = None  # a layout_transform that stays where it was written


class FusionGroup(NamedTuple):
    """The ops that one kernel of ours runs. The first is its anchor, and the rest its epilogue."""

    task: Task
    members: tuple[int, ...]
    operands: tuple[Use, ...]  # those of the kernel itself
    arguments: tuple[Use, ...]  # those of its epilogue


class Network:
    """`ops` are the data nodes in order, less the dissolved transforms."""

    def __init__(self, graph: Graph, opt_out_ops: Collection[str] = OPT_OUT_OP) -> None:
        self.graph = graph
        self.is_dynamic = graph.is_dynamic
        self.narrow_weights = graph.narrow_weights()
        self.opt_out_ops = tuple(opt_out_ops)
        self.layouts = written_layouts(graph, self._rule_of)
        self.ops: list[Op] = []
        self.dissolved: list[Transform] = []
        # By anchor. planning.anchors decides them once, for the search, the prices and lowering.
        self.groups: dict[int, FusionGroup] = {}
        self._sources: dict[int, int] = {}
        for node in filter(graph.is_data, graph.nodes):
            self._add(node)
        self.outputs = [self._use(value) for value in graph.outputs]
        self.producers = {v: i for i, op in enumerate(self.ops) for v in op.node.outputs}
        # The ops that read each value, in order; len(ops) stands for the graph's outputs.
        self.consumers: dict[int, list[int]] = defaultdict(list)
        for i, uses in enumerate([*(op.uses for op in self.ops), self.outputs]):
            for value in dict.fromkeys(use.value for use in uses):
                self.consumers[value].append(i)

    @cached_property
    def fragile(self) -> set[int]:
        """The ops whose results a later op needs exactly, so that no Winograd conv may run them."""
        values = fragile_values(self.graph)
        return {i for i, op in enumerate(self.ops) if op.node.outputs[0] in values}

    def logical_shape(self, value: int) -> Shape:
        return logical_shape(self.graph.shape(value), self.layouts[value])

    def transform(self, value: int, src: str, dst: str) -> Transform:
        """Open sizes have their usual values in it, since it is there to be priced."""
        shape = tuple(max(size, 1) for size in usual(self.logical_shape(value)))
        return Transform(shape, src, dst, self.graph.values[value].dtype)

    def moved_attrs(self, op: Op, layout: str) -> Attrs | None:
        """The attributes that change when `op` runs in `layout`, or None if it cannot."""
        if layout == op.written:
            return {}
        if op.rule is None or op.written is None:
            return None
        operands = [(use, use.shape) for use in op.uses if use.shape]
        results = [self.logical_shape(v) for v in op.node.outputs if v in self.layouts]
        for use, shape in operands:
            broadcasts = op.rule is ELEMENTWISE and shape[1] == 1
            if not (broadcasts or fits(shape, layout)):
                return None
            if use.is_view and _memory_order(shape, layout) != _memory_order(shape, op.written):
                return None
        if not all(fits(shape, layout) for shape in results):
            return None
        return op.rule.move(Move(op.node.attrs, operands[0][1][1], op.written, layout))

    def _rule_of(self, node: Node) -> LayoutRule | None:
        if node.op == SHUFFLE and node.origin is None:
            return None  # without a kernel it is written back as reshapes
        carries = node.op in self.opt_out_ops and node.op not in ("layout_transform", "transpose")
        return RULES.get(node.op, ELEMENTWISE if carries else None)

    def _use(self, value: int) -> Use:
        return Use(self._sources.get(value, value), self.layouts.get(value))

    def _add(self, node: Node) -> None:
        uses = tuple(map(self._use, node.inputs))
        written = self.layouts.get(node.outputs[0])
        named = named_layouts(node)
        agrees = bool(uses) and (named or (written, written)) == (uses[0].written, written)
        if node.op in ("layout_transform", "transpose"):
            self._add_relayout(node, uses, named if agrees else None)
            return
        agrees = agrees and uses[0].written == written
        rule = self._rule_of(node)
        following = rule and (agrees or not named) and self._following(node, uses, rule)
        if rule and node.op not in RULES and (written or any(use.written for use in uses)):
            self._check_carries(node, bool(following))
        workload = workload_of(self.graph, node, written) if agrees else None
        if isinstance(workload, Weighted) and node.inputs[1] in self.narrow_weights:
            storage = storage_of(self.graph, self.narrow_weights[node.inputs[1]])
            workload = replace(workload, storage=storage)
        self.ops.append(Op(node, following or uses, written, rule if following else None, workload))

    def _add_relayout(
        self, node: Node, uses: tuple[Use, ...], named: tuple[str, str] | None
    ) -> None:
        (source,) = node.inputs
        (result,) = node.outputs
        transform = None
        # A transform to a block that does not divide the channels pads them: it is no mere move.
        if named and self.logical_shape(source) == self.logical_shape(result):
            transform = self.transform(source, *named)
            if node.op in self.opt_out_ops or "layout_transform" in self.opt_out_ops:
                self._sources[result] = uses[0].value
                self.dissolved.append(transform)
                return
        transform = transform if node.op == "layout_transform" else None
        self.ops.append(Op(node, uses, self.layouts.get(result), transform=transform))

    def _following(
        self, node: Node, uses: tuple[Use, ...], rule: LayoutRule
    ) -> tuple[Use, ...] | None:
        """The uses with their NCHW shapes, or None if the op's tensors share no layout."""
        written = self.layouts.get(node.outputs[0])
        if written is None or (rule.counts_axes and block_of(written)):
            return None
        out = self.graph.shape(node.outputs[0])
        results = node.outputs[: 1 if node.op == "nn.batch_norm" else None]
        if any(self.layouts.get(value) != written for value in results):
            return None
        following = list(uses)
        for i in range(len(uses))[rule.operands]:
            sizes, _, is_data = self.graph.values[node.inputs[i]]
            if sizes is None or 0 in sizes or len(sizes) > len(out):
                return None
            if len(sizes) < len(out) and rule is not ELEMENTWISE:
                return None
            if not sizes:
                continue
            shape = logical_shape((1,) * (len(out) - len(sizes)) + sizes, written)
            if block_of(written) and shape[1] not in (1, logical_shape(out, written)[1]):
                return None
            is_along_one = is_vector(shape) and math.prod(shape) != math.prod(out)
            is_view = is_data and rule is ELEMENTWISE and (is_along_one or len(sizes) < len(out))
            if is_data and uses[i].written != written and not is_view:
                return None
            if is_view and uses[i].written and not is_along_one:
                return None
            following[i] = uses[i]._replace(shape=shape, is_view=is_view)
        return tuple(following) if any(use.shape for use in following) else None

    def _check_carries(self, node: Node, shares_layout: bool) -> None:
        shapes = [self.graph.values[value].shape for value in node.inputs]
        keeps_shape = len(node.outputs) == 1 and self.graph.values[node.outputs[0]].shape in shapes
        plain_unary = len(node.inputs) == 1 and not node.attrs
        if not (shares_layout and keeps_shape and (node.pointwise or plain_unary)):
            raise TunerError(
                f"the opt-out op {node.op} cannot carry its input's layout on, as it is not "
                "element-wise; take it off opt_out_ops"
            )


def operand_layout(use: Use, layout: str) -> str:
    """The layout of an operand when its op runs in `layout`: one channel cannot be blocked."""
    single = use.shape is not None and use.shape[1] == 1 and block_of(layout)
    return blocked(1, layout) if single else layout


def _memory_order(shape: Shape, layout: str) -> str:
    """Equal for two layouts exactly when they put the elements in the same order."""
    block = block_of(layout) or 1
    sizes = dict(zip(PLAIN, shape), C=shape[1] // block, c=1 if shape[1] == 1 else block)
    return "".join(a for a in layout[:4] + "c" if sizes[a] != 1).upper().replace("CC", "C")
