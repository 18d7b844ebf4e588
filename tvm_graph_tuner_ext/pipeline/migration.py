"""Fitting a plan to a model that is now read in another way than when the plan was made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import TunerError
from ..graph.workloads import Conv, Weighted, Workload
from ..kernels import space
from ..kernels.families import in_float32, rounds_more
from ..planning import checks
from ..planning.layout_pairs import layouts_to_time
from ..planning.network import Network, Op
from ..planning.parts import Layer, layers_of
from ..planning.plan import AnyPlan, PlanRecord
from ..planning.problem import Option
from ..rewrites import REVISION
from .replanning import exact_kernel, replanned

CURE = "pass the model, shapes and params that were tuned, or tune this model"
NOTE = (
    "the plan was made by a release that read models in another way: its kernels are kept, "
    "and the layouts between them were solved again"
)
BLOCKS_NOTE = "the plan has the model in another form, so only like layers keep its kernels"
EXACT_NOTE = "Winograd convs whose rounding a later op could blow up became direct ones"
_PHASES_APART = 7  # the revision from which a transposed conv may be several convs
# In the names of ops that had no workload, and that a later reader may turn into some that do.
_PRODUCTS = ("conv", "dense", "matmul", "einsum", "attention", "opaque")


def fitted(plan: AnyPlan, net: Network) -> AnyPlan:
    """The plan for this network, which must have its input types, convs and dense layers."""
    _check_inputs(plan, net)
    new = layers_of(net, [Option()] * len(net.ops), {})
    twins = _twins(plan.layers, new, plan.revision)
    if plan.untuned:
        return plan
    kept = {i: old for i, old in twins.items() if old.kernel and old.workload == new[i].workload}
    inexact = [i for i in net.fragile & kept.keys() if _rounds_more(kept[i])]
    if not inexact and checks.fits_by_position(plan, net) and checks.has_its_transforms(plan, net):
        return plan
    if plan.is_for_gpu:  # only the log has other kernels
        raise TunerError("this release reads the model in another way; tune again from the log")
    for i in inexact:
        kept[i] = replace(kept[i], kernel=exact_kernel(plan, kept[i]), fastest=None)
    candidates = {i: [old.kernel] for i, old in kept.items() if old.kernel}
    for i, pairs in layouts_to_time(net, plan.cpu.lanes).items():
        workload = net.ops[i].workload
        if workload and i not in twins:  # it had no kernel then, or was no layer of its own
            candidates[i] = space.defaults(workload, pairs, in_float32(plan.cpu))
    fastest = {i: [old.fastest] for i, old in kept.items() if old.fastest}
    notes = [NOTE, EXACT_NOTE] if inexact else [NOTE]
    return replanned(plan, net, candidates, fastest).noting(*notes)


def is_in_another_form(plan: PlanRecord, net: Network) -> bool:
    """A file may have loops and narrow weights, where its module has written both out."""
    theirs = plan.needs_program, plan.has_narrow_weights, _narrow_count(plan.layers)
    return theirs != (net.graph.needs_program, net.graph.has_narrow_weights, _narrow_count(net.ops))


def _narrow_count(layers: Sequence[Layer | Op]) -> int:
    return sum(isinstance(x.workload, Weighted) and x.workload.is_narrow for x in layers)


def carried_over(plan: AnyPlan, net: Network) -> AnyPlan:
    """The plan for its model in another form.

    A layer keeps the kernel of one with the same workload, and otherwise gets a predicted one.
    """
    _check_inputs(plan, net)
    plan = replace(plan, fingerprint=net.graph.fingerprint(), revision=REVISION)
    plan = replace(plan, has_narrow_weights=net.graph.has_narrow_weights)
    if plan.untuned:
        return replace(plan, layers=layers_of(net, [Option()] * len(net.ops), {}))
    exact = {x.workload: [x.kernel] for x in plan.layers if x.kernel and not _rounds_more(x)}
    kept = {x.workload: [x.kernel] for x in plan.layers if x.kernel}
    candidates = {}
    for i, pairs in layouts_to_time(net, plan.cpu.lanes).items():
        if workload := net.ops[i].workload:
            known = (exact if i in net.fragile else kept).get(workload)
            candidates[i] = known or space.defaults(workload, pairs, in_float32(plan.cpu))
    return replanned(plan, net, candidates, {}).noting(BLOCKS_NOTE)


def _check_inputs(plan: PlanRecord, net: Network) -> None:
    theirs, ours = (sorted(map(repr, t.values())) for t in (plan.inputs, net.graph.input_types()))
    if theirs != ours:
        raise TunerError(f"the plan was made for another graph, with other inputs; {CURE}")


def _rounds_more(layer: Layer) -> bool:
    return layer.kernel is not None and rounds_more(layer.kernel.config)


def _twins(old: Sequence[Layer], new: Sequence[Layer], revision: int) -> dict[int, Layer]:
    """The old layer for each new one that has the same workload."""
    before = _by_workload(old)
    after = _by_workload(new)
    may_grow = any(not x.workload and any(word in x.op for word in _PRODUCTS) for x in old)
    products = [w for w in {**before, **after} if w.has_weight]
    lost = [w for w in products if len(after[w]) < len(before[w])]
    gained = [w for w in products if len(after[w]) > len(before[w])]
    if revision < _PHASES_APART:
        pairs = [(whole, part) for whole in lost for part in gained if _is_phase(part, whole)]
        lost = [w for w in lost if w not in dict(pairs)]
        gained = [w for w in gained if w not in {part for _, part in pairs}]
    for workload in lost if may_grow else lost + gained:
        raise TunerError(
            f"the plan was made for another graph: it has {len(before[workload])} of {workload}, "
            f"and the model {len(after[workload])}; {CURE}"
        )
    return {i: old[j] for workload, row in after.items() for i, j in zip(row, before[workload])}


def _is_phase(part: Workload, whole: Workload) -> bool:
    """Whether one conv can be a phase of the transposed conv that another stood for."""
    if not (isinstance(part, Conv) and isinstance(whole, Conv)):
        return False
    reads_the_same = (part.shape, part.groups) == (whole.shape, whole.groups)
    is_unstrided = part.strides == whole.strides == (1, 1)
    is_less = part.channels < whole.channels or part.dilation != whole.dilation
    return reads_the_same and is_unstrided and is_less and whole.channels % part.channels == 0


def _by_workload(layers: Sequence[Layer]) -> dict[Workload, list[int]]:
    """Like layers go by their depth, which no reordering changes. Number types may have changed."""
    depths: list[int] = []
    for i, layer in enumerate(layers):
        counts = bool(layer.workload and layer.workload.has_weight)
        depths.append(counts + max((depths[j] for j in layer.inputs if j < i), default=0))
    found = defaultdict(list)
    for i in sorted(range(len(layers)), key=depths.__getitem__):
        if workload := layers[i].workload:
            found[replace(workload, dtypes=("any",) * 3)].append(i)
    return found
