"""A plan with other kernels for some of its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backends.backend import target_of
from ..kernels import space
from ..kernels.families import in_float32
from ..kernels.spec import Candidate
from ..planning.network import Network
from ..planning.parts import Layer, conversions_of, layers_of
from ..planning.plan import AnyPlan, PlanRecord
from ..planning.problem import LayoutProblem


def exact_kernel(plan: PlanRecord, layer: Layer) -> Candidate | None:
    """A kernel with the same layouts as the layer's, which rounds as plain float32 sums do."""
    assert layer.workload and layer.kernel
    layouts = layer.kernel.config.in_layout, layer.kernel.config.out_layout
    return next(iter(space.defaults(layer.workload, [layouts], in_float32(plan.cpu))), None)


def replanned(
    plan: AnyPlan,
    net: Network,
    candidates: Mapping[int, Sequence[Candidate]],
    fastest: Mapping[int, Sequence[Candidate]],
) -> AnyPlan:
    """The plan with its layouts solved again for these kernels. An op with none runs as TVM's."""
    from ..search.pricing import Pricer  # a server that loads a plan needs no cost model

    problem = LayoutProblem.of(net, candidates, plan.cpu)
    known = {c.transform: (c.seconds, c.source) for c in plan.conversions}
    pricer = Pricer(None, target_of(plan), plan.cpu.threads)
    prices = {**pricer.prices(t for t in problem.transforms if t not in known), **known}
    choice, solution = problem.solve({t: seconds for t, (seconds, _) in prices.items()})
    return replace(
        plan,
        layers=layers_of(net, choice, fastest),
        conversions=conversions_of(net, choice, prices),
        cost=solution.cost,
        lower_bound=solution.lower_bound,
        optimal=solution.optimal,
        method=solution.method,
        search=plan.search and replace(plan.search, gain=None),  # that was another plan's
    )
