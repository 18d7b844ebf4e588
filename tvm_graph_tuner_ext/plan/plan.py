"""The tuner's answer: a kernel and a layout for every op, and the transforms between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends.backend import Params, load_backend
from ..backends.toolchain import TargetInfo, load_toolchain, required_ir
from ..core import arguments
from ..core.configs import Candidate, Cpu
from ..core.errors import TunerError, WrongTVM
from ..core.files import PathLike
from ..core.isolation import compile_apart
from ..core.layouts import Transform
from ..graph.graph import Graph, Type
from ..graph.indices import index_ranges
from ..graph.rewrites import REVISION, simplify
from ..graph.rewrites.non_finite import in_ieee_terms
from ..planning.hosts import add_workloads
from ..planning.lowering import lower
from ..planning.network import Network
from ..planning.problem import Solved
from . import checks, migration
from .parts import TOLERANCES, Check, Conversion, Layer, Prices, Timing, conversions_of, layers_of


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
    outputs: tuple[str, ...] = ()  # their names, if the model gives any
    # The least and the greatest value of each input that serves as an index.
    index_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    tvm_version: str = ""
    revision: int = REVISION  # of how models were read when the plan was made
    check: Check | None = None
    tolerances: dict[str, float] = field(default_factory=TOLERANCES.copy)
    fallback: str = ""  # why the untuned model is delivered
    tolerance: float | None = None  # the user's bound on the outputs' error, if one was given
    # Of the library beside it: the architecture, then instruction sets as Linux lists them.
    instructions: tuple[str, ...] = ()
    library_digest: str = ""  # of that library
    model_digest: str = ""  # of the nodes and weights of the ONNX file that it was built from

    @staticmethod
    def of(
        net: Network,
        solved: Solved,
        candidates: Mapping[int, Sequence[Candidate]],
        prices: Prices,
        target: str,
        cpu: Cpu,
    ) -> "Plan":
        return Plan(
            fingerprint=net.graph.fingerprint(),
            ir=load_toolchain().name,
            target=target,
            cpu=cpu,
            opt_out_ops=net.opt_out_ops,
            inputs=net.graph.input_types(),
            layers=layers_of(net, solved.choice, candidates),
            conversions=conversions_of(net, solved.choice, prices),
            cost=solved.solution.cost,
            lower_bound=solved.solution.lower_bound,
            optimal=solved.solution.optimal,
            method=solved.solution.method,
            outputs=net.graph.output_names,
            index_ranges=index_ranges(net.graph),
            tvm_version=load_toolchain().version,
        )

    @property
    def transforms(self) -> list[Transform]:
        """Every activation transform that the built module runs."""
        return [conversion.transform for conversion in self.conversions]

    @property
    def rounded(self) -> list[int]:
        """The layers that run in bfloat16."""
        kept = [] if self.untuned else self.layers
        return [i for i, layer in enumerate(kept) if layer.precision == "bfloat16"]

    @property
    def kernel_seconds(self) -> float:
        return sum(layer.kernel.seconds for layer in self.layers if layer.kernel)

    @property
    def default_seconds(self) -> float:
        """Of the ops that have no kernel. With the other two it makes up `cost`."""
        return sum(layer.seconds for layer in self.layers)

    @property
    def transform_seconds(self) -> float:
        return sum(conversion.seconds for conversion in self.conversions)

    def apply(self, mod: Any, params: Params | None = None) -> Any:
        """A new module with the plan's kernels and transforms, and the params as constants."""
        backend, info, net = load_backend(), self.target_here(), self._network(mod, params)
        if self.untuned:
            return untuned_module(mod, params, info)
        return backend.write(self.lower(net), info)

    def build(self, mod: Any, params: Params | None = None, *, check: bool = True) -> Any:
        """What relay.build returns, or a VM executable for control flow, calls and Relax.

        With `check`, the build of a module from `load_model` must agree with ONNX Runtime.
        """
        check = arguments.flag("check", check)
        backend, info, net = load_backend(), self.target_here(), self._network(mod, params)

        def build() -> Any:
            if self.untuned:
                return backend.build_untuned(untuned_module(mod, params, info), None, info)
            return backend.build(self.lower(net), info)

        # What a build returns cannot leave its process. Only integer code has been seen to
        # abort LLVM, so only that is worth compiling twice.
        if any("int8" in value.dtype for value in net.graph.values):
            compile_apart(build)
        built = build()
        if check:
            from ..verification.built import check_built

            check_built(self, built, mod, params, net.graph)
        return built

    def as_pass(self, params: Params | None = None) -> Any:
        """`apply` as a TVM pass, for a pipeline of one's own."""
        arguments.params(params)
        return load_backend().as_pass(lambda mod: self.apply(mod, params), "ApplyLayoutPlan")

    def lower(self, net: Network) -> Graph:
        """The graph that runs, for the network that the plan was made from."""
        choice = [layer.option for layer in self.layers]
        return lower(net, choice, self.cpu, load_backend().evaluate)

    def target_here(self) -> TargetInfo:
        """The plan's target under the installed TVM, which must have the plan's IR."""
        self.require_ir()
        return load_toolchain().target(self.target)

    def require_ir(self) -> None:
        if self.ir != (ir := required_ir()):
            raise WrongTVM(f"the plan is for {self.ir}, but this TVM has {ir}; tune again here")

    def _network(self, mod: Any, params: Params | None) -> Network:
        """The model as the plan sees it. A plan from another revision is first fitted to it."""
        checks.check_alone(self)
        arguments.params(params)
        if self.drop_in:
            net = load_backend().compiler_view(mod, params, self.target_here(), self.opt_out_ops)
        else:
            net, _ = read_network(mod, params, self.opt_out_ops, self.revision)
        if self.revision != REVISION:
            migration.fit(self, net)
        elif net.graph.fingerprint() != self.fingerprint:
            raise TunerError(f"the plan was made for another graph; {migration.CURE}")
        if not self.untuned:
            checks.check_against(self, net)
        return net

    def save(self, path: PathLike) -> None:
        from .file import save

        save(self, arguments.path("path", path))

    @staticmethod
    def load(path: PathLike) -> "Plan":
        from .file import load

        return load(arguments.path("path", path))

    def __repr__(self) -> str:
        parts = f"{len(self.layers)} layers, {len(self.conversions)} transforms"
        return f"<Plan: {parts}, {self.cost * 1e3:.3f} ms, optimal={self.optimal}>"

    def __str__(self) -> str:
        from ..report.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ..report import page_of

        return page_of(self, whole_page=False)


def read_network(
    mod: Any, params: Params | None, opt_out_ops: Any, revision: int = REVISION
) -> tuple[Network, list[str]]:
    """A module as the planner sees it, and what was changed on the way."""
    backend = load_backend()
    names = backend.check_op_names(opt_out_ops)
    mod, notes = backend.prepare(mod)
    return add_workloads(Network(simplify(backend.read(mod, params), revision), names)), notes


def untuned_module(mod: Any, params: Params | None, info: TargetInfo) -> Any:
    """The module with its params as constants, for TVM's own build.

    One from an ONNX file keeps that file's meaning for NaN and infinities. Any other stays as it
    was written, so that its build owes nothing to our reading of it.
    """
    backend = load_backend()
    module = backend.bind(mod, params)
    graph = backend.read(module, None)
    return backend.write(in_ieee_terms(graph), info) if graph.output_names else module
