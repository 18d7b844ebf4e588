"""Fitting a plan to a model that is now read in another way than when the plan was made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.configs import Candidate
from ..core.errors import TunerError
from ..core.workloads import Workload
from ..kernels import space
from ..planning.layout_pairs import layouts_to_time
from ..planning.network import Network
from ..planning.problem import LayoutProblem, Option
from . import checks
from .parts import Layer, conversions_of, layers_of

if TYPE_CHECKING:
    from .plan import Plan

CURE = "pass the model, shapes and params that were tuned, or tune this model"
NOTE = (
    "the plan was made by a release that read models in another way: its kernels are kept, "
    "and the layouts between them were solved again"
)
# In the names of ops that had no workload, and that a later reader may turn into some that do.
_PRODUCTS = ("conv", "dense", "matmul", "einsum", "attention", "opaque")


def fit(plan: "Plan", net: Network) -> None:
    """Match by input types and by conv and dense workloads, and update the plan if need be."""
    theirs, ours = (sorted(map(repr, t.values())) for t in (plan.inputs, net.graph.input_types()))
    if theirs != ours:
        raise TunerError(f"the plan was made for another graph, with other inputs; {CURE}")
    new = layers_of(net, [Option()] * len(net.ops), {})
    twins = _twins(plan.layers, new)
    if plan.untuned or (
        checks.fits_by_position(plan, net) and checks.has_its_transforms(plan, net)
    ):
        return
    from ..search.pricing import Pricer  # a server that loads a plan needs no cost model

    kept = {i: old for i, old in twins.items() if old.kernel and old.workload == new[i].workload}
    candidates = {i: [old.kernel] for i, old in kept.items() if old.kernel}
    for i, pairs in layouts_to_time(net, plan.cpu.lanes).items():
        workload = net.ops[i].workload
        if workload and i not in twins and not workload.has_weight:  # it had no kernel then
            candidates[i] = space.defaults(workload, pairs, plan.cpu)
    problem = LayoutProblem.of(net, candidates, plan.cpu)
    known = {c.transform: (c.seconds, c.source) for c in plan.conversions}
    pricer = Pricer(None, plan.target_here(), plan.cpu.threads)
    prices = {**pricer.prices(t for t in problem.transforms if t not in known), **known}
    choice, solution = problem.solve({t: seconds for t, (seconds, _) in prices.items()})
    fastest: dict[int, list[Candidate]] = {i: [x.fastest] for i, x in kept.items() if x.fastest}
    plan.layers = layers_of(net, choice, fastest)
    plan.conversions = conversions_of(net, choice, prices)
    plan.cost, plan.lower_bound = solution.cost, solution.lower_bound
    plan.optimal, plan.method = solution.optimal, solution.method
    plan.notes = [note for note in plan.notes if note != NOTE] + [NOTE]


def _twins(old: Sequence[Layer], new: Sequence[Layer]) -> dict[int, Layer]:
    """The old layer for each new one that has the same workload."""
    before, after = _by_workload(old), _by_workload(new)
    may_grow = any(not x.workload and any(word in x.op for word in _PRODUCTS) for x in old)
    for workload in (w for w in {**before, **after} if w.has_weight):
        had, has = len(before[workload]), len(after[workload])
        if has < had or (has > had and not may_grow):
            raise TunerError(
                f"the plan was made for another graph: it has {had} of {workload}, and the model "
                f"{has}; {CURE}"
            )
    return {i: old[j] for workload, row in after.items() for i, j in zip(row, before[workload])}


def _by_workload(layers: Sequence[Layer]) -> dict[Workload, list[int]]:
    """Like layers go by their depth, which no reordering changes. Number types may have changed."""
    depths: list[int] = []
    for i, layer in enumerate(layers):
        counts = bool(layer.workload and layer.workload.has_weight)
        depths.append(counts + max((depths[j] for j in layer.inputs if j < i), default=0))
    found = defaultdict(list)
    for i in sorted(range(len(layers)), key=depths.__getitem__):
        if workload := layers[i].workload:
            found[replace(workload, dtypes=())].append(i)
    return found
