"""The tuner's answer: a kernel and a layout for every op, and the transforms between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends.backend import Params, load_backend
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.configs import Candidate, Cpu
from ..core.errors import TunerError, WrongTVM
from ..core.files import PathLike
from ..core.isolation import compile_apart
from ..core.layouts import Shape, Transform
from ..core.workloads import Workload
from ..graph.graph import Graph, Type
from ..graph.rewrites import simplify
from ..planning.lowering import lower
from ..planning.network import Network
from ..planning.problem import Option, Solved, conversions


@dataclass(frozen=True)
class Layer:
    """One op of the data path."""

    op: str
    name: str  # from the model, if it gives one
    inputs: tuple[int, ...]  # the layers that it reads
    shape: Shape | None  # of its first result; NCHW if that has a layout
    layout: str | None  # of its first result
    placed: bool = False  # whether the layout was the solver's to choose
    workload: Workload | None = None
    kernel: Candidate | None = None
    fastest: Candidate | None = None  # the kernel that would win if transforms were free

    @property
    def option(self) -> Option:
        if self.kernel and not self.workload:
            return Option()  # its weight is data, which only TVM's own build can pack
        return Option(self.layout if self.placed else None, self.kernel)


@dataclass(frozen=True)
class Conversion:
    """One transform that the built module runs."""

    transform: Transform
    seconds: float
    source: str  # "measured", "predicted", "given", or "default" (TVM's choice, not priced)
    producer: int | None = None  # a layer; None for a graph input
    readers: tuple[int, ...] = ()  # layers; len(plan.layers) stands for the graph's outputs


@dataclass(frozen=True)
class Timing:
    """Seconds for the whole model, measured in turns."""

    machine: str
    untuned: float | None  # None if TVM could not build the untuned model
    tuned: float


@dataclass
class Plan:
    """Costs are seconds. `optimal` says that no other choice among the candidates costs less."""

    fingerprint: str
    ir: str
    target: str
    cpu: Cpu
    opt_out_ops: tuple[str, ...]
    inputs: dict[str, Type]
    layers: list[Layer]
    conversions: list[Conversion]
    cost: float
    lower_bound: float
    optimal: bool
    method: str
    notes: list[str] = field(default_factory=list)
    timing: Timing | None = None
    # The untuned model won the final check, so it is what `apply` and `build` give.
    untuned: bool = False
    # Made by DPTuner or PBQPTuner, on the graph as TVM's own first passes leave it.
    drop_in: bool = False
    spent: dict[str, float] = field(default_factory=dict)  # seconds of tuning, by activity

    @staticmethod
    def of(
        net: Network,
        solved: Solved,
        candidates: Mapping[int, Sequence[Candidate]],
        prices: Mapping[Transform, tuple[float, str]],
        target: str,
        cpu: Cpu,
    ) -> "Plan":
        layers, placed = [], []
        for i, (op, option) in enumerate(zip(net.ops, solved.choice)):
            result = op.node.outputs[0]
            shape = net.logical_shape(result) if op.written else net.graph.values[result].shape
            sources = [net.producers.get(use.value) for use in op.uses]
            inputs = tuple(dict.fromkeys(j for j in sources if j is not None))
            fastest = min(candidates.get(i, ()), key=lambda c: c.seconds, default=None)
            head = op.node.op, op.node.name, inputs, shape, option.layout or op.written
            layers.append(Layer(*head, bool(option.layout), op.workload, option.candidate, fastest))
            if op.transform:
                placed.append(Conversion(op.transform, *prices[op.transform], sources[0], (i,)))
        for (value, t), readers in conversions(net, solved.choice).items():
            ends = net.producers.get(value), tuple(dict.fromkeys(readers))
            placed.append(Conversion(t, *prices[t], *ends))
        s = solved.solution
        identity = net.graph.fingerprint(), load_toolchain().name, target, cpu, net.opt_out_ops
        proof = s.cost, s.lower_bound, s.optimal, s.method
        return Plan(*identity, net.graph.input_types(), layers, placed, *proof)

    @property
    def transforms(self) -> list[Transform]:
        """Every activation transform that the built module runs."""
        return [conversion.transform for conversion in self.conversions]

    @property
    def kernel_seconds(self) -> float:
        return sum(layer.kernel.seconds for layer in self.layers if layer.kernel)

    @property
    def transform_seconds(self) -> float:
        return sum(conversion.seconds for conversion in self.conversions)

    def apply(self, mod: Any, params: Params | None = None) -> Any:
        """A new module with the plan's kernels and transforms, and the params as constants."""
        backend, info, net = load_backend(), self.target_here(), self._network(mod, params)
        if self.untuned:
            return backend.bind(mod, params)
        return backend.write(self.lower(net), info)

    def build(self, mod: Any, params: Params | None = None) -> Any:
        """What relay.build returns, or a VM executable for control flow, calls and Relax."""
        backend, info, net = load_backend(), self.target_here(), self._network(mod, params)

        def build() -> Any:
            if self.untuned:
                return backend.build_untuned(mod, params, info)
            return backend.build(self.lower(net), info)

        # What a build returns cannot leave its process. Only integer code has been seen to
        # abort LLVM, so only that is worth compiling twice.
        if any("int8" in value.dtype for value in net.graph.values):
            compile_apart(build)
        return build()

    def as_pass(self, params: Params | None = None) -> Any:
        """`apply` as a TVM pass, for a pipeline of one's own."""
        return load_backend().as_pass(lambda mod: self.apply(mod, params), "ApplyLayoutPlan")

    def lower(self, net: Network) -> Graph:
        """The graph that runs, for the network that the plan was made from."""
        choice = [layer.option for layer in self.layers]
        return lower(net, choice, self.cpu, load_backend().evaluate)

    def target_here(self) -> TargetInfo:
        """The plan's target under the installed TVM, which must have the plan's IR."""
        if self.ir != (ir := load_toolchain().name):
            raise WrongTVM(f"the plan is for {self.ir}, but this TVM has {ir}; tune again here")
        return load_toolchain().target(self.target)

    def _network(self, mod: Any, params: Params | None) -> Network:
        if self.drop_in:
            net = load_backend().compiler_view(mod, params, self.target_here(), self.opt_out_ops)
        else:
            net, _ = read_network(mod, params, self.opt_out_ops)
        if net.graph.fingerprint() != self.fingerprint:
            raise TunerError(
                "the plan was made for another graph; pass the model, shapes and params that "
                "were tuned, or tune this model"
            )
        ops = list(zip(net.ops, self.layers))
        if len(net.ops) != len(self.layers) or not all(
            op.workload == layer.workload
            if layer.kernel
            else not layer.placed or net.moved_attrs(op, str(layer.layout)) is not None
            for op, layer in ops
        ):
            raise TunerError(
                "the plan's layers do not fit its graph: it was edited, or made with other "
                "registered roles; tune again"
            )
        return net

    def save(self, path: PathLike) -> None:
        from .file import save

        save(self, path)

    @staticmethod
    def load(path: PathLike) -> "Plan":
        from .file import load

        return load(path)

    def __repr__(self) -> str:
        parts = f"{len(self.layers)} layers, {len(self.conversions)} transforms"
        return f"<Plan: {parts}, {self.cost * 1e3:.3f} ms, optimal={self.optimal}>"

    def __str__(self) -> str:
        from ..report.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ..report import page_of

        return page_of(self, whole_page=False)


def read_network(mod: Any, params: Params | None, opt_out_ops: Any) -> tuple[Network, list[str]]:
    """A module as the planner sees it, and what was changed on the way."""
    backend = load_backend()
    names = backend.check_op_names(opt_out_ops)
    mod, notes = backend.prepare(mod)
    return Network(simplify(backend.read(mod, params)), names), notes
