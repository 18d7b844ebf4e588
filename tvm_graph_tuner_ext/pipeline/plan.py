"""The Plan that users hold: it can be applied, built, saved and shown."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.backend import Params, load_backend, target_of
from ..backends.reading import read_as_planned, read_gpu_network, untuned_module
from ..backends.toolchain import TargetInfo, load_toolchain
from ..codegen.lowering import for_module, lower, lower_for_gpu
from ..core import arguments
from ..core.errors import TunerError
from ..core.files import PathLike
from ..core.isolation import compile_apart
from ..graph.graph import Graph
from ..graph.indices import index_ranges
from ..kernels.spec import Candidate, Cpu
from ..planning import checks, plan_file
from ..planning.anchors import with_groups
from ..planning.network import Network
from ..planning.parts import (
    Prices,
    conversions_of,
    layers_of,
)
from ..planning.plan import PlanRecord
from ..planning.problem import Solved
from ..rewrites import REVISION
from . import migration

logger = logging.getLogger(__name__)


class Plan(PlanRecord):
    """A plan's record, and what can be done with it. `dataclasses.replace` gives a changed copy."""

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
            has_narrow_weights=net.graph.has_narrow_weights,
            tvm_version=load_toolchain().version,
        )

    def apply(self, mod: Any, params: Params | None = None) -> Any:
        """A new module with the plan's kernels and transforms, and the params as constants."""
        info = self.target_here()
        plan, net = self.with_network(mod, params)
        if plan.untuned:
            return untuned_module(mod, params, info)
        return load_backend().write(for_module(plan.lower(net)), info)

    def build(self, mod: Any, params: Params | None = None, *, check: bool = True) -> Any:
        """What relay.build returns, or a VM executable for control flow, calls and Relax.

        With `check`, the build of a module from `load_model` for this CPU must agree with ONNX
        Runtime. A plan that has had no check keeps that one in `check`, which is all that ever
        changes in it.
        """
        check = arguments.flag("check", check)
        backend = load_backend()
        info = self.target_here()
        plan, net = self.with_network(mod, params)

        def build() -> Any:
            if self.untuned:
                return backend.build_untuned(untuned_module(mod, params, info), None, info)
            return backend.build(for_module(plan.lower(net)), info)

        # What a build returns cannot leave its process. Only integer code has been seen to
        # abort LLVM, so only that is worth compiling twice.
        if not self.is_for_gpu and any("int8" in value.dtype for value in net.graph.values):
            compile_apart(build)
        built = build()
        if check and not self.is_for_gpu:
            from ..verify.built import check_built  # a server that loads a plan checks nothing

            passed = check_built(plan, built, mod, params, net.graph)
            if passed and not (self.check and self.check.reference):
                object.__setattr__(self, "check", passed)
        return built

    def as_pass(self, params: Params | None = None) -> Any:
        """`apply` as a TVM pass, for a pipeline of one's own."""
        arguments.params(params)
        return load_backend().as_pass(lambda mod: self.apply(mod, params), "ApplyLayoutPlan")

    def lower(self, net: Network) -> Graph:
        """The graph that runs, for the network that the plan was made from."""
        if self.is_for_gpu:
            return lower_for_gpu(net, self.choice, load_backend().evaluate)
        return lower(net, self.choice, self.cpu, load_backend().evaluate)

    def target_here(self) -> TargetInfo:
        return target_of(self)

    def fitted(self, mod: Any, params: Params | None = None) -> "Plan":
        """The plan that `apply` and `build` follow. Only one of an earlier release may differ."""
        return self.with_network(mod, params)[0]

    def with_network(self, mod: Any, params: Params | None = None) -> tuple["Plan", Network]:
        """The fitted plan, and the model as it sees it. Raises TunerError if they do not match."""
        checks.check_alone(self)
        arguments.params(params)
        if self.drop_in:
            net = load_backend().compiler_view(mod, params, self.target_here(), self.opt_out_ops)
            net = with_groups(net)
        elif self.is_for_gpu:
            net, _ = read_gpu_network(mod, params, self.opt_out_ops)
        else:
            net = read_as_planned(mod, params, self)
        plan = self
        if migration.is_in_another_form(self, net):
            plan = migration.carried_over(self, net)
        elif self.revision != REVISION:
            plan = migration.fitted(self, net)
            for note in set(plan.notes) - set(self.notes):
                logger.info("%s", note)
        elif net.graph.fingerprint() != self.fingerprint:
            raise TunerError(f"the plan was made for another graph; {migration.CURE}")
        if not plan.untuned:
            checks.check_against(plan, net, self.target_here())
        return plan, net

    def save(self, path: PathLike) -> None:
        plan_file.save(self, arguments.path("path", path))

    @staticmethod
    def load(path: PathLike) -> "Plan":
        return plan_file.load(arguments.path("path", path), Plan)

    def __repr__(self) -> str:
        parts = f"{len(self.layers)} layers, {len(self.conversions)} transforms"
        cost = "not timed" if self.is_estimate else f"{self.cost * 1e3:.3f} ms"
        return f"<Plan: {parts}, {cost}, optimal={self.optimal}>"

    def __str__(self) -> str:
        from ..report.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ..report import page_of

        return page_of(self, whole_page=False)
