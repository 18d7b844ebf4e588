"""A network and a choice become the graph that runs: kernels, moved ops and explicit transforms.

Beside the table's ops and those that it was read with, the result holds "kernel" (ours: the
`kernels` attribute lists them, and several write side by side as one concat) and "template"
(TVM's: a `kernel` attribute, and the weight not yet packed), and the nodes of codegen.checks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import TunerError
from ..graph.constants import Constants, Evaluator
from ..graph.epilogues import Task
from ..graph.graph import Graph, Node, Type
from ..graph.layouts import Shape, from_layout, physical_shape, to_layout
from ..graph.ops.open_sizes import SIZES
from ..graph.workloads import ChannelCopy, Weighted, Workload
from ..kernels import arguments, space
from ..kernels.matmul.block_panels import BlockPanels
from ..kernels.packing import Packing
from ..kernels.spec import Config, Cpu, Kernel
from ..planning.fusion import parts_in_place
from ..planning.network import FusionGroup, Network, Op, Use, operand_layout
from ..planning.problem import Option, chosen_groups, held_layout, needed_layout
from ..rewrites.non_finite import in_ieee_terms
from .checks import with_checks

NO_MODULE = "has sizes, steps or draws that only a run decides, which no TVM module of ours holds"

# A kernel with its arguments, not yet in the graph: a concat may still take it in.
_Pending = tuple[Kernel, list[int]]


def lower(
    net: Network, choice: Sequence[Option], cpu: Cpu | None, evaluate: Evaluator, fold: bool = True
) -> Graph:
    """Unless `fold`, ops and constants stay as written wherever their layout does."""
    graph = _Lowering(net, choice, cpu, Constants(net.graph, evaluate), fold).run()
    return guarded(graph) if fold else graph


def lower_for_gpu(net: Network, choice: Sequence[Option], evaluate: Evaluator) -> Graph:
    """TVM's executor runs it, so it gets none of a Program's checks."""
    return _Lowering(net, choice, None, Constants(net.graph, evaluate), True).run()


def lower_with_switches(
    net: Network,
    choice: Sequence[Option],
    cpu: Cpu,
    evaluate: Evaluator,
    others: Mapping[int, Config],
) -> Graph:
    """The ops in `others` run both kernels, which have the same layouts.

    A last input has a boolean for each, in order, which is true to take the chosen one's result.
    """
    lowering = _Lowering(net, choice, cpu, Constants(net.graph, evaluate), True)
    lowering.add_switches(others)
    return guarded(lowering.run())


def guarded(graph: Graph) -> Graph:
    """With its checks, and with the ops that TVM will compile in the forms that it gets right."""
    graph = with_checks(graph)
    return graph if graph.is_dynamic else in_ieee_terms(graph)


def for_module(graph: Graph) -> Graph:
    """A `guarded` graph for TVM's executor, where no plain loops run its ops."""
    if graph.needs_program:
        raise TunerError(f"the model {NO_MODULE}; tune it with an output folder, and load that")
    return in_ieee_terms(graph) if graph.is_dynamic else graph


class _Lowering:
    def __init__(
        self, net: Network, choice: Sequence[Option], cpu: Cpu | None, arrays: Constants, fold: bool
    ) -> None:
        self.net = net
        self.choice = choice
        self.cpu = cpu
        self.arrays = arrays
        self.fold = fold
        self.graph = net.graph.emptied()
        self.placed: dict[int, int] = {}  # from the network's values to this graph's
        self.pending: dict[int, _Pending] = {}
        self.packed: dict[tuple[int, Packing], int] = {}
        self.others: dict[int, tuple[int, Config]] = {}  # a switch, and the kernel for its false

    def add_switches(self, others: Mapping[int, Config]) -> None:
        graph = self.graph
        graph.origin = None
        graph.inputs = graph.inputs.copy()
        switches = graph.add_input("switches", ((len(others),), "bool"))
        for place, (i, config) in enumerate(others.items()):
            (switch,) = graph.add("take", switches, graph.add_array(np.array([place])))
            self.others[i] = switch, config

    def run(self) -> Graph:
        net = self.net
        choice = self.choice
        if not self.fold:
            self.graph.nodes += [node for node in net.graph.nodes if not net.graph.is_data(node)]
        configs = {
            i: option.candidate.config for i, option in enumerate(choice) if option.candidate
        }
        fused = chosen_groups(net, choice)
        # A fused kernel stands where its last op stood, after everything that it reads.
        endings = {group.members[-1]: group for group in fused.values()}
        inside = {i for group in fused.values() for i in group.members}
        for i, op in enumerate(net.ops):
            if group := endings.get(i):
                self._run_kernel(op.node.outputs[0], group, configs[group.members[0]])
            elif i in configs and i not in inside:
                self._template(op, choice[i], configs[i])
            elif i not in inside and not self._concat_in_place(i, op):
                self._op(op, choice[i])
        self.graph.outputs = [self._read(use.value, use.written) for use in net.outputs]
        return self.graph.pruned()

    def _run_kernel(self, value: int, group: FusionGroup, config: Config) -> None:
        self.pending[value] = self._kernel(group, config)
        if other := self.others.get(group.members[0]):
            chosen = self._read(value, None)
            self.pending[value] = self._kernel(group, other[1])
            fallback = self._read(value, None)
            (self.placed[value],) = self.graph.add("where", other[0], chosen, fallback)

    def _held(self, value: int) -> str:
        producer = self.net.producers.get(value)
        return held_layout(self.net, value, None if producer is None else self.choice[producer])

    def _type(self, value: int, layout: str | None = None) -> Type:
        shape, dtype, _ = self.graph.values[value]
        if value in self.net.layouts:
            shape = physical_shape(self.net.logical_shape(value), layout or self._held(value))
        return shape, dtype

    def _read(self, value: int, layout: str | None) -> int:
        """A value of the network, in `layout` if one is given."""
        if value in self.pending:
            self._emit([self.pending.pop(value)], value)
        if value not in self.placed and self.fold and not self.graph.values[value].is_data:
            self.placed[value] = self.graph.add_array(self.arrays[value])
        placed = self.placed.get(value, value)
        if layout is None or layout == self._held(value):
            return placed
        held = self._held(value)
        return self.graph.add("layout_transform", placed, src_layout=held, dst_layout=layout)[0]

    def _reshape(self, placed: int, shape: Shape) -> int:
        if self.graph.shape(placed) == shape:
            return placed
        if placed in self.graph.constants:
            return self.graph.add_array(self.graph.constants[placed]().reshape(shape))
        return self.graph.add("reshape", placed, newshape=shape)[0]

    def _argument(self, placed: int, shape: Shape) -> int:
        """A single number serves for every channel."""
        if math.prod(self.graph.shape(placed)) == 1 != math.prod(shape):
            return self.graph.add("broadcast_to", self._reshape(placed, (1,)), shape=shape)[0]
        return self._reshape(placed, shape)

    def _operand(self, op: Op, use: Use, option: Option) -> int:
        if use.shape is None or option.layout is None or option.candidate:
            return self._read(use.value, needed_layout(op, use, option))
        layout = operand_layout(use, option.layout)
        stays = option.layout == op.written
        if use.is_view and (use.written or not stays):
            return self._reshape(self._read(use.value, None), physical_shape(use.shape, layout))
        if use.written or stays:
            return self._read(use.value, use.written and layout)
        written = operand_layout(use, str(op.written))
        array = self.arrays[use.value].reshape(physical_shape(use.shape, written))
        return self.graph.add_array(to_layout(from_layout(array, written), layout))

    def _op(self, op: Op, option: Option) -> None:
        node = op.node
        inputs = [self._operand(op, use, option) for use in op.uses]
        changes = self.net.moved_attrs(op, option.layout) if option.layout else {}
        assert changes is not None
        changed = tuple(dict.fromkeys([*node.changed, *changes]))
        self._add(replace(node, attrs=node.attrs | changes, changed=changed), inputs)

    def _add(self, node: Node, inputs: Sequence[int]) -> None:
        types = [self._type(value) for value in node.outputs]
        details = dict(origin=node.origin, name=node.name, changed=node.changed)
        outputs = self.graph.add_node(node.op, inputs, types, node.attrs, opaque=True, **details)
        self.placed.update(zip(node.outputs, outputs))

    def _template(self, op: Op, option: Option, config: Config) -> None:
        assert op.workload is not None
        attrs = {
            "kernel": Kernel(Task(op.workload), config),
            "kernel_layout": op.node.attrs.get("kernel_layout"),
        }
        node = Node("template", (), op.node.outputs, attrs, name=op.node.name)
        rest = (self._read(use.value, None) for use in op.uses[1:])
        self._add(node, [self._operand(op, op.uses[0], option), *rest])

    def _kernel(self, group: FusionGroup, config: Config) -> _Pending:
        anchor = self.net.ops[group.members[0]]
        option = self.choice[group.members[0]]
        workload = group.task.workload
        kernel = Kernel(group.task, config)
        operands = group.operands[: 1 if workload.has_weight else None]
        args = [self._read(use.value, needed_layout(anchor, use, option)) for use in operands]
        if isinstance(workload, Weighted):
            args.append(self._packed(anchor.uses[1].value, workload, config))
            args += [self._read(use.value, None) for use in anchor.uses[2:]]  # a zero point
        readers = {use: self.net.ops[i] for i in group.members for use in self.net.ops[i].uses}
        for use, kind in zip(group.arguments, group.task.epilogue_arguments):
            if kind == "channel":
                vector = np.broadcast_to(self.arrays[use.value].ravel(), workload.channels)
                args.append(self.graph.add_array(arguments.pack_channel(workload, config, vector)))
            else:
                args.append(self._operand(readers[use], use, Option(option.layout)))
        args += self._sizes(workload)
        return kernel, list(map(self._argument, args, arguments.argument_shapes(kernel)))

    def _sizes(self, workload: Workload) -> list[int]:
        """A kernel's last argument, if it has open sizes."""
        sizes = tuple(symbol.size for symbol in workload.symbols)
        return list(self.graph.add(SIZES, sizes=sizes)) if sizes else []

    def _packed(self, weight: int, workload: Weighted, config: Config) -> int:
        """Layers that share a weight and its packing share one array in the library."""
        packing = arguments.packing_of(workload, config)
        if (weight, packing) not in self.packed:
            # It is packed when it is written, so that all are never in memory at once.
            def load() -> np.ndarray:
                if isinstance(packing, BlockPanels):
                    parts = self.net.narrow_weights[weight].inputs
                    return packing.pack_codes(*(self.arrays[value] for value in parts))
                return arguments.pack_weight(workload, config, self.arrays[weight])

            type_ = packing.shape, packing.dtype
            self.packed[weight, packing] = self.graph.add_constant(type_, load)
        return self.packed[weight, packing]

    def _emit(self, parts: Sequence[_Pending], value: int) -> None:
        kernels = tuple(kernel for kernel, _ in parts)
        args = [a for _, args in parts for a in args]
        result = arguments.signature(*kernels)[-1]
        (placed,) = self.graph.add_node("kernel", args, [result], {"kernels": kernels}, opaque=True)
        self.placed[value] = self._reshape(placed, self._type(value)[0] or ())

    def _concat_in_place(self, i: int, op: Op) -> bool:
        """Let the kernels before a channel concat write straight into its result."""
        layout = self.choice[i].layout
        in_place = parts_in_place(self.net, i, layout, self.pending)
        direct = [value for value in in_place if self._held(value) == layout]
        if not (direct and layout and self.cpu):
            return False
        values = [use.value for use in op.uses]
        copies = {}
        for value in (v for v in values if v not in direct):
            shape = self.net.logical_shape(value)
            copy = ChannelCopy(
                "copy", shape, shape[1], dtypes=(self.graph.values[value].dtype,) * 3
            )
            configs = space.proposals(copy, layout, layout, self.cpu)
            if not configs:
                return False
            copies[value] = Kernel(Task(copy), configs[0])
        parts = [
            self.pending.pop(v)
            if v in direct
            else (copies[v], [self._read(v, layout), *self._sizes(copies[v].task.workload)])
            for v in values
        ]
        self._emit(parts, op.node.outputs[0])
        return True
