"""From a network and its candidates to the numbers that a solver takes, and back."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.errors import TunerError
from ..graph.layouts import Transform
from ..graph.workloads import MATRIX
from ..kernels.families import is_template
from ..kernels.spec import Candidate, Cpu
from ..solvers import Problem, Solution, solve
from .fusion import fusion_ties
from .leftovers import Leftovers
from .network import FusionGroup, Network, Op, Use, operand_layout

MAX_CANDIDATES = 4096  # for one op; an edge between two such ops takes 128 MB


class Option(NamedTuple):
    """One way to run an op: by a kernel, in a layout, or (with neither) as it was written."""

    layout: str | None = None  # of its results
    candidate: Candidate | None = None
    seconds: float = 0.0  # of TVM's default schedule: for the op, or for a template's epilogue

    @property
    def cost(self) -> float:
        return self.seconds + (self.candidate.seconds if self.candidate else 0.0)


class Solved(NamedTuple):
    choice: list[Option]  # one per op
    solution: Solution


def needed_layout(op: Op, use: Use, option: Option) -> str | None:
    """The layout in which `op` reads a value; None if the value has none, or any will do."""
    if use.written is None or use.is_view:
        return None
    if option.candidate:  # a matrix is a tensor as it was written
        layout = option.candidate.config.in_layout
        return use.written if layout == MATRIX else layout
    return operand_layout(use, option.layout) if option.layout and use.shape else use.written


def held_layout(net: Network, value: int, option: Option | None) -> str:
    """The layout of a value whose producer (None for a graph input) takes `option`."""
    return (option and option.layout) or net.layouts[value]


def chosen_groups(net: Network, choice: Sequence[Option]) -> dict[int, FusionGroup]:
    """The groups whose anchors run kernels of ours."""
    kernels = ((i, choice[i].candidate) for i in net.groups)
    return {i: net.groups[i] for i, kernel in kernels if kernel and not is_template(kernel.config)}


def conversions(net: Network, choice: Sequence[Option]) -> dict[tuple[int, Transform], list[int]]:
    """The transforms that a choice calls for, each with its value and the ops that read it."""
    reads = [
        (i, use.value, needed_layout(op, use, choice[i]))
        for i, op in enumerate(net.ops)
        for use in op.uses
    ]
    reads += [(len(net.ops), use.value, use.written) for use in net.outputs]
    found = defaultdict(list)
    for reader, value, layout in reads:
        if layout is not None:
            producer = net.producers.get(value)
            held = held_layout(net, value, None if producer is None else choice[producer])
            if held != layout:
                found[value, net.transform(value, held, layout)].append(reader)
    return found


def default_options(
    net: Network,
    candidates: Mapping[int, Sequence[Candidate]],
    after_template: Callable[[int], float] = lambda i: 0.0,
) -> list[list[Option]]:
    """Each op's fastest candidate per pair of layouts, or each layout in use that suits it."""
    layouts = set(net.layouts.values())
    options: list[list[Option]] = []
    for i, op in enumerate(net.ops):
        best: dict[tuple[str, str], Option] = {}
        given = candidates.get(i, ())
        extra = after_template(i) if any(is_template(c.config) for c in given) else 0.0
        priced = (
            (c.config, Option(None, c, extra if is_template(c.config) else 0.0)) for c in given
        )
        for config, option in sorted(priced, key=lambda pair: pair[1].cost):
            best.setdefault((config.in_layout, config.out_layout), option)
        if len(best) > MAX_CANDIDATES:
            raise TunerError(
                f"{op.workload} has candidates for {len(best):,} pairs of layouts, and the limit "
                f"is {MAX_CANDIDATES:,}; keep fewer block sizes in the log"
            )
        placed = op.written if (MATRIX, MATRIX) not in best else None
        options.append([o._replace(layout=placed and pair[1]) for pair, o in best.items()])
        layouts.update(layout for pair in best if placed for layout in pair)
    for op, row in zip(net.ops, options):
        # A pool with kernels keeps to them. For any other op, TVM's serves in further layouts.
        if op.rule and (not row or (op.workload and not op.workload.op.endswith("pool2d"))):
            ordered = [str(op.written), *sorted(layouts - {op.written})]  # ties go to the first
            served = [option.layout or op.written for option in row]
            left = [name for name in ordered if name not in served]
            row += [Option(name) for name in left if net.moved_attrs(op, name) is not None]
        elif not row:
            row.append(Option())
    return options


class _Tensor(NamedTuple):
    """Who may hold and who may want a value in which layout, option by option."""

    value: int
    producer: int | None
    held: tuple[str, ...]
    certain: frozenset[str]  # wanted whatever is chosen
    wanted: dict[int, tuple[str | None, ...]]  # by each reader that has a choice

    def targets(self) -> list[str]:
        wanted = {layout for row in self.wanted.values() for layout in row if layout}
        return sorted(wanted | self.certain)


class LayoutProblem:
    """The choice of one option for every op of a network.

    `ties` gives, for an op, the ops of which it must share one's result layout.
    """

    def __init__(
        self, net: Network, options: Sequence[Sequence[Option]], ties: Mapping[int, Sequence[int]]
    ) -> None:
        self.net = net
        self.ties = ties
        # An op with several ties also chooses which of them it keeps.
        self.options = [list(row) * len(ties.get(i, [i])) for i, row in enumerate(options)]
        self._tensors = list(self._find_tensors())
        self._tables: dict[tuple[object, ...], dict[tuple[str, str], Transform]] = {}
        for tensor in self._tensors:
            if (key := self._key(tensor)) not in self._tables:
                pairs = ((a, b) for a in dict.fromkeys(tensor.held) for b in tensor.targets())
                self._tables[key] = {
                    (a, b): net.transform(tensor.value, a, b) for a, b in pairs if a != b
                }

    @staticmethod
    def of(
        net: Network, candidates: Mapping[int, Sequence[Candidate]], cpu: Cpu | None = None
    ) -> "LayoutProblem":
        """The problem that `tune` solves: free placement, and no transform inside a fusion.

        With a `cpu` the ops that have no kernel are priced too.
        """
        if not cpu:
            options = default_options(net, candidates)
        else:
            leftovers = Leftovers(net, candidates, cpu)
            options = default_options(net, candidates, leftovers.after_template)
            price = leftovers.seconds
            options = [
                [
                    o if o.candidate else o._replace(seconds=price(i, o.layout or op.written))
                    for o in row
                ]
                for i, (op, row) in enumerate(zip(net.ops, options))
            ]
        return LayoutProblem(net, options, fusion_ties(net, candidates))

    @property
    def fastest(self) -> dict[int, list[Candidate]]:
        """Each op's kernel that would win if transforms were free."""
        rows = (sorted(row, key=lambda option: option.cost) for row in self.options)
        return {i: [o.candidate for o in row if o.candidate][:1] for i, row in enumerate(rows)}

    @property
    def transforms(self) -> list[Transform]:
        """Every transform that some choice would run, and so needs a price."""
        possible = [t for table in self._tables.values() for t in table.values()]
        return list(dict.fromkeys(possible + [op.transform for op in self.net.ops if op.transform]))

    def solve(
        self, prices: Mapping[Transform, float], method: str = "auto", **limits: int
    ) -> Solved:
        solution = solve(self.encode(prices), method=method, **limits)
        return Solved([row[k] for row, k in zip(self.options, solution.choice)], solution)

    def encode(self, prices: Mapping[Transform, float]) -> Problem:
        """The solver's problem, whose first variables are the ops."""
        problem = Problem()
        for op, row in zip(self.net.ops, self.options):
            own = prices[op.transform] if op.transform else 0.0
            problem.add_variable([own + option.cost for option in row])
        for i, parents in self.ties.items():
            layouts = np.array([str(option.layout) for option in self.options[i]])
            kept = np.arange(len(layouts)) * len(parents) // len(layouts)
            for k, parent in enumerate(parents):
                theirs = np.array([str(option.layout) for option in self.options[parent]])
                broken = (theirs[:, None] != layouts) & (kept == k)
                problem.add_edge(parent, i, np.where(broken, math.inf, 0.0))
        matrices: dict[tuple[object, ...], np.ndarray] = {}
        for tensor in self._tensors:
            if (key := self._key(tensor)) not in matrices:
                table = self._tables[key]
                targets = tensor.targets()
                rows = [
                    [prices[table[a, b]] if a != b else 0 for b in targets] for a in tensor.held
                ]
                matrices[key] = np.array(rows, float)
            _encode_tensor(problem, tensor, matrices[key])
        return problem

    def _key(self, tensor: _Tensor) -> tuple[object, ...]:
        dtype = self.net.graph.values[tensor.value].dtype
        return self.net.logical_shape(tensor.value), dtype, tensor.held, *tensor.targets()

    def _find_tensors(self) -> Iterator[_Tensor]:
        net = self.net
        certain: dict[int, set[str]] = defaultdict(set)
        wanted: dict[int, dict[int, tuple[str | None, ...]]] = defaultdict(dict)
        for use in net.outputs:
            if use.written:
                certain[use.value].add(use.written)
        for i, op in enumerate(net.ops):
            for use in op.uses:
                row = tuple(needed_layout(op, use, option) for option in self.options[i])
                if len(set(row)) > 1:
                    wanted[use.value][i] = row
                elif row[0]:
                    certain[use.value].add(row[0])
        for value in sorted({*certain, *wanted}):
            producer = net.producers.get(value)
            options = [None] if producer is None else self.options[producer]
            held = tuple(held_layout(net, value, option) for option in options)
            yield _Tensor(value, producer, held, frozenset(certain[value]), wanted[value])


def _encode_tensor(problem: Problem, tensor: _Tensor, cost: np.ndarray) -> None:
    """Charge each layout that a value is converted to once. `cost` is held by target layout."""
    source = problem.add_variable([0.0]) if tensor.producer is None else tensor.producer
    direct = {i: np.zeros((len(cost), len(row))) for i, row in tensor.wanted.items()}
    always = np.zeros((len(cost), 1))
    for layout, column in zip(tensor.targets(), cost.T):
        wants = {
            i: np.array([name == layout for name in row])
            for i, row in tensor.wanted.items()
            if layout in row
        }
        if layout in tensor.certain:
            always[:, 0] += column
        elif len(wants) == 1:
            ((i, mask),) = wants.items()
            direct[i][:, mask] = column[:, None]
        else:
            # Several readers may share this copy: one yes/no variable pays for it.
            made = problem.add_variable([0.0, 0.0])
            problem.add_edge(source, made, np.stack([np.zeros_like(column), column], axis=1))
            for i, mask in wants.items():
                problem.add_edge(made, i, [np.where(mask, math.inf, 0.0), np.zeros(len(mask))])
    if always.any():
        problem.add_edge(source, problem.add_variable([0.0]), always)
    for i, matrix in direct.items():
        if matrix.any():
            problem.add_edge(source, i, matrix)
